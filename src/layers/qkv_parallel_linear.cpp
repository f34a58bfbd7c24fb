#include "layers/qkv_parallel_linear.hpp"

#include <utility>

namespace rankwise {

std::array<ShardingSpec, 3> make_qkv_shardings(const Heads& heads) {
  return {
      ShardingSpec{.extent = heads.get_query_columns().size(), .unit_size = heads.key_size},
      ShardingSpec{
          .extent = heads.get_key_columns().size(), .unit_size = heads.key_size, .group_size = heads.group_size},
      ShardingSpec{
          .extent = heads.get_value_columns().size(), .unit_size = heads.value_size, .group_size = heads.group_size}};
}

RowOrder make_rope_pair_order(const Heads& heads, int rotary_size) {
  return [heads, rotary_size](Index row) {
    const Index i = row % heads.key_size;
    if (row >= heads.get_key_columns().end || i >= rotary_size) return row;
    const Index half = rotary_size / 2;
    return row - i + i % half * 2 + i / half;
  };
}

LinearSpec make_fused_qkv(const std::string& module, const HeadLayout& heads, Index input_size, LinearStorage storage) {
  std::vector<OutputPart> parts;
  Index base = 0;
  for (ShardingSpec sharding : make_qkv_shardings(heads.get_global_heads())) {
    sharding.offset = std::exchange(base, base + sharding.extent);
    parts.push_back({module, heads.get_global_heads().get_value_columns().end, sharding});
  }
  return make_column_parallel(parts, input_size, storage);
}

LinearSpec make_grouped_qkv(const std::string& module, const HeadLayout& heads, Index input_size,
                            LinearStorage storage) {
  const Index output_size = heads.get_global_heads().get_value_columns().end;
  std::vector<OutputPart> parts;
  Index base = 0;
  for (ShardingSpec sharding : make_qkv_shardings(heads.get_global_heads())) {
    const Index group_extent = sharding.extent / heads.get_global_heads().kv_count;
    sharding.offset = std::exchange(base, base + group_extent);
    sharding.units_per_run = group_extent / sharding.unit_size;
    sharding.run_stride = output_size / heads.get_global_heads().kv_count;
    parts.push_back({module, output_size, sharding});
  }
  return make_column_parallel(parts, input_size, storage);
}

LinearSpec make_separate_qkv(const std::array<std::string, 3>& modules, const HeadLayout& heads, Index input_size,
                             LinearStorage storage) {
  const auto [q, k, v] = make_qkv_shardings(heads.get_global_heads());
  return make_column_parallel({{modules[0], q.extent, q}, {modules[1], k.extent, k}, {modules[2], v.extent, v}},
                              input_size, storage);
}

LinearSpec make_gated_qkv(const std::array<std::string, 3>& modules, const HeadLayout& heads, Index input_size,
                          LinearStorage storage) {
  auto [q, k, v] = make_qkv_shardings(heads.get_global_heads());
  q.units_per_run = 1;
  q.run_stride = 2 * q.unit_size;
  ShardingSpec gate = q;
  gate.offset = q.unit_size;
  return make_column_parallel({{modules[0], 2 * q.extent, q},
                               {modules[1], k.extent, k},
                               {modules[2], v.extent, v},
                               {modules[0], 2 * q.extent, gate}},
                              input_size, storage);
}

LinearSpec make_attention_output(const std::string& module, const HeadLayout& heads, Index output_size,
                                 LinearStorage storage) {
  return make_row_parallel(
      module, output_size,
      {.extent = heads.get_global_heads().get_output_width(), .unit_size = heads.get_global_heads().value_size},
      storage);
}

QKVParallelLinear::QKVParallelLinear(WeightLoader& loader, const LinearSpec& spec, const HeadLayout& heads,
                                     int rotary_size)
    : ColumnParallelLinear(loader, spec,
                           make_rope_pair_order(heads.get_local_heads(loader.get_rank().shard), rotary_size)),
      heads_(heads.get_local_heads(loader.get_rank().shard)) {}

}  // namespace rankwise
