#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "cli/commands/plan.hpp"
#include "core/log.hpp"
#include "models/variants.hpp"
#include "perf/report/table.hpp"

namespace rankwise {
namespace {

/// Returns ranges such as "4-8" or "0,2-3", or "-" if `heads` is empty.
std::string format_index_ranges(const std::vector<Index>& heads) {
  std::vector<std::string> runs;
  for (auto first = heads.begin(); first != heads.end();) {
    auto last = std::adjacent_find(first, heads.end(), [](Index head, Index next) { return next != head + 1; });
    if (last == heads.end()) --last;
    runs.push_back(first == last ? fmt::to_string(*first) : fmt::format("{}-{}", *first, *last));
    first = last + 1;
  }
  return runs.empty() ? "-" : fmt::to_string(fmt::join(runs, ","));
}

std::string format_rank_table(const ModelSpec& spec, Shard group, DType type) {
  const std::vector<WeightClass> weights = spec.list_weight_classes(group.size);
  const KvCacheGroups groups = spec.get_cache_layout().groups;
  perf::Table table{{{"rank"},
                     perf::make_text_column("query heads"),
                     perf::make_text_column("KV heads"),
                     perf::make_number_column("weights", 10)}};
  if (groups.has_token_pages()) table.columns.push_back(perf::make_number_column("KV per token", 12));
  if (groups.has_recurrent_state()) table.columns.push_back(perf::make_number_column("state", 12));
  for (Shard shard = group; shard.rank < shard.size; ++shard.rank) {
    std::vector cells{fmt::to_string(shard.rank), format_index_ranges(spec.get_heads().get_query_ids(shard)),
                      format_index_ranges(spec.get_heads().get_kv_ids(shard)),
                      format_bytes(spec.get_weight_bytes(weights, shard, type))};
    if (groups.has_token_pages()) cells.push_back(format_bytes(spec.get_kv_bytes_per_token(shard, type)));
    if (groups.has_recurrent_state()) cells.push_back(format_bytes(spec.get_state_bytes(shard)));
    table.rows.push_back({cells});
  }
  return table.format_text();
}

/// Returns one mark for each query head, with a space between KV groups.
std::string format_head_map_row(std::string_view label, const Heads& heads, const std::vector<std::string>& marks) {
  std::string row = fmt::format("{:<10}", label);
  for (int head = 0; head < heads.query_count; ++head) {
    row += (head > 0 && heads.group_size > 1 && head % heads.group_size == 0 ? " " : "") + marks[head];
  }
  return row + "\n";
}

std::string format_head_map_by_rank(const HeadLayout& layout, Shard group) {
  const Heads& heads = layout.get_global_heads();
  std::string map =
      fmt::format("Query heads by rank{}:\n", heads.group_size > 1 ? ", in groups that share a KV head" : "");
  for (Shard shard = group; shard.rank < shard.size; ++shard.rank) {
    if (layout.get_query_range(shard).empty()) continue;
    std::vector<std::string> marks(heads.query_count, "·");
    for (const Index head : layout.get_query_ids(shard)) marks[head] = "█";
    map += format_head_map_row(fmt::format("rank {}", shard.rank), heads, marks);
  }
  return map;
}

/// With head gates, each layer partitions its remaining heads separately.
std::string format_head_map_by_layer(const ModelSpec& spec, Shard group) {
  constexpr int kDigits = 10;
  std::string map = fmt::format("The {}rank that holds each query head, or · if it is dropped:\n",
                                group.size > kDigits ? "last digit of the " : "");
  for (int layer = 0; const DecoderLayerSpec& block : spec.layers) {
    const HeadLayout& layout = block.attention.heads;
    std::vector<std::string> marks(layout.get_global_heads().query_count, "·");
    for (Shard shard = group; shard.rank < shard.size; ++shard.rank) {
      for (const Index head : layout.get_query_ids(shard)) marks[head] = fmt::to_string(shard.rank % kDigits);
    }
    map += format_head_map_row(fmt::format("layer {}", layer++), layout.get_global_heads(), marks);
  }
  return map;
}

/// The rank table has the heads of the first class only.
std::string format_other_attention_classes(const ModelSpec& spec, Shard group) {
  std::string text;
  for (const auto& [attention, layer_indices] : spec.list_attention_classes() | std::views::drop(1)) {
    const auto [item_name, unit_name] = get_head_names(*attention);
    perf::Table table{{{"rank"}, perf::make_text_column(item_name), perf::make_text_column(unit_name)}};
    for (Shard shard = group; shard.rank < shard.size; ++shard.rank) {
      table.rows.push_back({{fmt::to_string(shard.rank), format_index_ranges(attention->heads.get_query_ids(shard)),
                             format_index_ranges(attention->heads.get_kv_ids(shard))}});
    }
    text += fmt::format("\nLayers {} have other heads:\n{}", format_index_ranges(layer_indices), table.format_text());
  }
  return text;
}

std::string describe_latent_cache(const LatentCacheSaving& saving, int tp_size) {
  return fmt::format(
      "The latent cache is replicated: every rank with a head holds all {} values for each token and layer.\n"
      "At tp_size {}, plain keys and values would take {} on a rank. The latent {}.\n",
      saving.latent_value_count, tp_size, saving.uncompressed_value_count,
      saving.break_even_tp_size ? fmt::format("saves nothing from tp_size {}", *saving.break_even_tp_size)
                                : "is smaller at every size");
}

std::string describe_kv_cache(const ModelSpec& spec, Shard group) {
  const KvCacheGroups groups = spec.get_cache_layout(group).groups;
  if (groups.is_split) return "Ranks that share a KV head divide its pages, so the cache is held once.\n";
  if (!groups.has_token_pages()) {
    return "Linear attention keeps that state for each sequence, whatever its length.\n";
  }
  const double replication = spec.get_kv_replication(group.size, group.split);
  const std::string hint =
      replication == 1 || find_unsplittable_feature(spec) ? "" : "--kv-split sequence holds it once.\n";
  if (const auto saving = compute_latent_cache_saving(spec, group.size)) {
    return describe_latent_cache(*saving, group.size) + hint;
  }
  if (replication == 1) return {};
  return fmt::format("Ranks that share a group each cache its KV head, so the cache is replicated {:.3g} times.\n{}",
                     replication, hint);
}

std::string describe_hybrid_state(const ModelSpec& spec, Shard group, DType type) {
  const KvCacheGroups groups = spec.get_cache_layout(group, type).groups;
  if (!groups.find_state_group() || !groups.has_token_pages()) return {};
  const Index page_count = groups.get_state_page_count();
  return fmt::format("Each sequence has that state, whatever its length. It takes the KV capacity of {} tokens.\n",
                     groups.get_token_capacity(2 * page_count));
}

}  // namespace

std::string format_rank_layout(const ModelSpec& spec, Shard group, DType type) {
  const Index dropped = count_dropped_heads(spec);
  const std::string note = describe_hybrid_state(spec, group, type) + describe_kv_cache(spec, group);
  return format_rank_table(spec, group, type) + format_other_attention_classes(spec, group) +
         (dropped > 0 ? fmt::format("\nThose heads are the first layer's. Gates drop {} in all.\n", dropped) +
                            format_head_map_by_layer(spec, group)
                      : "\n" + format_head_map_by_rank(spec.get_heads(), group)) +
         (note.empty() ? "" : "\n" + note);
}

std::pair<std::string, std::string> get_head_names(const AttentionSpec& attention) {
  if (attention.is_delta_net()) return {"value heads", "key heads"};
  return {"query heads", "KV heads"};
}

Index count_dropped_heads(const ModelSpec& spec) {
  Index dropped = 0;
  for (const DecoderLayerSpec& block : spec.layers) {
    dropped += block.attention.heads.get_global_heads().query_count - block.attention.heads.get_query_range({}).size();
  }
  return dropped;
}

}  // namespace rankwise
