name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.14"]
        include:
          - { os: ubuntu-24.04, python: "3.12" }
          - { os: ubuntu-24.04, python: "3.13" }
          - { os: ubuntu-24.04, python: 3.14t }
    env:
      UV_PYTHON: ${{ matrix.python }}
      UV_LOCKED: "1"
      PYTHON_GIL: ${{ endsWith(matrix.python, 't') && '0' || '' }}
    steps:
      - name: Clone without links, as git does by default on Windows
        if: runner.os == 'Windows'
        run: git config --global core.symlinks false
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - name: Keep the models that the tests download
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ runner.os }}
      - run: uv run pytest -n auto
