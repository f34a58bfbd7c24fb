#!/usr/bin/env bash
# Runs every GPU test and benchmark on a build, and continues after failures. The benchmarks need torch and transformers.
#   scripts/check-gpu.sh [STEP ...]
# Steps: tests check all_reduce sanitizers accuracy speed sweep generate exact variants serve costs
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

nvidia-smi --list-gpus || die "no GPU is visible"
binary=build/rankwise
export CUDA_DEVICE_MAX_CONNECTIONS=32 # The all-reduce test's streams must not share a hardware queue.
[[ -x $binary ]] || die "build first, with scripts/test.sh"

step_tests() {
  local program status=0
  for program in build/tests/*_test; do
    [[ $program == *emulat* ]] || "$program" "[cuda]~[.]" --allow-running-no-tests || status=1
  done
  return $status
}
step_check() { $binary check --device cuda --tp 2; }
step_all_reduce() {
  RANKWISE_ALL_REDUCE_ROUNDS=100000 build/tests/all_reduce_test "[cuda]~[processes]~[.]" &&
    RANKWISE_ALL_REDUCE_ROUNDS=1000 build/tests/all_reduce_test "[processes]"
}
step_sanitizers() {
  compute-sanitizer --tool memcheck --error-exitcode 1 build/tests/kernels_test "[cuda]" &&
    compute-sanitizer --tool racecheck --error-exitcode 1 build/tests/kernels_test "[cuda]"
}
step_accuracy() { python3 benchmarks/gpu_accuracy.py $binary; }
step_speed() { python3 benchmarks/gpu_speed.py $binary headline; }
step_sweep() { python3 benchmarks/gpu_speed.py $binary sweep; }
step_generate() { python3 benchmarks/gpu_generate.py $binary; }
step_exact() { python3 benchmarks/exact_speed.py $binary --device cuda; }
step_variants() { python3 benchmarks/variant_speed.py $binary --device cuda; }
step_serve() { python3 benchmarks/serve_load.py $binary --device cuda --tp 1; }
step_costs() {
  $binary profile --device cuda &&
    $binary bench benchmarks/shapes/llama-1b --random-weights --device cuda decode:1:1024 --breakdown &&
    $binary bench benchmarks/shapes/llama-1b --random-weights --device cuda decode:1:1024 --trace /dev/null
}

(($# > 0)) || set -- tests check all_reduce sanitizers accuracy speed sweep generate exact variants serve costs
failed=()
for step; do
  log_info "$step"
  "step_$step" || failed+=("$step")
done
((${#failed[@]} == 0)) || die "failed: ${failed[*]}"
