#include <catch2/catch_test_macros.hpp>
#include <set>

#include "layers/host_math.hpp"
#include "layers/qkv_parallel_linear.hpp"
#include "support/device_data.hpp"
#include "support/ranks.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

constexpr Index kWidth = 24;
constexpr Index kRowCount = 3;

/// Stores `rows` of `weight` and of `bias` as `module`.
void add_module(MemoryWeights& weights, const std::string& module, const HostMatrix& weight, const HostMatrix& bias,
                const std::vector<Index>& rows, bool transposed) {
  const Index count = std::ssize(rows);
  std::vector<float> values(count * weight.get_column_count());
  std::vector<float> biases(count);
  for (Index i = 0; i < count; ++i) {
    biases[i] = static_cast<float>(bias[0][rows[i]]);
    for (Index j = 0; j < weight.get_column_count(); ++j) {
      values[transposed ? j * count + i : i * weight.get_column_count() + j] = static_cast<float>(weight[rows[i]][j]);
    }
  }
  weights.add(module + ".weight",
              transposed ? Shape{weight.get_column_count(), count} : Shape{count, weight.get_column_count()}, values);
  weights.add(module + ".bias", {count}, biases);
}

struct Sizes {
  int query_count;
  int kv_count;
  int key_size;
  int value_size;
  int tp_size;

  Index get_key_offset() const { return Index{query_count} * key_size; }
  Index get_value_offset() const { return get_key_offset() + Index{kv_count} * key_size; }
  Index get_output_size() const { return get_value_offset() + Index{kv_count} * value_size; }

  /// Returns the rows of [Q|K|V] that query heads [begin, end) read.
  std::vector<Index> list_rows(Index begin, Index end) const {
    std::set<Index> rows;
    for (Index head = begin; head < end; ++head) {
      const Index kv_head = head / (query_count / kv_count);
      for (Index i = 0; i < key_size; ++i) {
        rows.insert({head * key_size + i, get_key_offset() + kv_head * key_size + i});
      }
      for (Index i = 0; i < value_size; ++i) rows.insert(get_value_offset() + kv_head * value_size + i);
    }
    return {rows.begin(), rows.end()};
  }
};

std::vector<Index> make_index_range(Index begin, Index end) {
  std::vector<Index> numbers(end - begin);
  std::ranges::iota(numbers, begin);
  return numbers;
}

/// Stores one [Q|K|V] weight in every layout, and returns their specs.
std::vector<LinearSpec> store_layouts(MemoryWeights& weights, const Sizes& sizes, const HeadLayout& heads,
                                      const HostMatrix& weight, const HostMatrix& bias, LinearStorage storage) {
  const auto add = [&](const char* module, const std::vector<Index>& rows) {
    add_module(weights, module, weight, bias, rows, storage.transposed);
  };
  add("fused", make_index_range(0, sizes.get_output_size()));
  add("q", make_index_range(0, sizes.get_key_offset()));
  add("k", make_index_range(sizes.get_key_offset(), sizes.get_value_offset()));
  add("v", make_index_range(sizes.get_value_offset(), sizes.get_output_size()));

  const Index group = sizes.query_count / sizes.kv_count;
  std::vector<Index> by_group;
  for (Index head = 0; head < sizes.query_count; head += group) {
    std::ranges::copy(sizes.list_rows(head, head + group), std::back_inserter(by_group));
  }
  add("grouped", by_group);
  const auto make_part = [&](Index count, Index size, Index base) {
    const ShardingSpec sharding{Axis::rows,
                                count * size,
                                size,
                                sizes.query_count / count,
                                base,
                                count / sizes.kv_count,
                                sizes.get_output_size() / sizes.kv_count};
    return OutputPart{"grouped", sizes.get_output_size(), sharding};
  };
  return {make_fused_qkv("fused", heads, kWidth, storage), make_separate_qkv({"q", "k", "v"}, heads, kWidth, storage),
          make_column_parallel({make_part(sizes.query_count, sizes.key_size, 0),
                                make_part(sizes.kv_count, sizes.key_size, group * sizes.key_size),
                                make_part(sizes.kv_count, sizes.value_size, (group + 1) * sizes.key_size)},
                               kWidth, storage)};
}

