# shellcheck shell=bash disable=SC2154
# What the scripts that time a rewrite beside llvm-bolt share. They set $rounds first.

llvm=$(llvm-config-22 --bindir)
for tool in "$llvm/llvm-bolt" /usr/bin/time; do
    [[ -x $tool ]] || { echo "$tool is missing: install bolt-22 and time" >&2 && exit 2; }
done
if [[ -z ${RESTITCH_BIN-} ]]; then
    cargo build --quiet --release
    RESTITCH_BIN=$PWD/target/release/restitch
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# measure NAME COMMAND...: appends the wall seconds, processor seconds and peak MiB to NAME.runs.
measure() {
    local name=$1 start
    shift
    # Deleting the last round's output, which is the command's last word, is no part of the job.
    rm -f "${@: -1}"
    start=$EPOCHREALTIME
    /usr/bin/time -f '%U %S %M' -o "$work/usage" "$@" >"$work/$name.log" 2>&1 || { cat "$work/$name.log" >&2 && exit 1; }
    awk -v start="$start" -v end="$EPOCHREALTIME" '{ print end - start, $1 + $2, $3 / 1024 }' "$work/usage" >>"$work/$name.runs"
}

median() { cut -d ' ' -f "$2" "$work/$1.runs" | sort -g | sed -n "$(((rounds + 1) / 2))p"; }

# reversing_profile FILE: prints a profile that reverses the blocks of every function in its address map.
reversing_profile() {
    "$llvm/llvm-readobj" --bb-addr-map "$1" | awk '
        function flush() { if (name && !seen[name]++) print "f " name "\nc 0" ids; ids = "" }
        BEGIN { print "v1" }
        $1 == "Name:" { flush(); name = $2 }
        $1 == "ID:" && $2 != 0 { ids = " " $2 ids }
        END { flush() }'
}
