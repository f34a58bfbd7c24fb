#pragma once

#include <compare>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "engine/kv_cache/page_table.hpp"
#include "engine/request.hpp"
#include "engine/sampling/token_history.hpp"
#include "layers/rope.hpp"
#include "layers/step_inputs.hpp"

namespace rankwise {

/// Selects the operations on the logits of a step's output rows.
struct StepFlags {
  bool needs_sampling = false;
  bool needs_noise = false;  ///< Some row is not greedy.
  bool needs_top_k = false;
  bool needs_top_p = false;
  bool needs_logprobs = false;
  bool needs_logits = false;
  bool needs_penalties = false;
  bool needs_masks = false;

  void add_sampling(const SamplingState& state);
  StepFlags& operator|=(const StepFlags& other);
  auto operator<=>(const StepFlags&) const = default;
};

/// Determines the operations of a step's forward pass and sampling, and their arguments. It is the key of a CUDA graph.
struct StepShape {
  int row_count = 0;
  int sequence_count = 0;
  int decode_count = 0;
  int output_count = 0;
  StepFlags flags;
  int group_count = 1;  ///< KV cache groups.

  /// Returns true if every sequence has one row, and every row needs logits.
  bool is_decode_only() const { return decode_count == row_count && output_count == row_count; }
  /// Returns true for a draft model's decodes, which have two rows after a draft that was fully accepted.
  bool is_draft_decode() const { return output_count == sequence_count && row_count <= 2 * sequence_count; }
  /// Returns true for the shapes that recur: padded decodes, and small steps that predict or verify drafts.
  bool is_capturable() const {
    return is_decode_only() || ((output_count == row_count || is_draft_decode()) && row_count <= 1 + kMaxDraftLength);
  }
  auto operator<=>(const StepShape&) const = default;
};

/// A step's arrays. Their offsets in its buffer depend only on its shape.
struct StepArrays {
  StepArrays(std::byte* buffer, const StepShape& step_shape);

  /// Returns the size of a buffer that has `table_words` words of `tables`.
  static Index get_byte_count(const StepShape& shape, Index table_words);

  /// Each KV cache group has its own page tables, and so its own sequences and slots.
  std::span<SequenceRows> get_sequences(Index group_index) const {
    return {sequences + group_index * shape.sequence_count, static_cast<std::size_t>(shape.sequence_count)};
  }
  std::span<std::int32_t> get_slots(Index group_index) const {
    return {slots + group_index * shape.row_count, static_cast<std::size_t>(shape.row_count)};
  }

  StepShape shape;
  SequenceRows* sequences;         ///< [groups, sequences]
  SamplingState* sampling_states;  ///< Per output, as are the next four.
  Penalty* penalties;
  std::int32_t* output_rows;
  Token* targets;            ///< Negative for the token that the step samples.
  std::int32_t* top_counts;  ///< The number of top logprobs.
  Token* tokens;             ///< Per row, as are the next two.
  std::int32_t* positions;
  std::int32_t* rope_tables;
  std::int32_t* slots;   ///< [groups, rows]
  std::int32_t* tables;  ///< Indexed by `sequences`, `rope_tables` and `penalties`.
};

/// A step as the root broadcasts it and the device reads it.
struct Step {
  StepShape shape;
  Index zeroed_page_count = 0;
  std::vector<std::byte> buffer;  ///< `StepArrays`, followed by the page copies and the ids of the pages to zero.
  Index page_copy_count = 0;

  /// Returns the pages to zero before the forward pass, as an address range in `copy`, which is a copy of `buffer`.
  std::span<const std::int32_t> get_zeroed_pages(const std::byte* copy) const {
    const auto* const end = reinterpret_cast<const std::int32_t*>(copy + buffer.size());
    return {end - zeroed_page_count, end};
  }
  /// The same, for the pages to copy.
  std::span<const PageCopy> get_page_copies(const std::byte* copy) const {
    const auto* const end = reinterpret_cast<const PageCopy*>(get_zeroed_pages(copy).data());
    return {end - page_copy_count, end};
  }
};

/// The time that a step occupied the device, as the host saw it.
struct StepTime {
  StepShape shape;
  double seconds = 0;
};

/// Each array has an element for every output row if the step's flags request it, and is otherwise empty.
struct StepResults {
  std::vector<PackedArgmax> samples;
  std::vector<Logprobs> logprobs;
  std::vector<std::vector<float>> logits;
  StepTime time;
};

/// Returns the state that samples the token at `position`.
SamplingState make_sampling_state(const SamplingParams& sampling, Index position);

/// How a row's logits are processed.
struct OutputRow {
  SamplingState sampling_state;
  Token target = -1;  ///< The token whose logprob is computed; negative for the one that is sampled.
  int top_logprob_count = 0;
  TokenHistory history;  ///< Of the tokens up to this row, except a placeholder.
};

/// One sequence's part in a step.
struct Chunk {
  std::vector<Token> tokens;
  Index first_position = 0;
  std::span<const PageTable> page_tables;  ///< One for each KV cache group.
  Index rope_table_id = 0;
  std::vector<OutputRow> outputs;  ///< For the last rows, which need logits.
  StepFlags flags;
  std::vector<std::int32_t> state_table;  ///< Replaces the page table of a tiled state. See `StateTable`.

  Range get_positions() const { return {first_position, first_position + std::ssize(tokens)}; }
};

/// There is at least one chunk, and chunks of one token come first. With `pad`, a decode-only step is padded to
/// one of a few sizes, so that its CUDA graph can be reused.
Step pack_step(std::span<const Chunk> chunks, const RopeTables& rope, bool pad,
               std::span<const PageCopy> page_copies = {});

/// Returns the size to which a decode-only step of `row_count` rows is padded.
int get_padded_row_count(int row_count);

}  // namespace rankwise
