#!/usr/bin/env bash
# Shows that the emulated tests detect kernel faults. For each fault, it compiles one CUDA source with an edited copy
# of a header, links a copy of kernels_emulated_test with it, and requires that the tests fail.
#   tests/emulator/plant_faults.sh [BUILD_DIRECTORY]
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/common.sh"

build=${1:-build}
cmake --build "$build" --target kernels_emulated_test
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT

# Prints the command that builds a target of the build directory, without ccache and dependency files.
get_build_command() {
  ninja -C "$build" -t commands -s "$1" | sed -E 's/^[^ ]*ccache //; s/ -MD -MT [^ ]+ -MF [^ ]+//; s/ -Wl,--dependency-file=[^ ]+//'
}

# plant_fault NAME HEADER SED_SCRIPT SOURCE TAG
plant_fault() {
  local name=$1 header=kernels/cuda/$2 sed_script=$3 source=$4 tag=$5
  local directory=$temporary_directory/$source
  local object=tests/emulator/CMakeFiles/rankwise_cuda_emulated.dir/__/__/src/kernels/cuda/$source.o
  mkdir -p "$(dirname "$directory/$header")"
  sed "$sed_script" "src/$header" >"$directory/$header"
  if cmp --silent "src/$header" "$directory/$header"; then die "'$sed_script' does not match src/$header"; fi

  local compile_command link_command
  compile_command=$(get_build_command "$object")
  link_command=$(get_build_command tests/kernels_emulated_test)
  link_command=${link_command/ $object/}
  # The faulty object comes first, so that the linker keeps its copies of inline functions.
  link_command=${link_command/ tests\// $directory/faulty.o tests/}
  (
    cd "$build"
    eval "${compile_command/-o $object/-iquote $directory -o $directory/faulty.o}"
    eval "${link_command/-o tests\/kernels_emulated_test/-o $directory/test}"
  )
  if "$directory/test" "[cuda]$tag" --abort >"$directory/output" 2>&1; then die "$name: not detected"; fi
  grep --max-count=1 --after-context=6 -E 'FAILED|CUDA emulator' "$directory/output"
  log_info "$name: detected"
}

plant_fault "off-by-one index" attention/cache_layout.cuh 's/position + 1 - window/position - window/' \
  attention/reference_attention.cu '[attention]'
plant_fault "missing barrier" common/device.cuh '/sync_named_barrier(1, /d' rows.cu '[rows]'
plant_fault "wrong swizzle" common/mma_layout.cuh 's/chunk ^ row % 8/chunk ^ row % 4/' gemm/fixed_point_gemm.cu '[exact]'
