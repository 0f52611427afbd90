# shellcheck shell=bash disable=SC2154
clang++-22 -O2 -g -S -o - "$corpus/train.cpp"
clang++-22 -O0 -g -c -o - "$corpus/time.cpp" | sha256sum
clang++-22 -O3 -c -o - "$corpus/time.cpp" | sha256sum
