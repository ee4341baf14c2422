name: Wheels

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 180
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # Its settings are in pyproject.toml.
      - name: Build
        run: pipx run cibuildwheel==4.4.0 --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
      - name: Install
        id: install
        run: |
          scripts/install_vulkan.sh
          wheels=(dist/*-cp312-*.whl)
          python -m pip install "${wheels[0]}[hf,dawn,vision]" peft pytest pytest-xdist
      - name: Compare the kernels with the CPU
        run: torchwick check 2>&1 | tee check.txt
      - name: Run the quick tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: pytest -q -n auto --junitxml tests.xml @tests/quick.txt
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        with:
          name: reports-${{ matrix.os }}
          path: |
            check.txt
            tests.xml
