#!/usr/bin/env bash
# Runs clang-tidy on C++ and CUDA files, with the flags of a configured build directory (RANKWISE_BUILD, or build/).
#   scripts/tidy.sh FILE ...
# Nearly all of clang-tidy's time goes to library headers, so it checks the build's unity sources that include the files.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

build=${RANKWISE_BUILD:-build}
[[ -f $build/compile_commands.json ]] || die "$build/ is not configured; run scripts/build.sh first"
mapfile -t compiled < <(sed -n 's|^ *"file": "\(.*\)",$|\1|p' "$build/compile_commands.json" | sort --unique)
mapfile -t unity_sources < <(printf '%s\n' "${compiled[@]}" | grep /Unity/)
toolkit=$(sed -n 's|^CMAKE_CUDA_COMPILER:[A-Z]*=\(.*\)/bin/nvcc$|\1|p' "$build/CMakeCache.txt")
mpi_headers=$(sed -n 's|^MPI_CXX_HEADER_DIR:[A-Z]*=||p' "$build/CMakeCache.txt")

declare -A units
for file; do
  if [[ " ${compiled[*]} " == *" $PWD/$file "* ]]; then
    units[$PWD/$file]=1
  elif unity_source=$(grep --files-with-matches --fixed-strings "\"$PWD/$file\"" /dev/null "${unity_sources[@]}"); then
    units[${unity_source%%$'\n'*}]=1
  elif [[ $file == *absent.cpp || $file == *stub.cpp ]]; then
    units[$PWD/$file]=1 # Replaces CUDA code in a CPU build. clang-tidy infers its flags from its directory.
  elif [[ $file == */test_kernels.cu || $file == */emulator/nccl.cpp ]]; then
    units[$PWD/$file]=1
  elif [[ -n $toolkit && $file == */kernel_timeline.cpp ]]; then
    [[ -d .deps/cupti ]] || scripts/pip.sh install --quiet --target .deps/cupti nvidia-cuda-cupti==13.5.76
    units[$PWD/$file]=1
  else
    log_info "skipping $file, which $build/ does not compile"
  fi
done

# Clang finds the libstdc++ of the distribution's GCC unless it is given the build's.
compiler=$(sed -n 's|^CMAKE_CXX_COMPILER:[A-Z]*=||p' "$build/CMakeCache.txt")
gcc_option=--gcc-install-dir=$(dirname "$("$compiler" -print-libgcc-file-name)")
tidy=(clang-tidy-22 --quiet --extra-arg=-ferror-limit=0 "--extra-arg=$gcc_option" --extra-arg=-Wno-error)

# Clang cannot take nvcc's flags. Compiling for Hopper, it sees the host code and the most device code.
cuda_flags=(-x cuda -std=c++23 --cuda-path="$toolkit" --cuda-device-only --cuda-gpu-arch=sm_90a
  -Wno-unknown-cuda-version -I "$PWD/src" -isystem "$toolkit/include/cccl")
for directory in .deps/prefix/include "$build"/_deps/*-src/include; do cuda_flags+=(-isystem "$directory"); done
emulator_flags=(-x c++ -std=c++23 -I "$PWD/tests/emulator/overrides" -I "$PWD/src" -I "$PWD/tests" -isystem .deps/prefix/include
  -isystem tests/emulator/vendor -include cuda_runtime.h -DRANKWISE_SHARED_SECTION=shared)

status=0 running=0
for unit in "${!units[@]}"; do
  if ((running >= ${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)})); then wait -n || status=1; else ((++running)); fi
  case $unit in
    */test_kernels.cu) flags=(--config-file=src/kernels/cuda/.clang-tidy -- "${emulator_flags[@]}") ;;
    */emulator/nccl.cpp) flags=(-- "${emulator_flags[@]}" -isystem "$mpi_headers") ;;
    *.cu) flags=(--config-file=src/kernels/cuda/.clang-tidy -- "${cuda_flags[@]}") ;;
    */kernel_timeline.cpp) flags=(-- -std=c++23 -isystem "$toolkit/include" -isystem .deps/cupti/nvidia/cu13/include) ;;
    *) flags=(-p "$build") ;;
  esac
  "${tidy[@]}" "$unit" "${flags[@]}" &
done
for (( ; running > 0; --running)); do wait -n || status=1; done
exit $status
