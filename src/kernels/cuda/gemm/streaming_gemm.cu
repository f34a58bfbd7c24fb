// The streaming GEMM of a dense weight.

#include "kernels/cuda/gemm/streaming_gemm.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kBandRows = 128;

template <class T, int kTokens, int kGroups, bool kHopper>
void launch_dense(CudaStream& stream, const LinearOp& op, const Matrix& weight, bool exact, const PeerGroup& peers) {
  using Pipeline = GemmPipeline<T, kTokens, kGroups, kTokens == kBandRows, kHopper>;
  const DeviceProperties& device = stream.get_properties();
  const PipelineConfig config = Pipeline::make_config(
      device, weight, op.input, streaming_gemm::kExtraBytes<T, Pipeline>, exact ? 1 : get_max_split_count(device));
  streaming_gemm::launch_blocks<T, Pipeline>(stream, op, config, exact, peers);
}

template <class T, bool kHopper>
auto select_dense_launcher(Index row_count) {
  if (row_count <= 8) return launch_dense<T, 8, 1, kHopper>;
  if (row_count <= 16) return launch_dense<T, 16, 1, kHopper>;
  if (row_count <= 32) return launch_dense<T, 32, 1, kHopper>;
  // Every block reads the whole input, so with this many rows, taller tiles reduce L2 traffic.
  constexpr int kGroups = kHopper ? 2 : 1;
  if (row_count <= kMaxStreamedRows) return launch_dense<T, kMaxStreamedRows, kGroups, kHopper>;
  return launch_dense<T, kBandRows, kGroups, kHopper>;
}

}  // namespace

bool supports_streaming_gemm(const LinearOp& op, bool exact) {
  const Matrix& input = op.input;
  return input.type != DType::f32 && input.column_count > 0 && (exact || input.row_count <= kMaxStreamedRows) &&
         DeviceEpilogue(op).supports_width(4);
}

void launch_streaming_gemm(CudaStream& stream, const LinearOp& op, const Matrix& weight, bool exact,
                           const PeerGroup& peers) {
  if (!exact && supports_gemv(op)) return launch_gemv(stream, op, weight, peers);
  if (op.prologue) add_norm(stream, *op.prologue);
  dispatch_half_type(weight.type, [&]<class T>(T) {
    const auto select =
        stream.get_properties().hopper ? select_dense_launcher<T, true> : select_dense_launcher<T, false>;
    select(op.input.row_count)(stream, op, weight, exact, peers);
  });
}

}  // namespace rankwise::cuda
