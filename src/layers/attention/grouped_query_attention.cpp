#include "layers/attention/attention.hpp"
#include "layers/attention/paged_attention.hpp"
#include "layers/attention/qkv_projection.hpp"

namespace rankwise {
namespace {

class GroupedQueryAttention final : public Attention {
 public:
  GroupedQueryAttention(const BuildContext& context, const AttentionSpec& spec)
      : qkv_projection_(context, spec),
        paged_attention_(context, spec),
        queries_(context.workspace.reserve_matrix("attention.queries",
                                                  qkv_projection_.get_heads().get_query_columns().size())) {}

  void forward(const LinearInput& input, const ForwardContext& context, const Matrix& output) const override {
    const Matrix queries = context.get_matrix(queries_);
    qkv_projection_.forward(input, context, queries);
    paged_attention_.forward(queries, KeyValueCache{}, context, output);
    qkv_projection_.apply_output_gate(context, output);
  }

 private:
  QkvProjection qkv_projection_;
  PagedAttention paged_attention_;
  ScratchMatrix queries_;
};

}  // namespace

std::unique_ptr<Attention> make_attention(const BuildContext& context, const AttentionSpec& spec,
                                          const GqaSpec& /*gqa*/) {
  return std::make_unique<GroupedQueryAttention>(context, spec);
}

}  // namespace rankwise
