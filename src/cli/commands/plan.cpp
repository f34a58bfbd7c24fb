#include "cli/commands/plan.hpp"

#include "cli/experiment_flags.hpp"
#include "cli/model_files.hpp"
#include "cli/output.hpp"
#include "core/log.hpp"
#include "core/output_directory.hpp"
#include "models/variants.hpp"
#include "perf/measure/run_environment.hpp"
#include "perf/report/html_report.hpp"
#include "perf/sweep/projection.hpp"

namespace rankwise {
namespace {

constexpr Index kDefaultContext = 1024;
constexpr std::size_t kMaxSizeCount = 256;

struct PlanFlags {
  std::vector<std::string> cases;
  std::optional<std::string> sizes;
  std::optional<std::string> hardware;
  std::optional<int> host_count;
  std::optional<int> gpu_count;
  std::optional<double> max_latency_ms;
  std::optional<std::filesystem::path> report_directory;
  bool needs_accuracy = false;
};

/// Returns every size that fits one host, and then those that fill a power of two of hosts.
std::vector<int> list_replica_sizes(int gpu_count, int gpus_per_host) {
  std::vector<int> sizes;
  for (int size = 1; size <= gpu_count; size = size < gpus_per_host ? size + 1 : 2 * size) sizes.push_back(size);
  return sizes;
}

/// Returns the sizes of --tp, or the launcher's rank count. With only --hardware, returns the powers of two up to its
/// device count.
std::vector<int> list_tp_sizes(const World& world, const PlanFlags& flags, const Scenario& scenario) {
  if (flags.sizes) return parse_counts("--tp", *flags.sizes, kMaxRanks, kMaxSizeCount);
  if (!scenario.hardware || world.get_shard().size > 1) return {world.get_shard().size};
  const Index ranks_per_host = scenario.hardware->ranks_per_host.value_or(scenario.hardware->devices_per_host);
  if (flags.gpu_count) return list_replica_sizes(*flags.gpu_count, static_cast<int>(ranks_per_host));
  const auto max_size = static_cast<int>(std::min<Index>(kMaxRanks, ranks_per_host * flags.host_count.value_or(1)));
  std::vector<int> sizes;
  for (int size = 1; size < max_size; size *= 2) sizes.push_back(size);
  sizes.push_back(max_size);
  return sizes;
}

void distribute_over_hosts(HardwareProfile& hardware, int max_tp_size, int host_count) {
  hardware.ranks_per_host = ceil_div(max_tp_size, host_count);
  require(*hardware.ranks_per_host <= hardware.devices_per_host,
          "{} ranks do not fit {} host(s) of {} {}; raise --hosts, or leave it out", max_tp_size, host_count,
          hardware.devices_per_host, hardware.is_gpu ? "GPU(s)" : "core(s)");
}

Scenario read_scenario(const Arguments& arguments, const PlanFlags& flags, const ModelFiles& files) {
  Scenario scenario{
      .cases = files.parse_bench_cases(flags.cases),
      .mode = {.dtype = arguments.load.dtype.value_or(files.get_spec().dtype), .exact = arguments.load.rank.exact},
      .kv_memory = arguments.kv_memory,
      .tensor_split = arguments.load.rank.tensor_split};
  if (flags.cases.empty()) {
    scenario.cases.emplace_back(fmt::format("decode:1:{}", std::min(kDefaultContext, files.get_context_length())));
  }
  if (!flags.hardware) return scenario;

  const HardwareProfile& hardware = scenario.hardware.emplace(load_profile(*flags.hardware));
  scenario.mode.is_gpu = hardware.is_gpu;
  // Tensor cores run f16 and bf16 at the same rate.
  const DType type = scenario.mode.dtype;
  require(type == hardware.dtype || (hardware.is_gpu && get_element_size(type) == get_element_size(hardware.dtype)),
          "the profile '{0}' is for {1}, but the model would run in {2}; pass --dtype {1}, or measure one with "
          "`rankwise profile --dtype {2}`",
          hardware.name, get_dtype_name(hardware.dtype), get_dtype_name(type));
  return scenario;
}

void add_deployments(Plan& plan, int gpu_count, std::optional<double> max_latency_ms) {
  const HardwareProfile& hardware = plan.scenario.hardware.value();
  const BenchCase& first_case = plan.scenario.cases.front();
  require(hardware.is_gpu, "--gpu-count needs a profile of GPUs, but '{}' is of a CPU", hardware.name);
  require(first_case.phase == Phase::decode, "--gpu-count needs a decode case first, for its context length; got {}",
          first_case.name);
  const DeploymentTarget& target =
      plan.target.emplace(gpu_count, max_latency_ms.transform([](double ms) { return ms / 1e3; }));
  for (const Prediction& prediction : plan.predictions) {
    require(prediction.tp_size <= gpu_count, "--tp {} exceeds --gpu-count {}", prediction.tp_size, gpu_count);
    if (!hardware.has_all_reduce(prediction.tp_size)) continue;
    plan.deployments.push_back(predict_deployment(plan.spec, prediction.tp_size, plan.scenario, target));
  }
  require(!plan.deployments.empty(), "the profile '{}' has no all-reduce times for any size of --tp", hardware.name);
  const Deployment* deployment = recommend_deployment(plan.deployments);
  plan.size_recommendation = {deployment == nullptr
                                  ? nullptr
                                  : &*std::ranges::find(plan.predictions, deployment->tp_size, &Prediction::tp_size)};
}

std::optional<Prediction> predict_sequence_split(const Plan& plan) {
  if (plan.spec.get_kv_replication(plan.tp_size) == 1 || find_unsplittable_feature(plan.spec)) return std::nullopt;
  ModelSpec spec = plan.spec;
  enable_sequence_split(spec);
  return predict_scenario(spec, plan.tp_size, plan.scenario);
}

void write_plan_report(const Plan& plan, const Arguments& arguments, const std::filesystem::path& directory,
                       const std::filesystem::path& model_directory) {
  perf::SweepSeries series = perf::make_predicted_series(plan.spec, plan.scenario, plan.predictions);
  series.model = arguments.model;
  series.date = get_current_date();
  series.command = get_process_command_line();
  OutputDirectory output(directory, arguments.force, model_directory);
  perf::write_report({&series, 1}, output.get_staging_path());
  output.commit();
  log_info(fmt::format("The report is {}", (directory / "report.html").string()));
}

std::string make_plan(const World& world, const Arguments& arguments, const PlanFlags& flags, const ModelFiles& files) {
  Plan plan{files.get_spec(), read_scenario(arguments, flags, files)};
  const std::vector<int> sizes = list_tp_sizes(world, flags, plan.scenario);
  if (std::optional<HardwareProfile>& hardware = plan.scenario.hardware) {
    if (flags.host_count) distribute_over_hosts(*hardware, sizes.back(), *flags.host_count);
    hardware->select_all_reduce(arguments.load.rank.all_reduce, sizes.back());
  }
  for (const int size : sizes) plan.scenario.tensor_split.require_size(size);
  plan.tp_size = sizes.back();

  if (flags.hardware || arguments.kv_memory || flags.needs_accuracy || !flags.cases.empty() || sizes.size() > 1) {
    for (const int size : sizes) plan.predictions.push_back(predict_scenario(plan.spec, size, plan.scenario));
    if (flags.hardware) plan.size_recommendation = recommend_tp_size(plan.predictions);
    if (flags.gpu_count) add_deployments(plan, *flags.gpu_count, flags.max_latency_ms);
    if (const Prediction* recommended = plan.size_recommendation.recommended) plan.tp_size = recommended->tp_size;
    plan.attention_recommendation = recommend_attention(read_json(files.get_directory() / "config.json"), plan.spec,
                                                        plan.tp_size, plan.scenario, flags.needs_accuracy);
    plan.sequence_split = predict_sequence_split(plan);
  }
  if (flags.report_directory) write_plan_report(plan, arguments, *flags.report_directory, files.get_directory());
  return arguments.json ? serialize_plan(plan) : format_plan(plan);
}

void run_plan(const World& world, const Arguments& arguments, const PlanFlags& flags) {
  Output output(world, arguments);
  const ModelFiles files(world, arguments, RequiredFiles::config);
  world.run_on_root([&] { output.write(make_plan(world, arguments, flags, files)); });
  output.commit();
}

}  // namespace

void register_plan_command(CommandRegistry& registry) {
  auto [command, flags] = registry.add_command("plan", "Show which rank holds what, and predict memory and speed",
                                               ExecutionMode::single_process, run_plan);
  command.add_option(
      "CASE", flags.cases,
      "decode:BATCH:CONTEXT, verify:BATCH:CONTEXT:TOKENS or prefill:BATCH:TOKENS; by default decode:1:1024");
  command.add_option("--tp", flags.sizes, "The tensor-parallel sizes, such as 4 or 1,2,4 or 2..16")->type_name("LIST");
  CLI::Option* hardware =
      command.add_option("--hardware", flags.hardware, list_preset_names() + ", or a file from `profile`");
  command.add_option("--hosts", flags.host_count, "Spread the largest size over this many hosts")
      ->check(CLI::Range(1, kMaxRanks))
      ->needs(hardware);
  CLI::Option* gpu_count = command.add_option("--gpu-count", flags.gpu_count,
                                              "Recommend a size and a number of replicas for this many GPUs");
  gpu_count->check(CLI::Range(1, kMaxRanks))->needs(hardware)->excludes("--hosts");
  command.add_option("--max-latency", flags.max_latency_ms, "The longest acceptable decode step")
      ->type_name("MS")
      ->check(CLI::Range(1e-3, 1e9))
      ->needs(gpu_count);
  command.add_option("--report", flags.report_directory, "Also write the predictions as a report, as scale does")
      ->type_name("DIR")
      ->needs(hardware);
  registry.add_all_reduce_flag(command).needs(hardware);
  command.add_flag("--accurate", flags.needs_accuracy,
                   "Name an attention variant only if memory or a long context calls for one");
  registry.add_model_flags(command);
  registry.add_kv_memory_flag(command);
  registry.add_tensor_split_flag(command).excludes("--gpu-count", "--report");
}

}  // namespace rankwise
