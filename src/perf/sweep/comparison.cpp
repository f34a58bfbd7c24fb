#include "perf/sweep/comparison.hpp"

#include "core/files.hpp"
#include "core/log.hpp"
#include "core/temporary_directory.hpp"
#include "perf/sweep/bench_run.hpp"

namespace rankwise::perf {
namespace {

/// Stores the variant's throughput and KV cache size in `result`.
void time_variant(const ComparisonConfig& config, const CommandLine& arguments, const ClusterLauncher& launcher,
                  VariantResult& result) {
  const std::array cases{BenchCase(fmt::format("decode:{}:{}", config.batch_size, config.context)),
                         BenchCase(fmt::format("prefill:1:{}", config.context))};
  const BenchRun bench = run_bench(launcher, config.tp_size, CommandLine{"--no-limit"} + arguments, cases);
  result.note = bench.failure;
  if (!bench.failure.empty()) return;

  const CaseMeasurement decode = combine_bench_lines(std::span(bench.lines).first(1), 1);
  const CaseMeasurement prefill = combine_bench_lines(std::span(bench.lines).last(1), 1);
  result.kind = decode.shares_device ? MeasurementKind::oversubscribed : MeasurementKind::measured;
  result.decode_tokens_per_second = cases[0].get_tokens_per_second(decode.ms);
  result.kv_bytes = 0;
  for (const Json& rank : decode.ranks) *result.kv_bytes += rank.at("kv_bytes").get<double>();
  if (prefill.has_run()) result.prefill_tokens_per_second = cases[1].get_tokens_per_second(prefill.ms);
  result.note = prefill.failure;
}

void score_variant(const ComparisonConfig& config, const CommandLine& arguments, const ClusterLauncher& launcher,
                   VariantResult& result) {
  const CommandResult command_result =
      launcher.run_ranks(config.tp_size, CommandLine{"perplexity", "--json"} + arguments);
  const std::vector<Json> lines = parse_json_lines(command_result.output);
  if (lines.empty()) {
    result.note = command_result.failure.empty() ? "the ranks printed no perplexity" : command_result.failure;
  } else if (lines.back().at("tokens") != config.text_token_count - 1) {
    result.note = "its tokenizer is not the original's, so its perplexity cannot be compared";
  } else {
    result.perplexity = lines.back().at("perplexity").get<double>();
  }
}

VariantResult evaluate_variant(const ComparisonConfig& config, const ComparisonVariant& variant,
                               const ClusterLauncher& launcher) {
  VariantResult result{.name = variant.name, .note = variant.unsupported_reason};
  if (!variant.unsupported_reason.empty()) return result;
  // The input texts may have come from pipes, so child processes read copies.
  const TemporaryDirectory directory(config.scratch_directory);
  const auto write_scratch_file = [&](const char* name, std::string_view text) {
    write_text(directory.get_path() / name, text);
    return (directory.get_path() / name).string();
  };

  CommandLine arguments = variant.model_arguments.empty() ? config.model_arguments : variant.model_arguments;
  if (!variant.convert_flags.empty()) {
    const std::string converted = directory.get_path() / "model";
    CommandLine convert_arguments =
        CommandLine{"convert", "-o", converted} + config.model_arguments + variant.convert_flags;
    if (variant.uses_calibration && config.calibration) {
      convert_arguments.push_back("--calibration=" + write_scratch_file("calibration.txt", *config.calibration));
    }
    result.note = launcher.run_locally(convert_arguments).failure;
    if (!result.note.empty()) return result;
    arguments = {converted};
  }
  arguments = arguments + config.flags + CommandLine{fmt::format("--max-context={}", config.context)};
  if (variant.sparse_budget) arguments.push_back(fmt::format("--sparse-budget={}", *variant.sparse_budget));

  time_variant(config, arguments, launcher, result);
  if (result.kind == MeasurementKind::failed) return result;
  score_variant(config, arguments + CommandLine{write_scratch_file("text.txt", config.text)}, launcher, result);
  if (result.note.empty() && variant.sparse_budget >= std::min(config.context, config.text_token_count)) {
    result.note = "the budget covers every window of the text, so nothing was skipped in scoring";
  }
  return result;
}

}  // namespace

std::vector<VariantResult> run_comparison(const ComparisonConfig& config,
                                          const std::vector<ComparisonVariant>& variants,
                                          const ClusterLauncher& launcher) {
  std::vector<VariantResult> results;
  for (const ComparisonVariant& variant : variants) {
    log_info(fmt::format("[{}/{}] {}", results.size() + 1, variants.size(), make_printable(variant.name)));
    results.push_back(evaluate_variant(config, variant, launcher));
    require(results.front().perplexity.has_value(), "{}", results.front().note);
  }
  return results;
}

}  // namespace rankwise::perf
