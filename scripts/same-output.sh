#!/usr/bin/env bash
# Shows that two builds of restitch write the same bytes, as they must across a change of structure.
#
#   scripts/same-output.sh OLD NEW [PROGRAM...]      programs as scripts/corpus.sh names them
#
# For each program it compares the instrumented copies (equal copies give equal counts), and then
# the profile and the rewritten file for each set of options.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
builds=("$(realpath "$1")" "$(realpath "$2")")
shift 2
(($#)) || set -- sqlite sqlite-relocs lua lua-nopic lua-mold lua-relocs lua-hardened zstd python clang
declare -A extensions=([sqlite]=sql [lua]=lua [zstd]=jobs [python]=py [clang]=cpp)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

same=0 different=0
# Runs a command that writes `made` with each build, and leaves the second one's.
compare() {
    "${builds[0]}" "$@" -q -o made
    mv made before
    "${builds[1]}" "$@" -q -o made
    if cmp -s before made; then
        ((++same))
    else
        ((++different))
        echo "different: $*"
    fi
}

for name; do
    program=$("$root/scripts/corpus.sh" "$name")
    compare instrument "$program" --atomic
    compare instrument "$program"
    rm -f made.counts
    ./made "$root/testdata/corpus/train.${extensions[${name%%-*}]}" >/dev/null
    for options in "" "--inline --align-branches --huge-pages"; do
        # shellcheck disable=SC2086 # Several words.
        compare profile "$program" made.counts $options
        mv made profile
        compare rewrite "$program" --profile profile --no-verify
    done
done
echo "$same files are the same, $different differ"
((different == 0))
