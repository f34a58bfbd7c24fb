#include "cli/experiment_flags.hpp"
#include "cli/line_input.hpp"
#include "cli/model_files.hpp"
#include "cli/output.hpp"
#include "models/registry.hpp"
#include "perf/sweep/comparison.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr Index kComparisonContext = 2048;

struct CompareFlags {
  ExperimentFlags experiment;
  std::vector<std::string> variants{"gqa", "mqa", "low-rank", "sparse", "linear"};
  std::vector<fs::path> added_directories;
  std::optional<fs::path> calibration;
  Index batch = 1;
  std::optional<Index> context;
  std::optional<fs::path> chart;
  std::optional<fs::path> scratch_directory;
};

perf::ComparisonConfig make_comparison_config(const ModelFiles& files, const Arguments& arguments,
                                              const CompareFlags& flags) {
  perf::ComparisonConfig config{
      .model_arguments = make_model_arguments(arguments),
      .flags = flags.experiment.get_forwarded_flags({"--max-context"}),
      .tp_size = arguments.tp_size.value_or(1),
      .batch_size = flags.batch,
      .context = flags.context.value_or(std::min(kComparisonContext, files.get_context_length())),
      .text = read_joined_documents(*arguments.file),
      .scratch_directory = flags.scratch_directory ? *flags.scratch_directory : fs::temp_directory_path()};
  require(config.context <= files.get_context_length(), "--context {} is past the context of {} tokens", config.context,
          files.get_context_length());
  require(!arguments.spec.sparse_budget,
          "sparse attention is one of the variants; write --variants sparse:BUDGET in place of --sparse-budget");
  config.text_token_count = std::ssize(files.encode_sample(config.text, *arguments.file));
  if (flags.calibration) {
    config.calibration = read_joined_documents(*flags.calibration);
    perf::require_disjoint_texts(config.text, *config.calibration);
  }
  return config;
}

std::vector<perf::ComparisonVariant> list_comparison_variants(const ModelSpec& spec, Index context,
                                                              const CompareFlags& flags) {
  std::vector<perf::ComparisonVariant> variants = perf::select_variants(flags.variants, spec, context);
  require(!flags.calibration || std::ranges::any_of(variants, &perf::ComparisonVariant::uses_calibration),
          "--calibration is for the low-rank variants; add one to --variants, or leave it out");
  for (const fs::path& directory : flags.added_directories) {
    read_model_spec(directory);
    variants.push_back({.name = directory, .model_arguments = {fs::canonical(directory)}});
  }
  return variants;
}

void run_compare(const World& world, const Arguments& arguments, const CompareFlags& flags) {
  ExperimentFlags::require_no_launcher(world);
  const ModelFiles files(world, arguments, RequiredFiles::tokenizer);
  require(arguments.spec.online_encoding == WeightEncoding::dense,
          "`compare` does not support --quantize; use `scale --vary quantize=none,int8` and `perplexity`");
  require(!files.get_spec().quantization,
          "{} is quantized, which `compare` does not support; use the unquantized model", arguments.model);
  const perf::ComparisonConfig config = make_comparison_config(files, arguments, flags);
  const std::vector<perf::ComparisonVariant> variants =
      list_comparison_variants(files.get_spec(), config.context, flags);
  find_model(world, arguments, RequiredFiles::weights);

  const perf::ClusterLauncher launcher = flags.experiment.make_launcher(arguments);
  Output output(world, arguments);
  std::optional<OutputFile> chart;
  if (flags.chart) {
    require(!arguments.output || !is_same_path(*arguments.output, *flags.chart),
            "-o and --chart name one file; give each its own");
    chart.emplace(*flags.chart, arguments.force);
  }
  const std::vector<perf::VariantResult> results = perf::run_comparison(config, variants, launcher);
  if (chart) {
    chart->write(perf::render_comparison_chart(config, results));
    chart->commit();
  }
  output.write((arguments.json ? perf::serialize_comparison : perf::format_comparison)(config, results));
  output.commit();
}

}  // namespace

void register_compare_command(CommandRegistry& registry) {
  auto [command, flags] = registry.add_command("compare", "Compare attention variants' speed, KV memory and perplexity",
                                               ExecutionMode::single_process, run_compare);
  command.add_option("FILE", registry.get_arguments().file, "UTF-8 text to score")->required();
  command
      .add_option("--variants", flags.variants, "From gqa[:HEADS], mqa, low-rank[:RANK], sparse[:BUDGET] and linear")
      ->delimiter(',')
      ->allow_extra_args(false);
  command
      .add_option("--add", flags.added_directories, "Also evaluate this converted or uptrained model; may be repeated")
      ->type_name("DIR")
      ->allow_extra_args(false);
  command.add_option("--calibration", flags.calibration, "Fit the low-rank variants on this other text")
      ->type_name("FILE");
  command.add_option("--batch", flags.batch, "The batch size of the timed decode step; by default 1")
      ->check(CLI::Range(Index{1}, kMaxBatchSize));
  command
      .add_option("--context", flags.context, "The context length of the timed steps and of scoring; by default 2048")
      ->check(CLI::Range(Index{2}, kMaxCount));
  command.add_option("--chart", flags.chart, "Draw the results in this SVG file")->type_name("FILE");
  command
      .add_option("--scratch", flags.scratch_directory,
                  "The directory for temporary converted models; by default TMPDIR")
      ->type_name("DIR");
  registry.add_tp_size_flag(command);
  flags.experiment.add_flags(registry, command);
}

}  // namespace rankwise
