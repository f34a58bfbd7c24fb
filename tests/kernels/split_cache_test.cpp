// Attention over a cache that is split by page class. One backend simulates every rank in turn.

#include <array>
#include <ranges>
#include <set>

#include "kernels/attention_fixture.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

constexpr std::array kHeadsAndWindows{std::pair{Heads{4, 2, 2, 0, 16, 16}, 0},
                                      std::pair{Heads{6, 2, 3, 0, 6, 10}, 700}};

/// One long sequence, of which a step has the last position, a padding row, an early position and a chunk.
class SplitCacheFixture {
 public:
  SplitCacheFixture(Backend& backend, const Heads& heads, int window, KvFormat format = {})
      : backend_(backend),
        heads_(heads),
        window_(window),
        format_(format),
        length_((kPageClassCount + 2) * backend.get_class_run_length() * kPageTokens + 5),
        tokens_(HostMatrix::make_random(random_, length_, heads.kv_count * (2 * heads.key_size + heads.value_size),
                                        backend.get_dtype())),
        pages_(allocate_pages()),
        batch_(backend, {{0, {length_ - 1, length_}}, {}, {0, {2, 3}}, {0, {length_ - 12, length_ - 1}}},
               [&](const StepPart& /*part*/) { return pages_; }),
        queries_(HostMatrix::make_random(random_, batch_.get_row_count(), heads.get_query_columns().size(),
                                         backend.get_dtype())) {}

  HostMatrix attend_unsplit(const float* sinks = nullptr) const {
    const GuardedMatrix output(backend_, batch_.get_row_count(), heads_.get_output_width());
    run_rank({0, heads_.kv_count}, {}, [&](PagedAttentionOp& op) {
      op.output = output.get_view();
      op.mask.sinks = sinks;
    });
    return output.read();
  }

  /// Rank r owns the pairs of KV head and class in [boundaries[r], boundaries[r + 1]).
  HostMatrix attend_split(const std::vector<int>& boundaries, const float* sinks = nullptr) const {
    const Index row_count = batch_.get_row_count();
    const Index group_size = heads_.group_size * AttentionParts{{}, 1, 1, row_count, heads_.value_size}.get_size();
    std::vector<std::vector<float>> parts_by_kv_head(heads_.kv_count);
    for (std::size_t rank = 0; rank + 1 < boundaries.size(); ++rank) {
      const Range kv_heads{boundaries[rank] / kPageClassCount, ceil_div(boundaries[rank + 1], kPageClassCount)};
      const auto first_pair = static_cast<int>(kv_heads.begin) * kPageClassCount;
      const PagePartition partition{true, boundaries[rank] - first_pair, boundaries[rank + 1] - first_pair};
      AttentionParts parts{nullptr, backend_.is_exact() ? kPageClassCount : 1, kv_heads.size() * heads_.group_size,
                           row_count, heads_.value_size};
      const GuardedArray<float> memory(backend_, parts.get_size());
      parts.data = memory.data();
      run_rank(kv_heads, partition, [&](PagedAttentionOp& op) {
        op.parts = parts;
        op.mask.sinks = sinks;
      });
      const std::vector<float> results = memory.read();
      for (Index head = 0; head < kv_heads.size(); ++head) {
        for (Index part = 0; part < (backend_.is_exact() ? partition.get_classes(head).size() : 1); ++part) {
          parts_by_kv_head[kv_heads.begin + head].append_range(
              std::span(results).subspan((part * kv_heads.size() + head) * group_size, group_size));
        }
      }
    }
    std::vector<HostMatrix> outputs;
    for (const std::vector<float>& results : parts_by_kv_head) {
      const GuardedArray memory(backend_, results);
      const GuardedMatrix output(backend_, row_count, Index{heads_.group_size} * heads_.value_size);
      const AttentionParts parts{memory.data(), std::ssize(results) / group_size, heads_.group_size, row_count,
                                 heads_.value_size};
      backend_.run(MergeAttentionOp{parts, batch_.get_view(), output.get_view(), sinks});
      outputs.push_back(output.read());
    }
    return concatenate_columns(outputs);
  }

