#!/usr/bin/env bash
# Assembles the code that instrumented files carry. The result is committed, so that building
# restitch needs no assembler; a test checks that it is current.
# Usage: scripts/build-runtime.sh [OUT]
set -euo pipefail

folder=$(dirname "$0")/../src/job/instrument
object=$(mktemp)
trap 'rm -f "$object"' EXIT
as --64 -I "$folder" -o "$object" "$folder/runtime.s"
objcopy -O binary --only-section .text "$object" "${1:-$folder/runtime.bin}"
