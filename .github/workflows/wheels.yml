name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  CPU_TORCH: https://download.pytorch.org/whl/cpu

jobs:
  build:
    name: Build the sdist, both wheels and ComfyUI's zip
    runs-on: ubuntu-latest
    timeout-minutes: 120 # Each of the 16 instruction streams takes about three minutes of one core.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]" --config-settings archs=cpu
      - run: python -m build_tools.release --publisher "$PUBLISHER" --url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
        env:
          PUBLISHER: ${{ vars.COMFY_PUBLISHER }} # Empty until the repository's owner sets it.
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  test:
    name: Wheel on ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.torch }}
    needs: build
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
        python: ["3.10", "3.13"]
        include:
          - { python: "3.10", torch: "torch==2.7.0" }
          - { python: "3.13", torch: torch }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: python -m pip install "${{ matrix.torch }}" --index-url "$CPU_TORCH"
      - run: python -m pip install numpy pytest
      - run: python -m zipfile -e dist/*.zip custom_nodes && python custom_nodes/flash-attn-rocm/command.py doctor
      - run: python -m pip install --no-index --find-links dist --only-binary ":all:" flash_attn_rocm
      - run: python tests/build/main_job.py
      - run: python -m pytest tests/api/test_accuracy.py tests/api/test_bad_input.py

  source:
    name: pip install . on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
    env:
      FLASH_ATTN_ROCM_ARCHS: gfx1100 # A runner has no GPU to detect.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install torch --index-url "$CPU_TORCH"
      - run: python -m pip install -v .
      - run: python tests/build/main_job.py