  /// Compares `actual` with float64. A sink is a key of zeros whose value is zero, and whose mask is its score.
  void check(const HostMatrix& actual, std::optional<double> sink = std::nullopt) const {
    Comparison comparison("merged attention", actual);
    const HostMatrix key_tokens = format_.is_fp8 ? round_to_fp8(tokens_, format_.key_scale) : tokens_;
    const HostMatrix value_tokens = format_.is_fp8 ? round_to_fp8(tokens_, format_.value_scale) : tokens_;
    const std::vector<double> zeros(std::max(heads_.key_size, heads_.value_size));
    for (Index row = 0; row < batch_.get_row_count(); ++row) comparison.expect_written(row, batch_[row].second >= 0);
    for (const Index row : {Index{0}, Index{2}, Index{3}, batch_.get_row_count() - 1}) {
      const Index position = batch_[row].second;
      for (const int head : {0, heads_.query_count - 1}) {
        const Index kv_head = head / heads_.group_size;
        std::vector<AttendedKey> keys;
        for (Index key = window_ > 0 ? std::max<Index>(0, position + 1 - window_) : 0; key <= position; ++key) {
          const Row values = value_tokens[key].last(Index{heads_.kv_count} * heads_.value_size);
          keys.push_back({get_head_slice(key_tokens[key], heads_.kv_count + kv_head, heads_.key_size),
                          get_head_slice(values, kv_head, heads_.value_size)});
        }
        if (sink) keys.push_back({Row(zeros).first(heads_.key_size), Row(zeros).first(heads_.value_size), *sink});
        const Row query = get_head_slice(queries_[row], head, heads_.key_size);
        for (Index column = Index{head} * heads_.value_size;
             const Bounded value :
             attend(query, keys, heads_.value_size, get_test_scale(heads_), Precision(backend_))) {
          comparison.expect(row, column++, value);
        }
      }
    }
    comparison.report();
  }

 private:
  Index get_page_count() const { return Index{2} * kPageClassCount * backend_.get_class_run_length(); }

  /// Returns a random page table, in which an exact backend's entries have the classes that it requires.
  std::vector<std::int32_t> allocate_pages() {
    std::vector<std::int32_t> unused = make_permutation(random_, get_page_count());
    std::vector<std::int32_t> pages;
    for (Index index = 0; index < ceil_div(length_, kPageTokens); ++index) {
      const auto page = std::ranges::find_if(unused, [&](int id) {
        return !backend_.is_exact() || get_page_class(id) == index / backend_.get_class_run_length() % kPageClassCount;
      });
      pages.push_back(*page);
      unused.erase(page);
    }
    return pages;
  }

  void run_rank(Range kv_heads, PagePartition partition, const auto& set_output) const {
    const auto slice_heads = [&](const HostMatrix& table, Index first_column, Index size) {
      return slice_table(table, {0, table.get_row_count()},
                         Range{kv_heads.begin * size, kv_heads.end * size}.shift_by(first_column));
    };
    Heads heads = heads_;
    heads.kv_count = static_cast<int>(kv_heads.size());
    heads.query_count = heads.kv_count * heads.group_size;
    const GuardedCache cache(backend_, heads, get_page_count(), partition, format_);
    std::vector<std::int32_t> slots(length_);
    for (int i = 0; i < length_; ++i) slots[i] = pages_[i / kPageTokens] * kPageTokens + i % kPageTokens;
    const Index key_width = Index{heads_.kv_count} * heads_.key_size;
    const HostMatrix keys = slice_heads(tokens_, key_width, heads_.key_size);
    cache.fill(concatenate_columns({keys, keys, slice_heads(tokens_, 2 * key_width, heads_.value_size)}), slots);

    const GuardedMatrix queries(backend_, slice_heads(queries_, 0, Index{heads_.group_size} * heads_.key_size));
    PagedAttentionOp op{queries.get_view(), cache.get_view(), batch_.get_view(), get_test_scale(heads_), {window_}};
    set_output(op);
    backend_.run(op);
    cache.read();
  }

