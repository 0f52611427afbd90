#!/usr/bin/env bash
# Rebuilds the committed sample from its source, in place or into FOLDER. The bytes depend only on
# the versions of clang and lld. If the block ids change, bring sample.profile up to date.
#
#   scripts/build-samples.sh [FOLDER]
set -euo pipefail

sources=$(cd "$(dirname "${BASH_SOURCE[0]}")/../testdata/sample" && pwd)
output=$(realpath "${1:-$sources}")
cd "$sources"
clang-22 -O2 -g -fbasic-block-address-map -ffreestanding -fasynchronous-unwind-tables -fno-ident \
    -fdebug-compilation-dir=. -fuse-ld=lld -nostdlib -static -Wl,--build-id,--eh-frame-hdr \
    sample.c -o "$output/sample"
