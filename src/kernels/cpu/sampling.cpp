#include "kernels/cpu/sampling.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

namespace rankwise::cpu {
namespace {

/// A tile of logits is skipped if its maximum shows that none of them can change the result.
constexpr Index kTileTokens = 256;
constexpr Index kTaskTokens = 64 * kTileTokens;

/// Consecutive logits of one row.
struct LogitSpan {
  std::span<const float> values;
  Token first_token = 0;

  LogitSpan subspan(Index offset, Index max_count) const {
    return {values.subspan(offset, std::min(max_count, size() - offset)), static_cast<Token>(first_token + offset)};
  }
  Index size() const { return std::ssize(values); }
};

LogitSpan get_logit_row(const LogitSlice& slice, Index row) {
  return {std::span(slice.values.get_row<float>(row), slice.values.column_count), slice.first_token};
}

/// Calls `body(row, logits)` for each span of `kTaskTokens` logits of each row, in parallel.
template <class Body>
void for_each_logit_span(const LogitSlice& slice, ThreadPool& pool, const Body& body) {
  const Index span_count = ceil_div(slice.values.column_count, kTaskTokens);
  pool.run(slice.values.row_count * span_count, [&](Index task, int /*thread*/) {
    const Index row = task / span_count;
    body(row, get_logit_row(slice, row).subspan(task % span_count * kTaskTokens, kTaskTokens));
  });
}

/// `get_histogram_weight` for top-p as a product of two table entries, which costs a quarter of an exponential.
class TopPWeightTable {
 public:
  TopPWeightTable() {
    for (int bin = 0; bin < kBinCount; ++bin) {
      coarse_[bin] = std::exp(static_cast<float>(bin * kBinCount) / -kLogitGapScale);
      fine_[bin] = static_cast<float>(get_histogram_weight(SamplingFilter::top_p, bin));
    }
  }

  std::uint64_t get_weight(std::uint32_t gap) const {
    return static_cast<std::int64_t>(coarse_[gap / kBinCount] * fine_[gap % kBinCount]);
  }

