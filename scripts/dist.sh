#!/usr/bin/env bash
# Makes the packages of a release, each with the static binary, the manual page and completions.
#
#   scripts/dist.sh [--binary FILE] [--out FOLDER] [tar] [wheel] [deb]
#
# By default it builds the binary and writes all three to target/dist. --binary packs FILE as it is.
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")

binary='' out=$target/dist kinds=()
while (($#)); do
    case $1 in
    --binary) binary=$(realpath -e "${2:?--binary needs a file}") && shift ;;
    --out) out=$(realpath -m "${2:?--out needs a folder}") && shift ;;
    tar | wheel | deb) kinds+=("$1") ;;
    *) echo "usage: $0 [--binary FILE] [--out FOLDER] [tar] [wheel] [deb]" >&2 && exit 2 ;;
    esac
    shift
done
((${#kinds[@]})) || kinds=(tar wheel deb)

umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$root" log -1 --format=%ct 2>/dev/null || date +%s)}

build() {
    # Naming the target keeps the flag from procedural macros, which cannot be static.
    local triple=x86_64-unknown-linux-gnu
    RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --target "$triple" \
        --manifest-path "$root/Cargo.toml" --target-dir "$target"
    strip "$target/$triple/release/restitch" -o "$work/plain"
}

# Its own code is the one large program that every builder has.
optimise_if_faster() {
    cp "$work/plain" "$work/subject"
    cat >"$work/workload" <<'SCRIPT'
cd "$(dirname "$0")" && exec "$1" optimize --quiet subject -o scratch -- {} dump subject >/dev/null
SCRIPT
    "$work/plain" optimize "$work/plain" -o "$work/fast" -- sh "$work/workload" {} >&2
    "$work/plain" bench "$work/plain" "$work/fast" -- sh "$work/workload" {} | tee "$work/verdict" >&2
    if grep -q '^B is faster' "$work/verdict"; then binary=$work/fast; else binary=$work/plain; fi
}

# A prefix, as in /usr/local.
stage() {
    local share=$prefix/share
    install -D "$binary" "$prefix/bin/restitch"
    mkdir -p "$share"/{man/man1,bash-completion/completions,zsh/site-functions,fish/vendor_completions.d,doc/restitch}
    "$binary" man | gzip -9n >"$share/man/man1/restitch.1.gz"
    "$binary" completions bash >"$share/bash-completion/completions/restitch"
    "$binary" completions zsh >"$share/zsh/site-functions/_restitch"
    "$binary" completions fish >"$share/fish/vendor_completions.d/restitch.fish"
    cp -r "$root/README.md" "$root/docs" "$share/doc/restitch"
    cp "$root/LICENSE" "$share/doc/restitch/copyright"
    notices | gzip -9n >"$share/doc/restitch/third-party-licences.gz"
}

# Those of all that the static binary holds: the C library, and the crates.
notices() {
    local folder
    cat /usr/share/doc/libc6/copyright /usr/share/common-licenses/LGPL-2.1
    cargo metadata --locked --format-version 1 --filter-platform x86_64-unknown-linux-gnu --manifest-path "$root/Cargo.toml" |
        grep -oP '"manifest_path":"\K[^"]*(?=/Cargo.toml)' | while read -r folder; do
        [[ $folder != "$root" ]] || continue
        printf '\n==== %s\n' "${folder##*/}"
        find "$folder" -maxdepth 1 -type f \( -iname 'licen[sc]e*' -o -iname 'copying*' \) -print0 | sort -z | xargs -0r cat
    done
}

pack_tar() {
    tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" \
        -czf "$out/$name.tar.gz" "$name"
}

pack_wheel() {
    local tools=$target/wheel-tools
    [[ -x $tools/bin/pip ]] || python3 -m venv "$tools"
    "$tools/bin/pip" install --quiet --disable-pip-version-check hatchling==1.27.0 wheel==0.45.1
    cp -r "$prefix" "$work/wheel"
    cp "$root/packaging/pyproject.toml" "$work/wheel"
    (cd "$work/wheel" && RESTITCH_VERSION=$version "$tools/bin/hatchling" build --target wheel >/dev/null)
    # A static binary needs nothing of either C library.
    "$tools/bin/wheel" tags --remove --python-tag py3 \
        --platform-tag manylinux1_x86_64.manylinux_2_5_x86_64.musllinux_1_1_x86_64 "$work"/wheel/dist/*.whl >/dev/null
    mv "$work"/wheel/dist/*.whl "$out"
}

pack_deb() {
    mkdir -p "$work/deb/DEBIAN"
    cp -r "$prefix" "$work/deb/usr"
    mv "$work"/deb/usr/share/zsh/{site-functions,vendor-completions}
    cat >"$work/deb/DEBIAN/control" <<CONTROL
Package: restitch
Version: ${version/-/\~}
Architecture: amd64
Maintainer: The restitch authors
Installed-Size: $(du -sk --apparent-size "$prefix" | cut -f1)
Section: devel
Priority: optional
Description: post-link optimiser for x86-64 ELF
 Lays out the code of a linked program or shared library anew for a workload,
 with no relink, and verifies the result.
CONTROL
    # Older releases of dpkg read no zstd.
    dpkg-deb --root-owner-group -Zxz --build "$work/deb" "$out/restitch_${version}_amd64.deb" >/dev/null
}

if [[ -z $binary ]]; then
    build
    optimise_if_faster
fi
version=$("$binary" --version | cut -d' ' -f2)
name=restitch-$version-x86_64-linux
prefix=$work/$name
stage
mkdir -p "$out"
rm -f "$out"/restitch-*-x86_64-linux.tar.gz "$out"/restitch_bin-*.whl "$out"/restitch_*_amd64.deb
for kind in "${kinds[@]}"; do "pack_$kind"; done
(cd "$out" && sha256sum restitch[-_]* | tee SHA256SUMS)
