# Checks every change. A tag such as v0.2.0 also gets a draft release with the packages.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  build:
    runs-on: ubuntu-24.04
    # Its glibc decides which systems the Linux packages run on.
    container:
      image: debian:12
      # The tests of the engine's process expect orphans to be reaped, and Chromium needs more than 64 MB of /dev/shm.
      options: --init --shm-size 2g
    timeout-minutes: 180
    steps:
      - name: Install Git
        run: |
          apt-get update -q
          apt-get install -qy --no-install-recommends ca-certificates curl git
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 20
      - run: .ci/run
      - name: Build the packages
        if: github.ref_type == 'tag'
        run: |
          # A runner's disk is small.
          rm -rf target/debug
          scripts/package
          test -f "target/packages/cuesta-${GITHUB_REF_NAME#v}-linux-x86_64.tar.gz" ||
            { echo "the tag $GITHUB_REF_NAME is not the version in Cargo.toml"; exit 1; }
      - uses: actions/upload-artifact@v4
        if: github.ref_type == 'tag'
        with:
          name: packages
          path: target/packages
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - name: Attach the packages to the release
        run: |
          sha256sum --check SHA256SUMS
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 ||
            gh release create "$GITHUB_REF_NAME" --draft --verify-tag \
              --notes "CHANGELOG.md lists the changes, and what to do when updating."
          gh release upload "$GITHUB_REF_NAME" --clobber cuesta-* SHA256SUMS
