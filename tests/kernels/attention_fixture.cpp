#include "kernels/attention_fixture.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <numeric>
#include <set>

namespace rankwise::testing {
namespace {

constexpr float kKeyEpsilon = 0.05F;
constexpr float kRopeScale = 1.25F;
/// Queries at these positions are zeros, so all pages tie.
constexpr Index kTiePeriod = 7;
/// The page scores include this many KV heads of other ranks on each side.
constexpr Index kOtherHeads = 1;

HostMatrix transpose_table(const HostMatrix& table) {
  HostMatrix result(table.get_column_count(), table.get_row_count());
  for (Index row = 0; row < table.get_row_count(); ++row) {
    for (Index column = 0; column < table.get_column_count(); ++column) result[column][row] = table[row][column];
  }
  return result;
}

}  // namespace

BatchFixture::BatchFixture(Backend& backend, const StepParts& parts,
                           const std::function<std::vector<std::int32_t>(const StepPart&)>& get_page_table) {
  std::vector<std::int32_t> pages;
  for (const StepPart& part : parts) {
    const auto [begin, end] = part.positions;
    sequences_.push_back({static_cast<int>(get_row_count()), std::max(1, static_cast<int>(end - begin)),
                          static_cast<int>(end), static_cast<int>(pages.size())});
    for (Index position = end - sequences_.back().row_count; position < end; ++position) {
      rows_.emplace_back(part.sequence, position);
    }
    std::ranges::copy(get_page_table(part), std::back_inserter(pages));
  }
  device_sequences_.emplace(backend, sequences_);
  pages_.emplace(backend, pages);
}

Batch BatchFixture::get_view() const {
  const auto decode_count = std::ranges::count(sequences_, 1, &SequenceRows::row_count);
  return {device_sequences_->data(), pages_->data(), static_cast<int>(sequences_.size()),
          static_cast<int>(decode_count)};
}

HostMatrix BatchFixture::gather(const std::vector<HostMatrix>& sequences) const {
  HostMatrix table(get_row_count(), sequences[0].get_column_count());
  for (Index row = 0; const auto& [sequence, position] : rows_) {
    if (position >= 0) std::ranges::copy(sequences[sequence][position], table[row].begin());
    ++row;
  }
  return table;
}

std::vector<int> HeadShard::get_kv_heads() const {
  std::set<int> heads;
  for (const int query : queries) heads.insert(query / group_size);
  return {heads.begin(), heads.end()};
}

int HeadShard::get_kv_head(int local_query) const {
  return static_cast<int>(
      std::ranges::count_if(get_kv_heads(), [&](int id) { return id < queries[local_query] / group_size; }));
}

Heads HeadShard::get_heads() const {
  const auto count = static_cast<int>(queries.size());
  Heads heads{count,     static_cast<int>(get_kv_heads().size()), group_size, queries[0] % group_size, key_size,
              value_size};
  if (queries.back() - queries[0] < count) return heads;
  for (int i = 0; i < count; ++i) {
    if (i == 0 || get_kv_head(i) != get_kv_head(i - 1)) heads.group_starts |= std::uint64_t{1} << i;
  }
  return heads;
}

HostMatrix make_random_heads(Index seed, const std::vector<int>& heads, Index rows, Index size, DType type,
                             double deviation) {
  std::vector<HostMatrix> parts;
  for (const int head : heads) {
    Random random(1000 * seed + head);
    parts.push_back(HostMatrix::make_random(random, rows, size, type, deviation));
  }
  return concatenate_columns(parts);
}

std::string AttentionVariant::describe() const {
  return fmt::format(
      "{}; window {}, ALiBi {}, budget {}, latent_dim {}, projected {}, truncated from {}, sinks {}, FP8 {}",
      testing::describe(shard.get_heads()), window, alibi, budget, latent_dim, has_up_projection,
      truncate_from_position, has_sinks, format.is_fp8);
}

struct AttentionFixture::Step {
  Step(const AttentionFixture& fixture, const StepParts& parts)
      : batch(fixture.backend_, parts, [&](const StepPart& part) { return fixture.get_page_table(part); }),
        queries(fixture.backend_, batch.gather(fixture.queries_)),
        output(fixture.backend_, batch.get_row_count(), fixture.heads_.get_output_width()),
        slopes(fixture.backend_, fixture.slopes_),
        sinks(fixture.backend_, fixture.sinks_),
        tables(fixture.backend_, batch.get_row_count()),
        shape{nullptr, batch.get_row_count(), fixture.heads_.kv_count + 2 * kOtherHeads, fixture.max_page_count_,
              Range{0, fixture.heads_.kv_count}.shift_by(kOtherHeads)},
        device_selected(fixture.backend_, batch.get_row_count() * fixture.heads_.kv_count * fixture.variant_.budget) {
    std::vector<std::int32_t> starts(batch.get_row_count());
    for (Index row = 0; row < batch.get_row_count(); ++row) {
      starts[row] = static_cast<int>(fixture.get_rope_table_offset(batch[row].first));
    }
    tables.write(starts);
  }

