# The same suites on both systems. tests/support/backends.py chooses the backends.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The linux backend needs the first, and the stand-in for sandbox-exec the second.
      - name: Allow user namespaces, and reading a process of the same user
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0 kernel.yama.ptrace_scope=0
      - run: ci/check
      - run: ci/test

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the tools that the tests' scripts use
        run: |
          brew install coreutils findutils gnu-sed gnu-tar grep python@3.13 ripgrep util-linux
          for formula in coreutils findutils gnu-sed gnu-tar grep; do
            echo "$(brew --prefix "$formula")/libexec/gnubin" >>"$GITHUB_PATH"
          done
          echo "$(brew --prefix util-linux)/bin" >>"$GITHUB_PATH"
      - name: Install Stockade
        run: |
          "$(brew --prefix python@3.13)/bin/python3.13" -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -e '.[dev]'
          echo "$RUNNER_TEMP/venv/bin" >>"$GITHUB_PATH"
      - name: Prove Seatbelt on its canaries
        run: stockade run --backend seatbelt -- true
      - run: pytest -n 2 -rfEs
