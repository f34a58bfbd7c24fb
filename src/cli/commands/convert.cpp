#include "cli/directory_output.hpp"
#include "cli/line_input.hpp"
#include "cli/model_files.hpp"
#include "cli/options.hpp"
#include "convert/calibration.hpp"
#include "convert/converted_weights.hpp"
#include "convert/quantized_checkpoint.hpp"
#include "core/log.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

struct ConvertFlags {
  ConvertOptions options;
  std::optional<fs::path> calibration_path;
};

/// Describes the reconstruction error of the weights. Returns an empty string if K and V are unchanged.
std::string describe_weight_error(const ConvertOptions& options, KvWeightError error) {
  constexpr double kRoundingError = 1e-6;
  if (std::max(error.keys, error.values) < kRoundingError) return {};
  return fmt::format(
      "this conversion is lossy: the weights have a relative error of {:.1f}% in K and {:.1f}% in V{}; {}measure "
      "the effect on your text with `rankwise perplexity`",
      100 * error.keys, 100 * error.values,
      options.truncate_from_position ? fmt::format(" from position {} on", *options.truncate_from_position) : "",
      options.latent_dim ? "--calibration FILE loses far less quality at the same rank; " : "");
}

std::string describe_perplexity_change(double original_perplexity, double converted_perplexity) {
  return fmt::format(
      "perplexity on the calibration text went from {:.2f} to {:.2f}; the latent was fitted to that text, so check "
      "another with `rankwise perplexity`",
      original_perplexity, converted_perplexity);
}

void report_conversion(const ConvertOptions& options, const ConversionPlan& conversion,
                       const std::string& loss_summary) {
  if (!loss_summary.empty()) log_warning(loss_summary);
  if (options.use_linear_attention) {
    log_warning("these weights were trained for softmax attention; the result needs uptraining to be usable");
  } else if (conversion.target.get_heads().get_global_heads().kv_count <
             conversion.source.get_heads().get_global_heads().kv_count) {
    log_warning("pooled KV heads lose much of a model's quality; the result needs uptraining to recover it");
  }
  if (!conversion.is_transformers_compatible) {
    log_info("rankwise can load the result; transformers does not support this attention");
  }
}

void run_quantization(const World& world, const Arguments& arguments) {
  const ModelFiles files(world, arguments, RequiredFiles::config);
  write_model_directory(world, arguments,
                        [&](const fs::path& source, const fs::path& output, const ProgressCallbacks& progress) {
                          write_quantized_checkpoint(source, files.get_spec(), output, progress.update_progress);
                        });
}

void run_convert(const World& world, const Arguments& arguments, const ConvertFlags& flags) {
  if (arguments.spec.online_encoding != WeightEncoding::dense) return run_quantization(world, arguments);
  const ConvertOptions& options = flags.options;
  world.run_collectively([&] {
    require(options.kv_head_count || options.latent_dim || options.use_linear_attention,
            "there is nothing to convert; pass --kv-heads, --kv-rank, --attention or --quantize");
    require(!flags.calibration_path || world.get_shard().size == 1,
            "--calibration requires one process; run it without mpirun");
  });
  const ModelFiles files(world, arguments, flags.calibration_path ? RequiredFiles::tokenizer : RequiredFiles::config);
  std::optional<ConversionPlan> conversion;
  std::vector<Token> calibration_tokens;
  world.run_on_root([&] {
    conversion = plan_conversion(files.get_directory(), options);
    if (options.latent_dim) load_openblas();
    if (flags.calibration_path) {
      calibration_tokens = files.encode_sample(read_joined_documents(*flags.calibration_path), *flags.calibration_path);
    }
  });

  std::string loss_summary;
  write_model_directory(
      world, arguments, [&](const fs::path& source, const fs::path& output, const ProgressCallbacks& progress) {
        const ModelSpec& model = conversion->source;
        const Checkpoint checkpoint(source, model.naming);
        checkpoint.validate_tensors(model.list_weights());
        if (!flags.calibration_path) {
          const KvWeightError error = write_converted_checkpoint(checkpoint, *conversion, {}, output, progress);
          loss_summary = describe_weight_error(options, error);
          return;
        }
        Calibration calibration = calibrate_model(world, source, model, calibration_tokens, progress);
        write_converted_checkpoint(checkpoint, *conversion, calibration.second_moments, output, progress);
        calibration.second_moments.clear();
        loss_summary = describe_perplexity_change(
            calibration.perplexity,
            measure_perplexity(world, output, conversion->target, calibration_tokens, progress));
      });
  if (world.is_root()) report_conversion(options, *conversion, loss_summary);
}

}  // namespace

void register_convert_command(CommandRegistry& registry) {
  const auto [command, flags] =
      registry.add_command("convert", "Quantize a model, or convert it to another attention variant",
                           ExecutionMode::single_process, run_convert);
  CommandRegistry::require_output_directory(command);
  ConvertOptions& options = flags.options;
  const CLI::Range positive(Index{1}, kMaxCount);
  command.add_option("--kv-heads", options.kv_head_count, "Mean-pool the KV heads to this many; 1 is MQA")
      ->check(positive);
  CLI::Option* kv_rank_option =
      command.add_option("--kv-rank", options.latent_dim, "Cache a latent of this dimension instead of K and V")
          ->check(positive);
  command.add_option("--calibration", flags.calibration_path, "Fit the latent to the model's activations on this text")
      ->type_name("FILE")
      ->needs(kv_rank_option);
  command
      .add_option("--half-rank-from", options.truncate_from_position,
                  "Truncate the latent to half for queries from this position on")
      ->check(positive)
      ->needs(kv_rank_option);
  CLI::Option* attention_option = add_enum_option(command, "--attention", options.use_linear_attention,
                                                  {{"linear", true}}, "Replace softmax attention")
                                      .excludes(kv_rank_option);
  command
      .add_option("--chunk", options.chunk_size, "Prefill chunk size of linear attention, in tokens; by default 256")
      ->check(positive)
      ->needs(attention_option);
  registry.add_quantize_flag(command).excludes("--kv-heads", "--kv-rank", "--attention");
}

}  // namespace rankwise
