#include "models/spec_options.hpp"

#include "loader/quantization/online_tensor.hpp"
#include "models/fp8_cache.hpp"
#include "models/registry.hpp"
#include "models/variants.hpp"

namespace rankwise {

ModelSpec read_model_spec(const std::filesystem::path& model_directory, const SpecOptions& options) {
  ModelSpec model = read_model_spec(model_directory);
  require(!model.quantization || options.online_encoding == WeightEncoding::dense,
          "{} is quantized already; remove --quantize, or use the unquantized model", model_directory.string());
  if (options.sparse_budget) enable_sparse_attention(model, *options.sparse_budget);
  if (options.splits_sequence) enable_sequence_split(model);
  apply_quantization_options(options, model);
  return model;
}

void apply_quantization_options(const SpecOptions& options, ModelSpec& model) {
  if (options.online_encoding != WeightEncoding::dense && !model.quantization) {
    model.quantization = make_online_config(options.online_encoding);
  }
  if (options.has_fp8_cache) enable_fp8_cache(model);
}

}  // namespace rankwise
