#include <algorithm>
#include <ranges>

#include "core/json.hpp"
#include "fuzz/harness.hpp"
#include "kernels/cpu/cpu_backend.hpp"
#include "loader/checkpoint.hpp"
#include "loader/weight_files.hpp"
#include "loader/weight_loader.hpp"

namespace rankwise {
namespace {

constexpr Index kMaxTensorBytes = 1 << 16;
constexpr int kMaxExtent = 256;

/// Writes the safetensors file that `input` describes. A tensor repeats the bytes of its "data".
const std::filesystem::path& write_checkpoint(const Config& input) {
  TensorInfos tensors;
  std::map<std::string, std::vector<int>> patterns;
  for (const Config& entry : input.get_section_list("tensors")) {
    const auto name = entry.get<std::string>("name");
    const Shape shape(std::from_range, entry.get<std::vector<int>>("shape"));
    require(std::ranges::all_of(shape, [](Index extent) { return extent >= 0; }), "an extent is negative");
    const TensorInfo info(entry.get<std::string>("dtype"), shape);
    require(info.byte_count <= kMaxTensorBytes, "the tensor is too large");
    tensors.emplace(name, info);
    patterns[name] = entry.get<std::vector<int>>("data");
    require(!patterns[name].empty(), "the tensor has no data");
  }
  const SafetensorsLayout layout(tensors);
  std::string file = layout.header;
  for (const auto& [name, info] : tensors) {
    const Index offset = layout.offsets.at(name);
    file.resize(std::max(std::ssize(file), offset + info.byte_count));
    const std::vector<int>& pattern = patterns[name];
    for (Index i = 0; i < info.byte_count; ++i) file[offset + i] = static_cast<char>(pattern[i % pattern.size()]);
  }
  return write_input_file(kWeightFile, file);
}

}  // namespace

/// Loads the weight "w.weight" of a quantized checkpoint, with both shardings. seeds/quantization.jsonl shows the
/// input.
void fuzz_quantization(std::string_view bytes) {
  static const Rank rank{{1, 3}, make_cpu_backend(DType::f32, 1)};
  const Json json = parse_json(bytes);
  require(json.is_object(), "the input is not an object");
  const Config input(json, "the input");
  const Shape shape{input.get_in_range("outputs", 1, kMaxExtent), input.get_in_range("inputs", 1, kMaxExtent)};
  const Checkpoint checkpoint(write_checkpoint(input), {}, read_quantization_config(input));
  for (const auto& [axis, extent] : {std::pair{Axis::rows, shape[0]}, {Axis::columns, shape[1]}}) {
    const WeightSpec spec{{{"w.weight", shape, ShardingSpec{axis, extent}}}};
    checkpoint.validate_tensors({&spec, 1});
    WeightLoader loader(checkpoint, rank);
    loader.load_matrix(spec);
    loader.load_linear_weight(spec);
  }
}

}  // namespace rankwise
