#!/usr/bin/env bash
# Builds real programs for tests and benchmarks, and prints the path of each.
#
#   scripts/corpus.sh NAME[-VARIANT]...
#
# Each program takes one argument, a workload from testdata/corpus: train.EXT or time.EXT.
#
#   sqlite (.sql), lua (.lua), zstd (.jobs)   a PIE from clang -O2 -g with an address map
#   python (.py)                              Debian's GCC-built CPython 3.11 objects, at a fixed address
#   clang (.cpp)                              Debian's clang 22 libraries as one PIE with 57 MB of code
#   rhai (.rhai)                              a script interpreter in Rust, from cargo build --release
#   redis (.awk)                              Debian's source of the server, by clang -O2; redis-run.sh runs it
#
# Variants; python and clang have only the first, and rhai and redis that, pgo and pgo-relocs:
#   relocs, fixed, static, lld, mold   the same objects, linked in another way (cheap)
#   nopic, gcc                         compiled again: with -fno-pic, or by GCC with no map
#   pgo, pgo-relocs                    compiled again as releases are: by a profile of the train workload, with ThinLTO and no map
#   relink                             compiled again by the sections profile $RESTITCH_PROFILE, and linked in its order
#   hardened, previous                 compiled again: with -fstack-protector-strong, or (Lua) the release before
#
# Results are cached in $RESTITCH_CORPUS (default target/corpus) under a hash of whatever went into them.
set -euo pipefail
shopt -s extglob globstar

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

# compile SOURCES PATTERN COMPILER FLAG...: units are named by their paths below SOURCES, which `m` lines quote.
compile() {
    local sources=$1 pattern=$2 objects=$PWD
    shift 2
    cd "$sources"
    compgen -G "$pattern" | xargs dirname | (cd "$objects" && xargs mkdir -p)
    compgen -G "$pattern" | xargs -P "$(nproc)" -I{} "$@" -c {} -o "$objects/{}.o"
}

# copy_layout PROFILE: the profile, and the symbols of its clusters in its order.
copy_layout() {
    cp "$1" profile
    awk '$1 == "@order.1" { for (i = 2; i <= NF; i++) places[$i] = ++placed }
         $1 == "f" { name = $2; cluster = 0; entry++; place[entry] = placed + entry }
         $1 == "@address.1" && $2 in places { place[entry] = places[$2] }
         $1 == "c" { owner[++parts] = entry; part[parts] = $2 == "0" ? name : name ".__part." cluster; cluster++ }
         END { for (i = 1; i <= parts; i++) print place[owner[i]], part[i] }' profile |
        sort -s -n -k1,1 | cut -d' ' -f2 >order
}

# train NAME DRIVER SOURCES PATTERN FLAG...: clang's own profile of the train workload.
train() {
    local name=$1 driver=$2 sources=$3 pattern=$4 cc=(clang-22 -O2 -fprofile-generate)
    shift 4
    (compile "$sources" "$pattern" "${cc[@]}" "$@")
    "${cc[@]}" -I"$sources" "$driver" ./**/*.o -lm -o "$name"
    local -A extension=([sqlite]=sql [lua]=lua [zstd]=jobs)
    LLVM_PROFILE_FILE=raw "./$name" "$root/testdata/corpus/train.${extension[$name]}" >/dev/null
    llvm-profdata-22 merge raw -o profile
}

unknown_variant() { echo "corpus: $1 has no variant '$2': see the top of $0" >&2 && exit 2; }

