#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace rankwise {

struct GqaConfig {
  int hidden = 0;      ///< D
  int heads = 0;       ///< h
  int kv_heads = 0;    ///< h_kv, which divides h
  int key_size = 0;    ///< d_qk
  int value_size = 0;  ///< d_v
  /// Names "<qkv_module>.weight", [h·d_qk + h_kv·d_qk + h_kv·d_v, D], and "<output_module>.weight", [D, h·d_v].
  std::string qkv_module = "qkv_proj";
  std::string output_module = "o_proj";
};

/// A row-major [batch, length, D] tensor in host memory.
struct Sequences {
  std::span<const float> values;
  std::int64_t batch = 0;
  std::int64_t length = 0;
};

/// The attention mask for S queries and T keys. By default, no key is masked.
struct GqaMask {
  bool causal = false;  ///< Query i attends to keys up to i + T - S.
  /// Added to the scaled scores before the softmax; -infinity masks a key. [S, T], [B, S, T] or [B, h, S, T].
  std::span<const float> scores = {};
};

}  // namespace rankwise
