#!/usr/bin/env bash
# Times updating debug information: SQLite beside llvm-bolt, then ever larger programs.
#
#   scripts/bench-debug.sh [ROUNDS [COPIES...]]      5 rounds, and 5 10 20 40 copies, by default
#
# Both tools reverse the blocks of every function. A large program is SQLite linked in many times, with each
# copy's symbols made local; its functions named sqlite3* move, or only main. Figures are medians.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

rounds=${1:-5}
sizes=("${@:2}")
((${#sizes[@]})) || sizes=(5 10 20 40)
# shellcheck source=scripts/bench-common.sh
source scripts/bench-common.sh

verify_errors() { "$llvm/llvm-dwarfdump" --verify "$1" 2>&1 | grep -c '^error:' || true; }

dwarf_megabytes() { size -A "$1" | awk '/^\.debug_/ { sum += $2 } END { print sum / 1e6 }'; }

sqlite=$(scripts/corpus.sh sqlite-relocs)
reversing_profile "$sqlite" >"$work/profile"

for ((round = 0; round < rounds; round++)); do
    measure restitch "$RESTITCH_BIN" rewrite --no-verify "$sqlite" --profile "$work/profile" -o "$work/restitch"
    measure llvm-bolt "$llvm/llvm-bolt" "$sqlite" -lite=0 -reorder-blocks=reverse -update-debug-sections -o "$work/llvm-bolt"
done
printf '%-10s %8s %8s %9s %9s %14s\n' '' 'wall s' 'CPU s' 'peak MiB' 'DWARF MB' 'verify errors'
for name in restitch llvm-bolt; do
    "$work/$name" testdata/corpus/train.sql | cmp - <("$sqlite" testdata/corpus/train.sql)
    printf '%-10s %8.3f %8.2f %9.1f %9.1f %14d\n' "$name" "$(median "$name" 1)" "$(median "$name" 2)" \
        "$(median "$name" 3)" "$(dwarf_megabytes "$work/$name")" "$(verify_errors "$work/$name")"
done | tee "$work/table"
awk 'NR == 1 { wall = $2 } NR == 2 { printf "restitch is %.1f times as fast\n", $2 / wall }' "$work/table"
echo "the input has $(verify_errors "$sqlite") verify errors"

# A profile's entry applies to every static function of its name, and so to every copy.
objects=("$(dirname "$(dirname "$sqlite")")"/sqlite-objects-*/sqlite3.c.o)
for object in "${objects[@]}"; do
    [[ $("$llvm/llvm-readelf" -S "$object") == *llvm_bb_addr_map* ]] && break
done
"$llvm/llvm-objcopy" --wildcard --localize-symbol='*' "$object" "$work/copy.o"
echo 'int main(void) { return 0; }' | clang-22 -O2 -g -fbasic-block-address-map -xc -c - -o "$work/main.o"
awk '$1 == "f" { skip = $2 !~ /^sqlite3/ } !skip' "$work/profile" >"$work/all"
printf 'v1\nf main\nc 0\n' >"$work/one"

printf '\n%6s %9s %8s %8s %9s %10s %16s\n' copies 'DWARF MB' 'wall s' 'CPU s' 'peak MiB' 'CPU ms/MB' 'only main: wall s'
for copies in "${sizes[@]}"; do
    mapfile -t inputs < <(for ((copy = 0; copy < copies; copy++)); do echo "$work/copy.o"; done)
    clang-22 -fuse-ld=lld "$work/main.o" "${inputs[@]}" -lm -o "$work/large"
    for ((round = 0; round < rounds; round++)); do
        for profile in all one; do
            measure "$profile-$copies" "$RESTITCH_BIN" rewrite --no-verify "$work/large" --profile "$work/$profile" -o "$work/out"
        done
    done
    megabytes=$(dwarf_megabytes "$work/large") cpu=$(median "all-$copies" 2)
    printf '%6d %9.1f %8.2f %8.2f %9.0f %10.1f %16.2f\n' "$copies" "$megabytes" "$(median "all-$copies" 1)" "$cpu" \
        "$(median "all-$copies" 3)" "$(awk "BEGIN { print 1000 * $cpu / $megabytes }")" "$(median "one-$copies" 1)"
done
