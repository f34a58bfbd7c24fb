if(NOT RANKWISE_CUDA)
  rankwise_library(cuda SOURCES cuda_stub.cpp USES kernels)
  return()
endif()

rankwise_library(cuda
  SOURCES common/side_stream.cpp common/stream.cpp common/tensor_map.cpp cuda_backend.cpp direct_all_reduce.cpp gemm/blas.cpp gemm/weights.cpp
          all_reduce.cu attention/decode_attention.cu attention/dense_attention.cu gemm/gemv.cu attention/qk_norm.cu
          attention/kv_cache.cu memory.cu attention/prefill_attention.cu attention/reference_attention.cu rows.cu
          sampling.cu gemm/streaming_gemm.cu gemm/tiled_gemm.cu gemm/dequantize.cu
          attention/dispatch.cpp
          gemm/weight_memory.cpp gemm/quantized_gemm.cpp gemm/convert_input.cu gemm/quantized_streaming_gemm.cu
          gemm/quantized_tiled_gemm.cu gemm/quantized_blas_gemm.cu
  USES kernels
  PRIVATE CUDA::cudart_static rankwise_cuda_exact)
# These contract a multiplication and an addition only where they call fmaf, so that an expression rounds identically
# wherever it is inlined.
add_library(rankwise_cuda_exact OBJECT
  delta_net/chunked_delta_rule.cu delta_net/delta_chunk_factors.cu delta_net/delta_net.cu
  delta_net/recurrent_delta_rule.cu
  attention/latent_attention.cu attention/linear_attention.cu attention/page_selection.cu attention/split_kv.cu
  attention/split_kv_attention.cu gemm/fixed_point_gemm.cu gemm/simple_gemm.cu moe/grouped_gemm.cu moe/routing.cu)
target_link_libraries(rankwise_cuda_exact PRIVATE rankwise_kernels)
target_compile_options(rankwise_cuda_exact PRIVATE --fmad=false)
foreach(target rankwise_cuda rankwise_cuda_exact)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE 7)
endforeach()
