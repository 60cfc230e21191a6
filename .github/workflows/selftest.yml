# Never on pull requests, which would run strangers' code on these machines. The
# variable SELFTEST_RUNNERS lists the labels that exist, such as ["cuda", "ascend"].
name: Selftest on cards

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  selftest:
    if: vars.SELFTEST_RUNNERS != ''
    strategy:
      fail-fast: false
      matrix:
        hardware: ${{ fromJSON(vars.SELFTEST_RUNNERS || '["cuda", "rocm", "ascend"]') }}
    runs-on: [self-hosted, "${{ matrix.hardware }}"]
    timeout-minutes: 90
    env:
      HARDWARE: ${{ matrix.hardware }}
      TORCH_CPU_INDEX: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - run: docker compose -f docker/compose.yaml build "$HARDWARE"
      - name: Check the kernels on the card
        run: |
          entrypoint="env"
          [ "$HARDWARE" != ascend ] || entrypoint=with-cann
          docker compose -f docker/compose.yaml run --rm -T --entrypoint "$entrypoint" \
            "$HARDWARE" vllm-platform selftest --json >selftest.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: selftest-${{ matrix.hardware }}
          path: selftest.json