  std::span<const std::int32_t> get_selected_pages(Index row, int kv_head) const {
    const Index budget = std::ssize(selected) / shape.row_count / shape.local_heads.size();
    return std::span(selected).subspan((row * shape.local_heads.size() + kv_head) * budget, budget);
  }

  BatchFixture batch;
  GuardedMatrix queries, output;
  GuardedArray<float> slopes, sinks;
  GuardedArray<std::int32_t> tables;
  PageScores shape;
  GuardedArray<std::int32_t> device_selected;
  std::vector<PackedArgmax> scores;
  std::vector<std::int32_t> selected;
};

AttentionFixture::AttentionFixture(Backend& backend, const AttentionVariant& variant, const std::vector<int>& lengths)
    : backend_(backend), variant_(variant), heads_(variant.shard.get_heads()) {
  const DType type = backend.get_dtype();
  const std::vector<int> kv_heads = variant.shard.get_kv_heads();
  const int parts = variant.truncate_from_position > 0 ? 2 : 1;
  for (const int length : lengths) poisoned_page_ += parts * ceil_div(length, kPageTokens);
  std::vector<std::int32_t> unused = make_permutation(random_, poisoned_page_);
  // A page of latents has the size of a page of one head with keys of that width and no values.
  cache_.emplace(backend, variant.latent_dim > 0 ? Heads{1, 1, 1, 0, variant.latent_dim / parts} : heads_,
                 poisoned_page_ + 1, PagePartition{}, variant.format);
  cache_->poison(poisoned_page_);
  bounds_.emplace(backend,
                  Index{poisoned_page_} * heads_.kv_count * 2 * heads_.get_key_bound_size() * get_element_size(type));

  const auto get_cached = [&](const HostMatrix& table, float scale) {
    return variant.format.is_fp8 ? round_to_fp8(table, scale) : table;
  };
  for (Index seed = 10; const int length : lengths) {
    HostMatrix& queries =
        queries_.emplace_back(make_random_heads(++seed, variant.shard.queries, length, heads_.key_size, type));
    for (Index position = 0; position < length; position += kTiePeriod) std::ranges::fill(queries[position], 0);
    const int pages = ceil_div(length, kPageTokens);
    max_page_count_ = std::max<Index>(max_page_count_, pages);
    pages_.emplace_back(unused.end() - Index{parts} * pages, unused.end());
    unused.resize(unused.size() - pages_.back().size());
    if (variant.latent_dim > 0) {
      latents_.push_back(make_random_heads(++seed, {0}, length, variant.latent_dim, type));
      tokens_.push_back(get_cached(latents_.back(), variant.format.key_scale));
      continue;
    }
    const HostMatrix keys = make_random_heads(++seed, kv_heads, length, heads_.key_size, type);
    const HostMatrix values = make_random_heads(++seed, kv_heads, length, heads_.value_size, type);
    tokens_.push_back(concatenate_columns(
        {get_cached(keys, variant.format.key_scale), get_cached(values, variant.format.value_scale)}));
    std::vector<std::int32_t> slots(length);
    for (int position = 0; position < length; ++position) {
      slots[position] = pages_.back()[position / kPageTokens] * kPageTokens + position % kPageTokens;
    }
    cache_->fill(concatenate_columns({keys, keys, values}), slots);
  }
  for (const int head : variant.shard.queries) {
    if (variant.alibi) slopes_.push_back(0.05F / static_cast<float>(head + 1));
    if (variant.has_sinks) sinks_.push_back(6 - 2.7F * static_cast<float>(head % 4));
  }
  if (variant.has_up_projection) make_up_projection();
}

void AttentionFixture::make_up_projection() {
  const std::vector<int> kv_heads = variant_.shard.get_kv_heads();
  const auto weight = [&](HostMatrix& table, Index seed, Index size) {
    table = transpose_table(make_random_heads(seed, kv_heads, variant_.latent_dim, size, backend_.get_dtype(),
                                              1 / std::sqrt(variant_.latent_dim)));
    return weights_.emplace_back(make_weight(backend_, table)).get();
  };
  const auto vector = [&](HostMatrix& table, bool is_present, Index seed, const std::vector<int>& heads, Index size) {
    table = make_random_heads(seed, heads, 1, size, DType::f32, is_present ? 1 : 0);
    return is_present ? vectors_.emplace_back(upload_vector(backend_, table)).data() : nullptr;
  };
  up_projection_ = {.key_weight = weight(key_weight_, 1, heads_.key_size),
                    .value_weight = weight(value_weight_, 2, heads_.value_size),
                    .key_bias = vector(key_bias_, variant_.biased, 3, kv_heads, heads_.key_size),
                    .value_bias = vector(value_bias_, variant_.biased, 4, kv_heads, heads_.value_size),
                    .key_norm = vector(key_norm_, variant_.normed, 5, {0}, heads_.key_size),
                    .epsilon = kKeyEpsilon,
                    .rotary_size = variant_.rotary_size,
                    .frequencies = vector(frequencies_, variant_.rotary_size > 0, 6, {0, 1}, heads_.key_size),
                    .rope_scale = kRopeScale};
}

std::vector<std::int32_t> AttentionFixture::get_page_table(const StepPart& part) const {
  const std::vector<std::int32_t>& all_pages = pages_[part.sequence];
  const Index count = ceil_div(part.positions.end, kPageTokens);
  std::vector<std::int32_t> pages(all_pages.begin(), all_pages.begin() + count);
  if (part.positions.end <= variant_.truncate_from_position) {
    pages.insert(pages.end(), all_pages.rbegin(), all_pages.rbegin() + count);
  }
  return pages;
}

PagedAttentionOp AttentionFixture::describe(const Step& step) const {
  PagedAttentionOp op{.queries = step.queries.get_view(),
                      .cache = {cache_->get_view().data, cache_->get_view().page_count, heads_, {}, variant_.format},
                      .batch = step.batch.get_view(),
                      .scale = get_test_scale(heads_),
                      .mask = {variant_.window, variant_.alibi ? step.slopes.data() : nullptr,
                               variant_.has_sinks ? step.sinks.data() : nullptr},
                      .output = step.output.get_view()};
  if (variant_.budget > 0) op.selected_pages = SelectedPages{step.device_selected.data(), variant_.budget};
  if (variant_.has_up_projection) {
    LowRankCache low_rank{{variant_.latent_dim, variant_.truncate_from_position}, up_projection_};
    low_rank.up_projection.table_offsets = step.tables.data();
    op.mode = low_rank;
  } else if (variant_.latent_dim > 0) {
    op.mode = MlaCache{};
  }
  return op;
}

/// Caches the latents and selects the pages.
void AttentionFixture::prepare(Step& step) {
  const PagedAttentionOp op = describe(step);
  if (variant_.latent_dim > 0) {
    const GuardedMatrix values(backend_, step.batch.gather(latents_));
    backend_.run(
        CacheLatentsOp{values.get_view(), op.cache, op.batch, {variant_.latent_dim, variant_.truncate_from_position}});
    cache_->read();
  }
  if (variant_.budget == 0) return;
  const GuardedArray<PackedArgmax> words(backend_, step.shape.get_word_count());
  PageScores scores = step.shape;
  scores.data = words.data();
  backend_.run(ScorePagesOp{op, bounds_->data(), scores});
  backend_.run(SelectPagesOp{scores, *op.selected_pages});
  bounds_->read();
  step.scores = words.read();
  step.selected = step.device_selected.read();
}

HostMatrix AttentionFixture::attend_to_selected(const Step& step, const StepParts& parts) const {
  std::set<std::pair<int, Index>> selected;
  for (Index row = 0; row < step.batch.get_row_count(); ++row) {
    for (int kv_head = 0; kv_head < heads_.kv_count; ++kv_head) {
      for (const int page : step.get_selected_pages(row, kv_head)) selected.emplace(step.batch[row].first, page);
    }
  }
  const BatchFixture poisoned(backend_, parts, [&](const StepPart& part) {
    std::vector<std::int32_t> pages = get_page_table(part);
    for (Index i = 0; variant_.budget > 0 && i < std::ssize(pages); ++i) {
      if (!selected.contains({part.sequence, i % ceil_div(part.positions.end, kPageTokens)})) pages[i] = poisoned_page_;
    }
    return pages;
  });
  PagedAttentionOp op = describe(step);
  op.batch = poisoned.get_view();
  backend_.run(op);
  return step.output.read();
}

void AttentionFixture::fill_cache(const StepParts& parts) {
  Step step(*this, parts);
  prepare(step);
}

HostMatrix AttentionFixture::run_step(const StepParts& parts) {
  Step step(*this, parts);
  prepare(step);
  return attend_to_selected(step, parts);
}

void AttentionFixture::check(const StepParts& parts) {
  Step step(*this, parts);
  prepare(step);
  Comparison output("attention", attend_to_selected(step, parts));
  for (Index row = 0; row < step.batch.get_row_count(); ++row) output.expect_written(row, step.batch[row].second >= 0);
  std::vector<Index> rows = sample_indices(random_, step.batch.get_row_count(), 4);
  for (Index row = 1; row < step.batch.get_view().decode_count; ++row) rows.push_back(row);
  for (const Index row : rows) {
    const auto [sequence, position] = step.batch[row];
    INFO("row " << row << ", at position " << position);
    for (int kv_head = 0; variant_.budget > 0 && kv_head < heads_.kv_count; ++kv_head) {
      check_selection(step, row, kv_head);
    }
    if (position < 0) continue;
    for (const Index index : sample_indices(random_, heads_.query_count, 3)) {
      const auto head = static_cast<int>(index);
      const int kv_head = variant_.shard.get_kv_head(head);
      std::vector<AttendedKey> keys;
      for (Index key = get_visible_keys(position).begin; key <= position; ++key) {
        if (variant_.budget > 0 && std::ranges::count(step.get_selected_pages(row, kv_head), key / kPageTokens) == 0) {
          continue;
        }
        keys.push_back(get_key(sequence, key, kv_head, has_full_latents(position)));
        keys.back().mask = get_test_scale(heads_) * get_bias(head, key);
      }
      const std::vector<double> zeros(std::max(heads_.key_size, heads_.value_size));
      if (variant_.has_sinks) {
        keys.push_back({Row(zeros).first(heads_.key_size), Row(zeros).first(heads_.value_size), sinks_[head]});
      }
      const Row query = get_head_slice(queries_[sequence][position], head, heads_.key_size);
      for (Index column = index * heads_.value_size;
           const Bounded value : attend(query, keys, heads_.value_size, get_test_scale(heads_), Precision(backend_))) {
        output.expect(row, column++, value);
      }
    }
  }
  output.report();
}

AttentionFixture::ProjectedToken AttentionFixture::project_token(int sequence, Index position, int kv_head,
                                                                 bool is_full) const {
  const NoisyRow latent = make_exact_row(tokens_[sequence][position]);
  const auto project = [&](const HostMatrix& weight, const HostMatrix& bias, Index size) {
    NoisyRow head;
    for (Index row = kv_head * size; row < (kv_head + 1) * size; ++row) {
      const Bounded value =
          dot(latent, weight[row].first(variant_.latent_dim / (is_full ? 1 : 2))) + Bounded{bias[0][row]};
      head.values.push_back(value.value);
      head.errors.push_back(value.error);
    }
    return head;
  };
  const Precision precision(backend_);
  NoisyRow key = project(key_weight_, key_bias_, heads_.key_size);
  if (variant_.normed) key = normalize_row(key, NormKind::rms, kKeyEpsilon, key_norm_[0], {}, precision);
  const NoisyRow value = project(value_weight_, value_bias_, heads_.value_size);

  ProjectedToken token;
  const auto add = [&](Bounded element) {
    token.values.push_back(element.value);
    token.error = std::max(token.error, element.round_to(precision.weights).error);
  };
  for (Index i = 0; i < heads_.key_size; i += 2) {
    Bounded cosine{1}, sine;
    if (i < variant_.rotary_size) {
      const double angle =
          static_cast<float>(position) * static_cast<float>(frequencies_[0][get_rope_table_offset(sequence) + i / 2]);
      cosine = {kRopeScale * std::cos(angle), 4 * kUlp};
      sine = {kRopeScale * std::sin(angle), 4 * kUlp};
    }
    const Bounded real{key.values[i], key.errors[i]};
    const Bounded imaginary{key.values[i + 1], key.errors[i + 1]};
    add(real * cosine - imaginary * sine);
    add(real * sine + imaginary * cosine);
  }
  for (Index i = 0; i < heads_.value_size; ++i) add({value.values[i], value.errors[i]});
  return token;
}

AttendedKey AttentionFixture::get_key(int sequence, Index position, int kv_head, bool is_full) {
  const Row stored = tokens_[sequence][position];
  if (variant_.latent_dim == 0) {
    return {get_head_slice(stored, kv_head, heads_.key_size),
            get_head_slice(stored.subspan(heads_.get_key_columns().size()), kv_head, heads_.value_size)};
  }
  if (!variant_.has_up_projection) return {stored, stored.last(heads_.value_size)};
  ProjectedToken& token = projected_tokens_[{sequence, position, kv_head, is_full}];
  if (token.values.empty()) token = project_token(sequence, position, kv_head, is_full);
  return {Row(token.values).first(heads_.key_size), Row(token.values).last(heads_.value_size), 0, token.error};
}

double AttentionFixture::get_bias(int head, Index position) const {
  return variant_.alibi ? compute_reference_alibi(slopes_[head], position) : 0;
}

Range AttentionFixture::get_visible_keys(Index position) const {
  return Range{0, position + 1}.intersect({variant_.window > 0 ? position + 1 - variant_.window : 0, position + 1});
}

Bounded AttentionFixture::get_page_score(int sequence, Index position, int kv_head, Index page) {
  const Index last = (page + 1) * kPageTokens - 1;
  std::vector<AttendedKey> keys;
  double key_error = 0;
  for (Index key = page * kPageTokens; key <= last; ++key) {
    keys.push_back(get_key(sequence, key, kv_head, has_full_latents(last)));
    key_error = std::max(key_error, keys.back().error);
  }
  Bounded best{-kInfinity};
  for (int head = 0; head < heads_.query_count; ++head) {
    if (variant_.shard.get_kv_head(head) != kv_head) continue;
    const Row query = get_head_slice(queries_[sequence][position], head, heads_.key_size);
    std::vector<double> extremes(query.size());
    for (std::size_t i = 0; i < query.size(); ++i) {
      extremes[i] = std::ranges::max(keys, {}, [&](const AttendedKey& key) { return query[i] * key.key[i]; }).key[i];
    }
    const Bounded score = dot({extremes, std::vector(query.size(), key_error)}, query) + Bounded{get_bias(head, last)};
    best = {std::max(best.value, score.value), std::max(best.error, score.error)};
  }
  return best;
}

void AttentionFixture::check_selection(const Step& step, Index row, int kv_head) {
  const auto [sequence, position] = step.batch[row];
  const auto get_scores = [&](Index head) {
    return std::span(step.scores).subspan((row * step.shape.kv_head_count + head) * max_page_count_, max_page_count_);
  };
  for (const Index other : {Index{0}, step.shape.kv_head_count - 1}) CHECK(std::ranges::max(get_scores(other)) == 0);

  const Range visible_pages{get_visible_keys(position).begin / kPageTokens, ceil_div(position + 1, kPageTokens)};
  std::vector<std::pair<double, std::int32_t>> ranking;
  for (std::int32_t page = 0; const PackedArgmax packed : get_scores(kOtherHeads + kv_head)) {
    bool is_correct = packed == 0;
    if (visible_pages.contains(page)) {
      const bool is_forced = page == visible_pages.begin || page == visible_pages.end - 1 ||
                             (page == visible_pages.end - 2 && variant_.budget > 2);
      const Bounded expected = is_forced ? Bounded{kInfinity} : get_page_score(sequence, position, kv_head, page);
      const double score = unpack_score(packed);
      is_correct = unpack_token(packed) == page &&
                   (score == expected.value || std::abs(score - expected.value) <= expected.error);
      ranking.emplace_back(-score, page);
    }
    if (!is_correct) {
      FAIL_CHECK("page " << page << " of KV head " << kv_head << " has the score " << unpack_score(packed));
    }
    ++page;
  }
  CHECK(std::ranges::equal(step.get_selected_pages(row, kv_head), select_top_pages(ranking, variant_.budget)));
}

}  // namespace rankwise::testing
