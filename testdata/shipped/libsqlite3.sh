# shellcheck shell=bash disable=SC2154
gcc -O2 "$corpus/sqlite-main.c" -lsqlite3 -o host
./host "$corpus/train.sql"
./host "$corpus/time.sql"
