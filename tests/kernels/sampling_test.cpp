#include <array>
#include <utility>

#include "kernels/fixtures.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

constexpr Token kFirstToken = 1000;
constexpr std::array<Index, 4> kWidths = {0, 1, 131, 150000};

/// Rows 0 to 4: spread out, nearly flat, all negative, full of ties, and partly the lowest float. Then rows with two
/// NaNs.
HostMatrix make_logits(Random& random, Index rows, Index columns) {
  HostMatrix logits(rows, columns);
  std::normal_distribution<float> normal;
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      const float x = normal(random);
      const std::array<double, 5> kinds = {4 * x, x / 8, x - 50, std::min(std::round(x), 2.0F),
                                           column % 3 == 1 ? std::numeric_limits<float>::lowest() : x};
      logits[row][column] = kinds[row % kinds.size()];
    }
    if (row >= 5 && columns > 0) logits[row][columns * 2 / 3] = logits[row][columns - 1] = std::nan("");
  }
  return logits;
}

/// Returns the index of the first NaN, or else of the first maximum.
Index find_argmax(Row row) {
  const auto nan = std::ranges::find_if(row, [](double logit) { return std::isnan(logit); });
  return (nan != row.end() ? nan : std::ranges::max_element(row)) - row.begin();
}

std::vector<PackedArgmax> sample_tokens(Backend& backend, const LogitSlice& logits,
                                        const SamplingState* states = nullptr, const PackedArgmax* argmax = nullptr) {
  const GuardedArray<PackedArgmax> samples(backend, logits.values.row_count);
  backend.run(SampleOp{logits, states, argmax, samples.data()});
  return samples.read();
}

/// Runs each stage of sampling on rows of logits, and checks it.
class SamplingCase {
 public:
  SamplingCase(Backend& backend, const HostMatrix& logits, const std::vector<SamplingState>& states)
      : backend_(backend),
        logits_(logits),
        device_logits_(backend, logits, DType::f32),
        argmax_(backend, sample_tokens(backend, get_slice({0, logits.get_column_count()}))),
        states_(backend, states),
        histograms_(backend, std::vector<std::uint64_t>(states.size() * kBinCount)) {}

  void check_filter(SamplingFilter filter) {
    INFO((filter == SamplingFilter::top_k ? "top-k" : "top-p"));
    const std::vector<SamplingState> before = states_.read();
    for (const HistogramLevel level : {HistogramLevel::coarse, HistogramLevel::fine}) {
      for (const LogitSlice& half : get_halves()) {
        backend_.run(HistogramOp{half, states_.data(), argmax_.data(), filter, level, histograms_.data()});
      }
      check_histograms(filter, level);
      backend_.run(SelectThresholdOp{logits_.get_row_count(), states_.data(), filter, level, histograms_.data()});
      CHECK(std::ranges::count(histograms_.read(), 0) == logits_.get_row_count() * kBinCount);
    }
    const std::vector<SamplingState> after = states_.read();
    for (Index row = 0; row < logits_.get_row_count(); ++row) {
      check_limit(row, filter, before[row], after[row].gap_limit);
    }
  }

  /// The sampled token's Gumbel score must be the maximum, as far as f32 can tell, and must not depend on the split.
  void check_samples() {
    const std::vector<SamplingState> states = states_.read();
    const std::vector<PackedArgmax> samples =
        sample_tokens(backend_, get_slice({0, logits_.get_column_count()}), states_.data(), argmax_.data());
    const std::vector<PackedArgmax> low = sample_tokens(backend_, get_halves()[0], states_.data(), argmax_.data());
    const std::vector<PackedArgmax> high = sample_tokens(backend_, get_halves()[1], states_.data(), argmax_.data());
    for (Index row = 0; row < logits_.get_row_count(); ++row) {
      const Index column = unpack_token(samples[row]) - kFirstToken;
      INFO(fmt::format("row {} chose column {}", row, column));
      CHECK(std::max(low[row], high[row]) == samples[row]);
      REQUIRE(Range{0, logits_.get_column_count()}.contains(column));
      const float max_logit = get_max_logit(row);
      if (states[row].inverse_temperature == 0 || std::isnan(max_logit)) {
        CHECK(column == find_argmax(logits_[row]));
        continue;
      }
      double best = -kInfinity;
      for (Index i = 0; i < logits_.get_column_count(); ++i) {
        best = std::max(best, get_gumbel_score(states[row], logits_[row][i], max_logit, i));
      }
      const double tolerance = 4 * kUlp * 32;  // A few roundings of terms below 32.
      CHECK(get_gumbel_score(states[row], logits_[row][column], max_logit, column) >= best - 2 * tolerance);
      CHECK(std::abs(unpack_score(samples[row]) - best) <= tolerance);
    }
  }

