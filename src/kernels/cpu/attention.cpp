#include "kernels/cpu/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace rankwise::cpu {

/// The arithmetic for a cache's format. FP8 codes are multiplied in f32, and their scales are applied to the queries
/// and to each block's sums.
struct CacheArithmetic {
  GemmKernel multiply;
  DType operand_type;
  float key_factor = 1;
  float value_factor = 1;
};

namespace {

constexpr Index kQueryTileRows = 8 * kTileRows;
constexpr Index kBlockKeys = Attention::kBlockPages * kPageTokens;
/// A task is split across threads if it exceeds 1 / kSplitFactor of one thread's work.
constexpr Index kSplitFactor = 4;
constexpr float kMaskedScore = -std::numeric_limits<float>::infinity();

/// The address of one KV head in each page of a block.
using BlockPages = std::array<std::byte*, Attention::kBlockPages>;

/// One thread's matrices, with a row for each query of its tile.
struct Workspace {
  Matrix queries, scores, weights;
};

CacheArithmetic select_arithmetic(const Simd& simd, const KvFormat& format) {
  if (!format.is_fp8) return {simd.multiply, simd.operand_type};
  return {simd.multiply_fp8, DType::f32, kFp8Divisor * format.key_scale, kFp8Divisor * format.value_scale};
}

void reset_partial(const PartialAttention& partial) {
  std::memset(partial.sums.data, 0, partial.sums.get_byte_count());
  std::fill_n(partial.softmax, partial.sums.row_count, SoftmaxState{});
}

void store_normalized(const PartialAttention& merged, Index row, float* output) {
  const float exp_sum = merged.softmax[row].exp_sum;
  const float scale = exp_sum == 0 ? 0 : 1 / exp_sum;
  const float* sums = merged.sums.get_row<float>(row);
  std::transform(sums, sums + merged.sums.column_count, output, [scale](float sum) { return sum * scale; });
}

}  // namespace

/// The queries of one task, and their visible keys.
class Attention::QueryTile {
 public:
  QueryTile(const Problem& problem, const Task& task, const Simd& simd)
      : problem_(problem),
        task_(task),
        simd_(simd),
        arithmetic_(select_arithmetic(simd, problem.cache.format)),
        sequence_(problem.batch.sequences[task.sequence]),
        heads_(problem.heads.get_query_heads(task.kv_head)),
        visible_keys_{get_visible_keys(0).begin, get_visible_keys(size() - 1).end} {}

  Index size() const { return task_.query_range.size(); }
  Range get_blocks() const {
    if (visible_keys_.empty()) return {};
    return {visible_keys_.begin / kBlockKeys, ceil_div(visible_keys_.end, kBlockKeys)};
  }

  /// Gathers the scaled queries into the rows of `queries`.
  void load_queries(const Matrix& queries) const {
    const Index width = problem_.heads.key_size;
    for (Index query_index = 0; query_index < size(); ++query_index) {
      const float* query = problem_.queries.get_row<float>(sequence_.first_row + get_token_index(query_index)) +
                           get_query_head(query_index) * width;
      simd_.convert_from_f32(query, width, problem_.scale * arithmetic_.key_factor, queries.type,
                             queries.get_row(query_index));
    }
  }

  /// Returns the keys of `block` that are visible to any query, extended to a page boundary and to whole vectors.
  Range get_block_keys(Index block) const {
    const Range keys = Range{0, kBlockKeys}.shift_by(block * kBlockKeys).intersect(visible_keys_);
    return {keys.begin / kPageTokens * kPageTokens, round_up(keys.end, kMaxLanes)};
  }

  /// Returns the pages of `block`. Entries past the last visible page repeat that page.
  BlockPages get_block_pages(Index block, PageReader& reader, int thread) const {
    const Index first = get_block_keys(block).begin;
    BlockPages pages;
    for (Index i = 0; i < kBlockPages; ++i) {
      const Index key = std::min(first + i * kPageTokens, visible_keys_.end - 1);
      pages[i] = reader.read_page({task_.sequence, task_.kv_head, get_position(key) / kPageTokens}, thread, i);
    }
    return pages;
  }

