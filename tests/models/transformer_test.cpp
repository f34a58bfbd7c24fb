// The operations that a forward pass enqueues, observed on a backend that only tracks shapes.

#include "models/transformer.hpp"

#include <catch2/catch_test_macros.hpp>

#include "loader/shape_only.hpp"
#include "models/registry.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

constexpr Index kStepRowCount = 7;
constexpr Index kStepOutputCount = 2;

struct ForwardTrace {
  Index all_reduce_count = 0;
  std::vector<Index> gemm_row_counts;
  std::vector<Shape> gemm_weight_shapes;
  std::vector<Shape> allocated_weight_shapes;
};

class TraceObserver final : public Observer {
 public:
  explicit TraceObserver(ForwardTrace& trace) : trace_(trace) {}

  void observe_operation(const Operation& operation, const std::function<void()>& enqueue) override {
    if (const auto* gemm = std::get_if<LinearOp>(&operation)) {
      trace_.gemm_row_counts.push_back(gemm->input.row_count);
      trace_.gemm_weight_shapes.push_back({gemm->weight->get_row_count(), gemm->weight->get_column_count()});
    }
    enqueue();
  }
  void observe_collective(Index /*bytes*/, const std::function<void()>& enqueue) override { enqueue(); }

 private:
  ForwardTrace& trace_;
};

class CountingCommunicator final : public Communicator {
 public:
  explicit CountingCommunicator(Index& call_count) : call_count_(call_count) {}

  void all_reduce(std::uint64_t* /*values*/, Index /*count*/, Reduction /*reduction*/) override { ++call_count_; }
  void exchange(std::span<const Message> /*sends*/, std::span<const Message> /*receives*/) override { ++call_count_; }

 private:
  void sum(void* /*values*/, Index /*count*/, DType /*type*/) override { ++call_count_; }

  Index& call_count_;
};

ForwardTrace trace_forward(const char* name) {
  const ModelSpec spec = read_model_spec(TinyModel(name).get_directory());
  ForwardTrace trace;
  Rank rank = make_shape_only_rank({0, 2});
  rank.communicator = std::make_unique<CountingCommunicator>(trace.all_reduce_count);
  rank.backend->get_observer() = std::make_unique<TraceObserver>(trace);
  const ShapeOnlyWeights source;
  WeightLoader loader(source, rank);
  const Transformer model(spec, loader);
  for (const WeightSpec& weight : loader.get_requested_specs()) {
    const WeightPlan plan = plan_weight(weight, rank.shard);
    if (!weight.is_vector()) trace.allocated_weight_shapes.push_back({plan.row_count, plan.column_count});
  }

  const std::vector<KvCacheView> caches(spec.layers.size());
  model.forward({.row_count = kStepRowCount, .caches = caches, .output_count = kStepOutputCount},
                model.make_workspace(kStepRowCount, kStepOutputCount, kStepRowCount));
  return trace;
}

TEST_CASE("a layer has two all-reduces, or one with a parallel residual") {
  // Each model has two layers, and one all-reduce for the embedding.
  CHECK(trace_forward("neox/sequential").all_reduce_count == 5);
  CHECK(trace_forward("neox/plain").all_reduce_count == 3);
  CHECK(trace_forward("falcon-mqa/plain").all_reduce_count == 3);
}

TEST_CASE("after the last attention, GEMMs compute only the rows that need logits") {
  CHECK(trace_forward("llama/plain").gemm_row_counts == std::vector<Index>{7, 7, 7, 7, 7, 2, 2, 2, 2});
  CHECK(trace_forward("neox/plain").gemm_row_counts == std::vector<Index>{7, 7, 7, 7, 7, 2, 2});
}

TEST_CASE("matrices are allocated in the order of their GEMMs, and a tied table once") {
  for (const char* name : {"llama-tied-biases/plain", "falcon-grouped/plain"}) {
    CAPTURE(name);
    const ForwardTrace trace = trace_forward(name);
    CHECK(trace.allocated_weight_shapes == trace.gemm_weight_shapes);
  }
}

}  // namespace
}  // namespace rankwise::testing
