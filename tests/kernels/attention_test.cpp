#include <fmt/ranges.h>

#include <array>
#include <utility>

#include "kernels/fixtures.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

/// Checks random heads of `rows` of an output. `get_keys(row, head)` returns the visible keys of that query.
template <class GetKeys>
void check_rows(Backend& backend, Random& random, Comparison& output, const HostMatrix& queries, const Heads& heads,
                Range rows, Index sample_count, const GetKeys& get_keys) {
  for (const Index pair : sample_indices(random, rows.size() * heads.query_count, sample_count)) {
    const Index row = rows.begin + pair / heads.query_count;
    const auto head = static_cast<int>(pair % heads.query_count);
    Index column = Index{head} * heads.value_size;
    for (const Bounded value : attend(get_head_slice(queries[row], head, heads.key_size), get_keys(row, head),
                                      heads.value_size, get_test_scale(heads), Precision(backend))) {
      output.expect(row, column++, value);
    }
  }
}

/// A sequence's row count in the step, and its length.
using Sequence = std::pair<int, int>;
constexpr Sequence kPadding{1, 0};

int get_max_length() { return select_size(5000, 1100); }

/// A cache that is filled once and serves any batch. Sequences share its full pages in random orders, and end with the
/// partial page that has the required token count.
class PrefilledCache {
 public:
  PrefilledCache(Backend& backend, const Heads& heads)
      : backend_(backend),
        heads_(heads),
        random_(heads.query_count + heads.key_size),
        physical_pages_(make_permutation(random_, full_page_count_ + kPageTokens)),
        cache_(backend, heads, std::ssize(physical_pages_)) {
    std::vector<std::int32_t> slots;
    for (int page = 0; page < std::ssize(physical_pages_); ++page) {
      first_tokens_.push_back(std::ssize(slots));
      const int tokens = page < full_page_count_ ? kPageTokens : page - full_page_count_;
      for (int slot = 0; slot < tokens; ++slot) slots.push_back(physical_pages_[page] * kPageTokens + slot);
    }
    tokens_ = HostMatrix::make_random(random_, std::ssize(slots), get_key_width() + heads.get_kv_elements_per_token(),
                                      backend.get_dtype());
    cache_.fill(tokens_, slots);
  }

  /// Enables ALiBi in later checks, with slopes small enough that many keys contribute.
  void enable_alibi() {
    for (int head = 0; head < heads_.query_count; ++head) slopes_.push_back(0.3F / static_cast<float>(head + 1));
  }

  void check(const std::vector<Sequence>& sequences, int window = 0) {
    INFO(fmt::format("{}; window {}; {} sequences, (rows, length) = {}", describe(heads_), window, sequences.size(),
                     std::span(sequences).first(std::min<std::size_t>(sequences.size(), 12))));
    std::vector<SequenceRows> batch;
    std::vector<std::int32_t> pages;
    int rows = 0;
    for (const auto& [count, length] : sequences) {
      batch.push_back({rows, count, length, static_cast<std::int32_t>(pages.size())});
      rows += count;
      const std::vector<std::int32_t> order = make_permutation(random_, full_page_count_);
      pages.insert(pages.end(), order.begin(), order.begin() + length / kPageTokens);
      if (length % kPageTokens != 0) pages.push_back(full_page_count_ + length % kPageTokens);
    }
    const HostMatrix queries =
        HostMatrix::make_random(random_, rows, heads_.get_query_columns().size(), backend_.get_dtype());
    Comparison output("attention", run(queries, batch, pages, window));

    for (const SequenceRows& sequence : batch) {
      for (int row = 0; row < sequence.row_count; ++row) {
        output.expect_written(sequence.first_row + row, sequence.length > 0);
      }
    }
    const std::vector<Index> sampled = sample_indices(random_, std::ssize(batch), 12);
    for (const Index index : sampled) {
      const SequenceRows& sequence = batch[index];
      if (sequence.length == 0) continue;
      const Index visible_count = window > 0 ? std::min(window, sequence.length) : sequence.length;
      const Index sample_count =
          kMaxReferenceFlops / std::ssize(sampled) / (visible_count + 16) / (heads_.key_size + heads_.value_size);
      check_rows(backend_, random_, output, queries, heads_, Range{0, sequence.row_count}.shift_by(sequence.first_row),
                 sample_count, [&](Index row, int head) {
                   const Index end = sequence.length - sequence.row_count + row - sequence.first_row + 1;
                   return get_keys_at(&pages[sequence.page_table_offset],
                                      {std::max<Index>(0, end - visible_count), end}, head);
                 });
    }
    output.report();
  }

