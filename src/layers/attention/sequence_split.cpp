#include "layers/attention/sequence_split.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace rankwise {
namespace {

constexpr Index kMergePaddingBytes = 64;

/// Returns the columns of `heads` in `matrix`, whose first head is `first_head`.
Matrix slice_heads(const Matrix& matrix, Range heads, Index first_head, Index head_size) {
  return matrix.slice_columns({(heads.begin - first_head) * head_size, (heads.end - first_head) * head_size});
}

/// Returns the results of `heads` in one part, which are contiguous.
Matrix get_part_memory(const AttentionParts& parts, Index part_index, Range heads) {
  const Index size = heads.size() * parts.get_head_size();
  return {parts.get_result(part_index, heads.begin, 0), DType::f32, 1, size, size};
}

}  // namespace

Index SequenceSplit::Segment::count_parts() const {
  return std::ranges::fold_left(members | std::views::transform(&Member::part_count), Index{0}, std::plus{});
}

SequenceSplit::SequenceSplit(const BuildContext& context, const HeadLayout& layout)
    : rank_(&context.rank),
      heads_(layout.get_local_heads(rank_->shard)),
      local_heads_(layout.get_query_range(rank_->shard)) {
  const Range kv_heads = layout.get_kv_range(rank_->shard);
  gathered_heads_ = {kv_heads.begin * heads_.group_size, kv_heads.end * heads_.group_size};
  heads_.query_count = static_cast<int>(gathered_heads_.size());
  heads_.group_offset = 0;

  for (Index kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
    const Range group = Range{0, heads_.group_size}.shift_by(kv_head * heads_.group_size);
    Segment segment;
    Shard peer = rank_->shard;
    for (peer.rank = 0; peer.rank < peer.size; ++peer.rank) {
      const Range heads = layout.get_query_range(peer).intersect(group);
      if (heads.empty()) continue;
      const Range classes = layout.split_pages(peer).get_classes(kv_head - layout.get_kv_range(peer).begin);
      segment.members.push_back({peer.rank, heads, rank_->backend->is_exact() ? classes.size() : 1});
      if (peer.rank == rank_->shard.rank) segment.self = segment.members.back();
    }
    max_part_count_ = std::max(max_part_count_, segment.self.part_count);
    if (segment.members.size() == 1 && !segments_.empty() && segments_.back().members.size() == 1) {
      segments_.back().self.heads.end = segments_.back().members.front().heads.end = group.end;
    } else {
      segments_.push_back(std::move(segment));
    }
  }

  const auto reserve_results = [&](std::string_view name, Index result_count) {
    return context.workspace.reserve_buffer(name, [=, value_size = heads_.value_size](const WorkspaceLimits& limits) {
      const AttentionParts parts{nullptr, 1, result_count, limits.row_count, value_size};
      return parts.get_size() * Index{sizeof(float)} + kMergePaddingBytes;
    });
  };
  Index received_count = 0;
  for (const Segment& segment : segments_) received_count += segment.count_parts() * segment.self.heads.size();
  gathered_queries_ = context.workspace.reserve_matrix("sequence_split.queries", heads_.get_query_columns().size());
  computed_parts_ = reserve_results("sequence_split.computed_parts", max_part_count_ * heads_.query_count);
  received_parts_ = reserve_results("sequence_split.received_parts", received_count);
}

void SequenceSplit::run(PagedAttentionOp op, const ForwardContext& context) const {
  const Matrix local_queries = std::exchange(op.queries, context.get_matrix(gathered_queries_));
  const Matrix output = std::exchange(op.output, {});
  const float* const sinks = std::exchange(op.mask.sinks, nullptr);  // Only the merge adds them, so they count once.
  const AttentionParts computed{context.workspace.get_array<float>(computed_parts_), max_part_count_,
                                heads_.query_count, local_queries.row_count, heads_.value_size};
  op.cache.heads = heads_;
  op.parts = computed;

  gather_queries(local_queries, op.queries);
  rank_->backend->run(op);
  const std::vector received = exchange_parts(computed, context.workspace.get_array<float>(received_parts_));
  for (const auto& [segment, parts] : std::views::zip(segments_, received)) {
    rank_->backend->run(MergeAttentionOp{
        parts, op.batch, slice_heads(output, segment.self.heads, local_heads_.begin, heads_.value_size),
        sinks == nullptr ? nullptr : sinks + (segment.self.heads.begin - local_heads_.begin)});
  }
}

void SequenceSplit::gather_queries(const Matrix& local_queries, const Matrix& gathered_queries) const {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const auto& [members, self] : segments_) {
    for (const Member& member : members) {
      sends.push_back({member.rank, slice_heads(local_queries, self.heads, local_heads_.begin, heads_.key_size)});
      receives.push_back(
          {member.rank, slice_heads(gathered_queries, member.heads, gathered_heads_.begin, heads_.key_size)});
    }
  }
  rank_->communicator->exchange(sends, receives);
}

std::vector<AttentionParts> SequenceSplit::exchange_parts(const AttentionParts& computed, float* memory) const {
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::vector<AttentionParts> received;
  for (const Segment& segment : segments_) {
    const Index head_count = segment.self.heads.size();
    const AttentionParts parts{memory, segment.count_parts(), head_count, computed.row_count, computed.value_size};
    for (Index next_part = 0; const Member& member : segment.members) {
      const Range heads = member.heads.shift_by(-gathered_heads_.begin);
      for (Index i = 0; i < segment.self.part_count; ++i) {
        sends.push_back({member.rank, get_part_memory(computed, i, heads)});
      }
      for (Index i = 0; i < member.part_count; ++i) {
        receives.push_back({member.rank, get_part_memory(parts, next_part++, {0, head_count})});
      }
    }
    received.push_back(parts);
    memory += parts.get_size();
  }
  rank_->communicator->exchange(sends, receives);
  return received;
}

}  // namespace rankwise
