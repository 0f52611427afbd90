#!/usr/bin/env bash
# A differential campaign: Csmith programs x compilers x optimisation levels x link modes x random profiles.
#
#   scripts/csmith-campaign.sh [CASES [SEED]]      2,000 cases by default
#
# A case is one rewrite: it must pass `restitch verify`, and print what its input prints, also when
# poisoned. Each test is one program and eight cases. The files of a failure are kept.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export RESTITCH_CSMITH_CASES=${1:-2000} RESTITCH_SEED=${2:-campaign}
if [[ -z ${RESTITCH_BIN-} ]]; then
    cargo build --quiet --release
    export RESTITCH_BIN=$PWD/target/release/restitch
fi
cargo test --quiet --test suite -- csmith::
echo "$RESTITCH_CSMITH_CASES cases with seed '$RESTITCH_SEED': no difference"
