name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /home/runner/.local/bin/micromamba
          init-shell: none
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Keep the compiled torch-scatter and torch-cluster
        uses: actions/cache@v4
        with:
          path: ~/.cache/opferry/wheels
          key: wheels-${{ runner.os }}-${{ hashFiles('constraints.txt') }}
      - run: .ci/run
      - name: Keep the site
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: site
          path: _build/html