 private:
  Index get_key_width() const { return heads_.get_key_columns().size(); }

  HostMatrix run(const HostMatrix& queries, const std::vector<SequenceRows>& batch, std::vector<std::int32_t> pages,
                 int window) {
    for (std::int32_t& page : pages) page = physical_pages_[page];
    const auto decode_count =
        std::ranges::find_if(batch, [](const SequenceRows& s) { return s.row_count > 1; }) - batch.begin();
    const GuardedArray device_batch(backend_, batch);
    const GuardedArray device_pages(backend_, pages);
    const GuardedMatrix device_queries(backend_, queries);
    const GuardedMatrix output(backend_, queries.get_row_count(), heads_.get_output_width());
    const Batch view{device_batch.data(), device_pages.data(), static_cast<int>(batch.size()),
                     static_cast<int>(decode_count)};
    const GuardedArray slopes(backend_, slopes_);
    const PagedAttentionOp op{device_queries.get_view(),
                              cache_.get_view(),
                              view,
                              get_test_scale(heads_),
                              {window, slopes_.empty() ? nullptr : slopes.data()},
                              output.get_view()};
    backend_.run(op);
    const std::vector<std::byte> first = output.read_bytes();
    output.clear();
    backend_.run(op);
    if (!std::ranges::equal(first, output.read_bytes())) FAIL_CHECK("the second run is not bit-identical");
    return output.read();
  }

  std::vector<AttendedKey> get_keys_at(const std::int32_t* pages, Range positions, int head) const {
    const int kv_head = heads_.get_kv_head(head);
    std::vector<AttendedKey> keys;
    for (Index position = positions.begin; position < positions.end; ++position) {
      const Row token = tokens_[first_tokens_[pages[position / kPageTokens]] + position % kPageTokens];
      keys.push_back({get_head_slice(token.subspan(get_key_width()), kv_head, heads_.key_size),
                      get_head_slice(token.subspan(2 * get_key_width()), kv_head, heads_.value_size)});
      if (slopes_.empty()) continue;
      keys.back().mask = get_test_scale(heads_) * compute_reference_alibi(slopes_[head], position);
    }
    return keys;
  }

  int full_page_count_ = ceil_div(get_max_length(), kPageTokens) + 1;
  Backend& backend_;
  Heads heads_;
  Random random_;
  std::vector<std::int32_t> physical_pages_;  ///< Maps logical pages to cache pages.
  std::vector<Index> first_tokens_;
  GuardedCache cache_;
  HostMatrix tokens_;
  std::vector<float> slopes_;
};

/// Returns decode sequences, mostly short, mixed with padding rows.
std::vector<Sequence> make_decodes(Random& random, int count) {
  std::vector<Sequence> sequences;
  for (int i = 0; i < count; ++i) {
    const auto length = static_cast<int>(1 + sample_uniform_index(random, i % 16 == 0 ? get_max_length() : 400));
    sequences.push_back(i % 7 == 5 ? kPadding : Sequence{1, length});
  }
  return sequences;
}

