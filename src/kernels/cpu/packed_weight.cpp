#include "kernels/cpu/packed_weight.hpp"

namespace rankwise::cpu {

PackedWeight::PackedWeight(Index row_count, Index column_count, DType dtype, WeightStorage& storage)
    : Weight(row_count, column_count) {
  allocate_panels({nullptr, get_panel_element(dtype), row_count, column_count}, 0, storage);
}

std::byte* PackedWeight::allocate_panels(const Panels& layout, Index prefix_bytes, WeightStorage& storage) {
  const Index offset = round_up(prefix_bytes, kCacheLine);
  panels_ = layout;
  panels_.has_strips = true;
  memory_ = storage.arena.allocate(offset + panels_.get_byte_count());
  panels_.data = memory_.get() + offset;
  if (storage.last_successor) *storage.last_successor = panels_;
  storage.last_successor = successor_;
  return memory_.get();
}

}  // namespace rankwise::cpu
