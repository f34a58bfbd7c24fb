#include "kernels/cpu/cpu_backend.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "kernels/cpu/attention.hpp"
#include "kernels/cpu/delta_net.hpp"
#include "kernels/cpu/hardware_limits.hpp"
#include "kernels/cpu/heads.hpp"
#include "kernels/cpu/linear.hpp"
#include "kernels/cpu/linear_attention.hpp"
#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/moe.hpp"
#include "kernels/cpu/page_selection.hpp"
#include "kernels/cpu/quantized_weight.hpp"
#include "kernels/cpu/sampling.hpp"

namespace rankwise {
namespace cpu {
namespace {

/// From this size on, the memory that huge pages commit early is a small fraction of the allocation.
constexpr Index kMinHugePageBytes = 32 << 20;

class CpuBackend final : public Backend {
 public:
  CpuBackend(DType dtype, int thread_count, const CpuOptions& options)
      : Backend(dtype, DType::f32, options.exact),
        pool_(thread_count),
        simd_(select_simd(dtype, options.instruction_set)),
        linear_attention_(select_simd(DType::f32, options.instruction_set), pool_),
        delta_net_(select_simd(DType::f32, options.instruction_set), pool_, options.exact) {}

  int get_class_run_length() const override { return Attention::kBlockPages; }
  std::string get_description() const override {
    return fmt::format("CPU ({}, {} thread{})", simd_.name, pool_.get_thread_count(),
                       pool_.get_thread_count() == 1 ? "" : "s");
  }
  std::string get_device_kind() const override { return fmt::format("CPU ({})", simd_.name); }
  HardwareLimits measure_limits(int ranks_per_device) override {
    return cpu::measure_limits(simd_, pool_, ranks_per_device, is_exact());
  }

  Index get_free_memory() const override { return get_available_memory(); }
  Buffer allocate(Index bytes) override { return bytes < kMinHugePageBytes ? map_pages(bytes) : map_huge_pages(bytes); }

  void copy(void* target, const void* source, Index bytes) override {
    if (bytes > 0) std::memmove(target, source, bytes);
  }

 private:
  std::unique_ptr<Weight> allocate_weight(Index row_count, Index column_count, const WeightFormat& format) override {
    if (!format.is_quantized()) return std::make_unique<PackedWeight>(row_count, column_count, get_dtype(), weights_);
    return std::make_unique<QuantizedWeight>(row_count, column_count, format, get_dtype(), is_exact(), weights_);
  }

  void execute(const Operation& operation) override {
    std::visit([this](const auto& op) { execute_op(op); }, operation);
  }

  static void scale_row(const Matrix& matrix, Index row, float factor) {
    if (factor == 1) return;
    for (float& value : std::span(matrix.get_row<float>(row), matrix.column_count)) value *= factor;
  }

  void execute_op(const EmbedOp& op) {
    const Panels& table = PackedWeight::downcast(*op.table).get_panels();
    const Matrix unpacked = unpacked_.get_matrix(pool_.get_thread_count(), table.column_count, get_dtype());
    pool_.run(op.output.row_count, [&](Index row, int thread) {
      const Token id = op.ids[row];
      const Index table_row = Index{id < 0 ? unpack_token(op.previous_samples[-1 - id]) : id} - op.first_id;
      auto* const output = op.output.get_row<float>(row);
      if (!Range{0, table.row_count}.contains(table_row)) {
        std::fill_n(output, op.table->get_column_count(), 0.0F);
      } else if (op.table->get_format().is_quantized()) {
        QuantizedWeight::downcast(*op.table).read_row(table_row, op.scale, unpacked.get_row(thread), output);
      } else {
        table.read_row(table_row, unpacked.get_row(thread));
        simd_.convert_to_f32(unpacked.get_row(thread), table.column_count, output);
        scale_row(op.output, row, op.scale);
      }
    });
  }

  void execute_op(const GatherOp& op) {
    pool_.for_each_row(op.output.row_count, op.output.column_count, [&](Index row) {
      std::copy_n(op.input.get_row<float>(op.rows[row]), op.output.column_count, op.output.get_row<float>(row));
    });
  }

  void execute_op(const RopeCosSinOp& op) {
    pool_.for_each_row(op.output.row_count, op.output.column_count, [&](Index row) {
      const std::span frequencies(op.frequencies + op.table_offsets[row], op.output.column_count / 2);
      write_cos_sin(op.positions[row], frequencies, op.scale, op.output.get_row<float>(row));
    });
  }

