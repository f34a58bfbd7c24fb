#!/usr/bin/env bash
# Runs rankwise under mpirun, with a rank for each slot of a hostfile whose lines read `HOST slots=RANKS`.
#   launch/hostfile.sh hosts.txt generate MODEL -p "Hello"
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

[[ $# -ge 2 && -f $1 ]] || exit_with_usage "HOSTFILE COMMAND [ARGUMENT ...]"
launch_ranks "--hostfile=$1" "${@:2}"