// query_count, kv_count, group_size, group_offset, key_size, value_size.
constexpr std::array kHeads = {
    Heads{2, 2, 1, 0, 16, 16},   Heads{4, 2, 3, 2, 20, 20},      Heads{9, 3, 3, 0, 64, 64},
    Heads{9, 3, 7, 6, 64, 64},   Heads{71, 1, 71, 0, 64, 64},    Heads{30, 2, 71, 50, 16, 16},
    Heads{3, 2, 4, 3, 80, 80},   Heads{2, 2, 1, 0, 96, 96},      Heads{8, 2, 4, 0, 128, 128},
    Heads{8, 1, 8, 0, 128, 128}, Heads{22, 2, 20, 17, 128, 128}, Heads{3, 1, 8, 2, 256, 256},
    Heads{4, 1, 4, 0, 96, 64},   Heads{3, 1, 3, 0, 20, 80},      Heads{2, 1, 2, 0, 192, 128}};

// One for each kernel instance, and groups that span several units.
constexpr std::array kEmulatedHeads = {
    Heads{4, 2, 3, 2, 20, 20},   Heads{5, 2, 7, 4, 64, 64},   Heads{11, 2, 71, 62, 16, 16}, Heads{2, 1, 2, 0, 96, 96},
    Heads{2, 1, 2, 0, 128, 128}, Heads{1, 1, 8, 2, 256, 256}, Heads{2, 1, 2, 0, 96, 64}};

enum class Mask : std::uint8_t { none, shared, per_sequence, per_head };

struct DenseShape {
  Heads heads;
  Index sequence_count, query_length, key_length;
};

/// Masks all keys for every fifth query of a plane, and a third of the keys for the others.
HostMatrix make_mask(Random& random, Index planes, const DenseShape& shape) {
  HostMatrix mask(planes * shape.query_length, shape.key_length);
  for (Index row = 0; row < mask.get_row_count(); ++row) {
    for (double& value : mask[row]) {
      const bool is_masked = row % shape.query_length % 5 == 3 || sample_uniform_index(random, 3) == 0;
      value = is_masked ? -kInfinity : static_cast<double>(sample_uniform_index(random, 65) - 32) / 16;
    }
  }
  return mask;
}

void check_dense(Backend& backend, Random& random, const DenseShape& shape, bool causal, Mask kind) {
  const Heads& heads = shape.heads;
  INFO(fmt::format("{}; {} sequences of {} queries and {} keys; causal {}; mask kind {}", describe(heads),
                   shape.sequence_count, shape.query_length, shape.key_length, causal, static_cast<int>(kind)));
  const Index head_planes = kind == Mask::per_head ? 1 : 0;
  const Index sequence_planes = kind == Mask::per_head ? heads.query_count : Index{kind == Mask::per_sequence};
  const HostMatrix mask =
      make_mask(random, kind == Mask::none ? 0 : std::max<Index>(1, shape.sequence_count * sequence_planes), shape);
  const GuardedArray<float> device_mask(backend, mask.get_row_count() * mask.get_column_count());
  upload(backend, mask,
         {device_mask.data(), DType::f32, mask.get_row_count(), mask.get_column_count(), mask.get_column_count()});
  const Index plane = shape.query_length * shape.key_length;
  const ScoreMask view{kind == Mask::none ? nullptr : device_mask.data(), sequence_planes * plane, head_planes * plane};

  // Keys and values are column slices of one matrix, as after a fused projection.
  const Index key_width = heads.get_key_columns().size();
  const HostMatrix queries = HostMatrix::make_random(random, shape.sequence_count * shape.query_length,
                                                     heads.get_query_columns().size(), backend.get_dtype());
  const HostMatrix tokens = HostMatrix::make_random(random, shape.sequence_count * shape.key_length,
                                                    heads.get_kv_elements_per_token(), backend.get_dtype());
  const GuardedMatrix device_queries(backend, queries);
  const GuardedMatrix device_tokens(backend, tokens);
  const GuardedMatrix result(backend, queries.get_row_count(), heads.get_output_width());
  backend.run(DenseAttentionOp{device_queries.get_view(), device_tokens.get_view().slice_columns({0, key_width}),
                               device_tokens.get_view().slice_columns({key_width, tokens.get_column_count()}), heads,
                               shape.sequence_count, get_test_scale(heads), causal, view, result.get_view()});

  Comparison output("attention", result.read());
  for (Index row = 0; row < queries.get_row_count(); ++row) output.expect_written(row);
  const Index sample_count = kMaxReferenceFlops / (shape.key_length + 16) / (heads.key_size + heads.value_size);
  check_rows(backend, random, output, queries, heads, {0, queries.get_row_count()}, sample_count,
             [&](Index row, int head) {
               const Index sequence = row / shape.query_length;
               const Index query = row % shape.query_length;
               const Index mask_row = (sequence * sequence_planes + head * head_planes) * shape.query_length + query;
               std::vector<AttendedKey> keys;
               for (Index key = 0;
                    key < (causal ? query + shape.key_length - shape.query_length + 1 : shape.key_length); ++key) {
                 const Row token = tokens[sequence * shape.key_length + key];
                 keys.push_back({get_head_slice(token, heads.get_kv_head(head), heads.key_size),
                                 get_head_slice(token.subspan(key_width), heads.get_kv_head(head), heads.value_size),
                                 kind == Mask::none ? 0 : mask[mask_row][key]});
               }
               return keys;
             });
  output.report();
}

}  // namespace

