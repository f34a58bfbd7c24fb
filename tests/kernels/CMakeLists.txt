rankwise_test(kernels
  SOURCES attention_fixture.cpp attention_test.cpp attention_variants_test.cpp cpu_quantized_test.cpp cpu_test.cpp
          exact_test.cpp fixtures.cpp
          linear_test.cpp moe_test.cpp qk_norm_test.cpp quantized_fixture.cpp quantized_test.cpp
          reference.cpp rows_test.cpp sampling_test.cpp split_cache_test.cpp
          cuda_quantized_test.cpp
          delta_net_test.cpp
  USES cpu cuda)
# The float64 loops and bulk comparisons take most of these tests' time.
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -O3)