 private:
  float get_max_logit(Index row) const { return static_cast<float>(logits_[row][find_argmax(logits_[row])]); }

  LogitSlice get_slice(Range columns) const {
    return {device_logits_.get_view().slice_columns(columns), static_cast<Token>(kFirstToken + columns.begin)};
  }
  std::array<LogitSlice, 2> get_halves() const {
    const Index middle = logits_.get_column_count() / 16 * 8;
    return {get_slice({0, middle}), get_slice({middle, logits_.get_column_count()})};
  }

  static double get_weight(SamplingFilter filter, std::uint32_t gap) {
    return filter == SamplingFilter::top_k ? 1 : std::exp(gap / -double{kLogitGapScale}) * 0x1p40;
  }

  static double get_gumbel_score(const SamplingState& state, double logit, float max_logit, Index column) {
    if (state.get_logit_gap(static_cast<float>(logit), max_logit) > state.gap_limit) return -kInfinity;
    const double uniform =
        (static_cast<double>(generate_random_bits(state.stream, kFirstToken + column) >> 24) + 0.5) * 0x1p-40;
    // The winner's uniform is rounded to f32 before the logarithms, which magnify that near one.
    const double rounded = static_cast<float>(uniform) * 0x1.FFFFFCp-1F;
    return (logit - max_logit) * state.inverse_temperature - std::log(-std::log1p(-rounded));
  }

  /// Counts are exact. A probability may be off by a few units in its last place, and is rounded down.
  void check_histograms(SamplingFilter filter, HistogramLevel level) {
    const std::vector<SamplingState> states = states_.read();
    const std::vector<std::uint64_t> histograms = histograms_.read();
    HostMatrix actual(logits_.get_row_count(), kBinCount);
    std::ranges::copy(histograms, actual[0].data());
    Comparison comparison(level == HistogramLevel::coarse ? "coarse histograms" : "fine histograms", actual);
    for (Index row = 0; row < logits_.get_row_count(); ++row) {
      std::vector<Bounded> bins(kBinCount);
      const float max_logit = get_max_logit(row);
      for (const double logit : states[row].uses_filter(filter) ? logits_[row] : Row{}) {
        const std::uint32_t gap = states[row].get_logit_gap(static_cast<float>(logit), max_logit);
        const int bin = states[row].find_bin(gap, level);
        if (bin < 0) continue;
        const double added = get_weight(filter, gap);
        bins[bin].value += added;
        if (filter == SamplingFilter::top_p) bins[bin].error += 4 * kUlp * added + 1;
      }
      for (Index bin = 0; bin < kBinCount; ++bin) comparison.expect(row, bin, bins[bin]);
    }
    comparison.report();
  }

  /// The limit keeps enough weight, and any lower limit would not.
  void check_limit(Index row, SamplingFilter filter, const SamplingState& state, std::uint32_t limit) {
    INFO(fmt::format("row {} has gap limit {}", row, limit));
    const float max_logit = get_max_logit(row);
    if (std::isnan(max_logit)) return;
    if (!state.uses_filter(filter)) {
      CHECK(limit == state.gap_limit);
      return;
    }
    double total = 0, kept = 0, above = 0;
    for (const double logit : logits_[row]) {
      const std::uint32_t gap = state.get_logit_gap(static_cast<float>(logit), max_logit);
      const double added = gap <= state.gap_limit ? get_weight(filter, gap) : 0;
      total += added;
      kept += gap <= limit ? added : 0;
      above += gap < limit ? added : 0;
    }
    const double target = filter == SamplingFilter::top_k ? std::min<double>(state.top_k, total) : state.top_p * total;
    const double tolerance =
        filter == SamplingFilter::top_k ? 0 : 8 * kUlp * total + static_cast<double>(logits_.get_column_count());
    CHECK(kept >= target - tolerance);
    CHECK(above < target + tolerance);
  }

  Backend& backend_;
  const HostMatrix& logits_;
  GuardedMatrix device_logits_;
  GuardedArray<PackedArgmax> argmax_;
  GuardedArray<SamplingState> states_;
  GuardedArray<std::uint64_t> histograms_;
};

}  // namespace

