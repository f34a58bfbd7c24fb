#include "models/decoder_layer.hpp"

#include "layers/mixers.hpp"

namespace rankwise {

DecoderLayer::DecoderLayer(const BuildContext& context, const DecoderLayerSpec& spec)
    : communicator_(context.rank.communicator.get()),
      norms_{{context.loader, spec.norms.pre_mixer},
             {context.loader, spec.norms.post_mixer},
             {context.loader, spec.has_parallel_residual ? std::nullopt : spec.norms.pre_feed_forward},
             {context.loader, spec.norms.post_feed_forward}} {
  if (spec.has_parallel_residual) {
    mixer_ = std::make_unique<ParallelAttentionMlp>(context, spec.attention, spec.mlp, spec.norms.pre_feed_forward);
  } else {
    mixer_ = std::make_unique<SelfAttention>(context, spec.attention);
    if (spec.moe) {
      feed_forward_ = std::make_unique<Moe>(context, *spec.moe);
    } else {
      feed_forward_ = std::make_unique<Mlp>(context, spec.mlp);
    }
  }
  if (spec.parallel_moe) parallel_moe_ = std::make_unique<ParallelMoe>(context, *spec.parallel_moe);
  output_scale_ = context.loader.load_vector(spec.output_scale);
}

void DecoderLayer::forward(ResidualStream& x, const ForwardContext& context) const {
  const Partial mixer_output = mixer_->forward(x.normalize(norms_.pre_mixer), context);
  if (context.gathers_output_rows()) x.gather_rows(context.step.output_rows, context.step.output_count);
  x.add(communicator_->all_reduce_overlapped(mixer_output), norms_.post_mixer);
  if (!feed_forward_) return;

  const Partial feed_forward_output = feed_forward_->forward(x.normalize(norms_.pre_feed_forward), context.workspace);
  Reduced update = communicator_->all_reduce_overlapped(feed_forward_output);
  if (parallel_moe_) update = parallel_moe_->forward(x.get_state(), update, context.workspace);
  x.add(update, norms_.post_feed_forward);
  x.scale(get_data<float>(output_scale_));
}

}  // namespace rankwise