  /// Computes attention over `block`. Prefetches `next_pages` in address order, half a page for each GEMM.
  void attend_block(Index block, const BlockPages& pages, const BlockPages& next_pages, const Workspace& workspace,
                    const PartialAttention& part) const {
    const Range keys = get_block_keys(block);
    const auto get_cached_head = [&](std::byte* start) { return CachedHead(start, problem_.cache, simd_.dtype); };
    const auto get_half_page = [&](Index i) {
      return i % 2 == 0 ? next_pages[i / 2] : get_cached_head(next_pages[i / 2]).keys.data;
    };
    const auto& [queries, scores, weights] = workspace;

    for (Index i = 0, key = 0; key < keys.size(); ++i, key += kPageTokens) {
      arithmetic_.multiply({.row_count = size(),
                            .column_count = std::min<Index>(kPageTokens, keys.size() - key),
                            .depth = queries.column_count,
                            .left = {queries.data, queries.stride},
                            .right = {get_cached_head(pages[i]).keys.data, kPageTokens},
                            .output = {scores.get_row<float>(0) + key, scores.stride},
                            .prefetch_address = get_half_page(i)});
    }
    apply_masks(scores, keys);
    simd_.compute_softmax_weights(scores, keys.size(), weights, part.softmax);
    for (Index i = 0, key = 0; key < keys.size(); ++i, key += kPageTokens) {
      const Panels values = get_cached_head(pages[i]).values;
      for (Index panel = 0; panel < values.get_panel_count(); ++panel) {
        const Range columns = values.get_panel_rows(panel);
        float* sums = part.sums.get_row<float>(0) + columns.begin;
        arithmetic_.multiply(
            {.row_count = size(),
             .column_count = columns.size(),
             .depth = std::min<Index>(kPageTokens, keys.size() - key),
             .left = {weights.get_row(0) + key * get_element_size(weights.type), weights.stride},
             .right = {values.get_address(panel, 0), columns.size()},
             .start = {i == 0 ? nullptr : sums, i == 0 ? 0 : part.sums.stride},
             .output = {sums, part.sums.stride},
             .prefetch_address = get_half_page(kBlockPages + i) + (values.get_address(panel, 0) - values.data)});
      }
    }
    for (Index row = 0; row < size() && arithmetic_.value_factor != 1; ++row) {
      simd_.convert_from_f32(part.sums.get_row<float>(row), part.sums.column_count, arithmetic_.value_factor,
                             DType::f32, part.sums.get_row(row));
    }
  }

  /// Adds each query's sink to the empty `total`, unless the operation has parts.
  void add_sinks(const PartialAttention& total) const {
    if (problem_.mask.sinks == nullptr || problem_.parts) return;
    for (Index query_index = 0; query_index < size(); ++query_index) {
      total.softmax[query_index] = {problem_.mask.sinks[get_query_head(query_index)], 1};
    }
  }

  /// Stores `merged` in the output, or in part `part_index` if the operation has parts.
  void store_result(const PartialAttention& merged, Index part_index = 0) const {
    const Index width = problem_.heads.value_size;
    for (Index query_index = 0; query_index < size(); ++query_index) {
      const Index row = sequence_.first_row + get_token_index(query_index);
      const Index head = get_query_head(query_index);
      if (!problem_.parts) {
        store_normalized(merged, query_index, problem_.output.get_row<float>(row) + head * width);
        continue;
      }
      float* const result = problem_.parts->get_result(part_index, head, row);
      result[0] = merged.softmax[query_index].max_score;
      result[1] = merged.softmax[query_index].exp_sum;
      std::copy_n(merged.sums.get_row<float>(query_index), width, result + AttentionParts::kHeaderSize);
    }
  }

 private:
  Index get_token_index(Index query_index) const { return (task_.query_range.begin + query_index) / heads_.size(); }
  Index get_query_head(Index query_index) const {
    return heads_.begin + (task_.query_range.begin + query_index) % heads_.size();
  }

  Index get_position(Index key) const {
    return task_.pages ? Index{(*task_.pages)[key / kPageTokens]} * kPageTokens + key % kPageTokens : key;
  }

  /// Returns the number of the task's keys that precede `position`.
  Index count_keys_before(Index position) const {
    if (!task_.pages) return position;
    const auto page = std::ranges::lower_bound(*task_.pages, position / kPageTokens);
    const bool is_read = page != task_.pages->end() && *page == position / kPageTokens;
    return (page - task_.pages->begin()) * kPageTokens + (is_read ? position % kPageTokens : 0);
  }

  Range get_visible_keys(Index query_index) const {
    if (!problem_.causal) return {0, sequence_.length};
    const int position = std::max(-1, sequence_.get_position(sequence_.first_row + get_token_index(query_index)));
    const Range positions = problem_.mask.get_visible_keys(position);
    return {count_keys_before(positions.begin), count_keys_before(positions.end)};
  }

