// Selects the kernels of paged attention. The choice depends only on shapes, so a graph replays at any context length.

#include <algorithm>
#include <variant>

#include "kernels/cuda/attention/attention_params.hpp"

namespace rankwise::cuda {
namespace {

/// The multi-row kernel uses every SM, but has a lower peak rate than the prefill kernel. So it takes chunks whose time
/// is that of reading the cache, and those for which the prefill kernel would leave most SMs idle.
bool prefers_multi_row(const DeviceProperties& device, const AttentionParams& op) {
  const Heads& heads = op.cache.heads;
  const Index mean_query_count =
      ceil_div(op.get_chunk_rows().size() * heads.get_max_group_size(), op.get_chunk_count());
  if (mean_query_count <= kMultiRowQueries) return true;
  const Index block_count = ceil_div(mean_query_count, kPrefillQueries) * op.get_chunk_count() * heads.kv_count;
  return 4 * block_count <= device.sm_count && (op.get_chunk_count() == 1 || op.has_short_chunks());
}

}  // namespace

void launch_paged_attention(CudaStream& stream, const PagedAttentionOp& op, bool exact) {
  const Heads& heads = op.cache.heads;
  const bool is_f32 = op.queries.type == DType::f32;
  const bool is_wide = !is_f32 && std::max(heads.key_size, heads.value_size) > kMaxHeadSize;
  if (is_wide || !std::holds_alternative<KeyValueCache>(op.mode)) return launch_latent_attention(stream, op, exact);

  const AttentionParams params(op, exact);
  if (is_f32 || heads.key_size % 16 != 0 || heads.value_size % 16 != 0) {
    return launch_reference_attention(stream, params);
  }
  if (exact) return launch_exact_attention(stream, params);
  launch_decode_attention(stream, params);
  if (params.get_chunk_count() == 0) return;
  if (!op.selected_pages && prefers_multi_row(stream.get_properties(), params)) {
    return launch_multi_row_attention(stream, params);
  }
  if (op.selected_pages || op.parts) return launch_sparse_prefill_attention(stream, params);
  launch_prefill_attention(stream, params);
}

}  // namespace rankwise::cuda
