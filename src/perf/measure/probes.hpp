#pragma once

#include <memory>
#include <vector>

#include "parallel/rank.hpp"
#include "perf/model/cost.hpp"

namespace rankwise {

/// A sequence of operations that each cost `cost`.
struct Probe {
  Cost cost;
  std::vector<Operation> operations;
};

/// Creates probes on random data and owns their memory. Successive operations read different memory, as a model's
/// layers do, so that caches do not inflate the rates.
class ProbeFactory {
 public:
  /// A probe allocates up to `working_set_bytes` of weights or KV cache, plus its activations.
  ProbeFactory(const Rank& rank, Index working_set_bytes)
      : rank_(rank), backend_(*rank.backend), working_set_bytes_(working_set_bytes) {}

  /// Alternates a normalized gate-up projection from `hidden_size` with a down projection back to it.
  Probe make_gemm_probe(WeightEncoding encoding, Index row_count, Index hidden_size, Index max_count);
  /// Each sequence has `row_count` new tokens and a total of `length`.
  Probe make_attention_probe(const Heads& heads, int sequence_count, int row_count, int length, Index max_count);
  Probe make_norm_probe(Index row_count, Index hidden_size, Index count);

 private:
  Matrix make_random_matrix(Index row_count, Index column_count, DType type);
  Matrix make_activations(Index row_count, Index column_count) {
    return make_random_matrix(row_count, column_count, backend_.get_activation_type());
  }
  AddNormOp make_add_norm(Index row_count, Index hidden_size);
  template <class T>
  const T* upload(const std::vector<T>& values) {
    return get_data<T>(memory_.emplace_back(backend_.upload<T>(values)));
  }

  const Rank& rank_;
  Backend& backend_;
  Index working_set_bytes_;
  std::vector<Buffer> memory_;
  std::vector<std::unique_ptr<Weight>> weights_;
};

}  // namespace rankwise
