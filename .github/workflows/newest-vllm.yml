# Red means that vLLM has a release that we do not support yet, or that one broke us.
name: Newest vLLM

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for vLLM's 9 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: mamba-org/setup-micromamba@v2
      - run: make .venv/installed
      - run: .venv/bin/uv pip install --python .venv/bin/python --upgrade-package vllm vllm
      - name: Is it supported?
        run: >-
          .venv/bin/python -c 'import sys;
          from platform_plugins.engine.compat import unsupported_vllm;
          sys.exit(unsupported_vllm())'
      - name: What holds on it?
        if: ${{ !cancelled() }}
        run: ci/test