BACKEND_TEST("greedy sampling returns the first maximum logit, or the first NaN", "[sampling]") {
  Random random(10);
  for (const Index columns : kWidths) {
    const HostMatrix logits = make_logits(random, 6, columns);
    const GuardedMatrix device_logits(backend, logits, DType::f32);
    const std::vector<PackedArgmax> samples = sample_tokens(backend, {device_logits.get_view(), kFirstToken});
    for (Index row = 0; row < logits.get_row_count(); ++row) {
      INFO(fmt::format("row {} of {} columns chose {}", row, columns, unpack_token(samples[row]) - kFirstToken));
      const Index best = find_argmax(logits[row]);
      CHECK(samples[row] ==
            (columns == 0 ? 0 : pack_argmax(static_cast<float>(logits[row][best]), kFirstToken + best)));
    }
  }
}

BACKEND_TEST("top-k, top-p and Gumbel sampling match float64", "[sampling]") {
  Random random(11);
  constexpr std::array kStates = {SamplingState{0, 1.25F, 0, 0.9F},  SamplingState{0, 0.5F, 40, 1},
                                  SamplingState{0, 1, 100, 0.5F},    SamplingState{0, 1, 0, 1},
                                  SamplingState{0, 0, 5, 0.5F},      SamplingState{0, 2, 1, 1},
                                  SamplingState{0, 1, 200000, 1e-6F}};
  for (const Index columns : std::span(kWidths).subspan(1)) {
    const HostMatrix logits = make_logits(random, 6, columns);
    for (std::size_t iteration = 0; iteration < (columns > 1000 ? 2 : kStates.size()); ++iteration) {
      INFO(fmt::format("{} columns; row r has state (r + {}) % {}", columns, 6 * iteration, kStates.size()));
      std::vector<SamplingState> states;
      for (Index row = 0; row < logits.get_row_count(); ++row) {
        states.emplace_back(kStates[(row + 6 * iteration) % kStates.size()]).stream = random();
      }
      SamplingCase test(backend, logits, states);
      test.check_filter(SamplingFilter::top_k);
      test.check_filter(SamplingFilter::top_p);
      test.check_samples();
    }
  }
}

BACKEND_TEST("sampled tokens follow the softmax", "[sampling]") {
  constexpr Index kRows = 4000;
  constexpr std::array kProbabilities = {0.5, 0.05, 0.25, 0.2};
  Random random(12);
  HostMatrix logits(kRows, kProbabilities.size());
  std::vector<SamplingState> states;
  for (Index row = 0; row < kRows; ++row) {
    std::ranges::transform(kProbabilities, logits[row].begin(),
                           [](double probability) { return 2 * std::log(probability); });
    states.push_back({.stream = random(), .inverse_temperature = 0.5F});
  }
  const GuardedMatrix device_logits(backend, logits, DType::f32);
  const GuardedArray device_states(backend, states);
  const GuardedArray argmax(backend, sample_tokens(backend, {device_logits.get_view()}));
  const std::vector<PackedArgmax> samples =
      sample_tokens(backend, {device_logits.get_view()}, device_states.data(), argmax.data());
  for (Token token = 0; const double probability : kProbabilities) {
    const auto count = static_cast<double>(std::ranges::count(samples, token++, unpack_token));
    CHECK(std::abs(count - kRows * probability) < 5 * std::sqrt(kRows * probability * (1 - probability)));
  }
}

