# shellcheck shell=bash disable=SC2154
# Redis's tests of its data types, scripts and transactions. Debian's server is a link to redis-check-rdb.
cp -a "$source/tests" tests
mkdir src
ln -s "$root"/usr/bin/redis-* src
ln -s redis-check-rdb src/redis-server
units=(type/string type/hash type/incr keyspace)
[[ $part == training ]] || units+=(type/{list,set,zset,stream} bitops bitfield dump multi pubsub scan scripting sort)
options=()
for unit in "${units[@]}"; do
    options+=(--single "unit/$unit")
done
TERM=dumb tclsh tests/test_helper.tcl --clients 1 --durable --dont-clean --tags -slow "${options[@]}" >output || true
cat output >&2
grep -aq '^Execution time of different units' output &&
    sed -En 's/ \([0-9]+ ms\)$//; s/^\[(ok|err|exception)\]: /\1 /p' output
