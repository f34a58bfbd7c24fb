#include "engine/sampling/token_masks.hpp"

#include <algorithm>

namespace rankwise {

std::span<std::uint32_t> TokenMasks::add_masks(Range output_rows) {
  const std::size_t first_word = table_.size();
  for (Index row = output_rows.begin; row < output_rows.end; ++row) {
    table_[row] = static_cast<std::uint32_t>(table_.size());
    table_.resize(table_.size() + mask_word_count_, ~0U);
  }
  return std::span(table_).subspan(first_word);
}

void DeviceTokenMasks::upload_table(std::span<const std::uint32_t> table) {
  if (!table_) {
    table_ = backend_.allocate_array<std::uint32_t>(max_word_count_);
    staging_ = backend_.allocate_staging(max_word_count_ * Index{sizeof(std::uint32_t)});
  }
  std::ranges::copy(table, get_data<std::uint32_t>(staging_));
  backend_.copy(table_.get(), staging_.get(), static_cast<Index>(table.size_bytes()));
}

}  // namespace rankwise
