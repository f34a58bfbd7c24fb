#include "models/weight_classes.hpp"

#include <cstdint>
#include <map>
#include <utility>

namespace rankwise {
namespace {

/// Returns everything that the size of `weight` depends on. Tensor names matter only through their quantization.
std::vector<Index> make_size_key(const WeightSpec& weight, const std::optional<QuantizationConfig>& quantization,
                                 int tp_size) {
  std::vector<Index> key;
  const auto append = [&](auto... values) { (key.push_back(static_cast<Index>(values)), ...); };
  append(weight.transposed, weight.use, weight.is_f32);
  for (const TensorSegment& segment : weight.segments) {
    append(segment.shape.size(), segment.sharding.has_value());
    key.append_range(segment.shape);
    if (quantization) {
      const QuantizationScheme* scheme = quantization->find_scheme(segment.tensor, weight.use == WeightUse::linear);
      append(reinterpret_cast<std::intptr_t>(scheme),
             scheme == nullptr && quantization->ignored.matches(segment.tensor));
    }
    if (!segment.sharding) continue;
    const auto& [axis, extent, unit_size, group_size, offset, units_per_run, run_stride, live_items, rotation] =
        *segment.sharding;
    append(axis, extent, unit_size, group_size, offset, units_per_run, run_stride, rotation == 0, rotation % tp_size,
           live_items ? std::ssize(*live_items) : -1);
    if (live_items) key.append_range(*live_items);
  }
  return key;
}

}  // namespace

std::vector<WeightClass> classify_weights(std::vector<WeightSpec> weights,
                                          const std::optional<QuantizationConfig>& quantization, int tp_size) {
  std::map<std::vector<Index>, std::size_t> class_indices;
  std::vector<WeightClass> classes;
  for (WeightSpec& weight : weights) {
    const auto [entry, is_new] =
        class_indices.try_emplace(make_size_key(weight, quantization, tp_size), classes.size());
    if (is_new) classes.push_back({std::move(weight)});
    ++classes[entry->second].weight_count;
  }
  return classes;
}

}  // namespace rankwise
