# Needs a self-hosted runner with the label gpu, Python 3.10 or later and g++. Pull requests never reach it.
name: gpu

on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      thorough:
        description: Also run the random calls and the sanitizers
        type: boolean

permissions:
  contents: read

concurrency: gpu

jobs:
  suite:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu ARGS='-n 8'
      - if: inputs.thorough
        run: make fuzz ARGS='-n 8'
      - if: inputs.thorough
        run: make sanitize
