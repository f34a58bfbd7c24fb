# shellcheck shell=bash
# Sourced by local.sh and hostfile.sh.
set -euo pipefail

exit_with_usage() {
  echo "usage: $0 $*" >&2
  exit 2
}

# launch_ranks OPTION ARGUMENT... executes `rankwise launch OPTION`, whose ranks run rankwise with the arguments.
launch_ranks() {
  local built program launcher
  built=$(dirname "${BASH_SOURCE[0]}")/../build/rankwise
  if ! program=$(type -P "${RANKWISE:-$built}"); then
    echo "$0: cannot find rankwise; build it with scripts/build.sh, or set RANKWISE to its path" >&2
    exit 1
  fi
  # RANKWISE may name a wrapper, which only the ranks should run.
  if [[ ${program##*/} != rankwise && -x $built ]]; then launcher=$built; else launcher=$program; fi
  exec "$launcher" launch "$1" -- "$(realpath "$program")" "${@:2}"
}
