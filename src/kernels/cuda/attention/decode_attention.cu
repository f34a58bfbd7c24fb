// Attention for sequences with one or a few new tokens, whose time is that of reading the cache. page_cursor.cuh
// divides the pages among the blocks, and blocks that share a unit merge their partial outputs through the split-K
// workspace.

#include "kernels/cuda/attention/flash.cuh"
#include "kernels/cuda/attention/page_cursor.cuh"
#include "kernels/cuda/common/split_k_workspace.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kWarpKeys = kPageTokens / kDecodeWarps;  // Each warp fetches its own part of every page.
constexpr int kMaxDecodeStages = 6;

/// One query's partial softmax for two output columns: {max score, sum of exponentials, output, output}.
using PartialOutput = float4;

/// Merges four partial outputs per lane, across groups of 2^group_log2 lanes.
__device__ PartialOutput merge_partials(const PartialOutput (&parts)[4], int group_log2) {
  PartialOutput merged{max(max(parts[0].x, parts[1].x), max(parts[2].x, parts[3].x)), 0, 0, 0};
#pragma unroll 1
  for (int bit = 0; bit < group_log2; ++bit) merged.x = max(merged.x, __shfl_xor_sync(kAllLanes, merged.x, 1 << bit));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float rescale = exp2_approx(parts[i].x - merged.x);
    merged = {merged.x, merged.y + rescale * parts[i].y, merged.z + rescale * parts[i].z,
              merged.w + rescale * parts[i].w};
  }
#pragma unroll 1
  for (int bit = 0; bit < group_log2; ++bit) {
    const auto add = [&](float value) { return value + __shfl_xor_sync(kAllLanes, value, 1 << bit); };
    merged = {merged.x, add(merged.y), add(merged.z), add(merged.w)};
  }
  return merged;
}

template <class Stored, int kSize, bool kHopper, DecodeMode kMode>
class DecodeAttentionBlock {
  static constexpr bool kMultiRow = kMode == DecodeMode::multi_row;
  static constexpr int kUnitQueries = get_unit_query_count(kMode);
  static constexpr int kHalves = kMultiRow ? 2 : 1;
  /// The keys of one softmax update. The widest heads leave no registers for a whole page of scores.
  static constexpr int kKeys = kMultiRow && kSize < kMaxHeadSize ? kPageTokens : kWarpKeys;
  using Cursor = PageCursor<kMode>;
  using Flash = FlashAttention<Stored, kSize, kKeys, kHalves, false>;
  using T = Flash::T;

  /// A unit's output, and the blocks that share it.
  struct Unit {
    void* output = nullptr;  // Of the sequence's first row and `first_head`, or its result in `AttentionParams::parts`.
    int packet_count = 0;
    int first_block = 0;
    int block_count = 0;
    int first_head = 0;
    int head_count = 0;
    int first_query = 0;  // Nonzero only with `kMultiRow`.
  };

  /// This lane's queries in a unit. A missing query has no row, and position -1.
  struct LaneQueries {
    const T* rows[kHalves];
    int positions[kHalves];
    float slopes[kHalves];
  };

 public:
  /// Shared memory after the ring.
  struct Shared {
    /// For each warp and head: pairs of outputs, then the max score and the sum of exponentials. The padding avoids
    /// bank conflicts.
    float2 exchange[kDecodeWarps][kMultiRow ? 1 : kUnitQueries][kMultiRow ? 1 : kSize / 2 + 4];
    Barrier filled[kDecodeWarps][kMaxDecodeStages];
    PageRange<kMode>::Shared schedule;
  };

  __device__ DecodeAttentionBlock(const DecodeAttentionParams& params, std::byte* memory)
      : params_(params),
        op_(params.op),
        flash_(params.op),
        ring_(get_shared_address(memory)),
        shared_(*reinterpret_cast<Shared*>(memory + params.stage_count * get_stage_bytes())) {}

