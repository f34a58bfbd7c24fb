#pragma once

#include <memory>

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/panels.hpp"
#include "kernels/weight.hpp"

namespace rankwise::cpu {

/// The memory of a backend's weights, which are contiguous in their order of creation.
struct WeightStorage {
  Arena arena;
  std::shared_ptr<Panels> last_successor;  ///< The link of the last weight created, which the next one fills.
};

/// A weight in the layout of the GEMM microkernels.
class PackedWeight : public Weight {
 public:
  /// Creates a dense weight.
  PackedWeight(Index row_count, Index column_count, DType dtype, WeightStorage& storage);

  static const PackedWeight& downcast(const Weight& weight) { return static_cast<const PackedWeight&>(weight); }

  /// Returns the values of a dense weight, or the bytes of a quantized weight's codes.
  const Panels& get_panels() const { return panels_; }
  /// Returns the next weight created, as a prefetch target only: its memory may have been freed.
  const Panels& get_successor() const { return *successor_; }

 protected:
  using Weight::Weight;

  /// Allocates `prefix_bytes`, and then panels of the shape `layout`, in strips. Returns the address of the prefix.
  std::byte* allocate_panels(const Panels& layout, Index prefix_bytes, WeightStorage& storage);

 private:
  void store_rows(const Matrix& source, std::span<const std::int32_t> targets) override {
    panels_.write_rows(source, targets);
  }
  void store_quantized_rows(const QuantizedRows& /*source*/, std::span<const std::int32_t> /*targets*/) override {
    std::unreachable();
  }

  Panels panels_;
  std::shared_ptr<std::byte> memory_;
  std::shared_ptr<Panels> successor_ = std::make_shared<Panels>();
};

}  // namespace rankwise::cpu