# from_libraries WANTED NAME VARIANT: links a program from Debian's static libraries.
from_libraries() {
    local name=$2 link=() inputs libraries package version program
    case $3 in
    '') ;;
    relocs) link=('-Wl,--emit-relocs') ;;
    *) unknown_variant "$name" "$3" ;;
    esac
    package=$([[ $name == python ]] && echo libpython3.11-dev || echo libclang-22-dev)
    version=$(dpkg-query -W -f '${Version}' "$package" 2>/dev/null) || true
    [[ $version ]] || { echo "corpus: $name needs the Debian package $package" >&2 && exit 2; }

    if [[ $name == python ]]; then
        libraries=/usr/lib/python3.11/config-3.11-x86_64-linux-gnu
        link=(gcc -no-pie -fno-lto '-Wl,-E' "${link[@]}")
        inputs=("$libraries/python.o" "$libraries/libpython3.11.a" -lexpat -lz -lm)
    else
        local driver=$root/testdata/corpus/clang-main.cpp objects
        objects=$cache/clang-objects-$({ echo "$version" && cat "$driver"; } | key)
        libraries=$(llvm-config-22 --libdir)
        once "$objects" clang++-22 -O2 -std=c++17 -fno-exceptions -I"$(llvm-config-22 --includedir)" \
            -DINSTALLED_CLANG="\"$(llvm-config-22 --bindir)/clang++\"" -c "$driver" -o main.o
        link=(clang++-22 -fuse-ld=lld '-Wl,--gc-sections' "${link[@]}")
        inputs=("$objects/main.o" "$libraries"/libclang[A-Z]*.a "$libraries"/libLLVM*.a -lz -lz3 -lxml2 -l:libzstd.so.1)
    fi
    program=$cache/$1-$(key <<<"$version ${link[*]} ${inputs[0]#"$cache"}")
    once "$program" "${link[@]}" "${inputs[@]}" -o "$name"
    echo "$program/$name"
}

# from_sources WANTED NAME VARIANT: fetches a crate that holds the program's C sources, and compiles them.
from_sources() {
    local name=$2 variant=$3 crate pattern defines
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
    zstd)
        crate=(zstd-sys 2.2.1 zstd/lib) pattern='@(common|compress|decompress)/*.[cS]'
        defines=(-DZSTD_LEGACY_SUPPORT=0)
        ;;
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
    pgo) cc=(clang-22 -O2 -flto=thin) link=(-fuse-ld=lld) ;;
    pgo-relocs) cc=(clang-22 -O2 -flto=thin) link=(-fuse-ld=lld '-Wl,--emit-relocs') ;;
    relink)
        local layout
        layout=$cache/$name-layout-$(key <"${RESTITCH_PROFILE:?names the profile of a relink}")
        once "$layout" copy_layout "$(realpath "$RESTITCH_PROFILE")"
        cc+=(-ffunction-sections "-fbasic-block-sections=list=$layout/profile")
        link=(-fuse-ld=lld "-Wl,--symbol-ordering-file=$layout/order,--no-warn-symbol-ordering")
        ;;
    hardened) cc+=(-fstack-protector-strong) ;;
    previous)
        [[ $name == lua ]] || unknown_variant "$name" "$variant"
        crate=(lua-src 548.1.2 lua-5.4.8)
        ;;
    *) unknown_variant "$name" "$variant" ;;
    esac

    local driver=$root/testdata/corpus/$name-main.c sources objects program
    sources=$cache/$name-source-$(key <<<"${crate[*]}")
    once "$sources" fetch "${crate[@]}"
    if [[ $variant == pgo* ]]; then
        local training
        training=$cache/$name-training-$({ echo "${crate[*]} ${defines[*]}" && clang-22 --version && cat "$driver" "$root"/testdata/corpus/train.@(cpp|jobs|lua|py|sql); } | key)
        once "$training" train "$name" "$driver" "$sources" "$pattern" "${defines[@]}"
        cc+=("-fprofile-use=$training/profile")
    fi
    objects=$cache/$name-objects-$({ echo "${crate[*]} ${cc[*]} ${defines[*]}" && "${cc[0]}" --version; } | key)
    program=$cache/$1-$({ echo "${objects##*/} ${link[*]}" && cat "$driver"; } | key)
    once "$objects" compile "$sources" "$pattern" "${cc[@]}" "${defines[@]}"
    once "$program" "${cc[@]}" "${link[@]}" -I"$sources" "$driver" "$objects"/**/*.o -lm -o "$name"
    echo "$program/$name"
}

