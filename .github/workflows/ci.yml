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
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - run: benchmarks/mac_check.sh mac-check
      - name: Keep the recordings
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: mac-check
          path: mac-check
          retention-days: 30
