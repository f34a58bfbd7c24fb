#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "loader/weight_loader.hpp"

namespace rankwise {

/// The MLP's intermediate dimension and the vocabulary are sharded in blocks of this size.
inline constexpr Index kShardBlockSize = 64;

inline ShardingSpec make_block_partition(Index extent, Index offset = 0) {
  return {.extent = extent, .unit_size = kShardBlockSize, .offset = offset};
}

/// How a checkpoint stores a linear module.
struct LinearStorage {
  bool has_bias = false;
  bool transposed = false;  ///< Stored as [input_size, output_size].
};

struct LinearSpec {
  WeightSpec weight;
  std::optional<WeightSpec> bias;
};

/// A subset of the `module_output_count` outputs of the checkpoint's `module`.
struct OutputPart {
  std::string module;
  Index module_output_count = 0;
  ShardingSpec sharding;
};

/// Shards the outputs of each of `parts`. A rank concatenates its shards in order.
LinearSpec make_column_parallel(const std::vector<OutputPart>& parts, Index input_size, LinearStorage storage);
/// Shards the input dimension.
LinearSpec make_row_parallel(const std::string& module, Index output_size, const ShardingSpec& input_sharding,
                             LinearStorage storage);
/// Replicates the module on every rank.
LinearSpec make_replicated_linear(const std::string& module, Index output_size, Index input_size,
                                  LinearStorage storage);

/// Returns one row-parallel layer that takes both layers' inputs, concatenated, and outputs the sum of their outputs.
LinearSpec concatenate_row_parallel(LinearSpec first, const LinearSpec& second);

/// A projection's input. If `prologue` is set, `values` is valid only after it has run.
struct LinearInput {
  Matrix values;
  std::optional<AddNormOp> prologue;

  /// Runs `prologue` unfused, so that several projections can read `values`.
  LinearInput materialize(Backend& backend) const;
};

/// Computes this rank's shard of the output from the replicated input.
class ColumnParallelLinear {
 public:
  ColumnParallelLinear(WeightLoader& loader, const LinearSpec& spec, const RowOrder& order = std::identity{});

  void forward(const LinearInput& input, const Epilogue& epilogue) const;

 private:
  Backend* backend_;
  std::unique_ptr<Weight> weight_;
  Buffer bias_;
};

/// Computes this rank's partial sum of the output from its shard of the input.
class RowParallelLinear {
 public:
  RowParallelLinear(WeightLoader& loader, const LinearSpec& spec);

  Index get_input_size() const { return weight_->get_column_count(); }

  /// The GEMM runs in `Communicator::all_reduce`.
  Partial forward(const Matrix& input, const PartialBuffer& output) const;

 private:
  std::unique_ptr<Weight> weight_;
  Buffer bias_;
  ReductionPlan reduction_;
};

}  // namespace rankwise
