// Attention for sequences with several new tokens. A block takes 128 queries, the query heads of one KV head for
// consecutive tokens, and streams that head's pages. On Hopper its two warpgroups alternate at the tensor cores (ping-
// pong), so that one's softmax overlaps the other's WGMMAs.

#include "kernels/cuda/attention/flash.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kPrefillWarps = 8;
constexpr int kPrefillThreads = kPrefillWarps * kWarpSize;
static_assert(kPrefillQueries == 16 * kPrefillWarps);
constexpr int kMaxSlots = 6;

struct PrefillAttentionParams {
  AttentionParams op;
  int group_size;  // The maximum local query head count of a KV head.
  int slot_count;  // The ring size. It holds a block of keys, then its values, then the next keys.
  int slot_bytes;
};

struct PrefillBarriers {
  Barrier filled[kMaxSlots];
  unsigned release_counts[kMaxSlots];
};

/// Returns the index of a sequence's first query tile. Indices increase with the sequence, so a tile finds its sequence
/// by binary search.
constexpr int get_first_query_tile(int rows_before, int sequences_before, int group_size) {
  return rows_before * group_size / kPrefillQueries + sequences_before;
}

template <class Stored, int kSize, bool kHopper>
class PrefillAttentionBlock {
 public:
  static constexpr int kPages = kHopper ? 2 : 1;
  static constexpr int kKeys = kPages * kPageTokens;
  using Flash = FlashAttention<Stored, kSize, kKeys, 2, kHopper>;
  using T = Flash::T;

  __device__ PrefillAttentionBlock(const PrefillAttentionParams& params, std::byte* shared)
      : params_(params),
        op_(params.op),
        flash_(params.op),
        ring_(get_shared_address(shared)),
        barriers_(*reinterpret_cast<PrefillBarriers*>(shared + params.slot_count * params.slot_bytes)) {}

  __device__ void run() {
    launch_dependent_grid();
    find_queries();
    key_block_count_ = make_warp_uniform(key_block_count_);
    if (threadIdx.x < params_.slot_count) {
      barriers_.filled[threadIdx.x].initialize(Barrier::get_fill_arrival_count(kHopper));
      barriers_.release_counts[threadIdx.x] = 0;
    }
    __syncthreads();
    wait_for_grid_dependency();
    if (key_block_count_ == 0) return;
    if (warp_ < params_.slot_count) fill_slot(warp_, warp_);
    flash_.load_queries({get_query_address(op_.queries, 0, flash_.get_key_size()),
                         get_query_address(op_.queries, 1, flash_.get_key_size())});
    flash_.reset();
    if (op_.mask.sinks != nullptr) {
      flash_.add_sink(0, op_.mask.sinks, get_head(0));
      flash_.add_sink(1, op_.mask.sinks, get_head(1));
    }

    if (warp_ >= kPrefillWarps / 2) release_tensor_cores();
    acquire_tensor_cores();
    flash_.multiply_keys(wait_for_slot());
    release_tensor_cores();
    flash_.template wait_for_scores<0>();
    release_slot();
    update_softmax(0);
    flash_.prepare_values();
    for (int block = 1; block < key_block_count_; ++block) {
      const SharedAddress values = wait_for_slot();
      const SharedAddress keys = wait_for_slot();
      acquire_tensor_cores();
      flash_.multiply_keys(keys);
      flash_.multiply_values(values);
      release_tensor_cores();
      flash_.template wait_for_scores<1>();
      update_softmax(block);
      flash_.wait_for_outputs();
      release_slot();
      release_slot();
      flash_.prepare_values();
    }
    flash_.multiply_values(wait_for_slot());
    flash_.wait_for_outputs();
    if (warp_ < kPrefillWarps / 2) acquire_tensor_cores();  // Consumes the last arrival.
    write_outputs();
  }

