#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/ranks.hpp"

namespace rankwise::testing {

std::function<std::vector<Gpu>()> fake_visible_gpus;

// The linker's --wrap option redirects calls of the GPU enumeration function to the second function.
std::vector<Gpu> get_real_visible_gpus() asm("__real__ZN8rankwise16get_visible_gpusEv");
std::vector<Gpu> get_wrapped_visible_gpus() asm("__wrap__ZN8rankwise16get_visible_gpusEv");
std::vector<Gpu> get_wrapped_visible_gpus() {
  return fake_visible_gpus ? fake_visible_gpus() : get_real_visible_gpus();
}

namespace {

struct FakeDriver {
  ~FakeDriver() { fake_visible_gpus = nullptr; }
};

TEST_CASE_METHOD(FakeDriver, "a CUDA error on one rank fails all ranks, unless the CPU was requested", "[ranks][cpu]") {
  int call_count = 0;
  fake_visible_gpus = [&] {
    ++call_count;
    require(get_world().get_shard().rank != get_world().get_shard().size - 1, "CUDA: the driver is too old");
    return std::vector<Gpu>{};
  };
  CHECK(start_rank(get_world(), {.device = Device::cpu}).gpu_uuid.empty());
  CHECK(call_count == 0);
  for (const Device device : {Device::automatic, Device::cuda}) {
    if (device == Device::cuda) fake_visible_gpus = [] -> std::vector<Gpu> { fail("CUDA: the driver is too old"); };
    CHECK_THROWS_WITH(start_rank(get_world(), {.device = device}), Catch::Matchers::EndsWith("the driver is too old"));
  }
}

TEST_CASE_METHOD(FakeDriver, "no GPU, or one below compute capability 8.0, selects the CPU", "[ranks][cpu]") {
  for (const std::vector<Gpu>& gpus : {std::vector<Gpu>{}, std::vector{Gpu{.uuid = "t4", .capability = 75}}}) {
    fake_visible_gpus = [&] { return gpus; };
    CHECK(start_rank(get_world(), {}).gpu_uuid.empty());
    CHECK_THROWS_WITH(start_rank(get_world(), {.device = Device::cuda}),
                      Catch::Matchers::ContainsSubstring("8.0 or later"));
  }
}

}  // namespace
}  // namespace rankwise::testing
