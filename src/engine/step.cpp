#include "engine/step.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <ranges>

namespace rankwise {
namespace {

constexpr Index kRowArrayCount = 3;
constexpr Index kOutputArrayCount = 3;

/// Builds the words after a step's fixed arrays. Sequences of one RoPE table id share its frequencies.
class TableBuilder {
 public:
  explicit TableBuilder(const RopeTables& rope) : rope_(rope) {}

  std::int32_t add_words(std::span<const std::int32_t> words) {
    const auto start = static_cast<std::int32_t>(words_.size());
    words_.append_range(words);
    return start;
  }

  std::int32_t add_frequencies(Index rope_table_id) {
    const auto [entry, is_new] =
        frequency_offsets_.try_emplace(rope_table_id, static_cast<std::int32_t>(words_.size()));
    if (is_new) {
      for (const float frequency : rope_.make_table(rope_table_id)) {
        words_.push_back(std::bit_cast<std::int32_t>(frequency));
      }
    }
    return entry->second;
  }

  Penalty add_penalty(const TokenHistory& history, Token last_token) {
    if (!history.changes_logits()) return {};
    const std::span<const TokenRecord> records = history.get_records();
    Penalty penalty = history.get_penalty();
    penalty.first_word = static_cast<std::int32_t>(words_.size());
    penalty.record_count = static_cast<std::int32_t>(records.size());
    penalty.last_token = last_token;
    words_.resize(words_.size() + records.size_bytes() / sizeof(std::int32_t));
    std::ranges::copy(std::as_bytes(records),
                      std::as_writable_bytes(std::span(words_).subspan(penalty.first_word)).begin());
    return penalty;
  }

  const std::vector<std::int32_t>& get_words() const { return words_; }