  __device__ void run() {
    launch_dependent_grid();
    prefetch_parameter(params_);
    if (get_lane_index() < params_.stage_count) {
      shared_.filled[warp_][get_lane_index()].initialize(Barrier::get_fill_arrival_count(kHopper) *
                                                         (kMultiRow ? kDecodeWarps : 1));
    }
    const PageRange<kMode> range(params_, shared_.schedule);
    Cursor cursor = prefetch_cursor_ = range.begin;
    end_ = range.end;
    if (cursor.index >= end_) return wait_for_grid_dependency();
    if constexpr (kMode == DecodeMode::sparse) wait_for_grid_dependency();
    look_up_page();
    // Pages without a new token do not depend on the previous kernel.
    fetch_while([&] {
      return prefetch_cursor_.index < cursor.index + params_.stage_count &&
             (prefetch_cursor_.page + 1) * kPageTokens <= prefetch_cursor_.get_first_position();
    });

    // At most the first and the last unit are shared. Waiting for the other blocks is left until the end.
    Unit shared_units[2];
    for (RingPosition ring; cursor.index < end_;) {
      const Unit unit = make_unit(cursor, range.pages_per_block);
      const LaneQueries queries = start_queries(cursor, unit);
      wait_for_grid_dependency();
      flash_.load_queries(queries.rows);
#pragma unroll 1
      for (int remaining = min(cursor.end_page - cursor.page, end_ - cursor.index); remaining > 0; --remaining) {
        fetch_while([&] { return prefetch_cursor_.index < cursor.index + params_.stage_count; });
        get_barrier(ring.stage).wait(ring.parity);
        attend_page(cursor, ring.stage, queries);
        ring.advance(params_.stage_count);
        cursor.advance(params_, end_);
      }
      if constexpr (kMultiRow) {
        finish_queries(unit);
      } else {
        merge_warps(unit);
      }
      if (unit.block_count > 1) shared_units[1] = std::exchange(shared_units[0], unit);
    }
#pragma unroll 1
    for (; shared_units[0].block_count > 1; shared_units[0] = std::exchange(shared_units[1], {})) {
      merge_blocks(shared_units[0]);
    }
  }

 private:
  /// A stage holds a page's keys, and then its values.
  __device__ int get_stage_bytes() const {
    return flash_.get_key_bytes(kPageTokens) + flash_.get_value_bytes(kPageTokens);
  }
  __device__ SharedAddress get_keys(int stage, int token) const {
    return ring_ + stage * get_stage_bytes() + flash_.get_key_bytes(token);
  }
  __device__ SharedAddress get_values(int stage, int token) const {
    return get_keys(stage, kPageTokens) + flash_.get_value_bytes(token);
  }
  __device__ Barrier& get_barrier(int stage) const { return shared_.filled[kMultiRow ? 0 : warp_][stage]; }
  __device__ int get_pair_count() const { return flash_.get_value_size() / 2; }
  /// Returns the index in the unit of one of this lane's queries.
  __device__ int get_query_index(int half) const {
    return (kMultiRow ? warp_ * 16 + half * 8 : 0) + get_lane_index() / 4;
  }

  /// Returns the token of a unit's query, and its head relative to `unit.first_head`.
  __device__ static std::pair<int, int> locate_query(const Unit& unit, int query) {
    if constexpr (!kMultiRow) return {0, query};
    return {(unit.first_query + query) / unit.head_count, (unit.first_query + query) % unit.head_count};
  }

  /// Loads the page table entry well before it is needed.
  __device__ void look_up_page() {
    prefetch_page_ =
        op_.batch.pages[prefetch_cursor_.rows.page_table_offset + prefetch_cursor_.get_page_index(params_)];
  }

  template <class Condition>
  __device__ void fetch_while(const Condition& condition) {
#pragma unroll 1
    while (prefetch_cursor_.index < end_ && condition()) {
      const int kv_head = prefetch_cursor_.get_kv_head(params_);
      const int token = warp_ * kWarpKeys;
      const Stored* const keys =
          get_page_keys<Stored>(op_.cache, prefetch_page_, kv_head) + token * flash_.get_key_size();
      const Stored* const values =
          get_page_values<Stored>(op_.cache, prefetch_page_, kv_head) + token * flash_.get_value_size();
      // Only the last page can be partial.
      const bool is_needed =
          (kMultiRow || prefetch_cursor_.page * kPageTokens + token < prefetch_cursor_.rows.length) &&
          op_.cache.partition.owns_block(prefetch_page_, kv_head);
      const bool is_reused = kMultiRow && prefetch_cursor_.get_units_per_kv_head(params_) > 1;
      const int stage = fetching_.stage;
      loaded_stages_ = (loaded_stages_ & ~(1U << stage)) | (is_needed ? 1U : 0U) << stage;
      get_barrier(stage).template fill<kHopper>(
          {Transfer{get_keys(stage, token), keys, is_needed ? flash_.get_key_bytes(kWarpKeys) : 0},
           Transfer{get_values(stage, token), values, is_needed ? flash_.get_value_bytes(kWarpKeys) : 0}},
          is_reused ? make_evict_normal_policy() : make_evict_first_policy());
      fetching_.advance(params_.stage_count);
      prefetch_cursor_.advance(params_, end_);
      look_up_page();
    }
  }

