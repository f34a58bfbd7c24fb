#include <fmt/ranges.h>

#include <fstream>
#include <ranges>

#include "cli/options.hpp"
#include "cli/output.hpp"
#include "core/json.hpp"
#include "core/log.hpp"
#include "diagnostics/all_reduce_check.hpp"
#include "diagnostics/model_check.hpp"
#include "parallel/peer_access.hpp"
#include "perf/measure/run_environment.hpp"

namespace rankwise {
namespace {

/// Accumulates each result both as text and as JSON.
struct CheckReport {
  std::string text;
  Json json;
  std::vector<std::string> failures;
};

std::string read_driver_version() {
  std::string version;
  std::ifstream("/sys/module/nvidia/version") >> version;
  return version;
}

void report_environment(const World& world, const Rank& rank, CheckReport& report) {
  const RunEnvironment environment = gather_run_environment(world, rank);
  const std::vector<std::string> drivers = world.all_gather(rank.gpu_uuid.empty() ? "" : read_driver_version());
  for (const auto& [name, version] : {std::pair{"rankwise", environment.rankwise_version},
                                      {"mpi", environment.mpi_version},
                                      {"cuda", environment.cuda_version},
                                      {"nccl", environment.nccl_version}}) {
    if (version.empty()) continue;
    report.json["versions"][name] = version;
    report.text += fmt::format("{}: {}\n", name, version);
  }
  report.json["transport"] = environment.transport;
  for (const auto& [index, placement] : std::views::enumerate(environment.ranks)) {
    Json& entry = report.json["ranks"].emplace_back(Json{{"host", placement.host}, {"device", placement.device}});
    if (!drivers[index].empty()) entry["driver"] = drivers[index];
    report.text += fmt::format("rank {}: {} on {}{}{}\n", index, placement.device, placement.host,
                               drivers[index].empty() ? "" : ", driver ", drivers[index]);
  }
}

void report_peer_access(const World& world, const Rank& rank, CheckReport& report) {
  if (rank.gpu_uuid.empty() || world.get_shard().size == 1) return;
  constexpr std::array kNames{"unavailable", "verified", "broken"};
  std::vector<PeerAccess> local_row(world.get_shard().size, PeerAccess::unavailable);
  const std::vector<std::string> host_ranks = world.all_gather_on_host(std::to_string(world.get_shard().rank));
  for (const auto& [peer, access] : std::views::zip(host_ranks, test_peer_access(world, rank.gpu_uuid))) {
    local_row[std::stoi(peer)] = access;
  }
  report.text += "\npeer access, from each rank to:\n";
  for (const auto& [target, row] : std::views::enumerate(world.gather_arrays(local_row))) {
    std::vector<std::string> names;
    for (const auto [source, access] : std::views::enumerate(row)) {
      names.emplace_back(kNames.at(std::to_underlying(access)));
      if (access != PeerAccess::broken) continue;
      report.failures.push_back(fmt::format(
          "writes from rank {} to rank {} are lost or corrupted; disable the IOMMU and PCIe ACS, or use --all-reduce "
          "nccl with NCCL_P2P_DISABLE=1",
          source, target));
    }
    report.json["peer_access"].push_back(names);
    report.text += fmt::format("rank {}: {:>11}\n", target, fmt::join(names, " "));
  }
}

void report_all_reduces(const World& world, const Rank& rank, CheckReport& report) {
  report.json["all_reduces"] = Json::array();
  report.text += '\n';
  for (const auto& [implementation, bytes, latency, wrong_ranks] : check_all_reduces(world, rank)) {
    const double microseconds = 1e6 * latency.count();
    report.json["all_reduces"].push_back({{"implementation", implementation},
                                          {"bytes", bytes},
                                          {"microseconds", microseconds},
                                          {"wrong_ranks", wrong_ranks}});
    report.text += fmt::format("{:<6} {} all-reduce of {}: {:.1f} us\n", wrong_ranks.empty() ? "ok" : "FAILED",
                               implementation, format_bytes(bytes), microseconds);
    if (wrong_ranks.empty()) continue;
    const std::string hint =
        implementation == "direct" ? "use --all-reduce nccl" : rank.communicator->get_troubleshooting_hint();
    report.failures.push_back(fmt::format("the {} all-reduce of {} gave a wrong sum on rank(s) {}; {}", implementation,
                                          format_bytes(bytes), fmt::join(wrong_ranks, ", "), hint));
  }
}

void report_model(const World& world, const LoadOptions& options, CheckReport& report) {
  for (const ModelCheck& check : check_model(world, options.rank, options.dtype)) {
    const std::string_view dtype = get_dtype_name(check.dtype);
    report.json["model"].push_back({{"dtype", dtype}, {"max_error", check.max_error}, {"tolerance", check.tolerance}});
    report.text += fmt::format("{:<6} {} logits against one CPU rank: relative error {:.1e}, tolerance {:.0e}\n",
                               check.has_passed() ? "ok" : "FAILED", dtype, check.max_error, check.tolerance);
    if (check.has_passed()) continue;
    report.failures.push_back(fmt::format(
        "the {} logits of all {} rank(s) together are wrong; run `rankwise check` on each host and each of --gpus "
        "alone to find the device, and attach the --json output to a bug report",
        dtype, world.get_shard().size));
  }
}

void run_check(const World& world, const Arguments& arguments) {
  Output output(world, arguments);
  CheckReport report;
  try {
    {
      RankOptions options = arguments.load.rank;
      options.dtype = arguments.load.dtype.value_or(DType::bf16);
      const Rank rank = create_rank(world, options);
      report_environment(world, rank, report);
      report_peer_access(world, rank, report);
      report_all_reduces(world, rank, report);
    }
    report_model(world, arguments.load, report);
  } catch (const CollectiveError& error) {
    report.failures.emplace_back(error.what());
  }
  world.run_on_root([&] {
    report.json["failures"] = report.failures;
    report.json["passed"] = report.failures.empty();
    output.write(arguments.json ? serialize_json(report.json) + '\n' : report.text);
  });
  output.commit();
  world.run_on_root([&] {
    for (const std::string& failure : report.failures) log_error(failure);
    require(report.failures.empty(), "{} check(s) failed", report.failures.size());
  });
}

}  // namespace

void register_check_command(CommandRegistry& registry) {
  CLI::App& command = registry.add_command("check", "Verify this machine's kernels and all-reduces",
                                           ExecutionMode::on_ranks, run_check);
  CommandRegistry::remove_model_options(command);
  for (const char* flag : {"--trace", "--no-graphs"}) command.remove_option(command.get_option(flag));
  command.get_option("--dtype")->description("The type to check; auto checks f32 and bf16");
}

}  // namespace rankwise