 private:
  const RopeTables& rope_;
  std::map<Index, std::int32_t> frequency_offsets_;
  std::vector<std::int32_t> words_;
};

StepShape compute_shape(std::span<const Chunk> chunks, bool pad) {
  StepShape shape{.sequence_count = static_cast<int>(chunks.size()),
                  .group_count = static_cast<int>(chunks.front().page_tables.size())};
  for (const Chunk& chunk : chunks) {
    shape.row_count += static_cast<int>(chunk.tokens.size());
    shape.decode_count += chunk.tokens.size() == 1 ? 1 : 0;
    shape.output_count += static_cast<int>(chunk.outputs.size());
    shape.flags |= chunk.flags;
  }
  if (pad && shape.is_decode_only()) {
    shape.row_count = shape.sequence_count = shape.decode_count = shape.output_count =
        get_padded_row_count(shape.row_count);
  }
  return shape;
}

std::vector<std::int32_t> collect_zeroed_pages(std::span<const Chunk> chunks) {
  std::vector<std::int32_t> pages;
  for (const Chunk& chunk : chunks) {
    for (const PageTable& table : chunk.page_tables) {
      if (table.get_spec().needs_page_zeroing(chunk.get_positions())) pages.push_back(table.get_entries().back());
    }
  }
  return pages;
}

void write_rows(const Chunk& chunk, int sequence_index, int first_row, const StepArrays& arrays, TableBuilder& tables) {
  const auto row_count = static_cast<int>(chunk.tokens.size());
  const auto first_position = static_cast<int>(chunk.first_position);
  std::ranges::copy(chunk.tokens, arrays.tokens + first_row);
  std::ranges::iota(std::span(arrays.positions + first_row, row_count), first_position);
  std::fill_n(arrays.rope_tables + first_row, row_count, tables.add_frequencies(chunk.rope_table_id));
  for (const auto [group_index, table] : std::views::enumerate(chunk.page_tables)) {
    const bool is_tiled_state = table.get_spec().state_page_count > 0;
    arrays.get_sequences(group_index)[sequence_index] = {
        first_row, row_count, first_position + row_count,
        tables.add_words(is_tiled_state ? chunk.state_table : table.get_entries())};
    const std::span slots = arrays.get_slots(group_index).subspan(first_row, row_count);
    for (Index position = first_position; std::int32_t& slot : slots) slot = table.get_slot(position++);
  }
}

/// The rows of `chunk`, which end at `end_row`, must have been written.
void write_outputs(const Chunk& chunk, int first_output, int end_row, const StepArrays& arrays, TableBuilder& tables) {
  int row = end_row - static_cast<int>(chunk.outputs.size());
  for (int index = first_output; const OutputRow& output : chunk.outputs) {
    arrays.sampling_states[index] = output.sampling_state;
    arrays.penalties[index] = tables.add_penalty(output.history, arrays.tokens[row]);
    arrays.targets[index] = output.target;
    arrays.top_counts[index] = output.top_logprob_count;
    arrays.output_rows[index++] = row++;
  }
}

/// In a decode-only step, a row's index is also that of its sequence and of its output.
void write_padding_row(int row, const StepArrays& arrays) {
  for (Index group_index = 0; group_index < arrays.shape.group_count; ++group_index) {
    arrays.get_sequences(group_index)[row] = {.first_row = row, .row_count = 1};
    arrays.get_slots(group_index)[row] = -1;
  }
  arrays.sampling_states[row] = {};
  arrays.penalties[row] = {};
}

}  // namespace

SamplingState make_sampling_state(const SamplingParams& sampling, Index position) {
  if (sampling.temperature < std::numeric_limits<float>::min()) return {};
  const float min_p_gap = -std::log(sampling.min_p) * kLogitGapScale;
  return {.stream = generate_random_bits(generate_random_bits(sampling.seed, 0), position),
          .inverse_temperature = 1 / sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p_gap = static_cast<std::uint32_t>(std::min<float>(min_p_gap, kMaxLogitGap))};
}

void StepFlags::add_sampling(const SamplingState& state) {
  *this |= {true, state.inverse_temperature > 0, state.uses_filter(SamplingFilter::top_k),
            state.uses_filter(SamplingFilter::top_p)};
}

StepFlags& StepFlags::operator|=(const StepFlags& other) {
  needs_sampling |= other.needs_sampling;
  needs_noise |= other.needs_noise;
  needs_top_k |= other.needs_top_k;
  needs_top_p |= other.needs_top_p;
  needs_logprobs |= other.needs_logprobs;
  needs_logits |= other.needs_logits;
  needs_penalties |= other.needs_penalties;
  needs_masks |= other.needs_masks;
  return *this;
}

int get_padded_row_count(int row_count) {
  return row_count <= 8 ? static_cast<int>(std::bit_ceil<unsigned>(row_count)) : round_up(row_count, 8);
}

StepArrays::StepArrays(std::byte* buffer, const StepShape& step_shape)
    : shape(step_shape),
      sequences(reinterpret_cast<SequenceRows*>(buffer)),
      sampling_states(reinterpret_cast<SamplingState*>(sequences + Index{shape.group_count} * shape.sequence_count)),
      penalties(reinterpret_cast<Penalty*>(sampling_states + shape.output_count)),
      output_rows(reinterpret_cast<std::int32_t*>(penalties + shape.output_count)),
      targets(output_rows + shape.output_count),
      top_counts(targets + shape.output_count),
      tokens(top_counts + shape.output_count),
      positions(tokens + shape.row_count),
      rope_tables(positions + shape.row_count),
      slots(rope_tables + shape.row_count),
      tables(slots + Index{shape.group_count} * shape.row_count) {}

Index StepArrays::get_byte_count(const StepShape& shape, Index table_words) {
  const Index words =
      kOutputArrayCount * shape.output_count + (kRowArrayCount + shape.group_count) * shape.row_count + table_words;
  return static_cast<Index>(sizeof(SequenceRows) * shape.group_count * shape.sequence_count +
                            shape.output_count * (sizeof(SamplingState) + sizeof(Penalty)) +
                            words * sizeof(std::int32_t));
}

Step pack_step(std::span<const Chunk> chunks, const RopeTables& rope, bool pad, std::span<const PageCopy> page_copies) {
  Step step{compute_shape(chunks, pad)};
  step.buffer.resize(StepArrays::get_byte_count(step.shape, 0));
  const StepArrays arrays(step.buffer.data(), step.shape);
  TableBuilder tables(rope);

  int row = 0;
  int output = 0;
  for (int sequence_index = 0; const Chunk& chunk : chunks) {
    write_rows(chunk, sequence_index++, row, arrays, tables);
    row += static_cast<int>(chunk.tokens.size());
    write_outputs(chunk, output, row, arrays, tables);
    output += static_cast<int>(chunk.outputs.size());
  }
  for (; row < step.shape.row_count; ++row) write_padding_row(row, arrays);

  const std::vector<std::int32_t> zeroed_pages = collect_zeroed_pages(chunks);
  step.zeroed_page_count = std::ssize(zeroed_pages);
  step.buffer.append_range(std::as_bytes(std::span(tables.get_words())));
  step.page_copy_count = std::ssize(page_copies);
  step.buffer.append_range(std::as_bytes(page_copies));
  step.buffer.append_range(std::as_bytes(std::span(zeroed_pages)));
  return step;
}

}  // namespace rankwise
