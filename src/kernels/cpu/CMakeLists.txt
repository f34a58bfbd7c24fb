rankwise_library(cpu
  SOURCES attention.cpp cpu_backend.cpp hardware_limits.cpp heads.cpp linear.cpp linear_attention.cpp memory.cpp
          moe.cpp packed_weight.cpp page_reader.cpp page_selection.cpp panels.cpp quantized_weight.cpp sampling.cpp
          simd.cpp thread_pool.cpp delta_net.cpp delta_rule.cpp
  USES kernels PRIVATE hwy::hwy)
# Highway includes simd.cpp again for each instruction set.
set_source_files_properties(simd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Only explicit fused multiply-adds, so that an expression rounds identically in every loop that inlines it.
target_compile_options(rankwise_cpu PRIVATE -ffp-contract=off)
# Unoptimized SIMD code is too slow to run a model.
target_compile_options(rankwise_cpu PRIVATE $<$<CONFIG:Debug>:-O2>)
