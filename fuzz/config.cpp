#include "loader/config.hpp"

#include "fuzz/harness.hpp"
#include "models/registry.hpp"

namespace rankwise {

void fuzz_config(std::string_view bytes) {
  const std::filesystem::path& directory = write_input_file("config.json", bytes);
  const ModelSpec model = read_model_spec(directory);
  Index expert_count = 0;
  for (const DecoderLayerSpec& layer : model.layers) expert_count += layer.moe ? layer.moe->expert_count : 0;
  constexpr Index kMaxExpertsInModel = 2048;  // Listing the weights takes linear time, but sanitizers make that slow.
  if (expert_count <= kMaxExpertsInModel) model.get_weight_bytes({1, 3}, model.dtype);
  model.get_kv_bytes_per_token({1, 3}, model.dtype);
  model.get_page_bytes({1, 3}, model.dtype);
  read_stop_tokens(directory);
}

}  // namespace rankwise
