// Checks that the test harness fails where it must. CMakeLists.txt runs the hidden cases with CI set.

#include <catch2/catch_test_macros.hpp>

#include "kernels/reference.hpp"

namespace rankwise::testing {

TEST_CASE("a comparison of no elements fails", "[!shouldfail]") { Comparison("output", HostMatrix(2, 3)).report(); }

TEST_CASE("a comparison of one equal element passes", "[.][allowed][forbidden]") {
  Comparison comparison("output", HostMatrix(2, 3, 5));
  comparison.expect(1, 2, {5});
  comparison.report();
}

TEST_CASE("a case skips without a GPU", "[.][allowed]") { SKIP("no GPU is visible"); }

TEST_CASE("a case skips for another reason", "[.][forbidden]") { SKIP("the download failed"); }

}  // namespace rankwise::testing
