# shellcheck shell=bash disable=SC2154
# PostgreSQL's regression tests, on a temporary server that listens on a Unix socket.
cp -a "$source/src/test/regress" regress
cd regress || exit
home=$root/usr/lib/postgresql/15
cp "$home"/lib/{autoinc,refint}.so .
gcc -w -shared -fPIC -D_GNU_SOURCE -fwrapv -I"$root/usr/include/postgresql/15/server" regress.c -o regress.so
tests=(--schedule=parallel_schedule)
[[ $part == all ]] || tests=(test_setup boolean int4 text numeric create_index select join aggregates)
as_user=()
if ((EUID == 0)); then
    chown -R nobody .
    as_user=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
fi
echo "jit = off" >settings
"${as_user[@]}" "$home/lib/pgxs/src/test/regress/pg_regress" --bindir="$home/bin" --dlpath=. --temp-instance=instance \
    --temp-config=settings --no-locale --encoding=UTF8 --max-connections=2 "${tests[@]}" >output || true
cat output >&2
sed -En 's/^(test)? +(\S+) +\.\.\. (ok|FAILED|failed).*/\3 \2/p' output | grep .
