#!/usr/bin/env bash
# Times rewriting all of SQLite with restitch and with llvm-bolt, side by side.
#
#   scripts/bench-rewrite.sh [ROUNDS]      9 by default; needs the Debian packages bolt-22 and time
#
# Both get the same file, linked with --emit-relocs because BOLT needs that. Both reverse the blocks of every
# function, so neither spends time on choosing a layout, and neither updates debug information. Runs
# alternate, with each tool's default thread count, and the figures are medians.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

rounds=${1:-9}
# shellcheck source=scripts/bench-common.sh
source scripts/bench-common.sh

input=$work/sqlite
"$llvm/llvm-strip" --strip-debug "$(scripts/corpus.sh sqlite-relocs)" -o "$input"
reversing_profile "$input" >"$work/profile"

for ((round = 0; round < rounds; round++)); do
    measure restitch "$RESTITCH_BIN" rewrite --no-verify "$input" --profile "$work/profile" -o "$work/restitch"
    measure llvm-bolt "$llvm/llvm-bolt" "$input" -lite=0 -reorder-blocks=reverse -o "$work/llvm-bolt"
done

# A fast rewrite counts only if its output works.
workload=testdata/corpus/train.sql
for name in restitch llvm-bolt; do
    "$work/$name" "$workload" | cmp - <("$input" "$workload")
done

cat "$work/restitch.log"
printf '\n%-10s %8s %8s %9s\n' '' 'wall s' 'CPU s' 'peak MiB'
for name in restitch llvm-bolt; do
    printf '%-10s %8.3f %8.2f %9.1f\n' "$name" "$(median "$name" 1)" "$(median "$name" 2)" "$(median "$name" 3)"
done | tee "$work/table"
awk 'NR == 1 { wall = $2; memory = $4 }
     NR == 2 { printf "restitch is %.1f times as fast, in %.0f%% of the memory\n", $2 / wall, 100 * memory / $4 }' "$work/table"
