#pragma once

// Operands that the tests of several operations share.

#include <string>
#include <vector>

#include "kernels/reference.hpp"
#include "support/device_data.hpp"

namespace rankwise::testing {

std::string describe(const Heads& heads);

/// Returns a scale that gives scores a standard deviation of 2, so that one key affects the output.
float get_test_scale(const Heads& heads);
inline Row get_head_slice(Row row, Index head, Index size) { return row.subspan(head * size, size); }

HostMatrix slice_table(const HostMatrix& table, Range rows, Range columns);
HostMatrix concatenate_columns(const std::vector<HostMatrix>& tables);
/// Checks that all values are finite and bit-identical.
void expect_same_bits(const HostMatrix& actual, const HostMatrix& expected);

/// Returns what an FP8 cache holds of `table`: the nearest finite e4m3 value times `scale`, with ties to an even code.
HostMatrix round_to_fp8(const HostMatrix& table, float scale);

struct NormOptions {
  NormKind kind = NormKind::rms;
  bool residual = false;
  bool update_bias = false;
  bool bias = false;
  bool sum_scale = false;

  static constexpr int kCount = 16;
  static NormOptions make_from_bits(Index number);
  std::string describe() const;
};

/// An `AddNormOp` on random data.
class NormFixture {
 public:
  NormFixture(Backend& backend, Random& random, Index rows, Index columns, NormOptions options);

  AddNormOp get_op() const;
  NoisyRow get_expected_output(Index row) const;
  void check_sum(Random& random) const;
  const GuardedMatrix& get_output() const { return output_; }

 private:
  static constexpr float kSumScale = 0.5F;

  NoisyRow get_expected_sum(Index row) const;

  Precision precision_;
  NormOptions options_;
  HostMatrix residual_, update_, update_bias_, weight_, bias_;
  GuardedMatrix device_residual_, device_update_, sum_, output_;
  GuardedArray<float> device_update_bias_, device_weight_, device_bias_, device_sum_scale_;
};

/// A KV cache whose slots initially hold large finite random values.
class GuardedCache {
 public:
  GuardedCache(Backend& backend, const Heads& heads, Index page_count, PagePartition partition = {},
               KvFormat format = {});

  KvCache get_view() const { return {memory_.data(), page_count_, heads_, partition_, format_}; }
  /// Also checks the guards.
  std::vector<std::byte> read() const { return memory_.read(); }
  /// Fills a page with NaN.
  void poison(Index page) const;
  /// Row r of `rows` is [Q|K|V] with one query head for each KV head. Its K and V go to `slots[r]` without RoPE.
  void fill(const HostMatrix& rows, const std::vector<std::int32_t>& slots) const;

 private:
  /// Returns the number of stored pairs of a token and a KV head.
  Index get_row_count() const;

  Heads heads_;
  Index page_count_;
  PagePartition partition_;
  KvFormat format_;
  GuardedArray<std::byte> memory_;
};

/// Returns a random permutation of [0, count).
std::vector<std::int32_t> make_permutation(Random& random, Index count);

}  // namespace rankwise::testing
