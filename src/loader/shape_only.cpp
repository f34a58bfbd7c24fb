#include "loader/shape_only.hpp"

namespace rankwise {
namespace {

class ShapeOnlyWeight final : public Weight {
 public:
  using Weight::Weight;

 private:
  void store_rows(const Matrix& /*source*/, std::span<const std::int32_t> /*targets*/) override {}
  void store_quantized_rows(const QuantizedRows& /*source*/, std::span<const std::int32_t> /*targets*/) override {}
};

class ShapeOnlyBackend final : public Backend {
 public:
  using Backend::Backend;

  std::string get_description() const override { return "no device"; }
  HardwareLimits measure_limits(int /*ranks_per_device*/) override { return {}; }
  Index get_free_memory() const override { return -allocated_bytes_; }
  Buffer allocate(Index bytes) override {
    allocated_bytes_ += bytes;
    return {&dummy_byte_, [this, bytes](std::byte* /*memory*/) { allocated_bytes_ -= bytes; }};
  }

  void copy(void* /*target*/, const void* /*source*/, Index /*bytes*/) override {}

 private:
  std::unique_ptr<Weight> allocate_weight(Index row_count, Index column_count, const WeightFormat& format) override {
    return std::make_unique<ShapeOnlyWeight>(row_count, column_count, format);
  }
  void execute(const Operation& /*operation*/) override {}

  std::byte dummy_byte_{};  ///< Allocations must be non-null, because null marks an absent optional matrix.
  Index allocated_bytes_ = 0;
};

}  // namespace

Rank make_shape_only_rank(Shard shard, DType dtype, DType activation_type, bool exact) {
  return {.shard = shard,
          .backend = std::make_unique<ShapeOnlyBackend>(dtype, activation_type, exact),
          .communicator = make_single_rank_communicator()};
}

}  // namespace rankwise
