#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/operations.hpp"

namespace rankwise {

/// One layer's part of the KV cache during one step. The pointers are to device memory.
struct KvCacheView {
  std::byte* data = nullptr;
  Index page_count = 0;
  std::byte* metadata = nullptr;        ///< `LayerCacheSpec::metadata_bytes` for each page.
  Batch batch;                          ///< With the page tables of this layer's group.
  const std::int32_t* slots = nullptr;  ///< For each row, page * kPageTokens + offset; negative for padding.
  StateCache states;                    ///< Only for a layer with `LayerCacheSpec::state_tile_count`.
};

/// The inputs of a forward pass. The pointers are to device arrays, with one element per row unless noted.
struct StepInputs {
  Index row_count = 0;
  std::span<const KvCacheView> caches;  ///< One for each layer, in host memory.
  const Token* tokens = nullptr;        ///< A negative token is a placeholder for one of `previous_samples`.
  const PackedArgmax* previous_samples = nullptr;
  const std::int32_t* positions = nullptr;
  const std::int32_t* rope_tables = nullptr;  ///< Offsets into `rope_frequencies`.
  const float* rope_frequencies = nullptr;
  Index output_count = 0;
  const std::int32_t* output_rows = nullptr;  ///< The `output_count` rows that need logits, in order.
};

}  // namespace rankwise
