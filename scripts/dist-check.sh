#!/usr/bin/env bash
# Installs each package of scripts/dist.sh in a fresh Debian root and runs `optimize` there, and runs the
# archive's binary in a root with no C library. Needs root and debootstrap.
#
#   scripts/dist-check.sh [FOLDER]     (default: target/dist)
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
packages=$(realpath -e "${1:-${CARGO_TARGET_DIR:-$root/target}/dist}")
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT

# The mounts end with the command.
inside() {
    local top=$1
    shift
    mkdir -p "$top"/{proc,dev,tmp}
    [[ -e $top/dev/null ]] || mknod -m 666 "$top/dev/null" c 1 3
    env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin unshare --mount --pid --fork --root="$top" --mount-proc "$@"
}

optimises() {
    local what=$1 top=$2 restitch=$3
    cp "$root/testdata/sample/sample" "$top/app"
    rm -f "$top/app.fast"
    inside "$top" "$restitch" optimize --quiet /app -o /app.fast -- {} >"$work/expected"
    inside "$top" /app.fast | cmp - "$work/expected"
    ls "$top${restitch%/bin/*}/share/man/man1/restitch.1.gz" >/dev/null
    echo "ok: $what"
}

ls "$packages"/*.{tar.gz,whl,deb} >/dev/null
bare=$work/bare
mkdir "$bare"
tar -xzf "$packages"/*.tar.gz --strip-components=1 -C "$bare"
optimises "the binary, with no C library" "$bare" /bin/restitch

debian=$work/debian
# shellcheck disable=SC2016 # apt expands it.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
debootstrap --variant=minbase --include=python3-venv bookworm "$debian" "$mirror" >"$work/log" ||
    { tail "$work/log" >&2 && exit 1; }
cp "$packages"/*.{tar.gz,whl,deb} "$debian/tmp"

inside "$debian" sh -c 'tar -xzf /tmp/*.tar.gz --strip-components=1 -C /opt'
optimises "the archive" "$debian" /opt/bin/restitch
inside "$debian" sh -c 'python3 -m venv /venv && /venv/bin/pip install --quiet --no-index --find-links /tmp restitch-bin'
optimises "the wheel" "$debian" /venv/bin/restitch
inside "$debian" sh -c 'dpkg --install /tmp/*.deb >/dev/null'
optimises "the Debian package" "$debian" /usr/bin/restitch
