# Needs the variables IMAGE_REPOSITORY, IMAGE_USER and TORCH_CPU_INDEX, and the secret
# IMAGE_TOKEN. IMAGE_REGISTRY is for a registry other than Docker's.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  wheel:
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pipx run build
      - name: The tag is the package's version
        run: test -f "dist/vllm_platform_plugins-${GITHUB_REF_NAME#v}.tar.gz"
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}

  images:
    needs: wheel
    runs-on: ${{ matrix.hardware == 'ascend' && 'ubuntu-24.04-arm' || 'ubuntu-latest' }}
    strategy:
      fail-fast: false
      matrix:
        hardware: [cuda, rocm, ascend, cpu]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the base image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.IMAGE_REGISTRY }}
          username: ${{ vars.IMAGE_USER }}
          password: ${{ secrets.IMAGE_TOKEN }}
      - run: RELEASE=${GITHUB_REF_NAME#v} docker buildx bake -f docker/docker-bake.hcl --push "$HARDWARE"
        env:
          HARDWARE: ${{ matrix.hardware }}
          REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
          TORCH_CPU_INDEX: ${{ vars.TORCH_CPU_INDEX }}
