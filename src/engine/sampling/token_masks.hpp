#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kernels/backend.hpp"

namespace rankwise {

/// A step's token masks on the host, in the layout of `MaskLogitsOp::table`.
class TokenMasks {
 public:
  TokenMasks(Index output_count, Index vocabulary_size)
      : mask_word_count_(get_mask_word_count(vocabulary_size)), table_(output_count) {}

  /// Gives each of `output_rows` a mask that allows every token. Returns those masks, which are consecutive, and valid
  /// until the next call.
  std::span<std::uint32_t> add_masks(Range output_rows);
  std::vector<std::uint32_t> take_table() && { return std::move(table_); }

 private:
  Index mask_word_count_;
  std::vector<std::uint32_t> table_;
};

/// The device's copy of a step's token masks. It is allocated by the first step that has any.
class DeviceTokenMasks {
 public:
  DeviceTokenMasks(Backend& backend, Index max_output_count, Index vocabulary_size)
      : backend_(backend), max_word_count_(max_output_count * (1 + get_mask_word_count(vocabulary_size))) {}

  /// Enqueues a copy of `table`. The previous one must have completed.
  void upload_table(std::span<const std::uint32_t> table);
  /// Enqueues the masking of this rank's slice of the vocabulary.
  void apply_masks(const LogitSlice& logits) const {
    backend_.run(MaskLogitsOp{logits, get_data<std::uint32_t>(table_)});
  }

 private:
  Backend& backend_;
  Index max_word_count_;
  Buffer staging_;
  Buffer table_;
};

}  // namespace rankwise
