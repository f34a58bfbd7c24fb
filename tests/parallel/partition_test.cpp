#include "parallel/partition.hpp"

#include <fmt/format.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <map>
#include <set>

#include "parallel/weight_plan.hpp"
#include "support/host_matrix.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;
using HeadAssignments = std::vector<std::string>;

HeadAssignments describe_head_assignments(int query_count, int kv_heads, int tp) {
  const auto format_range = [](Range heads) {
    return heads.size() == 1 ? fmt::to_string(heads.begin) : fmt::format("{}-{}", heads.begin, heads.end - 1);
  };
  const HeadLayout layout(query_count, kv_heads, 2, 2);
  HeadAssignments ranks;
  for (Shard shard{0, tp}; shard.rank < tp; ++shard.rank) {
    const Range q = layout.get_query_range(shard);
    const Range kv = layout.get_kv_range(shard);
    ranks.push_back(q.empty() && kv.empty() ? "" : fmt::format("Q{} KV{}", format_range(q), format_range(kv)));
  }
  return ranks;
}

TEST_CASE("the head partition matches explicit examples") {
  CHECK(describe_head_assignments(8, 2, 2) == HeadAssignments{"Q0-3 KV0", "Q4-7 KV1"});
  CHECK(describe_head_assignments(8, 2, 4) == HeadAssignments{"Q0-1 KV0", "Q2-3 KV0", "Q4-5 KV1", "Q6-7 KV1"});
  CHECK(describe_head_assignments(9, 3, 2) == HeadAssignments{"Q0-3 KV0-1", "Q4-8 KV1-2"});

  CHECK(describe_head_assignments(3, 1, 2) == HeadAssignments{"Q0 KV0", "Q1-2 KV0"});
  CHECK(describe_head_assignments(71, 1, 2) == HeadAssignments{"Q0-34 KV0", "Q35-70 KV0"});
  CHECK(describe_head_assignments(6, 3, 2) == HeadAssignments{"Q0-2 KV0-1", "Q3-5 KV1-2"});
  CHECK(describe_head_assignments(4, 2, 4) == HeadAssignments{"Q0 KV0", "Q1 KV0", "Q2 KV1", "Q3 KV1"});
  CHECK(describe_head_assignments(2, 2, 3) == HeadAssignments{"", "Q0 KV0", "Q1 KV1"});
  CHECK(describe_head_assignments(28, 4, 8) == HeadAssignments{"Q0-2 KV0", "Q3-6 KV0", "Q7-9 KV1", "Q10-13 KV1",
                                                               "Q14-16 KV2", "Q17-20 KV2", "Q21-23 KV3", "Q24-27 KV3"});
}

TEST_CASE("a tensor split partitions the items in order, each rank within one item of its proportional share") {
  const TensorSplit three_to_one(std::array{0.75, 0.25});
  const HeadLayout layout(8, 2, 2, 2);
  CHECK(layout.get_query_range({0, 2, three_to_one}) == Range{0, 6});
  CHECK(layout.get_kv_range({1, 2, three_to_one}) == Range{1, 2});
  CHECK(layout.replicates_kv_heads({0, 2, three_to_one}));
  CHECK_FALSE(layout.replicates_kv_heads({0, 2}));

  Random random(3);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<double> shares(1 + sample_uniform_index(random, 9));
    for (double& share : shares) share = static_cast<double>(1 + sample_uniform_index(random, 40)) / 8;
    const Index item_count = sample_uniform_index(random, 300);
    const double items_per_share = static_cast<double>(item_count) / std::ranges::fold_left(shares, 0.0, std::plus{});
    const TensorSplit equal_shares(std::vector(shares.size(), shares.front()));
    Index next_item = 0;
    for (Shard shard{0, static_cast<int>(shares.size()), TensorSplit(shares)}; shard.rank < shard.size; ++shard.rank) {
      const Range items = partition_units(shard, item_count);
      REQUIRE(items.begin == std::exchange(next_item, items.end));
      REQUIRE(std::abs(static_cast<double>(items.size()) - shares[shard.rank] * items_per_share) < 1);
      REQUIRE(partition_units({shard.rank, shard.size, equal_shares}, item_count) ==
              partition_units({shard.rank, shard.size}, item_count));
    }
    REQUIRE(next_item == item_count);
  }
}

