// Linear attention. The state is updated one token at a time, whatever the chunk size, so results are always exact. To
// fill the GPU in prefill, the rows are divided into segments at multiples of `kSegmentRows`. One kernel computes the
// state at the start of each segment, and a second runs all segments in parallel.

#include "core/error.hpp"
#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kSegmentRows = 256;
constexpr int kMaxLinearHeadSize = 256;
constexpr int kQuad = 4;            // The state columns per thread.
constexpr int kLanesPerQuad = 8;    // The lanes that divide the rows of those columns.
constexpr int kQueriesPerPass = 8;  // The queries that one pass over the state serves.
constexpr int kLoadsInFlight = 8;   // Per thread.
constexpr int kMaxLinearThreads = round_up(kMaxLinearHeadSize + 1, 16) / kQuad * kLanesPerQuad;
constexpr int kCarryThreads = 128;

using Quad = Floats<kQuad>;

struct LinearAttentionParams {
  LinearAttentionOp op;
  /// For each boundary, the state at the start of the segment that ends there. A sequence's last segment uses its page.
  float* segment_states;
};

/// One KV head's operands.
template <class T>
struct LinearAttentionHead {
  const LinearAttentionParams& params;
  int kv_head;

  __device__ const Heads& get_heads() const { return params.op.cache.heads; }
  __device__ float* get_state(float* states, Index index) const {
    return states + (index * get_heads().kv_count + kv_head) * get_heads().key_size * get_heads().get_state_width();
  }
  __device__ float* get_sequence_state(const SequenceRows& sequence) const {
    return get_state(static_cast<float*>(params.op.cache.data), params.op.batch.pages[sequence.page_table_offset]);
  }
  __device__ float* get_segment_state(int boundary) const {
    return get_state(params.segment_states, boundary / kSegmentRows - 1);
  }

  /// Returns φ of element `i` of a head. `head` indexes the Q heads and then the K heads.
  __device__ float get_feature(int row, int head, int i) const {
    const auto x = static_cast<float>(params.op.qkv.template get_row<T>(row)[head * get_heads().key_size + i]);
    return x > 0 ? x + 1 : expf(x);
  }
  __device__ float get_key(int row, int i) const { return get_feature(row, get_heads().query_count + kv_head, i); }

  /// Returns four columns of the row [V, 1, 0, ...].
  __device__ Quad load_values(int row, int column) const {
    const int size = get_heads().value_size;
    const T* const value =
        params.op.qkv.template get_row<T>(row) + get_heads().get_value_columns().begin + kv_head * size;
    Quad quad;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      quad.values[i] = column + i < size ? static_cast<float>(value[column + i]) : column + i == size ? 1 : 0;
    }
    return quad;
  }
};

__device__ void add_product(Quad& sums, float factor, const Quad& quad) {
#pragma unroll
  for (int i = 0; i < kQuad; ++i) sums.values[i] = fmaf(factor, quad.values[i], sums.values[i]);
}

/// Returns the first row of the segment that ends at `end`.
__device__ int get_segment_start(const SequenceRows& sequence, int end) {
  return max(sequence.first_row, (end - 1) / kSegmentRows * kSegmentRows);
}

/// The grid is [sequences of several rows, KV heads, groups of quads].
template <class T>
__global__ void __launch_bounds__(kCarryThreads)
    segment_states_kernel(const __grid_constant__ LinearAttentionParams params) {
  chain_grid_dependency();
  const LinearAttentionHead<T> head{params, static_cast<int>(blockIdx.y)};
  const SequenceRows sequence = params.op.batch.sequences[params.op.batch.decode_count + blockIdx.x];
  const int last_segment = get_segment_start(sequence, sequence.first_row + sequence.row_count);
  const auto width = static_cast<int>(head.get_heads().get_state_width());
  const int offset = static_cast<int>(blockIdx.z * kCarryThreads + threadIdx.x) * kQuad;
  if (last_segment == sequence.first_row || offset >= head.get_heads().key_size * width) return;
  Quad sums = sequence.length > sequence.row_count ? load<kQuad>(head.get_sequence_state(sequence) + offset) : Quad{};
  for (int row = sequence.first_row; row < last_segment;) {
    const int boundary = round_up(row + 1, kSegmentRows);
    store(head.get_segment_state(boundary) + offset, sums);
#pragma unroll 8
    for (; row < boundary; ++row) {
      add_product(sums, head.get_key(row, offset / width), head.load_values(row, offset % width));
    }
  }
  store(head.get_sequence_state(sequence) + offset, sums);
}

