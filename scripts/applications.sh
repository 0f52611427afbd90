#!/usr/bin/env bash
# Optimises whole applications, as their packages ship them, with one command each, and times them.
#
#   scripts/applications.sh [SUBJECT...]
#
#   redis, postgres, clang   copies of Debian's redis-server, postgresql-15 and clang-22
#   numpy                    the wheel from PyPI
#   control                  how often `bench` tells a file from its copy, and finds a planted 5%
#   tune                     --tune against the default on the corpus, timed on another workload
#
# $BUDGET is the seconds for each timing (default 60), and $TUNE those for tuning (default 120).
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${RESTITCH_BIN-} ]]; then
    cargo build --quiet --release --manifest-path "$root/Cargo.toml"
    RESTITCH_BIN=$root/target/release/restitch
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
# PostgreSQL's user must be able to run it.
install "$RESTITCH_BIN" "$work/restitch"
PATH=$work:$PATH
budget=(--budget "${BUDGET:-60}")
workloads=$root/testdata/corpus

redis() {
    cp "$root/testdata/applications/redis.sh" .
    restitch optimize "$(command -v redis-server)" --out-dir fast --measure "${budget[@]}" -- sh redis.sh {}
}

postgres() {
    local prefix=usr/lib/postgresql/15 as_user=()
    cp "$root/testdata/applications/postgres.sh" .
    tar -C / -c $prefix usr/share/postgresql/15 | tar -x
    if ((EUID == 0)); then
        chown -R nobody: .
        as_user=(setpriv --reuid nobody --regid nogroup --clear-groups)
    fi
    PATH=$PWD/$prefix/bin:$PATH
    "${as_user[@]}" initdb -D data -A trust >/dev/null
    "${as_user[@]}" restitch optimize $prefix --in-place --measure "${budget[@]}" -- sh postgres.sh
}

numpy() {
    python3 -m venv venv
    venv/bin/pip install --quiet --only-binary :all: 'numpy==2.2.*'
    restitch optimize venv/lib/python3*/site-packages/numpy --in-place --measure "${budget[@]}" \
        -- env OPENBLAS_NUM_THREADS=1 venv/bin/python "$root/testdata/applications/arrays.py"
}

clang() {
    local prefix=/usr/lib/llvm-22 compile=(-O2 -S -o - -resource-dir "$(clang-22 -print-resource-dir)")
    restitch optimize $prefix/bin/clang $prefix/lib/lib{LLVM,clang-cpp}.so.22.1 --out-dir fast \
        -- {} "${compile[@]}" -o /dev/null "$workloads/train.cpp"
    install -D -t plain/bin $prefix/bin/clang
    install -D -t plain/lib $prefix/lib/lib{LLVM,clang-cpp}.so.22.1
    restitch bench plain fast "${budget[@]}" -- {}/bin/clang "${compile[@]}" "$workloads/time.cpp"
}

control() {
    local name
    cc -O2 -DROUNDS=100 "$root/testdata/applications/spin.c" -o plain
    cc -O2 -DROUNDS=105 "$root/testdata/applications/spin.c" -o planted
    cp plain copy
    for name in copy planted; do
        for _ in {1..10}; do
            restitch bench plain $name "${budget[@]}" --json -- {} | grep -o '"verdict":"[a-z_]*"'
        done | sort | uniq -c | sed "s/^/$name /"
    done
}

tune() {
    local pair program
    for pair in ${PROGRAMS:-sqlite.sql lua.lua zstd.jobs python.py clang.cpp}; do
        echo "-- ${pair%.*}"
        program=$("$root/scripts/corpus.sh" "${pair%.*}")
        restitch optimize "$program" -o default -q -- {} "$workloads/train.${pair#*.}" >/dev/null
        restitch optimize "$program" -o tuned --tune "${TUNE:-120}" -- {} "$workloads/train.${pair#*.}" |
            grep -a '^raced\|^not raced'
        restitch bench default tuned "${budget[@]}" -- {} "$workloads/time.${pair#*.}"
    done
}

(($#)) || set -- redis postgres numpy clang control tune
for subject; do
    [[ $(type -t "$subject") == function ]] || { echo "unknown subject $subject" >&2 && exit 2; }
    echo "== $subject"
    mkdir "$work/$subject.d"
    (cd "$work/$subject.d" && "$subject")
done
