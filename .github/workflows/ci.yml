name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  readme:
    name: ${{ matrix.command }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        command: [suite, tests]
    defaults:
      run:
        shell: bash
    env:
      BIN: ${{ matrix.os == 'windows-latest' && '.venv/Scripts' || '.venv/bin' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.command == 'suite'
        run: python -m venv .venv && "$BIN/pip" install . && "$BIN/onnxconform" run
      - if: matrix.command == 'tests'
        run: python -m venv .venv && "$BIN/pip" install tox && "$BIN/tox"
