#!/usr/bin/env bash
# Fuzzes with libFuzzer. The corpus is kept in target/fuzz/corpus, and what fails in
# target/fuzz/findings. The harness is tests/fuzz.
#
#   scripts/fuzz.sh build
#   scripts/fuzz.sh TARGET SECONDS      profile, address-map, lsda, counts, samples or binary
#   scripts/fuzz.sh TARGET FILE         runs one input
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
[[ ! -f ${2-} ]] || set -- "$1" "$(realpath "$2")"
mkdir -p "$target"/fuzz/{findings,corpus/{profile,address-map,lsda,counts,samples,binary}}
cd "$target/fuzz"

build_fuzzer() {
    # Only our crate reports coverage, so the dependencies of an ordinary build serve.
    cargo rustc --manifest-path "$root/Cargo.toml" --target-dir "$target" --locked --lib \
        --crate-type staticlib --config profile.dev.package.restitch.opt-level=1 -- \
        --cfg fuzzing -Cdebug-assertions=off -Coverflow-checks=on -Cpasses=sancov-module \
        -Cllvm-args=-sanitizer-coverage-{level=3,inline-8bit-counters,pc-table,trace-compares}
    clang++-22 -fsanitize=fuzzer -fuse-ld=lld "$target/debug/librestitch.a" -o fuzzer
}

# binary_seed FILE COMMAND...: a byte of padding in the header tells the harness what to run.
binary_seed() {
    for command in "${@:2}"; do
        cp "$1" "corpus/binary/$1.$command"
        printf %b "\\0$command" | dd of="corpus/binary/$1.$command" bs=1 seek=15 conv=notrunc status=none
    done
}

make_seeds() {
    local restitch=${RESTITCH_BIN:-$target/debug/restitch} programs=$root/testdata/programs
    [[ -n ${RESTITCH_BIN-} ]] || cargo build --manifest-path "$root/Cargo.toml" --target-dir "$target" --locked
    local small=(-O2 -w "-Wl,-z,noseparate-code,--build-id") map=-fbasic-block-address-map
    local subject=("${small[@]}" -std=gnu++14 "$programs/exception_specifications.cpp")

    clang++-22 "${subject[@]}" $map -Wl,--emit-relocs -o relocatable
    clang++-22 "${subject[@]}" $map -o subject
    "$restitch" instrument -q subject -o counting
    RESTITCH_COUNTS=$PWD/subject.counts ./counting >/dev/null
    "$restitch" profile -q --inline subject subject.counts -o corpus/profile/measured
    sed 's/^@build-id.*/@build-id.1 00/' corpus/profile/measured >corpus/profile/stale
    printf '!main\n!!0 2\n!!1\n' >corpus/profile/version-0
    cp "$root/testdata/profiles/every-line.profile" corpus/profile

    cp subject.counts corpus/counts/whole
    dd if=subject.counts of=corpus/counts/lane bs=1024 skip=4 count=1 status=none
    objcopy --dump-section .gcc_except_table=corpus/lsda/clang \
        --dump-section .llvm_bb_addr_map=corpus/address-map/plain subject /dev/null
    clang++-22 "${subject[@]}" $map -mllvm -pgo-analysis-map=all -o analysed
    clang++-16 "${subject[@]}" -fbasic-block-sections=labels -o older
    for file in analysed older; do
        objcopy --dump-section ".llvm_bb_addr_map=corpus/address-map/$file" $file /dev/null
    done

    "$(llvm-config-22 --bindir)/llvm-bolt" relocatable -instrument -o bolted \
        --instrumentation-file="$PWD/corpus/samples/branches.fdata" >/dev/null
    ./bolted >/dev/null || true
    printf 'no_lbr cpu-clock:\n1 main 0 10\n1 main 14 3\n' >corpus/samples/plain.fdata
    perf record -qN -e cpu-clock:u -F 20000 -o corpus/samples/perf.data ./subject >/dev/null

    gcc "${small[@]}" -g -no-pie -fno-pic "$programs/switches.c" -o tables
    gcc "${small[@]}" -gdwarf-4 -gz "$root/testdata/debug/ledger.c" -o compressed
    clang-22 "${small[@]}" -g -gpubnames -gdwarf-aranges $map -fuse-ld=lld -Wl,--gdb-index \
        "$root/testdata/debug/ledger.c" -o indexed
    g++ "${small[@]}" -s -shared -fPIC -Wl,-z,pack-relative-relocs "$programs/exceptions.cpp" -o library
    clang-22 "${small[@]}" "$programs/computed_goto.c" -o labels
    cp "$root/testdata/sample/sample" sample
    "$restitch" rewrite -q subject --profile corpus/profile/measured -o rewritten
    for file in subject tables library labels; do binary_seed $file 0 1 2; done
    for file in compressed indexed sample; do binary_seed $file 0; done
    binary_seed rewritten 0 2 3

    objcopy --only-keep-debug indexed companion
    objcopy --strip-debug indexed stripped
    binary_seed companion 4
    clang-22 -O2 -g -gsplit-dwarf -c "$root/testdata/debug/ledger.c"
    clang-22 "${small[@]}" ledger.o -o split
    "$(llvm-config-22 --bindir)/llvm-dwp" -e split -o package
    binary_seed package 5
}

if [[ ${1:?give build, or a target} == build ]]; then
    build_fuzzer
    [[ -e package ]] || make_seeds
    exit
fi

TMPDIR=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR FUZZ_TARGET=$1
# With these caps in KiB, a huge allocation or output ends the run and is kept.
ulimit -v 4000000 -f 300000
if [[ -f ${2:?give seconds, or a file} ]]; then
    ./fuzzer -timeout=10 "$2"
else
    ./fuzzer -timeout=10 -max_total_time="$2" -max_len=65536 -len_control=0 -print_final_stats=1 \
        -artifact_prefix="findings/$1-" "corpus/$1"
fi
! grep -r '' findings --include='*.txt'