  __device__ Unit make_unit(const Cursor& cursor, int pages_per_block) const {
    const Range group = op_.cache.heads.get_query_heads(cursor.get_kv_head(params_));
    const int first_query = cursor.unit % cursor.get_units_per_kv_head(params_) * kUnitQueries;
    const auto head_count = static_cast<int>(group.size());
    const int first_block = (cursor.index - (cursor.page - cursor.first_page)) / pages_per_block;
    const int last_block = (cursor.index + (cursor.end_page - 1 - cursor.page)) / pages_per_block;
    Unit unit{.packet_count = std::clamp(cursor.get_row_count() * head_count - first_query, 0, int{kUnitQueries}) *
                              get_pair_count(),
              .first_block = first_block,
              .block_count = last_block - first_block + 1,
              .first_head = static_cast<int>(group.begin) + (kMultiRow ? 0 : first_query),
              .head_count = head_count,
              .first_query = kMultiRow ? first_query : 0};
    unit.output = op_.output.get_row<T>(cursor.rows.first_row) + unit.first_head * flash_.get_value_size();
    if (op_.has_parts()) unit.output = op_.parts.get_result(0, unit.first_head, cursor.rows.first_row);
    // Keeps the compiler from moving this work after the grid dependency wait.
    pin_register(unit.output);
    pin_register(unit.packet_count);
    pin_register(unit.first_block);
    pin_register(unit.block_count);
    return unit;
  }

