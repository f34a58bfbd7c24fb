#!/usr/bin/env bash
# Runs rankwise as a Slurm job, with a rank for each task. Submit it from the project's root, or set RANKWISE.
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 launch/slurm.sbatch generate MODEL -p "Hello"
#SBATCH --job-name=rankwise
set -euo pipefail

die() {
  echo "slurm.sbatch: $*" >&2
  exit 1
}

[[ -n ${SLURM_JOB_ID:-} && $# -ge 1 ]] || die "usage: sbatch [OPTION ...] launch/slurm.sbatch COMMAND [ARGUMENT ...]"
program=$(type -P "${RANKWISE:-build/rankwise}") ||
  die "cannot find rankwise; submit from the project's root, or set RANKWISE to its path"

# RANKWISE may name a wrapper, which only the ranks should run. Slurm copies this script, so it cannot source common.sh.
if [[ ${program##*/} != rankwise && -x build/rankwise ]]; then launcher=build/rankwise; else launcher=$program; fi

# Without PMIx, srun would start unconnected one-rank jobs, so the ranks then start through mpirun.
if [[ -z ${SLURM_MPI_TYPE:-} && $(srun --mpi=list 2>&1) == *pmix* ]]; then export SLURM_MPI_TYPE=pmix; fi
exec "$launcher" launch --slurm -- "$program" "$@"
