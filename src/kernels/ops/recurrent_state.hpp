#pragma once

// Recurrent states that are stored in pages of the KV cache. A state is larger than a page, and its pages are not
// adjacent, so it is divided into equal tiles, each of which lies within one page.

#include <cstddef>
#include <cstdint>

#include "kernels/ops/kv_cache.hpp"

namespace rankwise {

/// A tile starts at byte `offset + page_stride * pages[entry]` of the cache, where `pages` are those of its state.
struct alignas(16) StateTile {
  Index offset = 0;
  std::int32_t page_stride = 0;
  std::int32_t entry = 0;
};

/// One copy of a sequence's state.
struct StatePages {
  int length = 0;  ///< It is the state after this many tokens. With zero, it is zero, and `pages` are not read.
  const std::int32_t* pages = nullptr;
};

/// The states that a step reads and writes for one sequence, at its `SequenceRows::page_table_offset`. The words are
/// the target count, and then a length and `page_count` pages for the source and for each target.
///
/// The tokens between the source's length and the step's first row are replayed from inputs that the source retains.
/// Targets ascend in length, from the source's on. All but the last are snapshots. The last may have the source's
/// pages, and also retains the inputs of the tokens after its length, so a later step can replay any prefix of them.
struct StateTable {
  const std::int32_t* words = nullptr;
  int page_count = 0;

  constexpr int get_target_count() const { return words[0]; }
  constexpr StatePages get_source() const { return get_target(-1); }
  constexpr StatePages get_target(int index) const {
    const std::int32_t* const entry = words + 1 + Index{1 + index} * (1 + page_count);
    return {*entry, entry + 1};
  }
};

/// One layer's part of every state.
struct StateCache {
  std::byte* data = nullptr;
  const StateTile* tiles = nullptr;
  int page_count = 0;        ///< Of one state.
  int max_draft_length = 0;  ///< The maximum number of tokens that a state retains for replay.

  constexpr StateTable get_table(const Batch& batch, const SequenceRows& sequence) const {
    return {batch.pages + sequence.page_table_offset, page_count};
  }
  constexpr float* get_tile(const StatePages& state, int index) const {
    const StateTile tile = tiles[index];
    return static_cast<float*>(
        static_cast<void*>(data + tile.offset + Index{tile.page_stride} * state.pages[tile.entry]));
  }
};

}  // namespace rankwise
