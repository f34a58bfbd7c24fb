#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers.hpp>

#include "loader/weight_loader.hpp"
#include "support/ranks.hpp"

namespace rankwise::testing {
namespace {

/// Counts the values that are read. Reading the tensor "bad" throws.
struct CountingSource final : WeightSource {
  void require_tensor(const std::string& /*tensor*/, const Shape& /*shape*/) const override {}
  void read(const std::string& tensor, const Slice2D& part, const Matrix& /*target*/) const override {
    require(tensor != "bad", "injected I/O error");
    value_count += part.rows.size() * part.columns.size();
  }
  mutable std::atomic<Index> value_count = 0;
};

TEST_CASE("a batched load reads each matrix once, and an error leaves no pending read") {
  constexpr Index kDimension = 1100;  // More than one chunk.
  Rank rank = make_isolated_rank(Device::cpu);
  rank.thread_count = 3;
  const CountingSource source;
  WeightLoader loader(source, rank);
  std::vector<std::unique_ptr<Weight>> weights;
  const auto add = [&](const char* name) {
    weights.push_back(loader.load_matrix({{{name, {kDimension, kDimension}}}}));
  };

  CHECK_THROWS_WITH(loader.load_batched([&] {
    add("dropped");
    weights.clear();
    fail("out of memory");
  }),
                    "out of memory");
  add("alone");
  CHECK(source.value_count == kDimension * kDimension);
  loader.load_batched([&] { std::ranges::for_each(std::array{"a", "b", "c"}, add); });
  CHECK(source.value_count == 4 * kDimension * kDimension);
  CHECK_THROWS_WITH(loader.load_batched([&] { std::ranges::for_each(std::array{"d", "bad", "e"}, add); }),
                    "injected I/O error");
}

}  // namespace
}  // namespace rankwise::testing
