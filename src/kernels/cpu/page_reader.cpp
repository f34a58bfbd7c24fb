#include "kernels/cpu/page_reader.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/cpu/heads.hpp"
#include "kernels/weight.hpp"

namespace rankwise::cpu {
namespace {

constexpr Index kRetainedBytesPerThread = 16 << 20;

constexpr auto kIdentityRowOrder = [] {
  std::array<std::int32_t, kPageTokens> rows{};
  std::ranges::iota(rows, 0);
  return rows;
}();

/// Returns the address of each token's latent in `page`.
Strided<std::byte> get_latent_page(const KvCache& cache, const LatentLayout& layout, DType type, Index page) {
  const Index row_bytes = layout.get_page_width() * cache.format.get_stored_size(type);
  return {static_cast<std::byte*>(cache.data) + cache.get_latent_page_index(page) * kPageTokens * row_bytes, row_bytes};
}

void encode_elements(std::span<const float> source, float scale, std::byte* target) {
  std::ranges::transform(source, target, [inverse_scale = 1 / scale](float value) {
    return std::byte{encode_fp8(value * inverse_scale)};
  });
}

/// At most `kPanelRows` values, converted to the cache's elements.
struct StoredElements {
  StoredElements(const Simd& simd, const KvFormat& format, std::span<const float> source, float scale) {
    if (format.is_fp8) {
      encode_elements(source, scale, bytes.data());
    } else {
      simd.convert_from_f32(source.data(), std::ssize(source), 1, simd.dtype, bytes.data());
    }
  }

