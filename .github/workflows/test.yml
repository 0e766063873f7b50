name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  without-gpu:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: .ci/run

  oldest-and-newest:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.10.*" }
          - { python: "3.14", torch: "torch" }
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test ARGS='-n 4'
