# shellcheck shell=sh
# Starts the server on the cluster in ./data, puts a load on it and stops it.
set -e
pg_ctl -D data -o "-k $PWD -h '' -c fsync=off" -l log -w -s start
trap 'pg_ctl -D data -w -s stop' EXIT
pgbench -h "$PWD" -i -q postgres
pgbench -h "$PWD" -t 3000 postgres
