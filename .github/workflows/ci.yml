name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-latest
    # Ubuntu's chromium is a snap and it has no chromium-driver of its own, so the checks run on Debian.
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  apple-silicon:
    # Hosted Macs are virtual machines. For the Neural Engine, set the repository variable
    # MAC_RUNNER to the label of a physical one.
    runs-on: ${{ vars.MAC_RUNNER || 'macos-15' }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - run: uv sync --locked
      - run: uv run normfold devices
      - name: Compare Apple's runtime with the emulation
        run: uv run --group dev pytest tests/runtime/engines/coreml/test_on_a_mac.py -rs
