#!/usr/bin/env bash
# Runs launch/hostfile.sh on two hosts of two slots each, made of namespaces. On host a, WORK/model is WORK/a, and on
# host b it is WORK/b. Start it under `unshare --map-root-user --net --mount --uts`, which is host a.
#   two_hosts.sh WORK COMMAND [ARGUMENT ...]
set -euo pipefail
PATH=$PATH:/usr/sbin

# mpirun calls this instead of ssh, with a host and a command.
if [[ $1 == 192.0.2.2 ]]; then
  exec ip netns exec b unshare --uts bash -c "hostname b && mount --bind ${WORK@Q}/b ${WORK@Q}/model && ${*:2}"
fi

export WORK=$1
mkdir -p "$WORK/model"
mount -t tmpfs tmpfs /run
mount --bind "$WORK/a" "$WORK/model"
hostname a
ip netns add b
ip link add wire type veth peer name wire netns b
ip -batch - <<<$'address add 192.0.2.1/24 dev wire\nlink set wire up\nlink set lo up'
ip -netns b -batch - <<<$'address add 192.0.2.2/24 dev wire\nlink set wire up\nlink set lo up'

printf '%s slots=2\n' 192.0.2.1 192.0.2.2 >"$WORK/hosts"
agent=$(realpath "$0")
export OMPI_MCA_plm_rsh_agent=$agent PRTE_MCA_plm_ssh_agent=$agent OMPI_MCA_mpi_yield_when_idle=1
exec launch/hostfile.sh "$WORK/hosts" "${@:2}"