/// Computes a segment's queries, which are numbered token by token, and within a token, head by head.
template <class T>
class LinearAttentionBlock {
 public:
  struct Shared {
    float keys[kQueriesPerPass][kMaxLinearHeadSize];
    float queries[kQueriesPerPass][kMaxLinearHeadSize];
    Quad values[kQueriesPerPass][kMaxLinearThreads / kLanesPerQuad];
    float denominators[kQueriesPerPass];
  };

  __device__ LinearAttentionBlock(const LinearAttentionHead<T>& head, float* state, int first_row, Shared& shared)
      : head_(head), heads_(head.get_heads()), state_(state), first_row_(first_row), shared_(shared) {
    const Range group = heads_.get_query_heads(head.kv_head);
    first_head_ = static_cast<int>(group.begin);
    group_size_ = static_cast<int>(group.size());
  }

  __device__ void run(int rows, bool from_zeros) {
    for (int first = 0; first < rows * group_size_; first += kQueriesPerPass) {
      const int count = min(kQueriesPerPass, rows * group_size_ - first);
      load_operands(first, count);
      Quad sums[kQueriesPerPass] = {};
      update_state(first, count, from_zeros && first == 0, sums);
      write(first, count, sums);
    }
  }

 private:
  __device__ int get_row(int query) const { return first_row_ + query / group_size_; }
  __device__ int get_head(int query) const { return first_head_ + query % group_size_; }
  __device__ bool starts_token(int query) const { return query % group_size_ == 0; }
  __device__ static int get_column() { return static_cast<int>(threadIdx.x) / kLanesPerQuad * kQuad; }
  /// Each lane of a group loads and stores its quad for one of a pass's queries.
  __device__ static int get_lane_slot() {
    static_assert(kLanesPerQuad == kQueriesPerPass);
    return get_lane_index() % kLanesPerQuad;
  }
  __device__ Quad& get_values(int slot) const { return shared_.values[slot][get_column() / kQuad]; }

  __device__ void load_operands(int first, int count) const {
    for (auto i = static_cast<int>(threadIdx.x); i < count * heads_.key_size; i += static_cast<int>(blockDim.x)) {
      const int slot = i / heads_.key_size;
      const int key = i % heads_.key_size;
      shared_.queries[slot][key] = head_.get_feature(get_row(first + slot), get_head(first + slot), key);
      if (starts_token(first + slot)) shared_.keys[slot][key] = head_.get_key(get_row(first + slot), key);
    }
    if (get_lane_slot() < count) {
      get_values(get_lane_slot()) = head_.load_values(get_row(first + get_lane_slot()), get_column());
    }
    __syncthreads();
  }

  /// Reads and writes the state once. A token is added to it just before its first query.
  __device__ void update_state(int first, int count, bool from_zeros, Quad (&sums)[kQueriesPerPass]) const {
    unsigned token_starts = 0;
    for (int slot = 0; slot < count; ++slot) token_starts |= starts_token(first + slot) ? 1U << slot : 0;
    const auto locate = [&](int key) {
      return state_ + key * static_cast<int>(heads_.get_state_width()) + get_column();
    };
    for (int start = get_lane_index() % kLanesPerQuad; start < heads_.key_size;
         start += kLoadsInFlight * kLanesPerQuad) {
      Quad cells[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (!from_zeros && start + i * kLanesPerQuad < heads_.key_size) {
          cells[i] = load<kQuad>(locate(start + i * kLanesPerQuad));
        }
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int key = start + i * kLanesPerQuad;
        if (key >= heads_.key_size) break;
#pragma unroll
        for (int slot = 0; slot < kQueriesPerPass; ++slot) {
          if ((token_starts >> slot & 1) != 0) add_product(cells[i], shared_.keys[slot][key], get_values(slot));
          if (slot < count) add_product(sums[slot], shared_.queries[slot][key], cells[i]);
        }
        if (token_starts != 0) store(locate(key), cells[i]);
      }
    }
  }

