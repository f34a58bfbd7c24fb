#include "perf/sweep/comparison_variants.hpp"

#include <algorithm>
#include <unordered_set>

#include "core/error.hpp"
#include "core/parsing.hpp"

namespace rankwise::perf {
namespace {

constexpr Index kMinSparseBudget = 2 * kPageTokens;

ComparisonVariant make_grouped_variant(Index kv_head_count) {
  return {.name = kv_head_count == 1 ? "mqa" : fmt::format("gqa:{}", kv_head_count),
          .convert_flags = {fmt::format("--kv-heads={}", kv_head_count)}};
}

ComparisonVariant make_low_rank_variant(Index latent_dim) {
  return {.name = fmt::format("low-rank:{}", latent_dim),
          .convert_flags = {fmt::format("--kv-rank={}", latent_dim)},
          .uses_calibration = true};
}

ComparisonVariant make_sparse_variant(Index budget) {
  return {.name = fmt::format("sparse:{}", budget), .sparse_budget = budget};
}

std::vector<ComparisonVariant> list_grouped_variants(int kv_head_count) {
  std::vector<ComparisonVariant> variants;
  for (int count = kv_head_count - 1; count > 1; --count) {
    if (kv_head_count % count == 0) variants.push_back(make_grouped_variant(count));
  }
  if (!variants.empty()) return variants;
  return {{.name = "gqa",
           .unsupported_reason = fmt::format("no count between 1 and {0} divides {0} KV head(s)", kv_head_count)}};
}

std::vector<ComparisonVariant> parse_variant_name(std::string_view name, const ModelSpec& spec, Index context) {
  const Heads& heads = spec.get_heads().get_global_heads();
  const Index full_latent_dim = std::min<Index>(spec.hidden_size, heads.kv_count * (heads.key_size + heads.value_size));
  if (name == "original") return {};
  if (name == "gqa") return list_grouped_variants(heads.kv_count);
  if (name == "mqa" && heads.kv_count == 1) {
    return {{.name = "mqa", .unsupported_reason = "the original has one KV head"}};
  }
  if (name == "mqa") return {make_grouped_variant(1)};
  if (name == "low-rank") {
    return {make_low_rank_variant(2 * ceil_div(full_latent_dim, 4)),
            make_low_rank_variant(2 * ceil_div(full_latent_dim, 8))};
  }
  if (name == "sparse") {
    return {make_sparse_variant(std::max(kMinSparseBudget, context / 4 / kPageTokens * kPageTokens))};
  }
  if (name == "linear") return {{.name = "linear", .convert_flags = {"--attention=linear"}}};

  const std::string_view kind = name.substr(0, name.find(':') + 1);
  if (const int number = parse_number<int>(name.substr(kind.size())).value_or(0); number > 0) {
    if (kind == "gqa:") return {make_grouped_variant(number)};
    if (kind == "low-rank:") return {make_low_rank_variant(number)};
    if (kind == "sparse:") return {make_sparse_variant(number)};
  }
  fail("'{:.40}' is not a variant; choose from original, gqa[:HEADS], mqa, low-rank[:RANK], sparse[:BUDGET] and linear",
       name);
}

}  // namespace

std::vector<ComparisonVariant> select_variants(std::span<const std::string> names, const ModelSpec& spec,
                                               Index context) {
  std::vector<ComparisonVariant> selected{{.name = "original"}};
  for (const std::string& name : names) {
    for (ComparisonVariant& variant : parse_variant_name(name, spec, context)) {
      if (std::ranges::count(selected, variant.name, &ComparisonVariant::name) == 0) {
        selected.push_back(std::move(variant));
      }
    }
  }
  return selected;
}

void require_disjoint_texts(std::string_view scored, std::string_view calibration) {
  // Any shared passage of twice this length contains an aligned block.
  const std::size_t length = std::min({std::size_t{100}, scored.size(), calibration.size()});
  const auto [shorter, longer] = std::minmax(scored, calibration, [](auto a, auto b) { return a.size() < b.size(); });
  if (length == 0) return;
  std::unordered_set<std::string_view> blocks;
  for (std::size_t offset = 0; offset + length <= shorter.size(); offset += length) {
    blocks.insert(shorter.substr(offset, length));
  }
  for (std::size_t offset = 0; offset + length <= longer.size(); ++offset) {
    if (!blocks.contains(longer.substr(offset, length))) continue;
    fail(
        "the calibration text and the scored text both contain \"{}\", which would bias the low-rank variants' "
        "perplexity; "
        "calibrate on another text",
        make_printable(longer.substr(offset, length)));
  }
}

}  // namespace rankwise::perf