  void execute_op(const ScaleQueriesOp& op) {
    pool_.for_each_row(op.queries.row_count, op.queries.column_count,
                       [&](Index row) { scale_row(op.queries, row, op.scaling.compute_factor(op.positions[row])); });
  }

  void execute_op(const AddNormOp& op) {
    pool_.for_each_row(op.update.row_count, op.update.column_count, [&](Index row) { simd_.add_norm(op, row); });
  }

  void execute_op(const SigmoidGateOp& op) {
    pool_.for_each_row(op.values.row_count, op.values.column_count, [&](Index row) {
      simd_.apply_sigmoid_gate(op.gates.get_row<float>(row), op.values.get_row<float>(row), op.values.column_count);
    });
  }

  void execute_op(const SoftcapOp& op) {
    pool_.for_each_row(op.logits.row_count, op.logits.column_count, [&](Index row) {
      simd_.apply_softcap(op.cap, op.logits.get_row<float>(row), op.logits.column_count);
    });
  }

  void execute_op(const RoundSumsOp& op) {
    pool_.for_each_row(op.sums.row_count, op.sums.column_count, [&](Index row) { simd_.round_sums(op, row); });
  }

  void execute_op(const MeanSquaresOp& op) {
    pool_.for_each_row(op.qkv.row_count, op.qkv.column_count, [&](Index row) { write_mean_squares(op, row); });
  }

  void execute_op(const LinearOp& op) { linear_.run(op); }
  void execute_op(const QkNormOp& op) { linear_.run(op); }
  void execute_op(const RouteOp& op) { route_rows(op, pool_); }
  void execute_op(const ExpertsOp& op) { experts_.run(op); }
  void execute_op(const CacheLatentsOp& op) { cache_latents(op, simd_, pool_); }
  void execute_op(const HeadGemmOp& op) { head_gemm_.run(op); }
  void execute_op(const GatedDeltaNetOp& op) { delta_net_.run(op); }
  void execute_op(const ScorePagesOp& op) { page_selector_.run(op); }
  void execute_op(const SelectPagesOp& op) { page_selector_.run(op); }

  void execute_op(const PagedAttentionOp& op) { attention_.run(op); }
  void execute_op(const MergeAttentionOp& op) { attention_.run(op); }
  void execute_op(const DenseAttentionOp& op) { attention_.run(op); }
  void execute_op(const MaskLogitsOp& op) { mask_logits(op, pool_); }
  void execute_op(const PenalizeOp& op) { apply_penalties(op, pool_); }
  void execute_op(const SampleOp& op) { sample_tokens(op, simd_, pool_); }
  void execute_op(const HistogramOp& op) { build_histograms(op, simd_, pool_); }
  void execute_op(const SelectThresholdOp& op) { select_thresholds(op, pool_); }
  void execute_op(const LogprobsOp& op) { compute_logprobs(op, simd_, pool_); }

  void execute_op(LinearAttentionOp op) {
    if (is_exact()) op.chunk_size = 1;
    linear_attention_.run(op);
  }

  void execute_op(const CopyPagesOp& op) {
    pool_.run(std::ssize(op.regions), [&](Index region, int /*thread*/) {
      for (const auto [source, target] : op.copies) {
        std::ranges::copy(op.get_bytes(region, source), op.get_bytes(region, target).begin());
      }
    });
  }

  void execute_op(const ZeroPagesOp& op) {
    const Index page_count = std::ssize(op.pages);
    pool_.run(std::ssize(op.regions) * page_count, [&](Index task, int /*thread*/) {
      std::ranges::fill(op.get_bytes(task / page_count, task % page_count), std::byte{});
    });
  }

  ThreadPool pool_;
  Simd simd_;
  WeightStorage weights_;
  Scratch unpacked_;
  Linear linear_{simd_, pool_};
  Experts experts_{linear_, pool_};
  HeadGemm head_gemm_{simd_, pool_};
  PageReader reader_{simd_, pool_.get_thread_count()};
  PageSelector page_selector_{simd_, pool_, reader_};
  Attention attention_{simd_, pool_, reader_, is_exact()};
  LinearAttention linear_attention_;
  DeltaNet delta_net_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(DType dtype, int thread_count, const CpuOptions& options) {
  require(thread_count > 0, "a rank needs at least one thread, got thread_count={}", thread_count);
  return std::make_unique<cpu::CpuBackend>(dtype, thread_count, options);
}

}  // namespace rankwise