BACKEND_TEST("paged attention matches float64", "[attention]") {
  Random random(3);
  constexpr std::array kWindows = {11, 100, 300};
  const std::array batch_sizes = {select_size(200, 70), 33, select_size(64, 12)};
  for (std::size_t iteration = 0; const Heads& heads : select_size<std::span<const Heads>>(kHeads, kEmulatedHeads)) {
    // One kernel serves every head size in f32.
    if (is_gpu_emulated && backend.get_dtype() == DType::f32 && heads.key_size > 64) continue;
    PrefilledCache cache(backend, heads);
    const int window = kWindows[++iteration % 3];
    const int chunk = heads.query_count > 9 ? select_size(150, 40) : select_size(700, 150);
    cache.check({{1, 1}});
    cache.check({{1, get_max_length()}});
    cache.check({{1, 64}, {1, 65}, kPadding, {1, 256}, {1, 1025}, kPadding});
    cache.check(make_decodes(random, batch_sizes[iteration / 2 % 3]));
    cache.check(make_decodes(random, 8), window);
    cache.check({{2, 2}, {64, 64}, {129, 129}});
    cache.check({{chunk, chunk + 37}});
    cache.check({{17, select_size(2100, 600)}});
    cache.check({{5, get_max_length()}});
    cache.check({{1, 90}, {8, 258}, {2, 2}, {3, 640}, {16, 331}}, iteration % 2 == 0 ? 0 : window);
    cache.check({{chunk / 2, chunk / 2 + 421}}, window);
    cache.check({{1, 700}, kPadding, {1, 3}, {70, 333}, {1, 130}, {2, 65}, {33, 33}}, iteration % 2 == 0 ? window : 0);
    cache.enable_alibi();
    cache.check({{1, 700}, {70, 333}});
    cache.check({{4, 130}});
  }
}

BACKEND_TEST("dense attention matches float64", "[attention][dense]") {
  Random random(4);
  for (const DenseShape& shape :
       {DenseShape{{4, 2, 2, 0, 16, 16}, 2, 9, 9}, DenseShape{{4, 2, 3, 2, 7, 5}, 3, 5, 70},
        DenseShape{{3, 3, 1, 0, 33, 67}, 2, 70, 13}, DenseShape{{8, 1, 8, 0, 128, 64}, 2, 1, 300},
        DenseShape{{2, 1, 2, 0, 64, 64}, 1, select_size(650, 70), 333}, DenseShape{{2, 1, 2, 0, 16, 16}, 2, 3, 0}}) {
    for (const bool causal : {false, true}) {
      for (const Mask mask : {Mask::none, Mask::shared, Mask::per_sequence, Mask::per_head}) {
        check_dense(backend, random, shape, causal, mask);
      }
    }
  }
}

}  // namespace rankwise::testing
