#pragma once

// A device whose next token is a hash of the keys in a sequence's pages, and a reference that uses no pages.

#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <numeric>

#include "engine/scheduler.hpp"

namespace rankwise::testing {

inline constexpr Token kNanToken = 50;  ///< Its key is NaN. It is never sampled.
inline constexpr Index kFakeVocabularySize = kNanToken + 1;
inline constexpr std::uint64_t kNanKey = ~0ULL;

/// As in a deep model, a key depends on the preceding keys. Group g caches the key plus g.
inline std::uint64_t compute_key(std::uint64_t previous, Token token, Index position, float frequency) {
  if (token == kNanToken || previous == kNanKey) return kNanKey;
  const std::uint64_t seed = previous + std::bit_cast<std::uint32_t>(frequency);
  return generate_random_bits(seed, position * kFakeVocabularySize + token) / 2;
}

/// Returns the positions that the query at `position` reads from a group.
inline Range get_attended_positions(Index position, const KvCacheSpec& spec) {
  if (spec.expiry_position > 0 && position >= spec.expiry_position) return {};
  const Index window = spec.is_recurrent ? 1 : spec.window;
  return {window == 0 ? 0 : std::max<Index>(0, position + 1 - window), position + 1};
}

/// Returns the completion of `tokens`.
inline std::vector<Token> compute_reference_completion(std::vector<Token> tokens, const GenerateTask& task,
                                                       const EngineLimits& limits, const RopeTables& rope) {
  const Index prompt_length = std::ssize(tokens);
  std::vector<Token> completion;
  std::vector<std::uint64_t> keys;
  while (std::ssize(completion) < task.max_tokens && std::ssize(tokens) <= limits.context_length) {
    const Index length = std::ssize(tokens);
    if (rope.requires_recompute() && rope.get_table_id(length) != rope.get_table_id(length - 1)) keys.clear();
    for (Index position = std::ssize(keys); position < length; ++position) {
      const Index rope_length = rope.requires_recompute() ? length : std::max(prompt_length, position + 1);
      const float frequency = rope.make_table(rope.get_table_id(rope_length)).back();
      keys.push_back(compute_key(keys.empty() ? 0 : keys.back(), tokens[position], position, frequency));
    }
    std::uint64_t sum = 0;
    for (std::uint64_t group = 0; const KvCacheSpec& spec : limits.cache_groups.specs) {
      const Range attended = get_attended_positions(length - 1, spec);
      sum += std::accumulate(keys.data() + attended.begin, keys.data() + attended.end, group++ * attended.size());
    }
    tokens.push_back(completion.emplace_back(sum % kNanToken));
    if (std::ranges::contains(task.stop_tokens, tokens.back())) break;
  }
  return completion;
}

class FakeDevice {
 public:
  explicit FakeDevice(const EngineLimits& limits) : limits_(limits), pages_(limits.page_count) {}

  StepResults run_step(Step& step) {
    const StepShape& shape = step.shape;
    const int max_sequence_count = get_padded_row_count(static_cast<int>(limits_.max_running_sequences));
    REQUIRE((shape.row_count <= std::max<Index>(limits_.max_row_count, max_sequence_count) &&
             shape.output_count <= std::max<Index>(limits_.max_output_count, max_sequence_count) &&
             shape.sequence_count <= max_sequence_count));
    // Besides its page tables, a sequence has two RoPE frequencies, and at most one page to zero in each group.
    const Index extra_words = (2 + shape.group_count) * limits_.max_running_sequences;
    REQUIRE(std::ssize(step.buffer) <=
            StepArrays::get_byte_count(shape, limits_.get_max_table_entry_count() + extra_words));
    for (const PageId page : step.get_zeroed_pages(step.buffer.data())) pages_.at(page) = {};
    ++step_count;

    const StepArrays arrays(step.buffer.data(), shape);
    const std::span sequences = arrays.get_sequences(0);
    row_keys_.assign(shape.row_count, 0);
    for (int index = 0; index < shape.sequence_count; ++index) write_keys(arrays, index);
    samples_.assign(shape.output_count, 0);
    for (int output = 0; output < shape.output_count; ++output) {
      const int row = shape.output_count == shape.row_count ? output : arrays.output_rows[output];
      const auto owner = std::ranges::find_if(
          sequences, [&](const SequenceRows& sequence) { return row < sequence.first_row + sequence.row_count; });
      if (owner->length > 0) samples_[output] = sample_token(arrays, owner - sequences.begin(), arrays.positions[row]);
    }
    return {samples_, std::vector<Logprobs>(shape.output_count)};
  }

