#!/usr/bin/env bash
# Runs rankwise on this host, with any number of ranks.
#   launch/local.sh 4 generate MODEL -p "Hello"
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

[[ $# -ge 2 && $1 =~ ^[1-9][0-9]*$ ]] || exit_with_usage "RANKS COMMAND [ARGUMENT ...]"
launch_ranks "--ranks=$1" "${@:2}"
