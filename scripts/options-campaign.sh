#!/usr/bin/env bash
# A differential campaign over the options that compilers and linkers list, alone and in pairs.
#
#   scripts/options-campaign.sh [BUILDS [SEED]]      10,000 builds by default
#   scripts/options-campaign.sh --case NUMBER [SEED] one case of it again
#
# RESTITCH_CAMPAIGN_PROGRAMS="reading_code code_bounds" draws only those of the test programs.
#
# A build is a distinct file that runs. Its optimised, instrumented, shuffled and poisoned copies
# must print what it prints. The files of a case with a difference are kept.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ ${1-} == --case ]]; then
    shift
    export RESTITCH_CAMPAIGN_CASE=$1
else
    export RESTITCH_CAMPAIGN_BUILDS=${1:-10000}
fi
export RESTITCH_SEED=${2:-campaign}
if [[ -z ${RESTITCH_BIN-} ]]; then
    cargo build --quiet --release
    export RESTITCH_BIN=$PWD/target/release/restitch
fi
ulimit -c 0
cargo test --quiet --test suite -- campaign::
