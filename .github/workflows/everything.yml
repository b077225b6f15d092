name: Everything

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /home/runner/.local/bin/micromamba
          init-shell: none
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run --everything
