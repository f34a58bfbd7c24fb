#!/usr/bin/env bash
# Builds without CUDA in a directory of its own, and runs the tests under sanitizers. Further arguments go to ctest.
#   scripts/sanitize.sh address    ASan and UBSan, on every test that needs no download
#   scripts/sanitize.sh thread     TSan, on the scheduler and the server
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

case ${1-} in
  address) preset=sanitizers targets=(all) tests=(--label-exclude hub) ;;
  thread) preset=thread-sanitizer targets=(rankwise scheduler_test) tests=(--tests-regex '^(scheduler|server)') ;;
  *) die "usage: $0 address|thread [CTEST ARGUMENT ...]" ;;
esac

scripts/install.sh
cmake --preset "$preset"
cmake --build --preset "$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${targets[@]}"
# Open MPI leaks memory in plugins that are unloaded before exit, so no suppression can match them.
ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 TSAN_OPTIONS="suppressions='$PWD/scripts/open-mpi.tsan'" \
  ctest --test-dir "build-$preset" --output-on-failure --parallel "$(nproc)" "${tests[@]}" "${@:2}"
