#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <map>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"
#include "support/stored_tensors.hpp"

namespace rankwise::testing {
namespace {

/// The shape of llama/plain.
constexpr Index kHiddenSize = 48;
constexpr Index kHeadSize = 16;
constexpr Index kKvHeadCount = 3;

std::vector<float> read_values(const std::filesystem::path& directory, const std::string& name) {
  const auto stored = read_stored_tensors(directory).at(name);
  const DType type = std::map<std::string, DType>{{"F32", DType::f32}, {"BF16", DType::bf16}}.at(stored.type);
  std::vector<float> values(stored.bytes.size() / get_element_size(type));
  convert_elements(stored.bytes.data(), type, values.data(), DType::f32, std::ssize(values));
  return values;
}

/// Returns the relative error of projection `letter`, reconstructed from the first `latent_dim` components in
/// `converted`. A `latent_dim` of zero means that `converted` is only pooled.
double compute_weight_error(const std::filesystem::path& original, const std::filesystem::path& converted, char letter,
                            Index kv_head_count, Index latent_dim) {
  double squared_error = 0;
  double squared_norm = 0;
  for (const int layer : {0, 1}) {
    const std::string name = fmt::format("model.layers.{}.self_attn.{}_proj.weight", layer, letter);
    const std::vector<float> expected = read_values(original, name);
    const std::vector<float> up =
        read_values(converted, latent_dim == 0 ? name : fmt::format("attention.{}.{}_proj.weight", layer, letter));
    const std::vector<float> down = latent_dim == 0
                                        ? std::vector<float>{}
                                        : read_values(converted, fmt::format("attention.{}.kv_down.weight", layer));
    const Index up_width = std::ssize(up) / (kv_head_count * kHeadSize);
    for (Index index = 0; const double value : expected) {
      const Index row = index / kHiddenSize % (kv_head_count * kHeadSize);
      const Index column = index++ % kHiddenSize;
      double actual = latent_dim == 0 ? up.at(row * up_width + column) : 0;
      for (Index i = 0; i < latent_dim; ++i) {
        actual += double{up.at(row * up_width + i)} * down.at(i * kHiddenSize + column);
      }
      squared_error += std::pow(actual - value, 2);
      squared_norm += value * value;
    }
  }
  return std::sqrt(squared_error / squared_norm);
}

TEST_CASE_METHOD(TinyCli, "convert reports the error of the weights that it wrote") {
  const auto [flags, kv_head_count, latent_dim] =
      GENERATE(table<CommandLine, Index, Index>({{{"--kv-heads", "1"}, 1, 0},
                                                 {{"--kv-rank", "24"}, kKvHeadCount, 24},
                                                 {{"--kv-rank", "24", "--half-rank-from", "30"}, kKvHeadCount, 12},
                                                 {{"--kv-heads", "1", "--kv-rank", "8"}, 1, 8}}));
  const std::string errors =
      run_process(make_rankwise_command({"convert", get_directory(), "-o", get_path("out")}) + flags).errors;
  CHECK_THAT(errors,
             ContainsSubstring(fmt::format(
                 "relative error of {:.1f}% in K and {:.1f}% in V",
                 100 * compute_weight_error(get_directory(), get_path("out"), 'k', kv_head_count, latent_dim),
                 100 * compute_weight_error(get_directory(), get_path("out"), 'v', kv_head_count, latent_dim))));
  CHECK(errors.contains("--calibration") == (latent_dim > 0));
}

TEST_CASE_METHOD(TinyCli, "convert reports no loss at full rank") {
  const CommandResult result =
      run_process(make_rankwise_command({"convert", get_directory(), "-o", get_path("out"), "--kv-rank", "48"}));
  CHECK(result.status == 0);
  CHECK_THAT(result.errors, !ContainsSubstring("lossy"));
}

TEST_CASE_METHOD(TinyCli, "a calibrated convert reports the perplexity before and after") {
  const std::string text =
      create_file("sample", "Tensor parallelism partitions every layer across the ranks of a job.");
  const std::string errors = run_process(make_rankwise_command({"convert", get_directory(), "-o", get_path("out"),
                                                                "--kv-rank", "8", "--calibration", text}))
                                 .errors;
  const auto get_perplexity = [&](const std::string& model) {
    const CommandLine arguments = make_rankwise_command({"perplexity", model, text, "--json", "--device", "cpu"});
    return Json::parse(run_and_get_output(arguments)).at("perplexity").get<double>();
  };
  CHECK_THAT(errors, ContainsSubstring(fmt::format("went from {:.2f} to {:.2f};", get_perplexity(get_directory()),
                                                   get_perplexity(get_path("out")))));
}

}  // namespace
}  // namespace rankwise::testing
