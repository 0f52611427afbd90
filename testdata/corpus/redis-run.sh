# shellcheck shell=sh
# redis-run.sh SERVER COMMANDS: starts the server, sends it the commands, prints a digest of its data and stops it.
set -e
socket=redis-$$.sock
"$1" --port 0 --unixsocket "$socket" --save '' --logfile /dev/null --enable-debug-command yes &
trap '[ $? = 0 ] || kill $!' EXIT
until [ -S "$socket" ]; do kill -0 $! && sleep 0.02 || exit; done
redis-cli -s "$socket" --pipe <"$2"
redis-cli -s "$socket" debug digest-value total
redis-cli -s "$socket" shutdown nosave
wait $!
