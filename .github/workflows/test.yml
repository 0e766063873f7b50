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
