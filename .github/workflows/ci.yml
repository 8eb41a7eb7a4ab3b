name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.100"

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: bash .ci/run
        env:
          # A runner has too little disk space for a cached copy of torch's CUDA libraries.
          PIP_NO_CACHE_DIR: "1"

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --workspace --locked --target-dir target/tests
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: auto
          rust-toolchain: ${{ env.RUSTUP_TOOLCHAIN }}
      - run: python tests/install_smoke_test.py dist/*.whl
      - run: python -m pip install --upgrade pip
      - run: python -m pip install dist/*.whl hypothesis pandas pyarrow pytest scikit-learn xlsxwriter
      - run: >-
          python -m pytest tests/prediction tests/training/test_auto.py tests/serialization
          tests/inspection/test_explain.py tests/inspection/test_shapley.py tests/io tests/frames
          tests/preprocessing tests/cli/test_shell.py tests/cli/test_read_options.py
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.os }}
          path: dist