  int prefill_placeholder_count = 0;
  Index computed_row_count = 0;
  Index step_count = 0;

 private:
  struct Slot {
    std::uint64_t key = 0;
    Index step = 0;
  };
  using Page = std::array<Slot, kPageTokens>;

  const KvCacheSpec& get_spec(Index group) const { return limits_.cache_groups.specs[group]; }

  Page& get_page(const StepArrays& arrays, Index group, Index sequence_index, Index position) {
    const Index entry = get_spec(group).is_recurrent ? 0 : position / kPageTokens;
    return pages_.at(arrays.tables[arrays.get_sequences(group)[sequence_index].page_table_offset + entry]);
  }

  Index get_page_offset(Index group, Index position) const {
    return get_spec(group).is_recurrent ? 0 : position % kPageTokens;
  }

  /// A table that expires must directly follow the previous group's, and a chunk must not cross its expiry.
  void check_expiring_tables(const StepArrays& arrays, Index sequence_index) const {
    for (Index group = 1; group < arrays.shape.group_count; ++group) {
      const SequenceRows& sequence = arrays.get_sequences(group)[sequence_index];
      if (sequence.length - sequence.row_count >= get_spec(group).expiry_position) continue;
      const Index previous_offset = arrays.get_sequences(group - 1)[sequence_index].page_table_offset;
      REQUIRE((sequence.length <= get_spec(group).expiry_position &&
               sequence.page_table_offset == previous_offset + ceil_div(sequence.length, kPageTokens)));
    }
  }

  std::optional<StateTable> find_state_table(const StepArrays& arrays, Index sequence_index) const {
    return limits_.cache_groups.find_state_group().transform([&](Index group) {
      return StateTable{arrays.tables + arrays.get_sequences(group)[sequence_index].page_table_offset,
                        static_cast<int>(get_spec(group).state_page_count)};
    });
  }

  /// A tiled state replaces group 0 as the source of that key. Each of its pages has its last key in slot 0, followed
  /// by the keys that it retains for replay.
  Slot read_previous_key(const StepArrays& arrays, Index sequence_index, Index position) {
    const std::optional<StateTable> table = find_state_table(arrays, sequence_index);
    if (!table) return get_page(arrays, 0, sequence_index, position)[get_page_offset(0, position)];
    const StatePages source = table->get_source();
    const Index replay_count = position + 1 - source.length;
    REQUIRE((source.length > 0 && replay_count >= 0 && replay_count <= limits_.max_draft_length));
    Slot previous = pages_.at(source.pages[0])[replay_count];
    for (const PageId page : std::span(source.pages, table->page_count)) {
      const Slot slot = pages_.at(page)[replay_count];
      REQUIRE((slot.step < step_count && (slot.key == previous.key || slot.key == kNanKey || previous.key == kNanKey)));
      if (slot.key == kNanKey) previous = slot;
    }
    return previous;
  }

  void write_states(const StepArrays& arrays, Index sequence_index) {
    const std::optional<StateTable> table = find_state_table(arrays, sequence_index);
    const SequenceRows& sequence = arrays.sequences[sequence_index];
    for (int index = 0; table && index < table->get_target_count(); ++index) {
      const StatePages target = table->get_target(index);
      const int end = index + 1 == table->get_target_count() ? sequence.length : target.length;
      REQUIRE((target.length > sequence.length - sequence.row_count && target.length <= sequence.length));
      for (int entry = 0; entry < table->page_count; ++entry) {
        REQUIRE((!limits_.cache_groups.is_split || (target.pages[entry] - entry) % kPageClassCount == 0));
        for (int position = target.length - 1; position < end; ++position) {
          pages_.at(target.pages[entry]).at(position + 1 - target.length) = {
              row_keys_[position - sequence.get_position(0)], step_count};
        }
      }
    }
  }

