#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/cpu/page_reader.hpp"

namespace rankwise::cpu {

/// Tiled attention with an online softmax. A tile of queries that share a KV head iterates over blocks of keys. Blocks
/// start at fixed positions, are computed independently and are merged in order, so the result does not depend on the
/// thread count or on the division into steps. A token that uses sparse attention has its own query tiles, whose keys
/// are the concatenation of its selected pages.
///
/// If `is_exact`, block b is in class b mod `kPageClassCount`, and the blocks of each class are merged first, so that
/// ranks may divide the classes. Otherwise the keys of a split cache are the concatenation of the owned pages.
class Attention {
 public:
  static constexpr Index kBlockPages = PageReader::kSlotCount;

  Attention(const Simd& simd, ThreadPool& pool, PageReader& reader, bool is_exact)
      : simd_(simd), pool_(pool), reader_(reader), is_exact_(is_exact) {}

  void run(const PagedAttentionOp& op) { run(Problem{op, op.cache.heads}); }
  /// Packs the keys and values into a temporary paged cache, and runs paged attention on it.
  void run(const DenseAttentionOp& op);
  void run(const MergeAttentionOp& op);

 private:
  struct Problem : PagedAttentionOp {
    Heads heads;  ///< The sizes in `cache.heads` may be larger, with zero padding.
    bool causal = true;
    ScoreMask score_mask;
  };
  class QueryTile;

  /// A range of the (token, query head) pairs of one sequence and KV head, and a range of key blocks.
  struct Task {
    int sequence = 0;
    int kv_head = 0;
    Range query_range;
    /// If the task reads only some pages, their indices in the sequence's page table, in ascending order.
    std::optional<std::span<const std::int32_t>> pages;
    Range blocks;
    Index first_part = -1;  ///< For a split task, the first row of its partial results in `sums_`.
  };

  void run(const Problem& problem);
  /// Fills `unsplit_tasks_`. Returns the maximum page count of a sequence that several query tiles read.
  Index make_tasks(const Problem& problem);
  /// Returns the value of `Task::pages` for all rows of `sequence`, or nothing if the tasks address keys by position.
  std::optional<std::span<const std::int32_t>> list_owned_pages(const Problem& problem, int sequence, int kv_head);
  /// Splits each long task into one task per block, for load balance. Returns the row count of their partial results.
  Index split_long_tasks();
  /// Returns the part of `sums_` at `first_row`, with a row for each query of `tile`.
  PartialAttention get_partial(Index first_row, const QueryTile& tile);
  /// Merges `get_part(block)` over the task's blocks, in the rows of `sums_` from `first_row` on, and stores the
  /// result.
  void merge_blocks(const Problem& problem, const Task& task, const QueryTile& tile, Index first_row,
                    const auto& get_part);
  /// Returns false for a block whose class belongs to another rank.
  bool owns_block(const Problem& problem, const Task& task, Index block) const {
    return !is_exact_ || problem.cache.partition.get_classes(task.kv_head).contains(block % kPageClassCount);
  }

  const Simd& simd_;
  ThreadPool& pool_;
  PageReader& reader_;
  bool is_exact_;
  std::vector<std::vector<std::int32_t>> owned_pages_;  ///< For each sequence and KV head.
  Matrix sums_;
  std::vector<Task> tasks_;
  std::vector<Task> unsplit_tasks_;
  std::vector<Task> merge_tasks_;
  Scratch queries_, scores_, weights_, sum_memory_;
  std::vector<SoftmaxState> softmax_;  ///< One for each row of `sums_`.
};

}  // namespace rankwise::cpu