 private:
  std::array<float, kBinCount> coarse_{};
  std::array<float, kBinCount> fine_{};
};

PackedArgmax find_argmax(const LogitSpan& logits, const Simd& simd) {
  PackedArgmax best = 0;
  for (Index offset = 0; offset < logits.size(); offset += kTileTokens) {
    const LogitSpan tile = logits.subspan(offset, kTileTokens);
    best = std::max(best, pack_argmax(simd.find_max_logit(tile.values), tile.first_token));
  }
  const LogitSpan best_tile = logits.subspan(unpack_token(best) - logits.first_token, kTileTokens);
  best = 0;
  for (Token token = best_tile.first_token; const float logit : best_tile.values) {
    best = std::max(best, pack_logit(logit, token++));
  }
  return best;
}

/// A token's noise is below -log(uniform), so exceeding `best` requires uniform < exp(scaled_logit - best).
/// Returns that bound on its random bits, doubled to cover rounding. Few tokens pass, and only they need logarithms.
std::uint64_t get_random_bits_bound(PackedArgmax best, float scaled_logit) {
  const double uniform = 2 * std::exp(static_cast<double>(scaled_logit) - unpack_score(best));
  constexpr std::uint64_t kUnusedBits = (1U << 24) - 1;
  return uniform < 1 ? static_cast<std::uint64_t>(uniform * 0x1p64) | kUnusedBits : ~std::uint64_t{0};
}

PackedArgmax find_gumbel_argmax(const LogitSpan& logits, const SamplingState& state, float max_logit,
                                const Simd& simd) {
  PackedArgmax best = 0;
  for (Index offset = 0; offset < logits.size(); offset += kTileTokens) {
    const LogitSpan tile = logits.subspan(offset, kTileTokens);
    const float tile_max = simd.find_max_logit(tile.values);
    if (!state.passes_filters(tile_max, max_logit)) continue;
    const std::uint64_t bound = get_random_bits_bound(best, (tile_max - max_logit) * state.inverse_temperature);
    for (Token token = tile.first_token; const float logit : tile.values) {
      if (generate_random_bits(state.stream, token) <= bound) {
        best = std::max(best, pack_gumbel_score(state, logit, max_logit, token));
      }
      ++token;
    }
  }
  return best;
}

void update_top_k(const LogitSpan& tile, const Simd& simd, std::span<PackedArgmax> top_k) {
  if (top_k.empty() || pack_argmax(simd.find_max_logit(tile.values), tile.first_token) <= top_k.back()) return;
  for (Token token = tile.first_token; const float logit : tile.values) insert_top_k(top_k, pack_logit(logit, token++));
}

}  // namespace

void apply_penalties(const PenalizeOp& op, ThreadPool& pool) {
  pool.for_each_row(op.logits.values.row_count, kBinCount, [&](Index row) {
    bool has_record = false;
    for (int i = 0; i < op.penalties[row].record_count; ++i) has_record |= op.apply(row, op.get_record(row, i));
    if (!has_record) op.apply(row, {op.get_uncounted_token(row)});
  });
}

void mask_logits(const MaskLogitsOp& op, ThreadPool& pool) {
  const Range tokens = Range{0, op.logits.values.column_count}.shift_by(op.logits.first_token);
  pool.for_each_row(op.logits.values.row_count, tokens.size(), [&](Index row) {
    const std::uint32_t* const mask = op.find_mask(row);
    if (mask == nullptr) return;
    // Most words allow nearly all of their tokens, or none.
    for (Index word = tokens.begin / kMaskWordBits; word * kMaskWordBits < tokens.end; ++word) {
      const Range word_tokens = Range{0, kMaskWordBits}.shift_by(word * kMaskWordBits).intersect(tokens);
      float* const logits = op.logits.find_logit(row, static_cast<Token>(word_tokens.begin));
      if (mask[word] == 0) {
        std::fill_n(logits, word_tokens.size(), MaskLogitsOp::kMaskedLogit);
        continue;
      }
      std::uint32_t masked = ~mask[word] >> word_tokens.begin % kMaskWordBits;
      for (; masked != 0 && std::countr_zero(masked) < word_tokens.size(); masked &= masked - 1) {
        logits[std::countr_zero(masked)] = MaskLogitsOp::kMaskedLogit;
      }
    }
  });
}

void sample_tokens(const SampleOp& op, const Simd& simd, ThreadPool& pool) {
  std::fill_n(op.samples, op.logits.values.row_count, 0);
  for_each_logit_span(op.logits, pool, [&](Index row, const LogitSpan& logits) {
    const bool has_noise =
        op.states != nullptr && op.states[row].inverse_temperature != 0 && std::isfinite(unpack_score(op.argmax[row]));
    const PackedArgmax candidate = has_noise
                                       ? find_gumbel_argmax(logits, op.states[row], unpack_score(op.argmax[row]), simd)
                                       : find_argmax(logits, simd);
    const std::atomic_ref best(op.samples[row]);
    for (PackedArgmax current = best; current < candidate && !best.compare_exchange_weak(current, candidate);) {
    }
  });
}

void build_histograms(const HistogramOp& op, const Simd& simd, ThreadPool& pool) {
  static const TopPWeightTable weights;
  for_each_logit_span(op.logits, pool, [&](Index row, const LogitSpan& logits) {
    const SamplingState state = op.states[row];
    if (!state.uses_filter(op.filter)) return;
    const float max_logit = unpack_score(op.argmax[row]);
    const bool is_top_k = op.filter == SamplingFilter::top_k;
    std::array<std::uint64_t, kBinCount> histogram{};
    std::array<std::int32_t, kTileTokens> gaps{};
    for (Index offset = 0; offset < logits.size(); offset += kTileTokens) {
      const Index count = simd.filter_logit_gaps(logits.subspan(offset, kTileTokens).values, max_logit, state,
                                                 state.get_counted_gaps(op.level), gaps.data());
      for (const HistogramLevel level = op.level; const std::uint32_t gap : std::span(gaps).first(count)) {
        histogram[SamplingState::get_bin_index(gap, level)] += is_top_k ? 1 : weights.get_weight(gap);
      }
    }
    for (int bin = 0; bin < kBinCount; ++bin) {
      if (histogram[bin] != 0) std::atomic_ref(op.histograms[row * kBinCount + bin]) += histogram[bin];
    }
  });
}

void select_thresholds(const SelectThresholdOp& op, ThreadPool& pool) {
  pool.for_each_row(op.row_count, kBinCount, [&](Index row) {
    SamplingState& state = op.states[row];
    if (!state.uses_filter(op.filter)) return;
    const std::span histogram(op.histograms + row * kBinCount, kBinCount);
    std::uint64_t remaining =
        state.get_target_weight(op.filter, op.level, std::reduce(histogram.begin(), histogram.end()));
    int bin = 0;
    for (; bin < kBinCount && histogram[bin] < remaining; ++bin) remaining -= histogram[bin];
    if (bin < kBinCount) state.set_threshold_bin(bin, remaining, op.level);
    std::ranges::fill(histogram, 0);
  });
}

void compute_logprobs(const LogprobsOp& op, const Simd& simd, ThreadPool& pool) {
  pool.for_each_row(op.logits.values.row_count, op.logits.values.column_count, [&](Index row) {
    const LogitSpan logits = get_logit_row(op.logits, row);
    PartialLogprobs result{op.get_target_logit(row), unpack_score(op.argmax[row])};
    for (Index offset = 0; offset < logits.size(); offset += kTileTokens) {
      const LogitSpan tile = logits.subspan(offset, kTileTokens);
      if (!std::isnan(result.max_logit)) result.exp_sum += simd.sum_fixed_point_exp(tile.values, result.max_logit);
      update_top_k(tile, simd, std::span(result.top_logits).first(op.top_counts[row]));
    }
    op.output[row] = result;
  });
}

}  // namespace rankwise::cpu