  /// Resets the softmax. A query's sink goes to the warp that has the unit's first keys.
  __device__ LaneQueries start_queries(const Cursor& cursor, const Unit& unit) {
    flash_.reset();
    const bool adds_sinks = op_.mask.sinks != nullptr && cursor.page == cursor.first_page && (kMultiRow || warp_ == 0);
    LaneQueries queries{};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      queries.positions[half] = -1;
      if (get_query_index(half) * get_pair_count() < unit.packet_count) {
        const auto [token, head_offset] = locate_query(unit, get_query_index(half));
        const int head = unit.first_head + head_offset;
        queries.rows[half] = op_.queries.get_row<T>(cursor.rows.first_row + token) + head * flash_.get_key_size();
        queries.positions[half] = cursor.get_first_position() + token;
        if (op_.mask.has_bias()) queries.slopes[half] = op_.mask.slopes[head];
        if (adds_sinks) flash_.add_sink(half, op_.mask.sinks, head);
      }
      pin_register(queries.rows[half]);
    }
    return queries;
  }

  /// Afterwards, this warp may refill its part of `stage`.
  __device__ void attend_page(const Cursor& cursor, int stage, const LaneQueries& queries) {
    const int page_start = cursor.get_page_index(params_) * kPageTokens;
    const bool is_loaded = (loaded_stages_ >> stage & 1) != 0;
    if constexpr (kMultiRow) {
#pragma unroll 1
      for (int token = 0; is_loaded && token < kPageTokens; token += kKeys) {
        const auto reads_keys = [&, first = page_start + token](int position) {
          return position >= first && op_.mask.get_first_visible_key(position) < first + kKeys;
        };
        if (__any_sync(kAllLanes, reads_keys(queries.positions[0]) || reads_keys(queries.positions[1]))) {
          attend_keys(stage, token, page_start + token, queries.positions, queries.slopes);
        }
      }
      __syncthreads();
    } else {
      const int token = warp_ * kWarpKeys;
      if (is_loaded && page_start + token < cursor.rows.length) {
        attend_keys(stage, token, page_start + token, {cursor.get_first_position()}, queries.slopes);
      }
      __syncwarp();
    }
  }

  /// Attends to `kKeys` keys from `token` of a stage on, the first of which is at position `first`.
  __device__ void attend_keys(int stage, int token, int first, const int (&positions)[kHalves],
                              const float (&slopes)[kHalves]) {
    flash_.multiply_keys(get_keys(stage, token));
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (op_.mask.has_bias()) flash_.add_alibi_bias(half, slopes[half], first);
      flash_.mask(half, op_.mask.get_first_visible_key(positions[half]) - first, positions[half] - first);
    }
    flash_.update_softmax();
    flash_.prepare_values();
    flash_.multiply_values(get_values(stage, token));
  }

  /// A unit of n blocks takes n slots, and the next shared unit starts at least n - 1 blocks later, so slots never
  /// overlap.
  __device__ uint4* get_partials(const Unit& unit, int split) const {
    return params_.workspace + (2 * unit.first_block + split) * kPacketsPerUnit;
  }

  /// Returns the address of a query's output, or of its result in `AttentionParams::parts`.
  __device__ void* get_result(const Unit& unit, int query) const {
    const auto [token, head] = locate_query(unit, query);
    if (!op_.has_parts())
      return static_cast<T*>(unit.output) + token * op_.output.stride + head * flash_.get_value_size();
    return static_cast<float*>(unit.output) + head * op_.parts.get_head_size() +
           token * (AttentionParts::kHeaderSize + flash_.get_value_size());
  }

  __device__ void write_pair(void* result, int column, const PartialOutput& merged) const {
    if (op_.has_parts()) {
      auto* const part = static_cast<float*>(result);
      if (column == 0) store(part, Floats<2>{{merged.x, merged.y}});
      return store(part + AttentionParts::kHeaderSize + column, Floats<2>{{merged.z, merged.w}});
    }
    const float scale = __fdividef(1, merged.y);
    flash_.store_output(static_cast<T*>(result) + column, {{merged.z * scale, merged.w * scale}});
  }

  __device__ void write(const Unit& unit, unsigned packet, const PartialOutput& merged) const {
    // One row's heads are adjacent, so this needs no division.
    if (!kMultiRow && !op_.has_parts()) return write_pair(unit.output, 2 * packet, merged);
    write_pair(get_result(unit, packet / get_pair_count()), packet % get_pair_count() * 2, merged);
  }

  /// Writes this warp's outputs, or stores its partial outputs if other blocks share the unit.
  __device__ void finish_queries(const Unit& unit) {
    uint4* const partials = get_partials(unit, static_cast<int>(blockIdx.x) - unit.first_block);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float max_score = flash_.get_max_score(half);
      const float exp_sum = flash_.get_exp_sum(half);
      const int first_packet = get_query_index(half) * get_pair_count();
      if (first_packet >= unit.packet_count) continue;
      if (unit.block_count > 1) {
        flash_.for_each_output_pair(half, [&](unsigned column, float a, float b) {
          store_partial(partials + first_packet + column / 2, {max_score, exp_sum, a, b});
        });
      } else {
        void* const result = get_result(unit, get_query_index(half));
        flash_.for_each_output_pair(
            half, [&](int column, float a, float b) { write_pair(result, column, {max_score, exp_sum, a, b}); });
      }
    }
  }

  /// Writes the output, or stores the partial output if other blocks share the unit.
  __device__ void merge_warps(const Unit& unit) {
    constexpr int kTotals = kSize / 2;
    float2* const head_exchange = shared_.exchange[warp_][get_lane_index() / 4];
    const float exp_sum = flash_.get_exp_sum(0);
    __syncthreads();
    flash_.for_each_output_pair(
        0, [&](int column, float a, float b) { head_exchange[static_cast<unsigned>(column) / 2] = {a, b}; });
    if (get_lane_index() % 4 == 0) head_exchange[kTotals] = {flash_.get_max_score(0), exp_sum};
    __syncthreads();
    const unsigned pair_count = get_pair_count();
    uint4* const partials = get_partials(unit, static_cast<int>(blockIdx.x) - unit.first_block);
#pragma unroll 1
    for (unsigned packet = threadIdx.x; packet < unit.packet_count; packet += kDecodeThreads) {
      PartialOutput parts[kDecodeWarps];
#pragma unroll
      for (int warp = 0; warp < kDecodeWarps; ++warp) {
        const float2* const head = shared_.exchange[warp][packet / pair_count];
        parts[warp] = {head[kTotals].x, head[kTotals].y, head[packet % pair_count].x, head[packet % pair_count].y};
      }
      const PartialOutput merged = merge_partials(parts, 0);
      if (unit.block_count == 1) {
        write(unit, packet, merged);
      } else {
        store_partial(partials + packet, merged);
      }
    }
  }

  /// The unit's packets are divided among its blocks, and a lane group merges each.
  __device__ void merge_blocks(const Unit& unit) {
    const int packets_per_block = ceil_div(unit.packet_count, unit.block_count);
    const int first = (static_cast<int>(blockIdx.x) - unit.first_block) * packets_per_block;
    const int end = min(unit.packet_count, first + packets_per_block);
    const int group_log2 = get_lane_group_log2(unit.block_count);
    const int first_split = static_cast<int>(threadIdx.x & ((1 << group_log2) - 1)) * kSplitsPerLane;
#pragma unroll 1
    for (int round = first; round < end; round += kDecodeThreads >> group_log2) {
      const int packet = round + static_cast<int>(threadIdx.x >> group_log2);
      PartialOutput parts[kSplitsPerLane];
      load_partials(get_partials(unit, first_split) + packet, kPacketsPerUnit,
                    packet < end ? unit.block_count - first_split : 0, PartialOutput{kMinScore, 0, 0, 0}, parts);
      const PartialOutput merged = merge_partials(parts, group_log2);
      if (packet < end && first_split == 0) write(unit, packet, merged);
    }
  }

  static constexpr int kPacketsPerUnit = kUnitQueries * kSize / 2;
  static_assert(2 * kPacketsPerUnit <= kSplitKPacketsPerSm);

  const DecodeAttentionParams& params_;
  const AttentionParams& op_;
  Flash flash_;
  SharedAddress ring_;
  Shared& shared_;
  int warp_ = get_warp_index();
  int end_ = 0;
  Cursor prefetch_cursor_;  // The next page to fetch.
  int prefetch_page_ = 0;
  RingPosition fetching_;
  unsigned loaded_stages_ = 0;  // A bit for each stage that holds keys of this warp.
};

