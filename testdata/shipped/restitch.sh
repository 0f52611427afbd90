# shellcheck shell=bash disable=SC2154
# Takes Lua through every step.
"$file" instrument "$lua" -o instrumented -q
# Lua seeds its hashes anew in each run, so all runs share the counts of the first.
[[ -e ../counts ]] || RESTITCH_COUNTS=../counts ./instrumented "$corpus/train.lua" >/dev/null
"$file" profile "$lua" ../counts -o profile -q
"$file" rewrite "$lua" --profile profile -o output --json
"$file" verify "$lua" output --json
"$file" dump output --function luaV_execute
"$file" dump /usr/bin/python3.11 --json | sha256sum
"$file" rewrite "$lua" --profile "$corpus/train.lua" -o nothing 2>&1 || echo "exit status $?"
sha256sum instrumented output
