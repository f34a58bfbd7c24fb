#pragma once

// The launchers of all kernels except the GEMMs (gemm.hpp) and paged attention (attention_params.hpp).

#include "kernels/cuda/common/stream.hpp"

namespace rankwise::cuda {

// rows.cu
void embed(CudaStream& stream, const EmbedOp& op);
void gather(CudaStream& stream, const GatherOp& op);
void compute_rope_cos_sin(CudaStream& stream, const RopeCosSinOp& op);
void scale_queries(CudaStream& stream, const ScaleQueriesOp& op);
void apply_sigmoid_gate(CudaStream& stream, const SigmoidGateOp& op);
void apply_softcap(CudaStream& stream, const SoftcapOp& op);
void add_norm(CudaStream& stream, const AddNormOp& op);
void round_sums(CudaStream& stream, const RoundSumsOp& op);
void cache_latents(CudaStream& stream, const CacheLatentsOp& op);
/// Applies the epilogue of `op` to `y`, or to zeros if `y` has no data.
void launch_epilogue(CudaStream& stream, const LinearOp& op, const Matrix& y, DType type);

// qk_norm.cu
void compute_mean_squares(CudaStream& stream, const MeanSquaresOp& op);
void apply_qk_norm(CudaStream& stream, const QkNormOp& op);

// memory.cu
void scatter_rows(cudaStream_t stream, const Matrix& source, std::span<const std::int32_t> targets,
                  const Matrix& target);
/// Copies 32-bit words between device and pinned memory, with lower latency than a copy engine.
void copy_words(CudaStream& stream, void* target, const void* source, Index words);
void launch_empty_kernel(CudaStream& stream);
void fill_random(CudaStream& stream, const Matrix& matrix);
void read_matrix(CudaStream& stream, const Matrix& matrix);

// all_reduce.cu
struct PeerGroup;
void launch_all_reduce_sum(CudaStream& stream, const PeerGroup& group, void* values, Index count, DType type);
void launch_all_reduce_integers(CudaStream& stream, const PeerGroup& group, std::uint64_t* values, Index count,
                                bool is_max);

// split_kv.cu
void merge_attention(CudaStream& stream, const MergeAttentionOp& op);

// page_selection.cu
void score_pages(CudaStream& stream, const ScorePagesOp& op);
void select_pages(CudaStream& stream, const SelectPagesOp& op);

// linear_attention.cu
void launch_linear_attention(CudaStream& stream, const LinearAttentionOp& op);

// delta_net.cu
void launch_gated_delta_net(CudaStream& stream, const GatedDeltaNetOp& op, bool is_exact);

// dense_attention.cu
class Blas;
void launch_dense_attention(CudaStream& stream, Blas& blas, const DenseAttentionOp& op);

// kv_cache.cu
void copy_pages(CudaStream& stream, const CopyPagesOp& op);
void zero_pages(CudaStream& stream, const ZeroPagesOp& op);

// sampling.cu
void mask_logits(CudaStream& stream, const MaskLogitsOp& op);
void apply_penalties(CudaStream& stream, const PenalizeOp& op);
void sample_tokens(CudaStream& stream, const SampleOp& op);
void build_histograms(CudaStream& stream, const HistogramOp& op);
void select_thresholds(CudaStream& stream, const SelectThresholdOp& op);
void compute_logprobs(CudaStream& stream, const LogprobsOp& op);

}  // namespace rankwise::cuda
