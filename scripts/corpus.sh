#!/usr/bin/env bash
# Builds real programs for tests and benchmarks, and prints the path of each.
#
#   scripts/corpus.sh NAME[-VARIANT]...
#
# NAME is sqlite or lua. Each program takes one argument, a workload from testdata/corpus:
# train.sql or time.sql, train.lua or time.lua.
#
# Without a variant it is a PIE from clang -O2 -g with an address map. Variants:
#   relocs, fixed, static, lld, mold   the same objects, linked in another way (cheap)
#   nopic, gcc                         compiled again: with -fno-pic, or by GCC with no map
#
# Results are cached in $RESTITCH_CORPUS (default target/corpus) under a hash of whatever went into them.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
mkdir -p "${RESTITCH_CORPUS:=$root/target/corpus}"
cache=$(cd "$RESTITCH_CORPUS" && pwd)

key() { sha256sum | cut -c1-12; }

# once DIR COMMAND...: runs COMMAND in an empty folder, which becomes DIR only if it succeeds.
once() {
    local dir=$1
    shift
    [[ -d $dir ]] && return
    (
        flock 9
        [[ -d $dir ]] && exit
        echo "corpus: making ${dir##*/}" >&2
        rm -rf "$dir.partial"
        mkdir "$dir.partial"
        cd "$dir.partial"
        "$@" >&2
        mv "$dir.partial" "$dir"
    ) 9>"$dir.lock"
}

# fetch CRATE VERSION FOLDER: copies a folder of a crate here.
fetch() {
    local package
    package=$(mktemp -d)
    cat >"$package/Cargo.toml" <<TOML
[package]
name = "fetch"
edition = "2021"
[lib]
path = "none.rs"
[dependencies]
$1 = { version = "=$2", default-features = false }
[workspace]
TOML
    cargo vendor --quiet --respect-source-config --manifest-path "$package/Cargo.toml" "$package/vendor"
    cp -r "$package/vendor/$1/$3/." .
    rm -rf "$package"
}

# compile SOURCES PATTERN COMPILER FLAG...: units are named by their bare file names, which `m` lines quote.
compile() {
    local sources=$1 pattern=$2 objects=$PWD
    shift 2
    cd "$sources"
    compgen -G "$pattern" | xargs -P "$(nproc)" -I{} "$@" -c {} -o "$objects/{}.o"
}

build() {
    local name=${1%%-*} variant='' crate pattern defines
    [[ $1 == *-* ]] && variant=${1#*-}
    case $name in
    sqlite)
        crate=(libsqlite3-sys 0.41.0 sqlite3) pattern=sqlite3.c
        defines=(-DSQLITE_THREADSAFE=0 -DSQLITE_OMIT_LOAD_EXTENSION)
        ;;
    lua)
        # A fixed hash seed and pivot make every run execute the same instructions.
        crate=(lua-src 551.1.1 lua-5.4.9) pattern='*.c'
        defines=(-DLUA_USE_POSIX '-Dluai_makeseed(L)=1' '-Dl_randomizePivot()=1')
        ;;
    *) echo "corpus: unknown program '$name': choose sqlite or lua" >&2 && exit 2 ;;
    esac

    local cc=(clang-22 -O2 -g -fbasic-block-address-map) link=()
    case $variant in
    '') ;;
    relocs) link=('-Wl,--emit-relocs') ;;
    fixed) link=(-no-pie) ;;
    static) link=(-static) ;;
    lld) link=(-fuse-ld=lld) ;;
    mold) link=(-fuse-ld=mold) ;;
    nopic) cc+=(-fno-pic) link=(-no-pie) ;;
    gcc) cc=(gcc -O2 -g) ;;
    *) echo "corpus: unknown variant '$variant': see the top of $0" >&2 && exit 2 ;;
    esac

    local driver=$root/testdata/corpus/$name-main.c sources objects program
    sources=$cache/$name-source-$(key <<<"${crate[*]}")
    objects=$cache/$name-objects-$({ echo "${crate[*]} ${cc[*]} ${defines[*]}" && "${cc[0]}" --version; } | key)
    program=$cache/$1-$({ echo "${objects##*/} ${link[*]}" && cat "$driver"; } | key)
    once "$sources" fetch "${crate[@]}"
    once "$objects" compile "$sources" "$pattern" "${cc[@]}" "${defines[@]}"
    once "$program" "${cc[@]}" "${link[@]}" -I"$sources" "$driver" "$objects"/*.o -lm -o "$name"
    echo "$program/$name"
}

if (($# == 0)); then
    echo "usage: $0 NAME[-VARIANT]...  (sqlite, lua; see the top of this script)" >&2
    exit 2
fi
for wanted; do
    build "$wanted"
done
