#include "kernels/cuda/cuda_backend.hpp"

#include <fmt/ranges.h>
#include <fmt/std.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/error.hpp"
#include "kernels/cuda/attention/attention_params.hpp"
#include "kernels/cuda/common/launches.hpp"
#include "kernels/cuda/gemm/blas.hpp"
#include "kernels/cuda/gemm/gemm.hpp"
#include "kernels/cuda/gemm/weights.hpp"
#include "kernels/cuda/moe/moe.hpp"

namespace rankwise {
namespace cuda {
namespace {

constexpr Index kMaxKernelCopy = 1 << 20;

bool can_copy_words(const void* pointer) {
  return is_device_accessible(pointer) && reinterpret_cast<std::uintptr_t>(pointer) % 4 == 0;
}

class DeviceBackend final : public CudaBackend {
 public:
  DeviceBackend(DType dtype, const CudaOptions& options, const DeviceProperties& properties)
      : CudaBackend(dtype, options.exact), gpu_(options.gpu), stream_(gpu_, properties), blas_(stream_) {}

  std::string get_description() const override { return get_visible_gpus().at(gpu_).name; }
  CudaStream& get_stream() override { return stream_; }
  bool has_pcie_peer() const override {
    return std::ranges::any_of(get_visible_gpus(), [&](const Gpu& peer) {
      int has_nvlink = 1;  // Of the links between GPUs, only NVLink has native atomics.
      if (peer.index != gpu_) {
        check(cudaDeviceGetP2PAttribute(&has_nvlink, cudaDevP2PAttrNativeAtomicSupported, gpu_, peer.index),
              "cudaDeviceGetP2PAttribute");
      }
      return has_nvlink == 0;
    });
  }
  void make_current() const override { check(cudaSetDevice(gpu_), "cudaSetDevice"); }
  void load_gemm_library() override {
    if (is_exact()) return;
    make_current();
    blas_.load();
  }
  bool is_gpu() const override { return true; }
  bool is_asynchronous() const override { return true; }

  HardwareLimits measure_limits(int ranks_per_device) override {
    constexpr Index kSide = 8192;
    const Index square_count = std::clamp<Index>(
        get_free_memory() / 4 / ranks_per_device / (kSide * kSide * get_element_size(get_dtype())), 3, 32);
    const OwnedMatrix memory = make_matrix(square_count * kSide, kSide);
    const auto get_square = [&](Index i) { return memory.view.slice_rows({i * kSide, (i + 1) * kSide}); };
    fill_random(stream_, memory.view);
    const double read_seconds = measure_min_seconds([&] { read_matrix(stream_, memory.view); });
    const double gemm_seconds =
        measure_min_seconds([&] { blas_.multiply(get_square(0), get_square(1), get_square(2)); });
    return {static_cast<double>(memory.view.get_byte_count()) / read_seconds,
            2.0 * kSide * kSide * kSide / gemm_seconds};
  }

  Index get_free_memory() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return static_cast<Index>(free);
  }

  Buffer allocate(Index bytes) override {
    Buffer buffer = allocate_device(bytes);
    check(cudaMemsetAsync(buffer.get(), 0, bytes, stream_.get_handle()), "cudaMemset");
    stream_.disable_next_pdl();
    return buffer;
  }

  Buffer allocate_staging(Index bytes) override {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, std::max<Index>(bytes, 1)), "cudaMallocHost");
    std::memset(memory, 0, bytes);
    return {static_cast<std::byte*>(memory), &cudaFreeHost};
  }

  Buffer make_expert_table(std::span<const Expert> experts) override { return upload_expert_table(*this, experts); }

