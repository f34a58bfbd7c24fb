#include "layers/attention/attention.hpp"
#include "layers/attention/qkv_projection.hpp"

namespace rankwise {
namespace {

class LinearAttention final : public Attention {
 public:
  LinearAttention(const BuildContext& context, const AttentionSpec& spec, const LinearAttentionSpec& linear)
      : backend_(*context.rank.backend),
        qkv_projection_(context, spec),
        chunk_size_(linear.chunk_size),
        qkv_(context.workspace.reserve_matrix("attention.qkv", qkv_projection_.get_heads().get_value_columns().end)) {}

  void forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const override {
    const KvCache states{context.cache.data, context.cache.page_count, qkv_projection_.get_heads()};
    const Matrix qkv = context.get_matrix(qkv_);
    qkv_projection_.forward(input, context, qkv);
    backend_.run(LinearAttentionOp{qkv, states, context.cache.batch, chunk_size_, output});
  }

 private:
  Backend& backend_;
  QkvProjection qkv_projection_;
  int chunk_size_;
  ScratchMatrix qkv_;
};

}  // namespace

std::unique_ptr<Attention> make_attention(const BuildContext& context, const AttentionSpec& spec,
                                          const LinearAttentionSpec& linear) {
  return std::make_unique<LinearAttention>(context, spec, linear);
}

}  // namespace rankwise
