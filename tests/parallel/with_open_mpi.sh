#!/usr/bin/env bash
# Runs a command from the project's root on conda-forge's Open MPI 5, or on the system's Open MPI with only libpmix 5,
# as Ubuntu 24.04 combines them. All have the same ABI, so nothing is rebuilt. Exits with 4 (skip) without micromamba.
#   tests/parallel/with_open_mpi.sh openmpi5|pmix5 COMMAND [ARGUMENT ...]
# shellcheck source=../../scripts/common.sh
source scripts/common.sh

prefix=$PWD/.deps/openmpi5
if [[ ! -e $prefix/pmix5/libpmix.so.2 ]]; then
  has_command micromamba || [[ -v CI ]] || exit 4 # In CI, the next command fails instead.
  micromamba create --yes --quiet --channel conda-forge --root-prefix "$PWD/.deps/cache" --prefix "$prefix" \
    openmpi=5 libpmix=5
  mkdir "$prefix/pmix5"
  ln -s ../lib/libpmix.so.2 "$prefix/pmix5"
fi

if [[ $1 == openmpi5 ]]; then
  export PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib RANKWISE_EXPECTED_LIBRARY=libmpi.so
else
  export LD_LIBRARY_PATH=$prefix/pmix5 RANKWISE_EXPECTED_LIBRARY=libpmix.so
fi
exec "${@:2}"