  void copy(void* target, const void* source, Index bytes) override {
    if (bytes == 0) return;
    if (bytes <= kMaxKernelCopy && bytes % 4 == 0 && can_copy_words(target) && can_copy_words(source)) {
      copy_words(stream_, target, source, bytes / 4);
    } else {
      check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_.get_handle()), "cudaMemcpy");
    }
    stream_.disable_next_pdl();
  }

  std::function<void()> capture_graph(std::function<void()> work) override {
    check(cudaStreamBeginCapture(stream_.get_handle(), cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    stream_.disable_next_pdl();
    work();
    cudaGraph_t captured = nullptr;
    check(cudaStreamEndCapture(stream_.get_handle(), &captured), "cudaStreamEndCapture");
    stream_.disable_next_pdl();
    const Owned<cudaGraph_t> graph(captured, &cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph.get()), "cudaGraphInstantiate");
    return [this, owned = std::shared_ptr<CUgraphExec_st>(executable, &cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(owned.get(), stream_.get_handle()), "cudaGraphLaunch");
      stream_.disable_next_pdl();
    };
  }

  void enqueue_empty_kernel() override { launch_empty_kernel(stream_); }

  std::function<void()> fence() override {
    return [this, event = record_event(stream_.get_handle(), cudaEventDisableTiming)] {
      check(cudaEventSynchronize(event.get()), "a kernel or a copy");
      stream_.check_errors();
    };
  }

 private:
  std::unique_ptr<Weight> allocate_weight(Index row_count, Index column_count, const WeightFormat& format) override {
    auto weight = std::make_unique<DeviceWeight>(row_count, column_count, format, get_dtype(), gpu_, weight_memory_);
    const QuantizedMatrix& quantized = DeviceWeight::get_quantized_matrix(*weight);
    if (format.is_quantized() &&
        (is_exact() || !avoids_dequantization(stream_.get_properties(), quantized, get_dtype()))) {
      weight->get_dequantization_buffer();  // Allocates it before the KV cache takes the free memory.
    }
    return weight;
  }

  void execute(const Operation& operation) override {
    std::visit([this](const auto& op) { enqueue(op); }, operation);
  }

  void enqueue(const EmbedOp& op) { embed(stream_, op); }
  void enqueue(const GatherOp& op) { gather(stream_, op); }
  void enqueue(const RopeCosSinOp& op) { compute_rope_cos_sin(stream_, op); }
  void enqueue(const ScaleQueriesOp& op) { scale_queries(stream_, op); }
  void enqueue(const SigmoidGateOp& op) { apply_sigmoid_gate(stream_, op); }
  void enqueue(const SoftcapOp& op) { apply_softcap(stream_, op); }
  void enqueue(const AddNormOp& op) { add_norm(stream_, op); }
  void enqueue(const RoundSumsOp& op) { round_sums(stream_, op); }
  void enqueue(const MeanSquaresOp& op) { compute_mean_squares(stream_, op); }
  void enqueue(const QkNormOp& op) { apply_qk_norm(stream_, op); }
  void enqueue(const CacheLatentsOp& op) { cache_latents(stream_, op); }
  void enqueue(const HeadGemmOp& op) { launch_head_gemm(stream_, op, DeviceWeight::get_matrix(*op.weight)); }
  void enqueue(const RouteOp& op) { route_rows(stream_, op); }
  void enqueue(const ExpertsOp& op) { run_experts(stream_, op); }
  void enqueue(const PagedAttentionOp& op) { launch_paged_attention(stream_, op, is_exact()); }
  void enqueue(const MergeAttentionOp& op) { merge_attention(stream_, op); }
  void enqueue(const ScorePagesOp& op) { score_pages(stream_, op); }
  void enqueue(const SelectPagesOp& op) { select_pages(stream_, op); }
  void enqueue(const GatedDeltaNetOp& op) { launch_gated_delta_net(stream_, op, is_exact()); }
  void enqueue(const LinearAttentionOp& op) { launch_linear_attention(stream_, op); }
  void enqueue(const DenseAttentionOp& op) { launch_dense_attention(stream_, blas_, op); }
  void enqueue(const SampleOp& op) { sample_tokens(stream_, op); }
  void enqueue(const MaskLogitsOp& op) { mask_logits(stream_, op); }
  void enqueue(const PenalizeOp& op) { apply_penalties(stream_, op); }
  void enqueue(const HistogramOp& op) { build_histograms(stream_, op); }
  void enqueue(const SelectThresholdOp& op) { select_thresholds(stream_, op); }
  void enqueue(const LogprobsOp& op) { compute_logprobs(stream_, op); }
  void enqueue(const CopyPagesOp& op) { copy_pages(stream_, op); }
  void enqueue(const ZeroPagesOp& op) { zero_pages(stream_, op); }

  void enqueue(const LinearOp& op) {
    if (!is_exact() && (try_quantized_gemm(stream_, op) || try_byte_gemm(stream_, blas_, op))) return;
    const Matrix weight = DeviceWeight::materialize(stream_, *op.weight);
    if (const auto* fixed_point = std::get_if<FixedPointEpilogue>(&op.epilogue)) {
      run_prologue(op);
      launch_fixed_point_gemm(stream_, op.input, weight, *fixed_point);
    } else if (prefers_tiled_gemm(stream_.get_properties(), op, is_exact())) {
      run_prologue(op);
      launch_tiled_gemm(stream_, op, weight);
    } else if (supports_streaming_gemm(op, is_exact())) {
      launch_streaming_gemm(stream_, op, weight, is_exact());
    } else {
      run_prologue(op);
      run_unfused_gemm(op, weight);
    }
  }

  void run_prologue(const LinearOp& op) {
    if (op.prologue) add_norm(stream_, *op.prologue);
  }

  /// Runs the GEMM, and then its epilogue as a kernel of its own.
  void run_unfused_gemm(const LinearOp& op, const Matrix& weight) {
    const auto* store = std::get_if<StoreEpilogue>(&op.epilogue);
    Matrix y{nullptr, is_exact() ? DType::f32 : get_dtype(), op.input.row_count, weight.row_count,
             round_up(weight.row_count, kRowAlignment)};
    if (weight.column_count > 0) {
      const bool in_place = store != nullptr && (!is_exact() || store->output.type == y.type);
      if (in_place) {
        y = store->output;
      } else {
        y.data = stream_.get_scratch(y.get_byte_count());
      }
      if (is_exact()) {
        launch_simple_gemm(stream_, op.input, weight, y);
      } else {
        blas_.multiply(op.input, weight, y);
      }
      if (in_place && op.bias == nullptr) return;
    }
    launch_epilogue(stream_, op, y, get_dtype());
  }

  double measure_min_seconds(const std::function<void()>& work) {
    constexpr int kRepeatCount = 6;
    float min_milliseconds = std::numeric_limits<float>::infinity();
    for (int i = 0; i < kRepeatCount; ++i) {
      const auto start = record_event(stream_.get_handle(), cudaEventDefault);
      work();
      const auto end = record_event(stream_.get_handle(), cudaEventDefault);
      synchronize();
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "cudaEventElapsedTime");
      min_milliseconds = std::min(min_milliseconds, milliseconds);
    }
    return min_milliseconds / 1e3;
  }

  int gpu_;

  CudaStream stream_;
  Blas blas_;
  WeightMemory weight_memory_;
};

}  // namespace
}  // namespace cuda

std::vector<Gpu> get_visible_gpus() {
  int driver_version = 0;
  cuda::check(cudaDriverGetVersion(&driver_version), "cudaDriverGetVersion");
  if (driver_version == 0) return {};
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return {};
  require(
      status == cudaSuccess,
      "CUDA: cudaGetDeviceCount: {} (the driver supports CUDA {}.{}); rankwise needs a working driver of version 580 "
      "or later, or --device cpu",
      cudaGetErrorString(status), driver_version / 1000, driver_version % 1000 / 10);
  std::vector<Gpu> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp device{};
    cuda::check(cudaGetDeviceProperties(&device, index), "cudaGetDeviceProperties");
    const std::string uuid = fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(device.uuid.bytes)), ""));
    gpus.push_back({index, uuid, std::data(device.name), 10 * device.major + device.minor});
  }
  return gpus;
}

std::unique_ptr<CudaBackend> make_cuda_backend(DType dtype, const CudaOptions& options,
                                               const cuda::DeviceProperties& properties) {
  return std::make_unique<cuda::DeviceBackend>(dtype, options, properties);
}

}  // namespace rankwise
