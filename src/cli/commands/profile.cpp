#include "cli/options.hpp"
#include "cli/output.hpp"
#include "core/log.hpp"
#include "loader/quantization/online_tensor.hpp"
#include "perf/measure/profiler.hpp"
#include "perf/report/table.hpp"

namespace rankwise {
namespace {

struct ProfileFlags {
  std::optional<std::string> extend;
  std::optional<std::string> preset;
};

std::string format_rates_table(const HardwareProfile& profile) {
  using perf::make_number_column;
  perf::Table table{{perf::make_text_column("operations"),
                     {"overhead in us"},
                     make_number_column("GB/s", 10),
                     make_number_column("TFLOP/s", 10)}};
  const auto add_row = [&](const std::string& name, const OperationRates& rates) {
    table.rows.push_back({{name, fmt::format("{:.2f}", rates.overhead_seconds * 1e6),
                           fmt::format("{:.1f}", rates.bytes_per_second / 1e9),
                           rates.flops_per_second > 0 ? fmt::format("{:.3f}", rates.flops_per_second / 1e12) : "-"}});
  };
  add_row("products", profile.gemm);
  for (const auto& [encoding, rates] : profile.quantized_gemm)
    add_row(fmt::format("  {}", get_encoding_name(encoding)), rates);
  add_row("attention", profile.attention);
  add_row("other", profile.other);
  return table.format_text();
}

std::string format_curve_table(std::string_view title, const AllReduceCurve& curve) {
  using perf::make_number_column;
  perf::Table table{{make_number_column("message", 10), make_number_column("us", 14), make_number_column("GB/s", 10)}};
  for (const auto& [bytes, seconds, is_noisy] : curve.points) {
    table.rows.push_back({.cells = {format_bytes(bytes), fmt::format("{:.2f}", seconds * 1e6),
                                    fmt::format("{:.2f}", static_cast<double>(bytes) / seconds / 1e9)},
                          .note = is_noisy ? "noisy: slower than a larger message" : ""});
  }
  return fmt::format("\n{} among {} ranks on {} host(s)\n{}", title, curve.rank_count, curve.host_count,
                     table.format_text());
}

std::string format_profile(const HardwareProfile& profile) {
  const std::string device = profile.is_gpu ? "a GPU" : fmt::format("a host's {} core(s)", profile.devices_per_host);
  std::string text =
      fmt::format("{}: {}\nFor {}, in {}, with {} free\n\n{}", profile.name, profile.source, device,
                  get_dtype_name(profile.dtype), format_bytes(profile.memory_bytes), format_rates_table(profile));
  for (const AllReduceCurve& curve : profile.all_reduce) text += format_curve_table("All-reduce", curve);
  for (const AllReduceCurve& curve : profile.direct_all_reduce) text += format_curve_table("Direct all-reduce", curve);
  return profile.all_reduce.empty() ? text + "\nTo time the all-reduce too, run this with --tp or under mpirun.\n"
                                    : text;
}

/// Appends the `base_curves` whose rank count and host count are not in `curves`.
void append_other_curves(const std::vector<AllReduceCurve>& base_curves, std::vector<AllReduceCurve>& curves) {
  const auto get_key = [](const AllReduceCurve& curve) { return std::pair(curve.rank_count, curve.host_count); };
  for (const AllReduceCurve& curve : base_curves) {
    if (!std::ranges::contains(curves, get_key(curve), get_key)) curves.push_back(curve);
  }
}

void merge_all_reduce_curves(const HardwareProfile& base_profile, HardwareProfile& profile) {
  append_other_curves(base_profile.all_reduce, profile.all_reduce);
  append_other_curves(base_profile.direct_all_reduce, profile.direct_all_reduce);
  if (!profile.ranks_per_host) profile.ranks_per_host = base_profile.ranks_per_host;
  profile.source += fmt::format("; other all-reduce times are from {}", base_profile.name);
}

/// Collective; the result is complete only on the root.
HardwareProfile measure_machine(const World& world, const Arguments& arguments, const ProfileFlags& flags) {
  std::optional<HardwareProfile> base_profile;
  world.run_on_root([&] {
    if (flags.extend) base_profile = load_profile(*flags.extend);
  });
  RankOptions options = arguments.load.rank;
  options.dtype = arguments.load.dtype.value_or(DType::bf16);
  const Rank rank = start_rank(world, options);
  world.run_on_root([&] {
    require(!base_profile || base_profile->is_gpu == rank.backend->is_gpu(),
            "--extend names a profile of another kind of device; leave it out, or change --device");
  });
  HardwareProfile profile = measure_profile(world, rank, arguments.use_cuda_graphs);
  if (base_profile) merge_all_reduce_curves(*base_profile, profile);
  return profile;
}

void run_profile(const World& world, const Arguments& arguments, const ProfileFlags& flags) {
  Output output(world, arguments);
  const std::optional<HardwareProfile> found =
      flags.preset ? find_preset(*flags.preset) : measure_machine(world, arguments, flags);
  world.run_on_root([&] {
    require(found.has_value(), "--preset '{:.40}' is not one of {}", flags.preset.value_or(""), list_preset_names());
    const HardwareProfile& profile = *found;
    if (arguments.json || arguments.output) output.write(serialize_profile(profile));
    if (!arguments.json) print_and_flush(format_profile(profile));
  });
  output.commit();
}

}  // namespace

void register_profile_command(CommandRegistry& registry) {
  auto [command, flags] = registry.add_command("profile", "Measure this machine and its all-reduce, for plan",
                                               ExecutionMode::on_ranks, run_profile);
  CommandRegistry::remove_model_options(command);
  command.get_option("--output")->description("Write the profile to this file");
  command.get_option("--dtype")->description("The type to measure in; auto is bf16");
  command.add_option("--extend", flags.extend, "Keep this profile's all-reduce times for other numbers of ranks")
      ->type_name("FILE");
  command
      .add_option("--preset", flags.preset,
                  "Measure nothing, and export this preset for editing: " + list_preset_names())
      ->excludes("--extend", "--dtype", "--tp");
}

}  // namespace rankwise
