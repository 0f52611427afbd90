#!/usr/bin/env bash
# Installs whatever the tests need and is missing (Debian 12), then runs them.
#
#   scripts/test.sh [CARGO-TEST-ARGUMENT...]
#   scripts/test.sh --install-only
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

packages=(
    # Compilers and linkers. The older clangs write older address maps.
    clang-14 clang-16 clang-19 clang-22 libclang-rt-22-dev gcc g++ binutils lld-22 mold musl-tools
    # Tools that read our output.
    llvm-22 elfutils gdb debugedit dwz patchelf python3-bpfcc xz-utils
    # Sources of samples and traces.
    linux-perf valgrind bolt-22 libbolt-22-dev
    # Interrupts a command in the middle of a write.
    strace
    # Moves sections about, as the tools that build Python wheels do.
    patchelf
    csmith libcsmith-dev
    # Runs the page of `restitch diff --html`.
    chromium
    # Render the Markdown that we print, and run the job that the manual gives for CI.
    cmark-gfm curl
    # Programs as Debian ships them, and what scripts/corpus.sh and scripts/bench.py build from.
    python3.11 libpython3.11-testsuite libpython3.11-dev libsqlite3-dev openssl
    libclang-22-dev llvm-22-dev libxml2-dev libz3-dev zlib1g-dev time
    # What scripts/suites.py and the benchmark unpack sources and run Redis with.
    dpkg-dev tcl make redis-tools
    shellcheck python3-venv
)

missing=()
for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
    echo "installing ${missing[*]}" >&2
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --no-install-recommends "${missing[@]}"
fi

[[ ${1-} != --install-only ]] || exit 0

# The suite spends its time in restitch, so it gets an optimised build that keeps its checks.
if [[ -z ${RESTITCH_BIN-} ]]; then
    cargo build --locked --config profile.dev.package.restitch.opt-level=1
    target=$(realpath "${CARGO_TARGET_DIR:-target}")
    export RESTITCH_BIN=$target/under-test/restitch
    install -D "$target/debug/restitch" "$RESTITCH_BIN"
fi
exec cargo test --locked "$@"