BACKEND_TEST("penalties match float64, with or without a record of the last token", "[sampling]") {
  constexpr Index kColumns = 2000;
  constexpr std::int32_t kRecords = 700;  // Of every third token, from one that an earlier rank holds.
  const auto make_record = [](int i) {
    return TokenRecord{kFirstToken - 30 + 3 * i, static_cast<float>(i % 5 - 2), i % 4 - 1};
  };
  std::vector<std::int32_t> table{0};
  for (int i = 0; i < kRecords; ++i) {
    for (const std::int32_t word : std::bit_cast<std::array<std::int32_t, 3>>(make_record(i))) table.push_back(word);
  }
  const std::vector<Token> last_tokens{kFirstToken + 6, kFirstToken + 9, kFirstToken + 7, 5};
  std::vector<PackedArgmax> samples;
  std::vector<Penalty> penalties;
  for (Token row = 0; const Token token : last_tokens) {
    samples.push_back(pack_argmax(1, token));
    penalties.push_back({1.5F, 0.25F, -0.5F, 1, kRecords, -1 - row++});
  }
  penalties.emplace_back();

  Random random(14);
  const HostMatrix logits = make_logits(random, 5, kColumns);
  const GuardedMatrix device_logits(backend, logits, DType::f32);
  const GuardedArray device_penalties(backend, penalties);
  const GuardedArray device_table(backend, table);
  const GuardedArray device_samples(backend, samples);
  backend.run(PenalizeOp{
      {device_logits.get_view(), kFirstToken}, device_penalties.data(), device_table.data(), device_samples.data()});
  const HostMatrix changed = device_logits.read();

  CHECK(std::ranges::equal(changed[4], logits[4]));
  for (Index row = 0; row < std::ssize(last_tokens); ++row) {
    double max_error = 0;
    for (int column = 0; column < kColumns; ++column) {
      const TokenRecord record = column % 3 == 0 ? make_record(column / 3 + 10) : TokenRecord{};
      const int count = kFirstToken + column == last_tokens[row] ? std::max(record.count, 0) + 1 : record.count;
      double expected = logits[row][column] + record.bias;
      if (count >= 0) expected *= expected < 0 ? 1.5 : 1 / 1.5;
      if (count > 0) expected += 0.5 * count - 0.25;
      max_error = std::max(max_error, std::abs(changed[row][column] - expected) / (4 + std::abs(expected)));
    }
    CHECK(max_error <= 4 * kUlp);
  }
}

BACKEND_TEST("an infinite logit of either sign is sampled as NaN", "[sampling]") {
  Random random(15);
  HostMatrix logits = make_logits(random, 4, 5000);
  for (Index row = 0; row < logits.get_row_count(); ++row) logits[row][4321] = row % 2 == 0 ? kInfinity : -kInfinity;
  const GuardedMatrix device_logits(backend, logits, DType::f32);
  const GuardedArray argmax(backend, sample_tokens(backend, {device_logits.get_view()}));
  const GuardedArray states(backend, std::vector<SamplingState>{{}, {}, {1, 1}, {2, 1}});
  for (const PackedArgmax packed : sample_tokens(backend, {device_logits.get_view()}, states.data(), argmax.data())) {
    CHECK(std::isnan(unpack_score(packed)));
    CHECK(unpack_token(packed) == 4321);
  }
}

BACKEND_TEST("penalties saturate finite logits and preserve non-finite ones", "[sampling]") {
  constexpr float kMax = std::numeric_limits<float>::max();
  const std::array<double, 6> input{8, -8, 0, kInfinity, -kInfinity, std::nan("")};
  HostMatrix logits(2, input.size());
  std::vector<std::int32_t> table;
  for (Token token = 0; token < std::ssize(input); ++token) {
    logits[0][token] = logits[1][token] = input.at(token);
    table.append_range(std::bit_cast<std::array<std::int32_t, 3>>(TokenRecord{token, 0, 0}));
  }
  const GuardedMatrix device_logits(backend, logits, DType::f32);
  const GuardedArray penalties(backend, std::vector<Penalty>{{0x1p-126F, 0, 0, 0, 6}, {0x1p126F, 0, 0, 0, 6}});
  const GuardedArray device_table(backend, table);
  backend.run(PenalizeOp{{device_logits.get_view()}, penalties.data(), device_table.data()});
  const HostMatrix result = device_logits.read();
  CHECK(std::ranges::equal(result[0].first(5), std::array<double, 5>{kMax, -0x1p-123, 0, kInfinity, -kInfinity}));
  CHECK(std::ranges::equal(result[1].first(5), std::array<double, 5>{0x1p-123, -kMax, 0, kInfinity, -kInfinity}));
  CHECK((std::isnan(result[0][5]) && std::isnan(result[1][5])));
}