  void apply_masks(const Matrix& scores, Range keys) const {
    const ScoreMask& mask = problem_.score_mask;
    const bool all_visible = get_visible_keys(size() - 1).begin <= keys.begin && keys.end <= get_visible_keys(0).end;
    if (all_visible && mask.data == nullptr && !problem_.mask.has_bias()) return;
    for (Index query_index = 0; query_index < size(); ++query_index) {
      auto* row = scores.get_row<float>(query_index);
      const Range visible_keys = get_visible_keys(query_index).intersect(keys).shift_by(-keys.begin);
      std::fill(row, row + std::min(visible_keys.begin, keys.size()), kMaskedScore);
      std::fill(row + std::min(visible_keys.end, keys.size()), row + keys.size(), kMaskedScore);
      for (Index key = visible_keys.begin; key < visible_keys.end && problem_.mask.has_bias(); ++key) {
        row[key] += problem_.scale * problem_.mask.get_bias(get_query_head(query_index),
                                                            static_cast<int>(get_position(keys.begin + key)));
      }
      if (mask.data == nullptr) continue;
      const float* mask_row = mask.data + task_.sequence * mask.sequence_stride +
                              get_query_head(query_index) * mask.head_stride +
                              get_token_index(query_index) * sequence_.length + keys.begin;
      for (Index key = visible_keys.begin; key < visible_keys.end; ++key) row[key] += mask_row[key];
    }
  }

  const Problem& problem_;
  const Task& task_;
  const Simd& simd_;
  CacheArithmetic arithmetic_;
  SequenceRows sequence_;
  Range heads_;
  Range visible_keys_;  ///< The union of the queries' visible keys.
};

std::optional<std::span<const std::int32_t>> Attention::list_owned_pages(const Problem& problem, int sequence,
                                                                         int kv_head) {
  const PagePartition& partition = problem.cache.partition;
  if (is_exact_ || !partition.is_split) return std::nullopt;
  const SequenceRows& rows = problem.batch.sequences[sequence];
  std::vector<std::int32_t>& pages = owned_pages_[Index{sequence} * problem.heads.kv_count + kv_head];
  pages.clear();
  const int first_page = problem.mask.get_first_visible_key(rows.get_position(rows.first_row)) / kPageTokens;
  for (int page = first_page; page < ceil_div(rows.length, kPageTokens); ++page) {
    if (partition.owns_block(problem.batch.pages[rows.page_table_offset + page], kv_head)) pages.push_back(page);
  }
  return pages;
}

Index Attention::make_tasks(const Problem& problem) {
  unsplit_tasks_.clear();
  if (problem.cache.partition.is_split) {
    owned_pages_.resize(Index{problem.batch.sequence_count} * problem.heads.kv_count);
  }
  Index reused_page_count = 0;
  for (int sequence = 0; sequence < problem.batch.sequence_count; ++sequence) {
    const SequenceRows& rows = problem.batch.sequences[sequence];
    const auto is_sparse = [&](Index token) { return problem.is_sparse_at(rows.get_position(rows.first_row + token)); };
    for (int kv_head = 0; kv_head < problem.heads.kv_count && rows.length > 0; ++kv_head) {
      const auto owned_pages = list_owned_pages(problem, sequence, kv_head);
      const Index group_size = problem.heads.get_query_heads(kv_head).size();
      for (Range query_range; query_range.end < rows.row_count * group_size;) {
        const Index first = query_range.end / group_size;
        Index end = first + 1;
        while (end < std::min<Index>(rows.row_count, first + kQueryTileRows + 1) && !is_sparse(first) &&
               !is_sparse(end)) {
          ++end;
        }
        query_range = {query_range.end, std::min(query_range.end + kQueryTileRows, end * group_size)};
        Task& task = unsplit_tasks_.emplace_back(Task{sequence, kv_head, query_range, owned_pages});
        if (is_sparse(first)) {
          const SelectedPages& selected = *problem.selected_pages;
          task.pages.emplace(selected.get_pages(rows.first_row + first, kv_head, problem.heads), selected.budget);
        }
        task.blocks = QueryTile(problem, task, simd_).get_blocks();
        if (query_range.begin > 0) {
          reused_page_count = std::max<Index>(reused_page_count, ceil_div(rows.length, kPageTokens));
        }
      }
    }
  }
  return reused_page_count;
}

