# Builds the wheels and the sdist. A tag also attaches them to a release.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        flavour: [cu12, cu13]
    env:
      FLAVOUR: ${{ matrix.flavour }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Compile the kernels once
        run: make "library-$FLAVOUR" && rm -r "build/$FLAVOUR/toolchain" "build/$FLAVOUR/objects"
      - name: Build, audit and test a wheel for each Python
        run: pipx run 'cibuildwheel>=3.1' --output-dir "build/$FLAVOUR/audited"
      - run: make "tag-$FLAVOUR"
      - uses: actions/upload-artifact@v4
        with:
          name: release-${{ matrix.flavour }}
          path: dist/*.whl
      - if: matrix.flavour == 'cu12'
        uses: actions/upload-artifact@v4
        with:
          name: pypi
          path: dist/pypi/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - if: github.ref_type == 'tag'
        name: The tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: release-sdist
          path: dist/*.tar.gz

  release:
    if: github.ref_type == 'tag'
    needs: [wheels, sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: release-*
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