TEST_CASE("an automatic split follows free memory, and ignores small differences") {
  CHECK(TensorSplit::from_memory(std::array<Index, 2>{80'000, 79'000}).is_default());
  CHECK(TensorSplit::from_memory(std::array<Index, 2>{80'000, 20'000}).partition(40, 0, 2) == Range{0, 32});
}

TEST_CASE("a query head count that is not a multiple of the KV head count is rejected") {
  CHECK_THROWS_WITH(HeadLayout(8, 3, 2, 2), ContainsSubstring("8 query heads cannot be grouped over 3"));
  CHECK_THROWS_WITH(HeadLayout(8, 0, 2, 2), ContainsSubstring("positive"));
}

TEST_CASE("a local query head reads the KV head that it reads in the unsharded model") {
  for (int kv_heads = 1; kv_heads <= 5; ++kv_heads) {
    for (int group = 1; group <= 5; ++group) {
      const HeadLayout layout(kv_heads * group, kv_heads, 2, 2);
      for (int tp = 1; tp <= 27; ++tp) {
        CAPTURE(kv_heads, group, tp);
        int next = 0;
        for (Shard shard{0, tp}; shard.rank < tp; ++shard.rank) {
          const Heads local = layout.get_local_heads(shard);
          std::set<int> used;
          for (int head = 0; head < local.query_count; ++head) {
            REQUIRE(layout.get_kv_range(shard).begin + local.get_kv_head(head) == next++ / group);
            REQUIRE(local.get_query_heads(local.get_kv_head(head)).contains(head));
            used.insert(local.get_kv_head(head));
          }
          REQUIRE(std::ssize(used) == local.kv_count);
        }
        REQUIRE(next == kv_heads * group);
      }
    }
  }
}

/// A tensor's line is a row, or a column if the tensor is transposed.
using Line = std::pair<std::string, Index>;

/// The stored line behind each line of a rank's weight, which the copies must tile exactly.
std::vector<Line> get_local_lines(const WeightSpec& spec, Shard shard, Index width) {
  const auto along = spec.transposed ? &Slice2D::columns : &Slice2D::rows;
  const auto across = spec.transposed ? &Slice2D::rows : &Slice2D::columns;
  const WeightPlan plan = plan_weight(spec, shard);
  std::vector<Line> lines;
  for (const SliceCopy& copy : plan.copies) {
    REQUIRE((copy.source.*across == Range{0, width} && copy.target.*across == Range{0, width}));
    REQUIRE(copy.target.*along == Range{0, (copy.source.*along).size()}.shift_by(std::ssize(lines)));
    for (Index i = (copy.source.*along).begin; i < (copy.source.*along).end; ++i) lines.emplace_back(copy.tensor, i);
  }
  REQUIRE(std::ssize(lines) == (spec.transposed ? plan.column_count : plan.row_count));
  REQUIRE(width == (spec.transposed ? plan.row_count : plan.column_count));
  return lines;
}

enum class Layout : std::uint8_t { separate, fused, grouped };

/// A QKV weight, described twice: by its units, and by listing its heads in the order in which they are stored.
/// The grouped layout is the per-head one when the group is one.
struct QkvWeight {
  QkvWeight(Layout layout, Index kv_heads, Index group, Index key_size, Index value_size, Index width, bool transposed)
      : spec{.transposed = transposed} {
    const std::array<Index, 3> counts{kv_heads * group, kv_heads, kv_heads};
    const std::array<Index, 3> sizes{key_size, key_size, value_size};
    const auto get_tensor_name = [&](int part) {
      return layout == Layout::separate ? std::string(1, "qkv"[part]) : "qkv";
    };
    const Index round_count = layout == Layout::grouped ? kv_heads : 1;
    for (Index round = 0; round < round_count; ++round) {
      for (int part = 0; part < 3; ++part) {
        for (Index head = 0; head < counts[part] / round_count; ++head) {
          store(heads[part], get_tensor_name(part), sizes[part]);
        }
      }
    }
    for (int part = 0; part < 3; ++part) {
      const Index length = lengths[get_tensor_name(part)];
      ShardingSpec sharding{transposed ? Axis::columns : Axis::rows, counts[part] * sizes[part], sizes[part],
                            part > 0 ? group : 1, heads[part][0][0].second};
      if (layout == Layout::grouped) sharding.units_per_run = counts[part] / kv_heads;
      if (layout == Layout::grouped) sharding.run_stride = length / kv_heads;
      spec.segments.push_back(
          {get_tensor_name(part), transposed ? Shape{width, length} : Shape{length, width}, sharding});
    }
  }

