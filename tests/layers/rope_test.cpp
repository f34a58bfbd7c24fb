#include "layers/rope.hpp"

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

namespace rankwise::testing {
namespace {

TEST_CASE("a RoPE table has each distinct RoPE once, and scales only the one that depends on the length") {
  const Rope fixed{.frequencies = {1, 0.5, 0.25}};
  const Rope longrope{.frequencies = {8, 4}, .original_length = 10, .long_frequencies = {2, 1}};
  const Rope dynamic{.frequencies = {8, 4}, .original_length = 10, .dynamic_factor = 2};

  const RopeTables tables(std::array{fixed, longrope, fixed, longrope});
  CHECK(tables.get_offset(fixed) == 0);
  CHECK(tables.get_offset(longrope) == 3);
  CHECK(tables.requires_recompute());
  CHECK(tables.make_table(tables.get_table_id(10)) == std::vector<float>{1, 0.5, 0.25, 8, 4});
  CHECK(tables.make_table(tables.get_table_id(11)) == std::vector<float>{1, 0.5, 0.25, 2, 1});
  CHECK(tables.get_table_id(11) == tables.get_table_id(500));

  // At length 15, theta grows so that the lowest frequency is divided by 2 * 15 / 10 - (2 - 1) = 2.
  const RopeTables dynamic_tables(std::array{dynamic, fixed});
  CHECK_FALSE(dynamic_tables.requires_recompute());
  CHECK(dynamic_tables.make_table(dynamic_tables.get_table_id(15)) == std::vector<float>{8, 2, 1, 0.5, 0.25});

  CHECK_THROWS_WITH(RopeTables(std::array{longrope, dynamic}), Catch::Matchers::ContainsSubstring("only one"));
}

}  // namespace
}  // namespace rankwise::testing
