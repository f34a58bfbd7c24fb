rankwise_library(models COLD
  SOURCES decoder_layer.cpp model_spec.cpp registry.cpp rope_config.cpp transformer.cpp variants.cpp weight_classes.cpp
          families/common.cpp families/deepseek.cpp families/falcon.cpp families/gemma3.cpp families/gpt2.cpp
          families/gpt_neox.cpp families/llama.cpp families/mistral.cpp families/olmo2.cpp families/phi3.cpp
          families/gemma4.cpp families/gpt_oss.cpp families/qwen.cpp families/qwen3_5.cpp
          families/experts.cpp families/glm4_moe.cpp families/granite_moe.cpp families/minimax_m2.cpp
          families/mixtral.cpp families/qwen3_moe.cpp
          fp8_cache.cpp spec_options.cpp
  USES layers)