namespace {

/// Returns the `count` largest packed logits, padded with zeros. Ties go to the lower id.
std::vector<PackedArgmax> find_top_logits(Row row, Index count) {
  std::vector<PackedArgmax> packed;
  for (Token token = kFirstToken; const double logit : row) {
    packed.push_back(pack_argmax(static_cast<float>(logit), token++));
  }
  const auto middle = packed.begin() + std::min(count, std::ssize(packed));
  std::ranges::partial_sort(packed, middle, std::greater{});
  packed.resize(count);
  packed.resize(kMaxTopLogprobs);
  return packed;
}

/// Runs `LogprobsOp` on `columns` of `logits`. The sampled token of every row is `sampled_token`.
std::vector<PartialLogprobs> compute_logprobs(Backend& backend, const Matrix& logits, Range columns,
                                              const std::vector<Token>& targets,
                                              const std::vector<std::int32_t>& top_counts, Token sampled_token = 0) {
  const GuardedArray argmax(backend, sample_tokens(backend, {logits, kFirstToken}));
  const GuardedArray samples(backend, std::vector(logits.row_count, pack_argmax(1, sampled_token)));
  const GuardedArray device_targets(backend, targets);
  const GuardedArray device_top_counts(backend, top_counts);
  const GuardedArray<PartialLogprobs> output(backend, logits.row_count);
  backend.run(LogprobsOp{{logits.slice_columns(columns), static_cast<Token>(kFirstToken + columns.begin)},
                         device_targets.data(),
                         device_top_counts.data(),
                         argmax.data(),
                         samples.data(),
                         output.data()});
  return output.read();
}

}  // namespace

BACKEND_TEST("logprobs and top logprobs match float64", "[sampling]") {
  Random random(13);
  for (const Index columns : kWidths) {
    const HostMatrix logits = make_logits(random, 6, columns);
    const std::array<Index, 6> target_columns = {0, columns - 1, columns, -1, columns / 2, 0};
    std::vector<Token> targets(target_columns.begin(), target_columns.end());
    for (Token& token : targets) token += kFirstToken;
    const Token sampled_token = std::exchange(targets[4], -1);
    const std::vector<std::int32_t> top_counts{kMaxTopLogprobs, 0, 1, 7, kMaxTopLogprobs, 0};
    const GuardedMatrix device_logits(backend, logits, DType::f32);
    const std::vector<PartialLogprobs> results =
        compute_logprobs(backend, device_logits.get_view(), {0, columns}, targets, top_counts, sampled_token);
    for (Index row = 0; const PartialLogprobs& result : results) {
      CAPTURE(row, columns);
      const Row values = logits[row];
      const Index target_column = target_columns.at(row);
      CHECK(std::ranges::equal(result.top_logits, find_top_logits(values, top_counts[row++])));
      double total = 0;
      for (const double logit : values) total += std::exp(logit);
      if (columns == 0 || std::isnan(total)) {
        CHECK((std::isnan(result.max_logit) && result.exp_sum == 0));
      } else {
        const double expected = std::log(total);
        const double log_sum_exp = result.max_logit + std::log(static_cast<double>(result.exp_sum) * 0x1p-40);
        CHECK(std::abs(log_sum_exp - expected) <= 4 * kUlp);
      }
      if (std::isnan(total)) continue;
      CHECK(result.target_logit == (Range{0, columns}.contains(target_column) ? values[target_column] : -kInfinity));
    }
  }
}

BACKEND_TEST("top logprobs are correct for constant, ascending and descending rows", "[sampling]") {
  constexpr Index kColumns = 5000;
  for (const Index row_count : {3, 129}) {  // A GPU uses several blocks per row for 3 rows, and one for 129.
    HostMatrix logits(row_count, kColumns);
    for (Index column = 0; column < kColumns; ++column) {
      logits[1][column] = static_cast<double>(column) / 256;
      logits[2][column] = -logits[1][column];
    }
    std::vector<std::int32_t> top_counts(3, kMaxTopLogprobs);
    top_counts.resize(row_count);
    const GuardedMatrix device_logits(backend, logits, DType::f32);
    const std::vector<PartialLogprobs> results =
        compute_logprobs(backend, device_logits.get_view(), {0, kColumns}, std::vector<Token>(row_count), top_counts);
    for (Index row = 0; row < 3; ++row) {
      CAPTURE(row_count, row);
      CHECK(std::ranges::equal(results[row].top_logits, find_top_logits(logits[row], kMaxTopLogprobs)));
    }
    CHECK(results[0].exp_sum == std::uint64_t{kColumns} << 40);
  }
}