Index Attention::split_long_tasks() {
  const auto get_cost = [](const Task& task) {
    return task.blocks.size() * ceil_div(task.query_range.size(), kTileRows);
  };
  const Index total =
      std::transform_reduce(unsplit_tasks_.begin(), unsplit_tasks_.end(), Index{0}, std::plus(), get_cost);
  tasks_.clear();
  merge_tasks_.clear();
  Index part_rows = 0;
  for (Task task : unsplit_tasks_) {
    if (pool_.get_thread_count() == 1 || task.blocks.size() <= 1 ||
        get_cost(task) * pool_.get_thread_count() * kSplitFactor <= total) {
      tasks_.push_back(task);
      continue;
    }
    task.first_part = part_rows;
    merge_tasks_.push_back(task);
    for (Index block = task.blocks.begin; block < task.blocks.end; ++block) {
      tasks_.push_back({task.sequence, task.kv_head, task.query_range, task.pages, {block, block + 1}, part_rows});
      part_rows += task.query_range.size();
    }
  }
  return part_rows;
}

PartialAttention Attention::get_partial(Index first_row, const QueryTile& tile) {
  return {sums_.slice_rows({first_row, first_row + tile.size()}), &softmax_[first_row]};
}

void Attention::merge_blocks(const Problem& problem, const Task& task, const QueryTile& tile, Index first_row,
                             const auto& get_part) {
  const auto merge_every = [&](Index stride, Index first_block, const PartialAttention& merged) {
    for (Index block = first_block; block < task.blocks.end; block += stride) {
      simd_.merge_partial(get_part(block), merged);
    }
  };
  const PartialAttention total = get_partial(first_row, tile);
  reset_partial(total);
  tile.add_sinks(total);
  // A class of one block needs no sum of its own, because merging it into an empty result changes no bit.
  if (!is_exact_ || (!problem.parts && task.blocks.end <= kPageClassCount)) {
    merge_every(1, task.blocks.begin, total);
    return tile.store_result(total);
  }
  const PartialAttention class_total = get_partial(first_row + kQueryTileRows, tile);
  const Range classes = problem.cache.partition.get_classes(task.kv_head);
  for (Index page_class = classes.begin; page_class < classes.end; ++page_class) {
    reset_partial(class_total);
    const Index skipped_count = std::max<Index>(0, task.blocks.begin - page_class);
    merge_every(kPageClassCount, page_class + round_up(skipped_count, kPageClassCount), class_total);
    if (problem.parts) {
      tile.store_result(class_total, page_class - classes.begin);
    } else {
      simd_.merge_partial(class_total, total);
    }
  }
  if (!problem.parts) tile.store_result(total);
}

void Attention::run(const Problem& problem) {
  reader_.open(problem, make_tasks(problem));
  const Index thread_count = pool_.get_thread_count();
  const Index stored_rows = split_long_tasks();
  const Heads& cached = problem.cache.heads;

  // The partial results of split tasks come first. Each thread then has one for a block, and two for `merge_blocks`.
  const auto get_first_row = [&](Index thread) { return stored_rows + thread * 3 * kQueryTileRows; };
  sums_ = sum_memory_.get_matrix(get_first_row(thread_count), cached.value_size);
  softmax_.resize(std::max<std::size_t>(softmax_.size(), sums_.row_count));
  const DType operand_type = select_arithmetic(simd_, problem.cache.format).operand_type;
  const Matrix queries = queries_.get_matrix(thread_count * kQueryTileRows, cached.key_size, operand_type);
  // The extra columns keep rows from mapping to the same cache sets.
  const Matrix scores = scores_.get_matrix(thread_count * kQueryTileRows, kBlockKeys + kMaxLanes);
  const Matrix weights = weights_.get_matrix(thread_count * kQueryTileRows, kBlockKeys + 2 * kMaxLanes, operand_type);

  pool_.run(std::ssize(tasks_), [&](Index index, int thread) {
    const Task& task = tasks_[index];
    const bool is_split = task.first_part >= 0;
    if (is_split && !owns_block(problem, task, task.blocks.begin)) return;
    const QueryTile tile(problem, task, simd_);
    const Range thread_rows = Range{0, tile.size()}.shift_by(thread * kQueryTileRows);
    const Workspace workspace{queries.slice_rows(thread_rows), scores.slice_rows(thread_rows),
                              weights.slice_rows(thread_rows)};
    const PartialAttention part = get_partial(is_split ? task.first_part : get_first_row(thread), tile);
    const auto attend = [&](Index block) {
      const BlockPages pages = tile.get_block_pages(block, reader_, thread);
      const auto get_next_pages = [&] {
        const Index next_block = block + (is_exact_ && task.blocks.size() > kPageClassCount ? kPageClassCount : 1);
        if (next_block < task.blocks.end && owns_block(problem, task, next_block)) {
          return tile.get_block_pages(next_block, reader_, thread);
        }
        const Task& next = tasks_[std::min(index + 1, std::ssize(tasks_) - 1)];
        if (next.blocks.empty() || !owns_block(problem, next, next.blocks.begin)) return pages;
        return QueryTile(problem, next, simd_).get_block_pages(next.blocks.begin, reader_, thread);
      };
      tile.attend_block(block, pages, reader_.has_latents() ? pages : get_next_pages(), workspace, part);
      return part;
    };
    tile.load_queries(workspace.queries);
    if (is_split) {
      attend(task.blocks.begin);
    } else {
      merge_blocks(problem, task, tile, get_first_row(thread) + kQueryTileRows, attend);
    }
  });
  pool_.run(std::ssize(merge_tasks_), [&](Index index, int thread) {
    const Task& task = merge_tasks_[index];
    const QueryTile tile(problem, task, simd_);
    merge_blocks(problem, task, tile, get_first_row(thread) + kQueryTileRows, [&](Index block) {
      return get_partial(task.first_part + (block - task.blocks.begin) * tile.size(), tile);
    });
  });
}

