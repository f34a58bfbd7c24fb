#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "core/child_process.hpp"
#include "core/json.hpp"
#include "support/process.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

CommandLine make_check_command(const CommandLine& flags) {
  return make_rankwise_command(CommandLine{"check", "--device", "cpu"} + flags);
}

TEST_CASE("check passes on a working machine, and reports each rank, message size and dtype") {
  const Json report = parse_json(run_and_get_output(make_check_command({"--tp", "2", "--json"})));
  CHECK(report.at("passed") == true);
  CHECK(report.at("ranks").size() == 2);
  CHECK(report.at("versions").contains("mpi"));
  CHECK(report.at("all_reduces").size() == 5);
  REQUIRE(report.at("model").size() == 2);
  // Rounding to bf16 must show, or the model would have been compared with itself.
  CHECK(report["model"][1].at("max_error") > 1e-4);
  CHECK_THAT(run_and_get_output(make_check_command({"--dtype", "f16"})), ContainsSubstring("ok     f16 logits"));
}

TEST_CASE("check fails, and names the rank, if an all-reduce is wrong") {
  const std::string library = get_executable_path().parent_path() / "libcorrupt_all_reduce.so";
  const CommandResult result =
      run_process(CommandLine{"env", "LD_PRELOAD=" + library, "ASAN_OPTIONS=verify_asan_link_order=0"} +
                  make_check_command({"--tp", "2", "--dtype", "f32", "--json"}));
  CAPTURE(result.errors);
  CHECK(result.status == 1);
  CHECK_THAT(result.errors, ContainsSubstring("all-reduce of 1.0 KiB gave a wrong sum on rank(s) 1; check that") &&
                                ContainsSubstring("the f32 logits"));
  const Json report = parse_json(result.output);
  CHECK(report.at("passed") == false);
  CHECK(report.at("failures").size() == 2);
}

}  // namespace
}  // namespace rankwise::testing