BACKEND_TEST("the softmax denominator has the same bits for every split of the vocabulary", "[sampling]") {
  constexpr Index kRows = 5;
  constexpr Index kColumns = 20003;
  Random random(16);
  const GuardedMatrix logits(backend, make_logits(random, kRows, kColumns), DType::f32);
  const auto compute_sums = [&](const std::vector<Index>& boundaries) {
    std::vector<std::uint64_t> sums(kRows);
    for (std::size_t i = 1; i < boundaries.size(); ++i) {
      const auto parts = compute_logprobs(backend, logits.get_view(), {boundaries[i - 1], boundaries[i]},
                                          std::vector<Token>(kRows), std::vector<std::int32_t>(kRows));
      for (Index row = 0; row < kRows; ++row) sums[row] += parts[row].exp_sum;
    }
    return sums;
  };
  const std::vector<std::uint64_t> expected = compute_sums({0, kColumns});
  CHECK(compute_sums({0, 6656, 13312, kColumns}) == expected);
  CHECK(compute_sums({0, 0, 8, 4104, 20000, kColumns}) == expected);
}

BACKEND_TEST("a mask lowers the disallowed logits of any slice of the vocabulary", "[sampling]") {
  constexpr Index kVocabularySize = 5000;
  constexpr Index kWordCount = (kVocabularySize + 31) / 32;
  std::mt19937 random(1);
  // Row 1 has no mask.
  std::vector<std::uint32_t> table{3 + kWordCount, 0, 3};
  for (Index word = 0; word < 2 * kWordCount; ++word) {
    table.push_back(std::array{0U, ~0U, static_cast<std::uint32_t>(random())}.at(random() % 3));
  }
  const GuardedArray device_table(backend, table);
  for (const Range tokens : {Range{0, kVocabularySize}, Range{64, 131}, Range{37, 4999}, Range{70, 75}}) {
    HostMatrix logits(3, tokens.size());
    for (Index row = 0; row < 3; ++row) std::ranges::fill(logits[row], 1.5);
    const GuardedMatrix device_logits(backend, logits, DType::f32);
    backend.run(MaskLogitsOp{{device_logits.get_view(), static_cast<Token>(tokens.begin)}, device_table.data()});
    const HostMatrix result = device_logits.read();
    for (Index row = 0; row < 3; ++row) {
      for (Index token = tokens.begin; token < tokens.end; ++token) {
        const bool is_allowed = row == 1 || (table[table[row] + token / 32] & 1U << token % 32) != 0;
        if (!is_allowed) logits[row][token - tokens.begin] = std::numeric_limits<float>::lowest();
      }
      CHECK(std::ranges::equal(result[row], logits[row]));
    }
  }
}

BACKEND_TEST("copying pages changes only the targets, in every region", "[sampling]") {
  const std::vector<CacheRegion> regions{{0, 16}, {4 * 16 + 32, 9600}};
  std::vector<std::uint8_t> expected(regions[1].offset + 4 * regions[1].page_bytes);
  std::ranges::generate(expected, std::mt19937(1));
  const GuardedArray cache(backend, expected);
  const GuardedArray device_regions(backend, regions);
  const GuardedArray copies(backend, std::vector<PageCopy>{{1, 3}, {1, 0}});
  backend.run(
      CopyPagesOp{reinterpret_cast<std::byte*>(cache.data()), {device_regions.data(), 2}, {copies.data(), 2}, 9616});
  for (const CacheRegion& region : regions) {
    const auto first = expected.begin() + region.offset;
    for (const Index page : {0, 3})
      std::copy_n(first + region.page_bytes, region.page_bytes, first + page * region.page_bytes);
  }
  CHECK((cache.read() == expected));
}

BACKEND_TEST("zeroing pages changes only those pages, in every region", "[sampling]") {
  // Two regions of four pages, of 16 and 9,600 bytes, with 32 bytes between them.
  constexpr Index kSecondOffset = 4 * 16 + 32;
  constexpr Index kLargePageBytes = 9600;
  std::vector<std::uint8_t> expected(kSecondOffset + 4 * kLargePageBytes, 0xFF);
  const GuardedArray cache(backend, expected);
  const GuardedArray regions(backend, std::vector<CacheRegion>{{0, 16}, {kSecondOffset, kLargePageBytes}});
  const GuardedArray pages(backend, std::vector<std::int32_t>{3, 1});
  backend.run(ZeroPagesOp{
      reinterpret_cast<std::byte*>(cache.data()), {regions.data(), 2}, {pages.data(), 2}, 16 + kLargePageBytes});
  for (const Index page : {1, 3}) {
    std::fill_n(expected.begin() + page * 16, 16, 0);
    std::fill_n(expected.begin() + kSecondOffset + page * kLargePageBytes, kLargePageBytes, 0);
  }
  CHECK((cache.read() == expected));
}

}  // namespace rankwise::testing