  alignas(kCacheLine) std::array<std::byte, kPanelRows * sizeof(float)> bytes;
};

Matrix get_thread_rows(const Matrix& matrix, int thread) {
  return matrix.slice_rows(Range{0, kPageTokens}.shift_by(Index{thread} * kPageTokens));
}

}  // namespace

void cache_key(const Simd& simd, const KvCache& cache, Index slot, Index kv_head, Range elements, const float* source) {
  if (!cache.partition.owns_block(slot / kPageTokens, kv_head)) return;
  const StoredElements stored(simd, cache.format, std::span(source, elements.size()), cache.format.key_scale);
  const CachedHead head(cache, simd.dtype, slot / kPageTokens, kv_head);
  head.keys.write_row(slot % kPageTokens, elements, stored.bytes.data());
}

void cache_value(const Simd& simd, const KvCache& cache, Index slot, Index kv_head, Range elements,
                 const float* source) {
  if (!cache.partition.owns_block(slot / kPageTokens, kv_head)) return;
  const StoredElements stored(simd, cache.format, std::span(source, elements.size()), cache.format.value_scale);
  const CachedHead head(cache, simd.dtype, slot / kPageTokens, kv_head);
  head.values.write_column(elements, slot % kPageTokens, stored.bytes.data());
}

void cache_latents(const CacheLatentsOp& op, const Simd& simd, ThreadPool& pool) {
  const Index width = op.layout.get_page_width();
  pool.for_each_row(op.values.row_count, op.values.column_count, [&](Index row) {
    const SequenceRows& sequence = op.batch.get_sequence(row);
    if (sequence.length == 0) return;
    const int position = sequence.get_position(row);
    for (int part = 0; part < op.layout.get_part_count(sequence); ++part) {
      const Index page = op.batch.pages[op.layout.get_page_table_index(sequence, position / kPageTokens, part)];
      if (!op.cache.partition.owns_block(page, 0)) continue;
      const auto [latents, row_bytes] = get_latent_page(op.cache, op.layout, simd.dtype, page);
      std::byte* const target = latents + position % kPageTokens * row_bytes;
      const std::span source(op.values.get_row<float>(row) + part * width, width);
      if (op.cache.format.is_fp8) {
        encode_elements(source, op.cache.format.key_scale, target);
      } else {
        convert_elements(source.data(), DType::f32, target, simd.dtype, width);
      }
    }
  });
}

void PageReader::open(const PagedAttentionOp& op, Index reused_page_count) {
  op_ = &op;
  layout_ = op.get_latent_layout().value_or(LatentLayout{});
  if (!has_latents()) return;
  const Heads& heads = op.cache.heads;
  const Index page_values = Index{kPageTokens} * (heads.key_size + heads.value_size);
  retained_page_count_ =
      std::min(reused_page_count, kRetainedBytesPerThread / (page_values * get_element_size(simd_.dtype)));
  slot_contents_.assign(thread_count_ * (kSlotCount + retained_page_count_), {});
  expanded_pages_ = expanded_memory_.get_matrix(std::ssize(slot_contents_), page_values, simd_.dtype);
  const auto* const low_rank = std::get_if<LowRankCache>(&op.mode);
  if (low_rank == nullptr) return;

  const Index row_count = thread_count_ * kPageTokens;
  const Index max_width = std::max(heads.key_size, heads.value_size) + kMaxLanes;
  operands_ = operand_memory_.get_matrix(row_count, low_rank->layout.latent_dim + kMaxLanes, simd_.operand_type);
  projections_ = projection_memory_.get_matrix(row_count, max_width);
  converted_ = converted_memory_.get_matrix(row_count, max_width, simd_.dtype);
  const std::span sequences(op.batch.sequences, op.batch.sequence_count);
  for (const SequenceRows& sequence : sequences) {
    get_cos_sin_table(low_rank->up_projection, sequence);  // Growth reallocates a table.
  }
  sequence_cos_sin_.clear();
  for (const SequenceRows& sequence : sequences) {
    sequence_cos_sin_.push_back(get_cos_sin_table(low_rank->up_projection, sequence));
  }
}

const float* PageReader::get_cos_sin_table(const KvUpProjection& up_projection, const SequenceRows& sequence) {
  if (sequence.length == 0 || up_projection.rotary_size == 0) return nullptr;
  const std::span frequencies(up_projection.frequencies + up_projection.table_offsets[sequence.first_row],
                              up_projection.rotary_size / 2);
  std::vector<float> key(frequencies.begin(), frequencies.end());
  key.push_back(up_projection.rope_scale);
  std::vector<float>& cos_sin = cos_sin_tables_[key];
  for (Index position = std::ssize(cos_sin) / up_projection.rotary_size;
       position < round_up(sequence.length, kPageTokens); ++position) {
    cos_sin.resize(cos_sin.size() + up_projection.rotary_size);
    write_cos_sin(position, frequencies, up_projection.rope_scale, &cos_sin[position * up_projection.rotary_size]);
  }
  return cos_sin.data();
}

std::byte* PageReader::read_expanded_page(const HeadPage& head_page, int thread, Index slot) {
  const Index slot_index = thread * (kSlotCount + retained_page_count_) +
                           (head_page.page < retained_page_count_ ? kSlotCount + head_page.page : slot);
  if (std::exchange(slot_contents_[slot_index], head_page) != head_page) {
    const CachedHead target(expanded_pages_.get_row(slot_index), op_->cache, simd_.dtype);
    if (const auto* const low_rank = std::get_if<LowRankCache>(&op_->mode)) {
      project_page(head_page, low_rank->up_projection, thread, target);
    } else {
      unpack_mla_page(head_page, target);
    }
  }
  return expanded_pages_.get_row(slot_index);
}

Strided<std::byte> PageReader::get_latents(const HeadPage& head_page, int part) const {
  const int entry =
      layout_.get_page_table_index(op_->batch.sequences[head_page.sequence], static_cast<int>(head_page.page), part);
  return get_latent_page(op_->cache, layout_, simd_.dtype, op_->batch.pages[entry]);
}

void PageReader::unpack_mla_page(const HeadPage& head_page, const CachedHead& target) const {
  const Heads& heads = op_->cache.heads;
  const auto [latents, row_bytes] = get_latents(head_page, 0);
  target.keys.write_rows(Strided<const std::byte>{latents, row_bytes}, kIdentityRowOrder);
  target.values.write_transposed(
      Strided<const std::byte>{latents + (heads.key_size - heads.value_size) * target.values.element.bytes, row_bytes});
}

void PageReader::project_page(const HeadPage& head_page, const KvUpProjection& up_projection, int thread,
                              const CachedHead& target) const {
  const Heads& heads = op_->cache.heads;
  const Index width = layout_.get_page_width();
  const int part_count = layout_.get_part_count(op_->batch.sequences[head_page.sequence]);
  const Matrix u = get_thread_rows(operands_, thread).slice_columns({0, part_count * width});
  for (int part = 0; part < part_count; ++part) {
    const Matrix stored{get_latents(head_page, part).first, simd_.dtype, kPageTokens, width, width};
    const Matrix operand = u.slice_columns({part * width, (part + 1) * width});
    for (Index token = 0; token < kPageTokens; ++token) {
      if (operand.type == stored.type) {
        std::memcpy(operand.get_row(token), stored.get_row(token), width * get_element_size(stored.type));
      } else {
        simd_.convert_to_f32(stored.get_row(token), width, operand.get_row<float>(token));
      }
    }
  }

  // Computes one head's projection, calls `postprocess(values, position)` for each token, and converts the result.
  const auto project = [&](const Weight& weight, const float* bias, Index size, const auto& postprocess) {
    const Range head = Range{0, size}.shift_by(head_page.kv_head * size);
    const Matrix y = get_thread_rows(projections_, thread);
    const Matrix converted = get_thread_rows(converted_, thread).slice_columns({0, size});
    multiply_block(simd_, u, weight, head, 0, y);
    for (Index token = 0; token < kPageTokens; ++token) {
      auto* const values = y.get_row<float>(token);
      if (bias != nullptr) std::transform(values, values + size, bias + head.begin, values, std::plus());
      postprocess(values, head_page.page * kPageTokens + token);
      simd_.convert_from_f32(values, size, 1, converted.type, converted.get_row(token));
    }
    return converted;
  };
  const auto normalize_and_rotate = [&](float* key, Index position) {
    const std::span head(key, heads.key_size);
    if (up_projection.key_norm != nullptr) {
      apply_rms_norm(head, compute_mean_square(head), up_projection.epsilon, up_projection.key_norm);
    }
    if (up_projection.rotary_size == 0) return;
    simd_.rotate(key, sequence_cos_sin_[head_page.sequence] + position * up_projection.rotary_size,
                 up_projection.rotary_size);
  };
  target.keys.write_rows(
      project(*up_projection.key_weight, up_projection.key_bias, heads.key_size, normalize_and_rotate),
      kIdentityRowOrder);
  target.values.write_transposed(
      project(*up_projection.value_weight, up_projection.value_bias, heads.value_size, [](float*, Index) {}));
}

}  // namespace rankwise::cpu
