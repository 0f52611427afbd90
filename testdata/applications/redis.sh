# shellcheck shell=sh
# Starts the server that it is given, puts a load on it and stops it.
set -e
socket=$PWD/redis.sock
"$1" --port 0 --unixsocket "$socket" --save '' --logfile /dev/null &
until redis-cli -s "$socket" ping >/dev/null 2>&1; do kill -0 $! && sleep 0.01 || exit; done
redis-benchmark -s "$socket" -t set,get,incr,lpush,sadd,hset,zadd -P 16 -q >/dev/null
redis-cli -s "$socket" shutdown nosave
wait $!
