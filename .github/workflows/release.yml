name: Release

on:
  release:
    types: [published]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      # The packages need the glibc that they were built on, so this is Debian 12 and not the runner.
      image: rust:1.95-bookworm
      # The test mounts /proc in a new root.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make test-dist
      - name: Check that the tag names this version
        run: ls "target/dist/mlx5-direct_${GITHUB_REF_NAME#v}_amd64.deb"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist

  attach:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release upload "$GITHUB_REF_NAME" dist/* --clobber --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
