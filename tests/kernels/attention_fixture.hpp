#pragma once

// Runs any variant of softmax attention on random sequences, step by step, and compares it with float64.

#include <map>
#include <optional>
#include <tuple>

#include "kernels/fixtures.hpp"

namespace rankwise::testing {

/// A range of a sequence's positions. An empty range is a padding row.
struct StepPart {
  int sequence = 0;
  Range positions;
};

/// Parts of one row come first.
using StepParts = std::vector<StepPart>;

/// A step's `Batch`, with the tables that `get_page_table(part)` returns.
class BatchFixture {
 public:
  BatchFixture(Backend& backend, const StepParts& parts,
               const std::function<std::vector<std::int32_t>(const StepPart&)>& get_page_table);

  Batch get_view() const;
  /// Returns the sequence and position of `row`. The position of a padding row is -1.
  std::pair<int, Index> operator[](Index row) const { return rows_[row]; }
  Index get_row_count() const { return std::ssize(rows_); }
  /// Returns each row's entry from its sequence's table, or zeros for padding.
  HostMatrix gather(const std::vector<HostMatrix>& sequences) const;

 private:
  std::vector<std::pair<int, Index>> rows_;
  std::vector<SequenceRows> sequences_;
  std::optional<GuardedArray<SequenceRows>> device_sequences_;
  std::optional<GuardedArray<std::int32_t>> pages_;
};

/// The query heads of a layer that one rank owns.
struct HeadShard {
  int group_size = 1;
  int key_size = 0;
  int value_size = 0;
  std::vector<int> queries;

  std::vector<int> get_kv_heads() const;
  /// Returns an index into `get_kv_heads()`.
  int get_kv_head(int local_query) const;
  Heads get_heads() const;
};

/// Returns random values that depend only on `seed` and the head's id, not on the other `heads`.
HostMatrix make_random_heads(Index seed, const std::vector<int>& heads, Index rows, Index size, DType type,
                             double deviation = 1);

struct AttentionVariant {
  HeadShard shard;
  int window = 0;
  bool alibi = false;
  int budget = 0;
  int latent_dim = 0;  ///< Zero without latents. The remaining fields describe the up-projection.
  bool has_up_projection = false;
  int truncate_from_position = 0;
  int rotary_size = 0;
  bool biased = false;
  bool normed = false;
  bool has_sinks = false;
  KvFormat format;

  std::string describe() const;
};

class AttentionFixture {
 public:
  AttentionFixture(Backend& backend, const AttentionVariant& variant, const std::vector<int>& lengths);

  /// Caches the positions of `parts` without running attention.
  void fill_cache(const StepParts& parts);
  /// Runs attention, with NaN in every page that no row selected.
  HostMatrix run_step(const StepParts& parts);
  /// Runs a step, and compares its page scores, selected pages and output with float64.
  void check(const StepParts& parts);

 private:
  struct Step;
  struct ProjectedToken {
    std::vector<double> values;  ///< The key and then the value.
    double error = 0;
  };

  Index get_rope_table_offset(int sequence) const { return sequence % 2 * Index{variant_.rotary_size}; }
  bool has_full_latents(Index position) const {
    return variant_.truncate_from_position == 0 || position < variant_.truncate_from_position;
  }
  std::vector<std::int32_t> get_page_table(const StepPart& part) const;
  void make_up_projection();
  PagedAttentionOp describe(const Step& step) const;
  void prepare(Step& step);
  HostMatrix attend_to_selected(const Step& step, const StepParts& parts) const;

  ProjectedToken project_token(int sequence, Index position, int kv_head, bool is_full) const;
  AttendedKey get_key(int sequence, Index position, int kv_head, bool is_full);
  double get_bias(int head, Index position) const;
  Range get_visible_keys(Index position) const;
  Bounded get_page_score(int sequence, Index position, int kv_head, Index page);
  void check_selection(const Step& step, Index row, int kv_head);

  Backend& backend_;
  AttentionVariant variant_;
  Heads heads_;
  Random random_{1};
  std::vector<HostMatrix> queries_;  ///< For each sequence, as are the next three.
  std::vector<HostMatrix> latents_;
  std::vector<HostMatrix> tokens_;  ///< Latents, or [K|V], as the cache holds them.
  std::vector<std::vector<std::int32_t>> pages_;
  std::int32_t poisoned_page_ = 0;
  Index max_page_count_ = 0;
  std::optional<GuardedCache> cache_;
  std::optional<GuardedArray<std::byte>> bounds_;
  std::vector<float> slopes_;
  std::vector<float> sinks_;
  HostMatrix key_weight_, value_weight_, key_bias_, value_bias_, key_norm_, frequencies_;
  std::vector<std::unique_ptr<Weight>> weights_;
  std::vector<GuardedArray<float>> vectors_;
  KvUpProjection up_projection_;
  std::map<std::tuple<int, Index, int, bool>, ProjectedToken> projected_tokens_;
};

}  // namespace rankwise::testing