  __device__ void write(int first, int count, const Quad (&sums)[kQueriesPerPass]) const {
    const int lane_slot = get_lane_slot();
    Quad total = {};
#pragma unroll
    for (int slot = 0; slot < kQueriesPerPass; ++slot) {
      if (slot >= count) break;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const float sum = reduce_lanes<kLanesPerQuad>(sums[slot].values[i], Sum{});
        if (slot != lane_slot) continue;
        total.values[i] = sum;
        if (get_column() + i == heads_.value_size) shared_.denominators[slot] = sum;
      }
    }
    __syncthreads();
    if (lane_slot >= count) return;
    const float exp_sum = shared_.denominators[lane_slot] + kLinearAttentionEpsilon;
    T* const output = head_.params.op.output.template get_row<T>(get_row(first + lane_slot)) +
                      get_head(first + lane_slot) * heads_.value_size;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (get_column() + i < heads_.value_size) output[get_column() + i] = static_cast<T>(total.values[i] / exp_sum);
    }
  }

  const LinearAttentionHead<T>& head_;
  const Heads& heads_;
  float* state_;
  int first_row_;
  Shared& shared_;
  int first_head_ = 0;
  int group_size_ = 0;
};

/// The grid is [each sequence's last segment and then the boundaries, KV heads].
template <class T>
__global__ void __launch_bounds__(kMaxLinearThreads)
    linear_attention_kernel(const __grid_constant__ LinearAttentionParams params) {
  __shared__ typename LinearAttentionBlock<T>::Shared shared;
  chain_grid_dependency();
  const Batch& batch = params.op.batch;
  const int boundary = (static_cast<int>(blockIdx.x) - batch.sequence_count + 1) * kSegmentRows;
  const bool is_last = boundary <= 0;
  const SequenceRows sequence = is_last ? batch.sequences[blockIdx.x] : batch.get_sequence(boundary);
  const int end = is_last ? sequence.first_row + sequence.row_count : boundary;
  if (sequence.length == 0 || end == sequence.first_row) return;
  const int start = get_segment_start(sequence, end);
  const LinearAttentionHead<T> head{params, static_cast<int>(blockIdx.y)};
  LinearAttentionBlock<T>(head, is_last ? head.get_sequence_state(sequence) : head.get_segment_state(boundary), start,
                          shared)
      .run(end - start, sequence.get_position(start) == 0);
}

}  // namespace

void launch_linear_attention(CudaStream& stream, const LinearAttentionOp& op) {
  const Heads& heads = op.cache.heads;
  const int max_head_size = std::max(heads.key_size, heads.value_size);
  require(max_head_size <= kMaxLinearHeadSize, "head_size={} exceeds the CUDA limit of {} for linear attention",
          max_head_size, kMaxLinearHeadSize);
  const int prefill_count = op.batch.sequence_count - op.batch.decode_count;
  const Index boundary_count = prefill_count > 0 ? (op.qkv.row_count - 1) / kSegmentRows : 0;
  const Index copy_bytes = boundary_count * heads.get_state_size() * Index{sizeof(float)};
  const LinearAttentionParams params{
      op, boundary_count > 0 ? reinterpret_cast<float*>(stream.get_scratch(copy_bytes)) : nullptr};
  const auto quad_count = static_cast<int>(heads.get_state_width()) / kQuad;
  dispatch_type(op.qkv.type, [&]<class T>(T) {
    if (boundary_count > 0) {
      const dim3 blocks(prefill_count, heads.kv_count, ceil_div(heads.key_size * quad_count, kCarryThreads));
      launch(stream, segment_states_kernel<T>, {blocks, kCarryThreads}, params);
    }
    launch(stream, linear_attention_kernel<T>,
           {dim3(op.batch.sequence_count + boundary_count, heads.kv_count), quad_count * kLanesPerQuad}, params);
  });
}

}  // namespace rankwise::cuda
