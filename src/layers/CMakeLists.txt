rankwise_library(layers
  SOURCES embedding.cpp gqa_layer.cpp kv_cache_layout.cpp linear.cpp mixers.cpp mlp.cpp moe.cpp norm.cpp
          parallel_moe.cpp qkv_parallel_linear.cpp residual_stream.cpp rope.cpp rotary_embedding.cpp workspace.cpp
          attention/attention_spec.cpp attention/grouped_query_attention.cpp attention/linear_attention.cpp
          attention/low_rank_attention.cpp attention/mla_attention.cpp attention/paged_attention.cpp
          attention/qk_norm.cpp attention/qkv_projection.cpp attention/sequence_split.cpp
          attention/gated_delta_net.cpp state_layout.cpp
  USES loader)