  Backend& backend_;
  Heads heads_;
  int window_;
  KvFormat format_;
  int length_;
  Random random_{41};
  HostMatrix tokens_;  ///< Each row is [unused queries | keys | values].
  std::vector<std::int32_t> pages_;
  BatchFixture batch_;
  HostMatrix queries_;
};

void expect_same_unpadded_rows(const HostMatrix& split, const HostMatrix& unsplit) {
  for (const Range rows : {Range{0, 1}, Range{2, split.get_row_count()}}) {
    const Range columns{0, split.get_column_count()};
    expect_same_bits(slice_table(split, rows, columns), slice_table(unsplit, rows, columns));
  }
}

}  // namespace

TEST_CASE("the owned blocks of a page partition fill the cache without gaps or overlap", "[attention][split]") {
  constexpr Index kPageCount = Index{3} * kPageClassCount;
  for (int begin = 0; begin < kPageClassCount; begin += 5) {
    for (int end = begin; end <= 3 * kPageClassCount; end += 7) {
      CAPTURE(begin, end);
      const KvCache cache{nullptr, kPageCount, {.kv_count = ceil_div(end, kPageClassCount)}, {true, begin, end}};
      std::multiset<Index> indices;
      for (Index page = 0; page < kPageCount; ++page) {
        for (Index kv_head = 0; kv_head < cache.heads.kv_count; ++kv_head) {
          if (!cache.partition.owns_block(page, kv_head)) continue;
          indices.insert(cache.get_block_index(page, kv_head));
          REQUIRE(cache.partition.get_blocks(page).contains(cache.get_block_index(page, kv_head)));
        }
      }
      CHECK(std::ranges::equal(indices, std::views::iota(0, 3 * (end - begin))));
    }
  }
}

BACKEND_TEST("attention over a split cache matches float64", "[attention][split]") {
  for (const auto& [heads, window] : kHeadsAndWindows) {
    INFO(describe(heads) << ", window " << window);
    const SplitCacheFixture fixture(backend, heads, window);
    fixture.check(fixture.attend_split({0, 11, 52, 64}));
  }
}

EXACT_TEST("exact attention has the same bits over a split cache and over a whole one", "[attention][split]") {
  for (const auto& [heads, window] : kHeadsAndWindows) {
    INFO(describe(heads) << ", window " << window);
    const SplitCacheFixture fixture(backend, heads, window);
    const HostMatrix split = fixture.attend_split({0, 1, 31, 40, 64});
    fixture.check(split);
    expect_same_unpadded_rows(split, fixture.attend_unsplit());
  }
}

EXACT_TEST("sinks and an FP8 cache give the same bits over a split cache and over a whole one",
           "[attention][split][sinks]") {
  constexpr float kSink = 4.3F;
  const GuardedArray sinks(backend, std::vector{kSink, kSink});
  for (const KvFormat format : {KvFormat{}, KvFormat{true, 0.3F, 0.07F}}) {
    CAPTURE(format.is_fp8);
    const SplitCacheFixture fixture(backend, {2, 1, 2, 0, 16, 16}, 0, format);
    const HostMatrix split = fixture.attend_split({0, 9, 32}, sinks.data());
    fixture.check(split, kSink);
    expect_same_unpadded_rows(split, fixture.attend_unsplit(sinks.data()));
  }
}

BACKEND_TEST("an attention sink counts once, however many parts are merged", "[attention][split][sinks]") {
  constexpr float kSink = 3;
  const GuardedArray sinks(backend, std::vector{kSink, kSink});
  for (const KvFormat format : {KvFormat{}, KvFormat{true, 0.3F, 0.07F}}) {
    CAPTURE(format.is_fp8);
    const SplitCacheFixture fixture(backend, {2, 1, 2, 0, 16, 16}, 200, format);
    fixture.check(fixture.attend_split({0, 1, 32}, sinks.data()), kSink);
  }
}

}  // namespace rankwise::testing