# build_rhai FLAG...: leaves `rhai` and `rhai-relocs` here.
build_rhai() {
    cat >Cargo.toml <<TOML
[package]
name = "rhai-main"
edition = "2021"
[[bin]]
name = "rhai"
path = "$root/testdata/corpus/rhai-main.rs"
[dependencies]
rhai = { version = "=1.28.0", default-features = false, features = ["std"] }
[workspace]
TOML
    local -x RUSTFLAGS=$* CARGO_TARGET_DIR=target
    # With a target, build scripts do not get the flags.
    local cargo=(cargo rustc --quiet --release --target x86_64-unknown-linux-gnu) built=target/x86_64-unknown-linux-gnu/release/rhai
    "${cargo[@]}" && cp "$built" rhai
    "${cargo[@]}" -- -Clink-arg=-Wl,--emit-relocs && cp "$built" rhai-relocs
    rm -r target
}

# build_redis FLAG...: leaves `redis` and `redis-relocs` here.
build_redis() {
    PYTHONPATH=$root/scripts python3 -c 'import pathlib, sys
from benchmark import debian
debian.unpack_source(*debian.source_of("redis-server"), pathlib.Path("source"), pathlib.Path(sys.argv[1]))' "$cache/suites/apt"
    local make=(make -s -j"$(nproc)" -C source/src redis-server CC=clang-22 AR=llvm-ar-22 MALLOC=libc USE_SYSTEMD=no "OPTIMIZATION=-O2 $*")
    "${make[@]}" "REDIS_LDFLAGS=-fuse-ld=lld $*" && mv source/src/redis-server redis
    "${make[@]}" "REDIS_LDFLAGS=-fuse-ld=lld $*" "FINAL_LDFLAGS=-fuse-ld=lld -rdynamic -Wl,--emit-relocs $*" && mv source/src/redis-server redis-relocs
    rm -r source
}

# train_project NAME FLAG: the compiler's own profile of the train workload.
train_project() {
    local command=(./rhai "$root/testdata/corpus/train.rhai")
    "build_$1" "$2"
    if [[ $1 == redis ]]; then
        awk -f "$root/testdata/corpus/train.awk" >commands
        command=(sh "$root/testdata/corpus/redis-run.sh" ./redis commands)
    fi
    LLVM_PROFILE_FILE=$PWD/raw "${command[@]}" >/dev/null
    llvm-profdata-22 merge raw -o profile
}

# from_project WANTED NAME VARIANT: builds a program by its own build system.
from_project() {
    local name=$2 flags=() facts training program
    facts=$(declare -f "build_$name" && clang-22 --version && rustc --version && cat "$root"/testdata/corpus/{rhai-main.rs,train.rhai,train.awk})
    case $3 in
    '' | relocs) ;;
    pgo | pgo-relocs)
        training=$cache/$name-training-$(key <<<"$facts")
        if [[ $name == rhai ]]; then
            once "$training" train_project rhai -Cprofile-generate
            flags=("-Cprofile-use=$training/profile")
            local -x CARGO_PROFILE_RELEASE_LTO=thin
        else
            once "$training" train_project redis -fprofile-generate
            flags=("-fprofile-use=$training/profile" -flto=thin)
        fi
        ;;
    *) unknown_variant "$name" "$3" ;;
    esac
    program=$cache/$name-$(key <<<"$facts ${flags[*]}")
    once "$program" "build_$name" "${flags[@]}"
    [[ $3 == *relocs ]] && name+=-relocs
    echo "$program/$name"
}

if (($# == 0)); then
    echo "usage: $0 NAME[-VARIANT]...  (sqlite, lua, zstd, python, clang, rhai, redis; see the top of this script)" >&2
    exit 2
fi
for wanted; do
    name=${wanted%%-*} variant=''
    [[ $wanted == *-* ]] && variant=${wanted#*-}
    case $name in
    sqlite | lua | zstd) from_sources "$wanted" "$name" "$variant" ;;
    python | clang) from_libraries "$wanted" "$name" "$variant" ;;
    rhai | redis) from_project "$wanted" "$name" "$variant" ;;
    *) echo "corpus: unknown program '$name': choose sqlite, lua, zstd, python, clang, rhai or redis" >&2 && exit 2 ;;
    esac
done
