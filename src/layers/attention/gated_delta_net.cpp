#include <cmath>

#include "layers/attention/attention.hpp"

namespace rankwise {
namespace {

/// Transposes the convolution's [channels, kernel size] weight.
RowOrder make_convolution_order(const DeltaNetShape& shape) {
  return [shape](Index index) {
    return index % shape.kernel_size * shape.get_channel_count() + index / shape.kernel_size;
  };
}

void exponentiate_values(std::span<float> values) {
  for (float& value : values) value = std::exp(value);
}

class GatedDeltaNet final : public Attention {
 public:
  GatedDeltaNet(const BuildContext& context, const AttentionSpec& spec, const GatedDeltaNetSpec& delta_net)
      : backend_(*context.rank.backend),
        shape_{spec.heads.get_local_heads(context.rank.shard), delta_net.kernel_size},
        epsilon_(delta_net.epsilon),
        gate_weight_(context.loader.load_matrix(delta_net.gates)),
        projection_(context.loader, spec.qkv),
        convolution_(context.loader.load_vector(delta_net.convolution, make_convolution_order(shape_))),
        decay_rates_(context.loader.load_vector(delta_net.log_decay_rates, std::identity{}, exponentiate_values)),
        decay_biases_(context.loader.load_vector(delta_net.decay_biases)),
        norm_weight_(context.loader.load_vector(delta_net.norm_weight)),
        inputs_(context.workspace.reserve_matrix("attention.qkv",
                                                 shape_.get_channel_count() + shape_.heads.get_output_width())),
        gates_(context.workspace.reserve_matrix("attention.gates", gate_weight_->get_row_count(), DType::f32)) {}

  void forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const override {
    const Matrix inputs = context.get_matrix(inputs_);
    const Matrix gates = context.get_matrix(gates_);
    const LinearInput normalized = input.materialize(backend_);
    backend_.run(LinearOp{.input = normalized.values, .weight = gate_weight_.get(), .epilogue = StoreEpilogue{gates}});
    projection_.forward(normalized, StoreEpilogue{inputs});
    backend_.run(GatedDeltaNetOp{.inputs = inputs,
                                 .gates = gates,
                                 .shape = shape_,
                                 .convolution = get_data<float>(convolution_),
                                 .decay_rates = get_data<float>(decay_rates_),
                                 .decay_biases = get_data<float>(decay_biases_),
                                 .norm_weight = get_data<float>(norm_weight_),
                                 .epsilon = epsilon_,
                                 .states = context.cache.states,
                                 .batch = context.cache.batch,
                                 .output = output});
  }

 private:
  Backend& backend_;
  DeltaNetShape shape_;
  float epsilon_;
  std::unique_ptr<Weight> gate_weight_;
  ColumnParallelLinear projection_;
  Buffer convolution_;
  Buffer decay_rates_;
  Buffer decay_biases_;
  Buffer norm_weight_;
  ScratchMatrix inputs_;
  ScratchMatrix gates_;
};

}  // namespace

std::unique_ptr<Attention> make_attention(const BuildContext& context, const AttentionSpec& spec,
                                          const GatedDeltaNetSpec& delta_net) {
  return std::make_unique<GatedDeltaNet>(context, spec, delta_net);
}

}  // namespace rankwise