void Attention::run(const DenseAttentionOp& op) {
  const auto query_length = static_cast<std::int32_t>(op.queries.row_count / op.sequence_count);
  const auto key_length = static_cast<std::int32_t>(op.keys.row_count / op.sequence_count);
  if (key_length == 0) {
    for (Index row = 0; row < op.output.row_count; ++row) {
      std::fill_n(op.output.get_row<float>(row), op.output.column_count, 0.0F);
    }
    return;
  }
  const int pages_per_sequence = ceil_div(key_length, kPageTokens);
  std::vector<std::int32_t> pages(op.sequence_count * pages_per_sequence);
  std::ranges::iota(pages, 0);
  std::vector<SequenceRows> sequences(op.sequence_count);
  for (int i = 0; i < op.sequence_count; ++i) {
    sequences[i] = {i * query_length, query_length, key_length, i * pages_per_sequence};
  }

  KvCache cache{nullptr, std::ssize(pages), op.heads};
  cache.heads.key_size = round_up(op.heads.key_size, 2);
  const Buffer memory = map_pages(cache.page_count * kPageTokens * cache.heads.get_kv_elements_per_token() *
                                  get_element_size(simd_.dtype));
  cache.data = memory.get();
  const Index key_size = op.heads.key_size;
  const Index value_size = op.heads.value_size;
  const Matrix converted = queries_.get_matrix(pool_.get_thread_count(), std::max(key_size, value_size));
  pool_.run(cache.page_count, [&](Index page, int thread) {
    const Index first = page % pages_per_sequence * kPageTokens;
    for (Index slot = 0; slot < std::min<Index>(kPageTokens, key_length - first); ++slot) {
      const Index row = page / pages_per_sequence * key_length + first + slot;
      for (Index head = 0; head < op.heads.kv_count; ++head) {
        const CachedHead cached(cache, simd_.dtype, page, head);
        simd_.convert_from_f32(op.keys.get_row<float>(row) + head * key_size, key_size, 1, simd_.dtype,
                               converted.get_row(thread));
        cached.keys.write_row(slot, {0, key_size}, converted.get_row(thread));
        simd_.convert_from_f32(op.values.get_row<float>(row) + head * value_size, value_size, 1, simd_.dtype,
                               converted.get_row(thread));
        cached.values.write_column({0, value_size}, slot, converted.get_row(thread));
      }
    }
  });

  const Batch batch{sequences.data(), pages.data(), static_cast<int>(op.sequence_count)};
  run(Problem{{op.queries, cache, batch, op.scale, {}, op.output}, op.heads, op.causal, op.mask});
}

void Attention::run(const MergeAttentionOp& op) {
  const AttentionParts& parts = op.parts;
  const Matrix sums = sum_memory_.get_matrix(pool_.get_thread_count(), parts.value_size);
  pool_.run(parts.row_count, [&](Index row, int thread) {
    if (op.batch.get_sequence(row).length == 0) return;
    for (Index head = 0; head < parts.head_count; ++head) {
      SoftmaxState softmax;
      const PartialAttention merged{sums.slice_rows({thread, thread + 1}), &softmax};
      reset_partial(merged);
      if (op.sinks != nullptr) softmax = {op.sinks[head], 1};
      for (Index part_index = 0; part_index < parts.part_count; ++part_index) {
        float* const result = parts.get_result(part_index, head, row);
        SoftmaxState part_softmax{result[0], result[1]};
        const Matrix part_sums{result + AttentionParts::kHeaderSize, DType::f32, 1, parts.value_size};
        if (part_softmax.exp_sum != 0) simd_.merge_partial({part_sums, &part_softmax}, merged);
      }
      store_normalized(merged, 0, op.output.get_row<float>(row) + head * parts.value_size);
    }
  });
}

}  // namespace rankwise::cpu