DEVICE_TEST("QKVParallelLinear computes its rank's [Q|K|V] from every layout", "") {
  Rank rank = make_isolated_rank(device);
  Random random(1);
  for (const Sizes& sizes : {Sizes{8, 4, 4, 4, 2}, Sizes{8, 4, 4, 6, 4}, Sizes{9, 3, 8, 2, 2}, Sizes{2, 1, 4, 4, 2},
                             Sizes{4, 2, 6, 4, 4}, Sizes{2, 2, 4, 8, 3}, Sizes{28, 4, 2, 4, 8}, Sizes{6, 3, 4, 4, 1}}) {
    const HeadLayout heads(sizes.query_count, sizes.kv_count, sizes.key_size, sizes.value_size);
    const HostMatrix weight = HostMatrix::make_random(random, sizes.get_output_size(), kWidth, DType::f32);
    const HostMatrix bias = HostMatrix::make_random(random, 1, sizes.get_output_size(), DType::f32);
    const HostMatrix x = HostMatrix::make_random(random, kRowCount, kWidth, DType::f32);
    const HostMatrix global_output = multiply_transposed(x, weight);
    const GuardedMatrix input(*rank.backend, x);

    for (const bool transposed : {false, true}) {
      MemoryWeights weights;
      WeightLoader loader(weights, rank);
      for (const LinearSpec& spec : store_layouts(weights, sizes, heads, weight, bias, {true, transposed})) {
        for (rank.shard = {0, sizes.tp_size}; rank.shard.rank < sizes.tp_size; ++rank.shard.rank) {
          CAPTURE(sizes.query_count, sizes.kv_count, sizes.tp_size, rank.shard.rank, transposed,
                  spec.weight.segments[0].tensor);
          const std::vector<Index> rows = sizes.list_rows(rank.shard.rank * sizes.query_count / sizes.tp_size,
                                                          (rank.shard.rank + 1) * sizes.query_count / sizes.tp_size);
          const QKVParallelLinear layer(loader, spec, heads);
          REQUIRE(layer.get_heads().get_value_columns().end == std::ssize(rows));
          const GuardedMatrix output(*rank.backend, kRowCount, std::ssize(rows));
          layer.forward({input.get_view()}, StoreEpilogue{output.get_view()});
          std::vector<float> expected;
          for (Index row = 0; row < kRowCount; ++row) {
            for (const Index i : rows) expected.push_back(static_cast<float>(global_output[row][i] + bias[0][i]));
          }
          CHECK((rows.empty() || compute_relative_error(to_floats(output.read()), expected) < 1e-5));
        }
      }
    }
  }
}

DEVICE_TEST("a rank without heads adds zeros, and partial sums exclude the bias", "") {
  const HeadLayout heads(2, 2, 8, 8);
  MemoryWeights weights;
  add_module(weights, "o", HostMatrix(kWidth, 16, 1), HostMatrix(1, kWidth, 100), make_index_range(0, kWidth), false);
  for (const int index : {0, 1, 2}) {
    const Rank rank = make_isolated_rank(device, {index, 3});
    WeightLoader loader(weights, rank);
    const RowParallelLinear layer(loader, make_attention_output("o", heads, kWidth, {.has_bias = true}));
    const GuardedMatrix attention_output(*rank.backend, HostMatrix(kRowCount, index == 0 ? 0 : 8, 1));
    const PartialBuffer output(rank, kRowCount, kWidth);
    upload(*rank.backend, HostMatrix(kRowCount, kWidth, std::nan("")), output.get_rows(kRowCount));
    const Reduced reduced = rank.communicator->all_reduce(layer.forward(attention_output.get_view(), output));
    CHECK(download(*rank.backend, reduced.get_values()) == HostMatrix(kRowCount, kWidth, index == 0 ? 0 : 8));
    CHECK(download(*rank.backend, reduced.get_bias(), kWidth) == std::vector<float>(kWidth, 100));
  }
}

}  // namespace
}  // namespace rankwise::testing