  void store(std::vector<std::vector<Line>>& part, const std::string& tensor, Index size) {
    std::vector<Line>& head = part.emplace_back();
    while (std::ssize(head) < size) head.emplace_back(tensor, lengths[tensor]++);
  }

  WeightSpec spec;
  std::map<std::string, Index> lengths;
  std::array<std::vector<std::vector<Line>>, 3> heads;  ///< For Q, K and V, each head's lines.
};

TEST_CASE("every line of a QKV weight has one owner, except the KV heads of groups that span ranks") {
  Random random(1);
  for (int trial = 0; trial < 1500; ++trial) {
    const auto layout = static_cast<Layout>(trial % 3);
    const Index kv_heads = 1 + sample_uniform_index(random, 5);
    const Index group = 1 + sample_uniform_index(random, 4);
    const Index key_size = 1 + sample_uniform_index(random, 4);
    const Index value_size = 1 + sample_uniform_index(random, 4);
    const Index width = 1 + sample_uniform_index(random, 3);
    const Index query_count = kv_heads * group;
    const auto tp = static_cast<int>(1 + sample_uniform_index(random, query_count + 3));
    CAPTURE(layout, kv_heads, group, key_size, value_size, width, tp);
    const QkvWeight weight(layout, kv_heads, group, key_size, value_size, width, trial % 2 == 0);

    std::map<Line, int> owner_counts;
    for (int rank = 0; rank < tp; ++rank) {
      std::vector<Line> expected;
      for (int part = 0; part < 3; ++part) {
        std::set<Index> heads;
        for (Index q = rank * query_count / tp; q < (rank + 1) * query_count / tp; ++q) {
          heads.insert(part == 0 ? q : q / group);
        }
        for (const Index head : heads) std::ranges::copy(weight.heads[part][head], std::back_inserter(expected));
      }
      const std::vector<Line> local_lines = get_local_lines(weight.spec, {rank, tp}, width);
      REQUIRE(local_lines == expected);
      for (const Line& line : local_lines) ++owner_counts[line];
    }
    REQUIRE(std::ssize(owner_counts) == query_count * key_size + kv_heads * (key_size + value_size));
    for (const std::vector<Line>& head : weight.heads[0]) REQUIRE(owner_counts[head[0]] == 1);
  }
}

TEST_CASE("a fused gate and up weight is partitioned at the same aligned blocks in each half, and covered once") {
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const Index intermediate_size = 1 + sample_uniform_index(random, 60);
    const Index block = 1 + sample_uniform_index(random, 8);
    const auto tp = static_cast<int>(1 + sample_uniform_index(random, 12));
    CAPTURE(intermediate_size, block, tp);
    const auto half = [&](Index base) {
      return TensorSegment{"fused",
                           {2 * intermediate_size, 3},
                           ShardingSpec{.extent = intermediate_size, .unit_size = block, .offset = base}};
    };
    Index next = 0;
    for (int rank = 0; rank < tp; ++rank) {
      const std::vector<Line> local_lines = get_local_lines({{half(0), half(intermediate_size)}}, {rank, tp}, 3);
      const Index width = std::ssize(local_lines) / 2;
      REQUIRE((local_lines.size() % 2 == 0 && next % block == 0 &&
               width <= ceil_div(ceil_div(intermediate_size, block), tp) * block));
      for (Index i = 0; i < width; ++i, ++next) {
        REQUIRE((local_lines[i].second == next && local_lines[width + i].second == intermediate_size + next));
      }
    }
    REQUIRE(next == intermediate_size);
  }
}

TEST_CASE("every rank owns all of a replicated tensor") {
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(get_local_lines(make_replicated_spec("norm", {2}), {rank, 3}, 1) ==
          std::vector<Line>{{"norm", 0}, {"norm", 1}});
    CHECK(get_local_lines(make_replicated_spec("table", {1, 5}), {rank, 3}, 5) == std::vector<Line>{{"table", 0}});
  }
}

}  // namespace
}  // namespace rankwise::testing