template <class Stored, int kSize, bool kHopper, DecodeMode kMode>
__global__ void __launch_bounds__(kDecodeThreads)
    decode_attention_kernel(const __grid_constant__ DecodeAttentionParams params) {
  std::byte* const shared = get_dynamic_shared_memory();
  if constexpr (!kHopper || kCompilingForHopper) {
    DecodeAttentionBlock<Stored, kSize, kHopper, kMode>(params, shared).run();
  }
}

template <DecodeMode kMode>
void launch_decode_blocks(CudaStream& stream, const AttentionParams& op, Range sequences) {
  const DeviceProperties& device = stream.get_properties();
  const Heads& heads = op.cache.heads;
  dispatch_head_size(op, [&]<class Stored, class Size>(Stored, Size) {
    if constexpr (kMode != DecodeMode::sparse || !kIsKvCode<Stored>) {
      const int extra_bytes = sizeof(typename DecodeAttentionBlock<Stored, Size::value, false, kMode>::Shared);
      const int stage_bytes = kPageTokens * (heads.key_size + heads.value_size) * int{sizeof(Stored)};
      const int capacity =
          device.has_pdl ? std::min(device.shared_per_block, device.shared_per_pair + kDecodeAttentionExtraSharedBytes)
                         : device.shared_per_block;
      const int stage_count = std::clamp((capacity - extra_bytes) / stage_bytes, 1, int{kMaxDecodeStages});
      DecodeAttentionParams params{op, stream.get_split_k_workspace(),
                                   ceil_div(heads.get_max_group_size(), get_unit_query_count(kMode)), stage_count};
      const auto kernel = device.hopper ? decode_attention_kernel<Stored, Size::value, true, kMode>
                                        : decode_attention_kernel<Stored, Size::value, false, kMode>;
      for (Index first = sequences.begin; first < sequences.end; first += kMaxDecodeSequences) {
        params.op.batch.sequences = op.batch.sequences + first;
        params.op.batch.sequence_count = static_cast<int>(std::min(Index{kMaxDecodeSequences}, sequences.end - first));
        launch(stream, kernel,
               {dim3(get_max_split_count(device)), kDecodeThreads, stage_count * stage_bytes + extra_bytes}, params);
      }
    }
  });
}

}  // namespace

void launch_decode_attention(CudaStream& stream, const AttentionParams& op) {
  const Range sequences{0, op.batch.decode_count};
  if (op.is_sparse()) return launch_decode_blocks<DecodeMode::sparse>(stream, op, sequences);
  launch_decode_blocks<DecodeMode::one_row>(stream, op, sequences);
}

void launch_multi_row_attention(CudaStream& stream, const AttentionParams& op) {
  launch_decode_blocks<DecodeMode::multi_row>(stream, op, {op.batch.decode_count, op.batch.sequence_count});
}

}  // namespace rankwise::cuda
