// The streaming GEMM of a quantized weight.

#include "kernels/cuda/gemm/quantized_pipeline.cuh"
#include "kernels/cuda/gemm/streaming_gemm.cuh"

namespace rankwise::cuda {
namespace {

template <class T, int kTokens, bool kHopper>
auto make_pass_config(const DeviceProperties& device, const LinearOp& op, const QuantizedMatrix& weight,
                      int first_token) {
  using Pipeline = QuantizedPipeline<T, kTokens, kHopper>;
  return Pipeline::make_config(device, weight, op.input, first_token, streaming_gemm::kExtraBytes<T, Pipeline>,
                               get_max_split_count(device));
}

template <class T, int kTokens, bool kHopper>
void launch_pass(CudaStream& stream, const LinearOp& op, const QuantizedMatrix& weight, int first_token,
                 const PeerGroup& peers) {
  streaming_gemm::launch_blocks<T, QuantizedPipeline<T, kTokens, kHopper>>(
      stream, op, make_pass_config<T, kTokens, kHopper>(stream.get_properties(), op, weight, first_token), false,
      peers);
}

template <class T, bool kHopper>
auto select_pass_launcher(Index row_count) {
  if (row_count <= 8) return launch_pass<T, 8, kHopper>;
  if (row_count <= 16) return launch_pass<T, 16, kHopper>;
  if (row_count <= 32) return launch_pass<T, 32, kHopper>;
  return launch_pass<T, kMaxStreamedRows, kHopper>;
}

}  // namespace

bool supports_quantized_streaming_gemm(const DeviceProperties& device, const LinearOp& op,
                                       const QuantizedMatrix& weight) {
  return weight.is_streamable() && supports_streaming_gemm(op, true) &&
         make_pass_config<half, kMaxStreamedRows, false>(device, op, weight, 0).stage_count >= 2;
}

void launch_quantized_streaming_gemm(CudaStream& stream, const LinearOp& op, const QuantizedMatrix& weight,
                                     const PeerGroup& peers) {
  if (supports_gemv(op)) return launch_gemv(stream, op, weight, peers);
  if (op.prologue) add_norm(stream, *op.prologue);
  dispatch_half_type(op.input.type, [&]<class T>(T) {
    const auto select = stream.get_properties().hopper ? select_pass_launcher<T, true> : select_pass_launcher<T, false>;
    for (int first_token = 0; first_token < op.input.row_count; first_token += kMaxStreamedRows) {
      select(op.input.row_count - first_token)(stream, op, weight, first_token, peers);
    }
  });
}

}  // namespace rankwise::cuda
