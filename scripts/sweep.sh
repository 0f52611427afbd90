#!/usr/bin/env bash
# Moves every function that can be moved in installed programs and libraries, by random profiles.
# Each output must pass `restitch verify`. Programs in testdata/inputs/harmless.txt are always taken, and
# must also answer `--version` as before. Nothing else is run, and no installed file is changed.
#
#   scripts/sweep.sh [COUNT [MAX-MEGABYTES]]      adds an even sample: by default 300 files of up to 10 MB
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

count=${1:-300} megabytes=${2:-10}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

find /usr/bin /bin/ /usr/lib/x86_64-linux-gnu -maxdepth 1 -type f -size "-$((megabytes * 1024))k" \
    \( -executable -o -name '*.so*' \) -print0 | xargs -0 realpath | sort -u |
    while read -r file; do
        if cmp -s -n 4 "$file" <(printf '\177ELF'); then echo "$file"; fi
    done >"$work/all"
awk -v wanted="$count" -v total="$(wc -l <"$work/all")" -v harmless=" $(xargs <testdata/inputs/harmless.txt) " '
    { name = $0; sub(/.*\/(x86_64-linux-gnu-)?/, "", name) }
    index(harmless, " " name " ") || int(NR * wanted / total) > int((NR - 1) * wanted / total)
' "$work/all" >"$work/chosen"

if [[ -z ${RESTITCH_BIN-} ]]; then
    cargo build --quiet --release
    export RESTITCH_BIN=$PWD/target/release/restitch
fi
status=0
touch "$work/results"
RESTITCH_SWEEP=$work/chosen RESTITCH_SWEEP_RESULTS=$work/results cargo test --quiet --test suite -- sweep:: || status=$?

awk -F '\t' '
    $1 == "file" { files++; functions += $3; moved += $4; ran += $5 }
    $1 == "refused" { print "not rewritten: " $2 ": " $3 }
    END {
        printf "%d files rewritten and verified, %d of them run\n", files, ran
        if (functions) printf "%d of %d functions moved (%.2f%%)\n", moved, functions, 100 * moved / functions
    }' "$work/results"
echo "commonest reasons for a skip:"
awk -F '\t' '$1 == "skip" { gsub(/0x[0-9a-f]+/, "ADDRESS", $3); print $3 }' "$work/results" |
    sort | uniq -c | sort -rn | sed -n 1,12p
exit "$status"
