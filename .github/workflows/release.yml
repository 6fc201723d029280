# Builds a tagged release. The publisher key stays off this machine: sign the download with `limpet release sign`.
name: release

on:
  push:
    tags: ["v*"]

jobs:
  agent:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        target: ${{ fromJSON(needs.targets.outputs.all) }}
    needs: targets
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal --component rust-src && rustup default 1.95.0
      - run: cargo install cross --locked --git https://github.com/cross-rs/cross
      - run: python3 tools/dist.py agents --cross ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/

  targets:
    runs-on: ubuntu-latest
    outputs:
      all: ${{ steps.read.outputs.all }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        working-directory: tools
        run: |
          test "$GITHUB_REF_NAME" = "v$(python3 -c 'import targets; print(targets.VERSION)')"
          python3 -c 'import json, targets; print("all=" + json.dumps(list(targets.TARGETS)))' >>"$GITHUB_OUTPUT"

  publish:
    runs-on: ubuntu-latest
    needs: agent
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal --component rust-src && rustup default 1.95.0
      - uses: actions/download-artifact@v4
        with:
          path: dist/
          merge-multiple: true
      - run: make plane
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          chmod +x dist/*/limpet*
          tar -czf "limpet-$GITHUB_REF_NAME.tar.gz" dist/*/
          gh release create "$GITHUB_REF_NAME" --draft --notes-file CHANGELOG.md limpet-*.tar.gz dist/*.*
