name: Conformance

on: [push, pull_request]

env:
  # A repository variable, such as git+<the URL of onnxconform>@<a commit>.
  ONNXCONFORM: ${{ vars.ONNXCONFORM }}

jobs:
  suite:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        opset: [17, 18]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox
      - run: tox -e opset${{ matrix.opset }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: opset${{ matrix.opset }}
          path: |
            results/
            bundles/

  report:
    needs: suite
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "$ONNXCONFORM"
      - uses: actions/download-artifact@v4
      - run: onnxconform report opset*/results --markdown "$GITHUB_STEP_SUMMARY" --html report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.html
