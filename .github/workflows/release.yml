name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  packages:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      # The tests need what they need in ci.yml, and the check of the packages mounts /proc.
      image: rust:1.95-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - name: The tag must be the crate's version
        run: test "v$(cargo pkgid | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      - run: scripts/test.sh --install-only && apt-get update -qq && apt-get install -qq debootstrap
      - run: scripts/dist.sh
      - run: scripts/dist-check.sh
      - name: Run the tests on the binary that ships
        run: |
          mkdir target/shipped
          tar -xzf target/dist/*.tar.gz --strip-components=1 -C target/shipped
          RESTITCH_BIN=$PWD/target/shipped/bin/restitch scripts/test.sh
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist
  release:
    needs: packages
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes ./*
        env:
          GH_TOKEN: ${{ github.token }}
