#pragma once

#include <vector>

#include "layers/attention/attention_spec.hpp"
#include "layers/sublayer.hpp"

namespace rankwise {

/// Attention for ranks that divide the pages of the KV heads that they share. A rank gathers all queries of its KV
/// heads, attends over its own pages, returns each head's partial result to the head's rank, and merges those of its
/// own heads.
class SequenceSplit {
 public:
  SequenceSplit(const BuildContext& context, const HeadLayout& layout);

  /// Returns the query heads that this rank attends for, which are the whole groups of its KV heads.
  Range get_gathered_heads() const { return gathered_heads_; }

  /// Runs `op`, whose queries, sinks and output are those of this rank's own heads. All ranks call it together.
  void run(PagedAttentionOp op, const ForwardContext& context) const;

 private:
  /// A rank's role in a segment.
  struct Member {
    int rank = 0;
    Range heads;           ///< The query heads that it owns, as indices in the model.
    Index part_count = 0;  ///< The number of partial results that it computes for each of the segment's heads.
  };
  /// One KV head that several ranks share, or adjacent KV heads of this rank alone.
  struct Segment {
    std::vector<Member> members;  ///< In rank order, which is also the order of their page classes.
    Member self;

    Index count_parts() const;
  };

  void gather_queries(const Matrix& local_queries, const Matrix& gathered_queries) const;
  /// Returns the parts that each segment has received.
  std::vector<AttentionParts> exchange_parts(const AttentionParts& computed, float* memory) const;

  const Rank* rank_;
  Heads heads_;  ///< Describes `gathered_heads_`.
  Range gathered_heads_;
  Range local_heads_;
  Index max_part_count_ = 0;
  std::vector<Segment> segments_;
  ScratchMatrix gathered_queries_;
  BufferId computed_parts_{};
  BufferId received_parts_{};
};

}  // namespace rankwise
