#pragma once

#include <memory>
#include <optional>

#include "layers/attention/attention_spec.hpp"
#include "layers/mlp.hpp"
#include "layers/moe.hpp"
#include "layers/parallel_moe.hpp"
#include "layers/residual_stream.hpp"

namespace rankwise {

/// The norms of a decoder layer, where a sublayer computes x += post(sublayer(pre(x))). Llama has the two pre-norms,
/// OLMo 2 the two post-norms, and Gemma all four.
struct DecoderNormSpecs {
  std::optional<NormSpec> pre_mixer;
  std::optional<NormSpec> post_mixer;
  std::optional<NormSpec> pre_feed_forward;
  std::optional<NormSpec> post_feed_forward;
};

struct DecoderLayerSpec {
  DecoderNormSpecs norms;
  AttentionSpec attention;
  MlpSpec mlp;
  std::optional<MoeSpec> moe;  ///< Replaces `mlp`. It excludes a parallel residual.
  /// If true, the layer computes x += attention(pre_mixer(x)) + mlp(pre_feed_forward(x)), where an absent
  /// `pre_feed_forward` means `pre_mixer`.
  bool has_parallel_residual = false;
  std::optional<ParallelMoeSpec> parallel_moe;  ///< Runs beside `mlp`, and replaces `norms.post_feed_forward`.
  std::optional<WeightSpec> output_scale;       ///< One value, which multiplies x after the feed-forward sublayer.
};

class DecoderLayer {
 public:
  DecoderLayer(const BuildContext& context, const DecoderLayerSpec& spec);

  void forward(ResidualStream& x, const ForwardContext& context) const;

 private:
  struct Norms {
    NormLayer pre_mixer;
    NormLayer post_mixer;
    NormLayer pre_feed_forward;
    NormLayer post_feed_forward;
  };

  Communicator* communicator_;
  Norms norms_;
  std::unique_ptr<Mixer> mixer_;
  std::unique_ptr<FeedForward> feed_forward_;  ///< Null with a parallel residual, whose mixer includes the MLP.
  std::unique_ptr<ParallelMoe> parallel_moe_;
  Buffer output_scale_;
};

}  // namespace rankwise
