#include "layers/linear.hpp"

#include <algorithm>
#include <functional>

namespace rankwise {
namespace {

/// Returns the segment for the weight of `module`, sharded along its outputs or its inputs.
TensorSegment make_weight_segment(const std::string& module, Index output_size, Index input_size, ShardingSpec sharding,
                                  bool splits_outputs, LinearStorage storage) {
  sharding.axis = splits_outputs == storage.transposed ? Axis::columns : Axis::rows;
  return {module + ".weight", storage.transposed ? Shape{input_size, output_size} : Shape{output_size, input_size},
          sharding};
}

/// Adds the second half of `biases` to the first, if `spec` concatenates two layers that both have a bias.
VectorTransform make_bias_sum(const LinearSpec& spec) {
  if (!spec.bias || spec.bias->segments.size() == 1) return {};
  return [](std::span<float> biases) {
    const std::size_t output_size = biases.size() / 2;
    std::ranges::transform(biases.first(output_size), biases.last(output_size), biases.begin(), std::plus{});
  };
}

}  // namespace

LinearSpec make_column_parallel(const std::vector<OutputPart>& parts, Index input_size, LinearStorage storage) {
  WeightSpec weight{.transposed = storage.transposed};
  WeightSpec bias;
  for (const auto& [module, output_size, sharding] : parts) {
    weight.segments.push_back(make_weight_segment(module, output_size, input_size, sharding, true, storage));
    bias.segments.push_back({module + ".bias", {output_size}, sharding});
  }
  return {weight, storage.has_bias ? std::optional(bias) : std::nullopt};
}

LinearSpec make_row_parallel(const std::string& module, Index output_size, const ShardingSpec& input_sharding,
                             LinearStorage storage) {
  return {{{make_weight_segment(module, output_size, input_sharding.extent, input_sharding, false, storage)},
           storage.transposed},
          storage.has_bias ? std::optional(make_replicated_spec(module + ".bias", {output_size})) : std::nullopt};
}

LinearSpec make_replicated_linear(const std::string& module, Index output_size, Index input_size,
                                  LinearStorage storage) {
  return {make_replicated_spec(module + ".weight", {output_size, input_size}),
          storage.has_bias ? std::optional(make_replicated_spec(module + ".bias", {output_size})) : std::nullopt};
}

LinearSpec concatenate_row_parallel(LinearSpec first, const LinearSpec& second) {
  first.weight.segments.push_back(second.weight.segments.front());
  if (second.bias) {
    if (!first.bias) first.bias.emplace();
    first.bias->segments.push_back(second.bias->segments.front());
  }
  return first;
}

LinearInput LinearInput::materialize(Backend& backend) const {
  if (prologue) backend.run(*prologue);
  return {values};
}

ColumnParallelLinear::ColumnParallelLinear(WeightLoader& loader, const LinearSpec& spec, const RowOrder& order)
    : backend_(loader.get_rank().backend.get()),
      weight_(loader.load_linear_weight(spec.weight, order)),
      bias_(loader.load_vector(spec.bias, order)) {}

void ColumnParallelLinear::forward(const LinearInput& input, const Epilogue& epilogue) const {
  backend_->run(LinearOp{input.prologue, input.values, weight_.get(), get_data<float>(bias_), epilogue});
}

RowParallelLinear::RowParallelLinear(WeightLoader& loader, const LinearSpec& spec)
    : weight_(loader.load_linear_weight(spec.weight)),
      bias_(loader.load_vector(spec.bias, std::identity{}, make_bias_sum(spec))),
      reduction_(loader.get_rank(), spec.weight) {}

Partial RowParallelLinear::forward(const Matrix& input, const PartialBuffer& output) const {
  return {reduction_, input, *weight_, get_data<float>(bias_), output};
}

}  // namespace rankwise
