find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

rankwise_library(loader
  SOURCES checkpoint.cpp checksum.cpp config.cpp export.cpp safetensors.cpp shape_only.cpp tensor_store.cpp
          weight_files.cpp weight_loader.cpp weight_source.cpp
          quantization/awq.cpp quantization/block_tensor.cpp quantization/compressed_tensors.cpp quantization/fp8.cpp
          quantization/gptq.cpp quantization/mxfp4.cpp quantization/online_tensor.cpp
          quantization/quantization_config.cpp quantization/quantized_tensor.cpp quantization/quantized_weight.cpp
          quantization/quantizer.cpp quantization/random_tensor.cpp quantization/stored_tensor.cpp
          shards/manifest.cpp shards/shard_file.cpp shards/sharded_store.cpp
  USES parallel PRIVATE hwy::hwy)
# Highway includes quantizer.cpp again for each instruction set. Without contraction, all of them compute the same codes.
set_source_files_properties(quantization/quantizer.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-ffp-contract=off;$<$<CONFIG:Debug>:-O2>")
target_include_directories(rankwise_loader SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
