name: Release

# A tag makes a draft release. A manual run only builds the archives.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # An old system, so that the binary needs only an old glibc.
          - { runner: ubuntu-22.04, name: linux-x86_64, built: libggml_axletree.so, plugin: libggml-axletree.so }
          - { runner: ubuntu-22.04-arm, name: linux-aarch64, built: libggml_axletree.so, plugin: libggml-axletree.so }
          - { runner: macos-15, name: macos-aarch64, built: libggml_axletree.dylib, plugin: libggml-axletree.so }
          - { runner: windows-2025, name: windows-x86_64, built: ggml_axletree.dll, plugin: ggml-axletree.dll, suffix: .exe }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      FOLDER: axletree-${{ matrix.name }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 --profile minimal --no-self-update && rustup default 1.95
      - run: cargo build --release --locked
      - name: Collect
        run: |
          mkdir "$FOLDER"
          cp -R target/release/axletree${{ matrix.suffix }} README.md LICENSE-APACHE LICENSE-MIT docs "$FOLDER"
          cp target/release/${{ matrix.built }} "$FOLDER/${{ matrix.plugin }}"
      - name: Check
        run: |
          "$FOLDER/axletree" check --device CPU
          python -c "import ctypes, os; ctypes.CDLL(os.path.abspath('$FOLDER/${{ matrix.plugin }}')).ggml_backend_init"
      - run: tar -czf "$FOLDER.tar.gz" "$FOLDER"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: axletree-*.tar.gz
          if-no-files-found: error

  draft:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: sha256sum axletree-*.tar.gz >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes axletree-*.tar.gz SHA256SUMS
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
