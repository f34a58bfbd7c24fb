#pragma once

#include <vector>

#include "kernels/cpu/page_reader.hpp"

namespace rankwise::cpu {

/// Selects the pages that sparse attention reads.
class PageSelector {
 public:
  PageSelector(const Simd& simd, ThreadPool& pool, PageReader& reader) : simd_(simd), pool_(pool), reader_(reader) {}

  void run(const ScorePagesOp& op);
  void run(const SelectPagesOp& op);

 private:
  /// Returns the elementwise minimum of a page's keys. The maximum follows it.
  std::byte* get_key_bounds(const ScorePagesOp& op, const HeadPage& page) const;
  void update_key_bounds(const ScorePagesOp& op);
  void score_pages(const ScorePagesOp& op, Index row, int kv_head, Range pages) const;

  const Simd& simd_;
  ThreadPool& pool_;
  PageReader& reader_;
  std::vector<HeadPage> completed_pages_;
  Scratch keys_, bounds_;
  std::vector<PackedArgmax> candidates_;
};

}  // namespace rankwise::cpu