 private:
  __device__ void find_queries() {
    // The last tiles see the most keys, so they start first.
    const int tile = static_cast<int>(gridDim.x - 1 - blockIdx.x) / op_.cache.heads.kv_count;
    kv_head_ = static_cast<int>(blockIdx.x) % op_.cache.heads.kv_count;
    const Batch& batch = op_.batch;
    const auto get_first_tile = [&](int sequence) {
      return get_first_query_tile(batch.sequences[sequence].first_row - batch.decode_count,
                                  sequence - batch.decode_count, params_.group_size);
    };
    int sequence = batch.decode_count;
    for (int end = batch.sequence_count; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      if (get_first_tile(middle) <= tile) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    rows_ = batch.sequences[sequence];
    const Range heads = op_.cache.heads.get_query_heads(kv_head_);
    first_head_ = static_cast<int>(heads.begin);
    head_count_ = static_cast<int>(heads.size());
    first_query_ = (tile - get_first_tile(sequence)) * kPrefillQueries;
    if (first_query_ >= rows_.row_count * head_count_) return;

    first_position_ = get_position(first_query_);
    last_position_ = get_position(first_query_ + kPrefillQueries - 1);
    first_key_ = op_.mask.get_first_visible_key(first_position_) / kPageTokens * kPageTokens;
    key_block_count_ = (last_position_ - first_key_) / kKeys + 1;
  }

  /// Queries past the sequence's end count as its last.
  __device__ int get_position(int query) const {
    return min(rows_.length - rows_.row_count + query / head_count_, rows_.length - 1);
  }
  __device__ int get_query_index(int half) const { return first_query_ + warp_ * 16 + half * 8 + get_lane_index() / 4; }
  __device__ int get_head(int half) const { return first_head_ + get_query_index(half) % head_count_; }

  /// Returns the address of one of this lane's two queries in `matrix`, or null past the sequence's end.
  __device__ T* get_query_address(const Matrix& matrix, int half, int size) const {
    const int token = get_query_index(half) / head_count_;
    if (token >= rows_.row_count) return nullptr;
    return matrix.get_row<T>(rows_.first_row + token) + get_head(half) * size;
  }

  /// A warp starts to fill a slot with item `item`: the keys of block item / 2 if it is even, and else their values.
  __device__ void fill_slot(int item, int slot) {
    if (item >= 2 * key_block_count_) return;
    const bool is_values = item % 2 == 1;
    const int bytes = is_values ? flash_.get_value_bytes(kPageTokens) : flash_.get_key_bytes(kPageTokens);
    Transfer transfers[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i) {
      // A page past the last one is masked, so any page with finite values serves.
      const int index = min(first_key_ / kPageTokens + item / 2 * kPages + i, last_position_ / kPageTokens);
      const int page = op_.batch.pages[rows_.page_table_offset + index];
      transfers[i] = {ring_ + slot * params_.slot_bytes + i * bytes,
                      is_values ? get_page_values<Stored>(op_.cache, page, kv_head_)
                                : get_page_keys<Stored>(op_.cache, page, kv_head_),
                      bytes};
    }
    barriers_.filled[slot].fill<kHopper>(transfers, make_evict_normal_policy());
  }

  __device__ SharedAddress wait_for_slot() {
    const int slot = reading_.stage;
    barriers_.filled[slot].wait(reading_.parity);
    reading_.advance(params_.slot_count);
    return ring_ + slot * params_.slot_bytes;
  }

  /// The last warp to be done with a slot refills it, so none ever waits for another.
  __device__ void release_slot() {
    const int slot = releasing_.stage;
    releasing_.advance(params_.slot_count);
    __syncwarp();
    const unsigned before = get_lane_index() == 0 ? atomicAdd(&barriers_.release_counts[slot], 1) : 0;
    if (make_warp_uniform(before) % kPrefillWarps == kPrefillWarps - 1)
      fill_slot(released_count_ + params_.slot_count, slot);
    ++released_count_;
    __syncwarp();
  }

  __device__ void acquire_tensor_cores() const {
    if constexpr (kHopper) sync_named_barrier(2 + warp_ / 4, kPrefillThreads);
  }

  __device__ void release_tensor_cores() const {
    if constexpr (kHopper) arrive_named_barrier(3 - warp_ / 4, kPrefillThreads);
  }

  __device__ void update_softmax(int block) {
    const int first = first_key_ + block * kKeys;
    if (!kHopper && op_.mask.has_bias()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        flash_.add_alibi_bias(half, op_.mask.slopes[get_head(half)], first);
      }
    }
    if (first + kKeys - 1 > first_position_ || first < op_.mask.get_first_visible_key(last_position_)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int position = get_position(get_query_index(half));
        flash_.mask(half, op_.mask.get_first_visible_key(position) - first, position - first);
      }
    }
    flash_.update_softmax();
  }

  __device__ void write_outputs() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = __fdividef(1, flash_.get_exp_sum(half));
      T* const output = get_query_address(op_.output, half, flash_.get_value_size());
      if (output == nullptr) continue;
      flash_.for_each_output_pair(
          half, [&](int column, float a, float b) { flash_.store_output(output + column, {{a * scale, b * scale}}); });
    }
  }

  const PrefillAttentionParams& params_;
  const AttentionParams& op_;
  Flash flash_;
  SharedAddress ring_;
  PrefillBarriers& barriers_;
  int warp_ = get_warp_index();
  SequenceRows rows_;
  int kv_head_ = 0;
  int first_head_ = 0;
  int head_count_ = 0;
  int first_query_ = 0;     // Queries are numbered token by token, and within a token, head by head.
  int first_position_ = 0;  // The positions of the block's first and last query.
  int last_position_ = 0;
  int first_key_ = 0;
  int key_block_count_ = 0;
  RingPosition reading_;
  RingPosition releasing_;
  int released_count_ = 0;
};