  void write_keys(const StepArrays& arrays, Index sequence_index) {
    const SequenceRows& sequence = arrays.sequences[sequence_index];
    if (sequence.length == 0) return;
    check_expiring_tables(arrays, sequence_index);
    const Index last_cached = sequence.length - sequence.row_count - 1;
    const Slot previous = last_cached < 0 ? Slot{} : read_previous_key(arrays, sequence_index, last_cached);
    REQUIRE(previous.step < step_count);

    // As on a GPU, a NaN also reaches the earlier rows of its chunk, and so the pages that they fill.
    const bool has_nan =
        std::ranges::contains(std::span(arrays.tokens + sequence.first_row, sequence.row_count), kNanToken);
    std::uint64_t key = has_nan ? kNanKey : previous.key;
    for (int row = sequence.first_row; row < sequence.first_row + sequence.row_count; ++row, ++computed_row_count) {
      const Token id = arrays.tokens[row];
      if (id < 0 && sequence.row_count > 1) ++prefill_placeholder_count;
      key = compute_key(key, id < 0 ? unpack_token(samples_.at(-1 - id)) : id, arrays.positions[row],
                        std::bit_cast<float>(arrays.tables[arrays.rope_tables[row] + 1]));
      row_keys_[row] = key;
      for (Index group = 0; group < arrays.shape.group_count; ++group) {
        const Index slot = arrays.get_slots(group)[row];
        if (slot < 0 || get_spec(group).state_page_count > 0) continue;
        if (limits_.cache_groups.has_congruent_pages) {
          REQUIRE((slot / kPageTokens - arrays.positions[row] / kPageTokens) % kPageClassCount == 0);
        } else if (const Index run_length = limits_.cache_groups.class_run_length; run_length > 0) {
          REQUIRE(get_page_class(slot / kPageTokens) ==
                  arrays.positions[row] / kPageTokens / run_length % kPageClassCount);
        }
        pages_.at(slot / kPageTokens)[get_page_offset(group, slot)] = {key == kNanKey ? key : key + group, step_count};
      }
    }
    write_states(arrays, sequence_index);
  }

  /// As on a GPU, a NaN reaches the result even from a slot of the last page that is past the sequence's end.
  PackedArgmax sample_token(const StepArrays& arrays, Index sequence_index, Index query_position) {
    bool has_nan = false;
    std::uint64_t sum = 0;
    for (Index group = 0; group < arrays.shape.group_count; ++group) {
      if (get_spec(group).state_page_count > 0) {
        const std::uint64_t key = row_keys_[query_position - arrays.sequences[sequence_index].get_position(0)];
        has_nan |= key == kNanKey;
        sum += key + group;
        continue;
      }
      const Range attended = get_attended_positions(query_position, get_spec(group));
      for (Index position = attended.begin; position < attended.end;) {
        const Slot* const slots = get_page(arrays, group, sequence_index, position).data();
        const Index used_end = get_spec(group).is_recurrent ? 1 : kPageTokens;
        for (Index offset = get_page_offset(group, position); offset < used_end; ++offset, ++position) {
          has_nan |= slots[offset].key == kNanKey;
          if (position < attended.end) sum += slots[offset].key;
        }
      }
    }
    return pack_argmax(has_nan ? NAN : 0, static_cast<Token>(sum % kNanToken));
  }

  EngineLimits limits_;
  std::vector<Page> pages_;
  std::vector<std::uint64_t> row_keys_;  ///< Of the current step.
  std::vector<PackedArgmax> samples_;
};

}  // namespace rankwise::testing
