#!/usr/bin/env bash
# Configures and builds in build/. The variable RANKWISE_CUDA sets the CMake option of that name, and
# the variable CI makes warnings errors.
#   scripts/build.sh [-DOPTION=VALUE ...] [TARGET ...]
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

options=(-DRANKWISE_QUICKSTART=OFF --no-warn-unused-cli) targets=()
[[ -z ${CI:-} ]] || options+=(-DCMAKE_COMPILE_WARNING_AS_ERROR=ON)
[[ -z ${RANKWISE_CUDA:-} ]] || options+=("-DRANKWISE_CUDA=$RANKWISE_CUDA")
for argument; do
  if [[ $argument == -* ]]; then options+=("$argument"); else targets+=(--target "$argument"); fi
done

if has_command ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
cmake -S . -B build "${options[@]}"
cmake --build build --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" "${targets[@]}"
