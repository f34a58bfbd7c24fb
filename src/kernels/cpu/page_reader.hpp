#pragma once

#include <map>
#include <vector>

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/simd.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace rankwise::cpu {

/// These write `elements` of one KV head, at most `kPanelRows`, from `source` to `slot`, if the cache owns that block.
void cache_key(const Simd& simd, const KvCache& cache, Index slot, Index kv_head, Range elements, const float* source);
void cache_value(const Simd& simd, const KvCache& cache, Index slot, Index kv_head, Range elements,
                 const float* source);
void cache_latents(const CacheLatentsOp& op, const Simd& simd, ThreadPool& pool);

/// Identifies one KV head in one page of a sequence.
struct HeadPage {
  int sequence = -1;
  int kv_head = 0;
  Index page = 0;

  bool operator==(const HeadPage&) const = default;
};

/// Presents any cache as `CachedHead`s: in place, or expanded from latents into per-thread buffers.
class PageReader {
 public:
  /// A thread can use this many pages at once, one per slot.
  static constexpr Index kSlotCount = 4;

  PageReader(const Simd& simd, int thread_count) : simd_(simd), thread_count_(thread_count) {}

  /// Starts reading the cache of `op`, which must outlive the reads. Within a memory limit, each thread retains its
  /// expansions of the first `reused_page_count` pages of a sequence.
  void open(const PagedAttentionOp& op, Index reused_page_count = 0);
  bool has_latents() const { return !std::holds_alternative<KeyValueCache>(op_->mode); }
  std::byte* read_page(const HeadPage& head_page, int thread, Index slot) {
    if (has_latents()) return read_expanded_page(head_page, thread, slot);
    const Index entry = op_->batch.sequences[head_page.sequence].page_table_offset + head_page.page;
    return CachedHead::get_address(op_->cache, simd_.dtype, op_->batch.pages[entry], head_page.kv_head);
  }

 private:
  /// Returns the RoPE factors of all positions of `sequence`, as [position, rotary_size].
  const float* get_cos_sin_table(const KvUpProjection& up_projection, const SequenceRows& sequence);
  std::byte* read_expanded_page(const HeadPage& head_page, int thread, Index slot);
  Strided<std::byte> get_latents(const HeadPage& head_page, int part) const;
  void unpack_mla_page(const HeadPage& head_page, const CachedHead& target) const;
  void project_page(const HeadPage& head_page, const KvUpProjection& up_projection, int thread,
                    const CachedHead& target) const;

  const Simd& simd_;
  Index thread_count_;
  const PagedAttentionOp* op_ = nullptr;
  LatentLayout layout_;
  Index retained_page_count_ = 0;
  std::vector<HeadPage> slot_contents_;  ///< For each row of `expanded_pages_`: slots, then retained pages.
  Matrix expanded_pages_, operands_, projections_, converted_;
  Scratch expanded_memory_, operand_memory_, projection_memory_, converted_memory_;
  std::map<std::vector<float>, std::vector<float>> cos_sin_tables_;  ///< By frequency table.
  std::vector<const float*> sequence_cos_sin_;
};

}  // namespace rankwise::cpu
