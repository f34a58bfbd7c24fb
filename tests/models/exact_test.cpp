// Exact mode on every tiny model: only the device and the dtype may change the logits' bits.

#include <catch2/catch_test_macros.hpp>
#include <cstdlib>

#include "core/json.hpp"
#include "models/compute_logits.hpp"

namespace rankwise::testing {
namespace {

/// The environment variable with the path of the single-rank digests.
constexpr const char* kDigestsVariable = "RANKWISE_TEST_DIGESTS";

std::size_t compute_digest(const Logits& logits) {
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float)});
}

std::vector<std::string> list_all_cases() {
  std::vector<std::string> names = TinyModel::list_names();
  std::ranges::copy(TinyModel::list_variant_names(), std::back_inserter(names));
  return names;
}

std::vector<Logits> compute_exact_logits(const TinyModel& files, Device device, DType type, int thread_count,
                                         const std::vector<Index>& prefills) {
  return compute_logits(files, {{.device = device, .thread_count = thread_count, .exact = true}, type},
                        files.get_sparse_budget(), prefills);
}

DEVICE_TEST("exact logits have the digests of one rank", "[.][digests]") {
  const char* const file = std::getenv(kDigestsVariable);
  if (file == nullptr) SKIP("another test launches this one under mpirun");
  const Json digests = read_json(file);
  const int rank_count = get_world().get_shard().size;
  // The dtype rotates with `rank_count`, so three consecutive sizes cover every model in every dtype.
  for (std::size_t type_index = rank_count; const std::string& name : list_all_cases()) {
    const DType type = kDTypes.at(type_index++ % kDTypes.size());
    CAPTURE(name, get_dtype_name(type));
    const TinyModel files(name);
    for (const Logits& logits :
         compute_exact_logits(files, device, type, 1, {std::ssize(files.get_prompt()) - rank_count % 2})) {
      CHECK(compute_digest(logits) == digests.at(name).at(get_dtype_name(type)).get<std::size_t>());
    }
  }
}

DEVICE_TEST("exact logits are accurate, and invariant to thread count, prefill length and batch", "") {
  for (const std::string& name : list_all_cases()) {
    const TinyModel files(name);
    const Index length = std::ssize(files.get_prompt());
    for (const DType type : kDTypes) {
      CAPTURE(name, get_dtype_name(type));
      const Logits baseline = compute_exact_logits(files, device, type, 1, {length}).front();
      if (type == DType::f32 || !files.get_sparse_budget()) {
        CHECK(files.compute_max_error(baseline) < get_logit_tolerance(type));
      }
      for (const Logits& logits : compute_exact_logits(files, device, type, 1, {0, length / 2 + 1})) {
        CHECK(compute_digest(logits) == compute_digest(baseline));
      }
      CHECK(compute_digest(compute_exact_logits(files, device, type, 3, {length - 1}).front()) ==
            compute_digest(baseline));
    }
  }
}

DEVICE_TEST("several ranks give one rank's exact logits", "") {
  Json digests;
  for (const std::string& name : list_all_cases()) {
    const TinyModel files(name);
    for (const DType type : kDTypes) {
      digests[name][get_dtype_name(type)] =
          compute_digest(compute_exact_logits(files, device, type, 1, {std::ssize(files.get_prompt())}).front());
    }
  }

  const TemporaryDirectory directory;
  const std::filesystem::path file = directory.get_path() / "digests.json";
  write_file(file, digests.dump());
  // A collective between ranks on one GPU takes tens of milliseconds.
  for (int rank_count = 2; rank_count <= (device == Device::cuda ? 4 : 8); ++rank_count) {
    run_and_get_output(make_mpirun_command(rank_count) +
                       CommandLine{"-x", fmt::format("{}={}", kDigestsVariable, file.string())} +
                       make_self_command(device == Device::cuda ? "[digests][cuda]" : "[digests][cpu]"));
  }
}

}  // namespace
}  // namespace rankwise::testing