template <class Stored, int kSize, bool kHopper>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill_attention_kernel(const __grid_constant__ PrefillAttentionParams params) {
  std::byte* const shared = get_dynamic_shared_memory();
  if constexpr (!kHopper || kCompilingForHopper) PrefillAttentionBlock<Stored, kSize, kHopper>(params, shared).run();
}

template <class Stored, int kSize, bool kHopper>
void launch_prefill_blocks(CudaStream& stream, const AttentionParams& op) {
  const Heads& heads = op.cache.heads;
  const int slot_bytes = PrefillAttentionBlock<Stored, kSize, kHopper>::kKeys *
                         std::max(heads.key_size, heads.value_size) * int{sizeof(Stored)};
  const int slot_count =
      std::min<int>(int{kMaxSlots}, (stream.get_properties().shared_per_block - sizeof(PrefillBarriers)) / slot_bytes);
  const int group_size = heads.get_max_group_size();
  const int tile_count =
      get_first_query_tile(static_cast<int>(op.get_chunk_rows().size()), op.get_chunk_count(), group_size);
  const Grid grid{dim3(tile_count * heads.kv_count), kPrefillThreads,
                  slot_count * slot_bytes + int{sizeof(PrefillBarriers)}};
  launch(stream, prefill_attention_kernel<Stored, kSize, kHopper>, grid, {op, group_size, slot_count, slot_bytes});
}

}  // namespace

void launch_prefill_attention(CudaStream& stream, const AttentionParams& op) {
  dispatch_head_size(op, [&]<class Stored, class Size>(Stored, Size) {
    if constexpr (Size::value != kMaxHeadSize && !kIsKvCode<Stored>) {
      // Hopper's kernel has no registers to spare for ALiBi.
      if (stream.get_properties().hopper && !op.mask.has_bias()) {
        return launch_prefill_blocks<Stored, Size::value, true>(stream, op);
      }
    }
    launch_prefill_blocks<Stored, Size::value, false>(stream, op);
  });
}

}  // namespace rankwise::cuda
