// Attention for heads that may be too wide for registers, in the order of split_kv.cuh: a block keeps its queries'
// scores and outputs in shared memory. Low-rank keys and values are up-projected one page at a time, and MLA's and
// uncompressed ones are read from the cache.

#include "core/error.hpp"
#include "kernels/cuda/attention/latent_page.cuh"
#include "kernels/cuda/attention/split_kv.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kLatentWarps = 8;
constexpr int kLatentThreads = kLatentWarps * kWarpSize;
constexpr int kMinLatentQueries = 16;
constexpr int kMaxLatentQueries = 128;

/// One query's state in shared memory. Its output accumulators follow it.
struct alignas(8) QueryState {
  float weights[kPageTokens];  ///< The page's scores, and then their weights.
  SoftmaxState softmax;
  float rescale;

  __device__ float* get_sums() { return reinterpret_cast<float*>(this + 1); }
};

constexpr int get_query_bytes(const Heads& heads) {
  return int{sizeof(QueryState)} + heads.value_size * int{sizeof(float)};
}

/// A token's key, or a column of the values, in a page of tiles. It is an operand of `multiply_in_block`.
template <class Stored, bool kIsKey>
struct TiledVector {
  const Stored* matrix;
  int line;  ///< The token or the column.
  int size;

  __device__ auto get_pair(int index) const {
    if constexpr (kIsKey) {
      return RowVector<Stored>{matrix + get_page_offset<Stored>(line, index, size)};
    } else {
      return ColumnVector<Stored>{matrix + get_page_offset<Stored>(index, line, size),
                                  static_cast<int>(get_page_offset<Stored>(1, 0, size))};
    }
  }
  template <class T>
  __device__ std::uint32_t load_word(int index, int depth) const {
    return get_pair(index).template load_word<T>(0, depth - index);
  }
};

/// `kTiled` selects a `KeyValueCache`.
template <class T, class Stored, bool kTiled>
class LatentAttentionBlock {
 public:
  __device__ LatentAttentionBlock(const LatentAttentionParams& op, const SplitKvTiling& tiling,
                                  const QueryTile& queries, std::byte* shared)
      : op_(op), heads_(op.cache.heads), tiling_(tiling), queries_(queries), shared_(shared) {}

  __device__ void run() {
    for_each_query([&](int query, QueryState& state) {
      if (get_lane_index() == 0) state.softmax = queries_.get_initial_softmax(op_, tiling_, query);
      for (int column = get_lane_index(); column < heads_.value_size; column += kWarpSize) state.get_sums()[column] = 0;
    });
    for (PageIterator pages(op_, queries_, tiling_.split_count); !pages.is_done(); pages.advance()) {
      const int token_count = min(kPageTokens, queries_.get_last_position() + 1 - pages.get_page() * kPageTokens);
      attend_page({op_, queries_.sequence, pages.get_page(), token_count});
    }
    for_each_query([&](int query, QueryState& state) { write(query, state); });
  }

 private:
  __device__ float* get_tile() const { return reinterpret_cast<float*>(shared_); }
  __device__ QueryState& get_state(int query) const {
    return *reinterpret_cast<QueryState*>(shared_ + op_.get_tile_bytes() + query * get_query_bytes(heads_));
  }

  /// Calls `visit` for each query, with one warp per query.
  template <class Visit>
  __device__ void for_each_query(const Visit& visit) const {
    for (int query = get_warp_index(); query < queries_.get_query_count(); query += kLatentWarps) {
      visit(query, get_state(query));
    }
    __syncthreads();
  }

  __device__ void attend_page(const LatentPage<T>& page) const {
    if constexpr (kTiled) {
      const int physical_page = op_.batch.pages[queries_.sequence.page_table_offset + page.page];
      const Stored* const keys = get_page_keys<Stored>(op_.cache, physical_page, queries_.kv_head);
      const Stored* const values = get_page_values<Stored>(op_.cache, physical_page, queries_.kv_head);
      compute_probabilities(page, [&](int token) { return TiledVector<Stored, true>{keys, token, heads_.key_size}; });
      add_values(page, [&](int column) { return TiledVector<Stored, false>{values, column, heads_.value_size}; });
    } else if (!kIsKvCode<Stored> && op_.has_up_projection()) {
      page.project_keys(queries_.kv_head, get_tile());
      compute_probabilities(page, make_row_accessor(get_tile(), op_.get_tile_stride()));
      page.project_values(queries_.kv_head, get_tile());
      add_values(page, make_column_accessor(get_tile(), op_.get_tile_stride()));
    } else {
      const auto* const latents = page.template get_latents<Stored>();
      compute_probabilities(page, make_row_accessor(latents, heads_.key_size));
      add_values(page, make_column_accessor(latents + heads_.key_size - heads_.value_size, heads_.key_size));
    }
  }

  template <class Keys>
  __device__ void compute_probabilities(const LatentPage<T>& page, const Keys& keys) const {
    multiply_in_block<T, 1>(
        queries_.get_query_count(), page.token_count, heads_.key_size,
        [&](int query) { return RowVector<T>{queries_.get_address<T>(op_.queries, query, heads_.key_size)}; }, keys,
        [&](int query, int key, float score) { get_state(query).weights[key] = score * op_.cache.format.key_scale; });
    __syncthreads();
    for_each_query([&](int query, QueryState& state) { update_softmax(query, page.page, state); });
  }

  __device__ void update_softmax(int query, int page, QueryState& state) const {
    const Range visible_keys = queries_.get_visible_keys(op_, query, page);
    const auto get_exponent = [&](int key) {
      if (!visible_keys.contains(key)) return -INFINITY;
      const float bias = op_.mask.get_bias(queries_.get_head(query), page * kPageTokens + key);
      return (state.weights[key] + bias) * (op_.scale * std::numbers::log2e_v<float>);
    };
    const int key = 2 * get_lane_index();
    const float even = get_exponent(key);
    const float odd = get_exponent(key + 1);
    const SoftmaxState previous = state.softmax;
    const float max_score = max(previous.max_score, reduce_lanes(max(even, odd), Max{}));
    const Floats<2> weights{{exp2_approx(even - max_score), exp2_approx(odd - max_score)}};
    store(state.weights + key, weights);
    const float exp_sum = reduce_lanes(weights.values[0] + weights.values[1], Sum{});
    __syncwarp();
    if (get_lane_index() != 0) return;
    state.rescale = exp2_approx(previous.max_score - max_score);
    state.softmax = {max_score, previous.exp_sum * state.rescale + exp_sum};
  }

  template <class Values>
  __device__ void add_values(const LatentPage<T>& page, const Values& values) const {
    multiply_in_block<T, 2>(
        queries_.get_query_count(), heads_.value_size, page.token_count,
        [&](int query) { return RowVector<float>{get_state(query).weights}; }, values,
        [&](int query, int column, float sum) {
          QueryState& state = get_state(query);
          state.get_sums()[column] = fmaf(state.get_sums()[column], state.rescale, sum * op_.cache.format.value_scale);
        });
    __syncthreads();
  }

  __device__ void write(int query, QueryState& state) const {
    const SoftmaxState softmax = state.softmax;
    if (tiling_.parts.data == nullptr) {
      T* const output = queries_.get_address<T>(op_.output, query, heads_.value_size);
      for (int i = get_lane_index(); i < heads_.value_size; i += kWarpSize) {
        output[i] = static_cast<T>(state.get_sums()[i] / softmax.exp_sum);
      }
      return;
    }
    float* const part = queries_.get_result(tiling_, query);
    if (get_lane_index() == 0) store(part, Floats<2>{{softmax.max_score, softmax.exp_sum}});
    for (int i = get_lane_index(); i < heads_.value_size; i += kWarpSize) part[2 + i] = state.get_sums()[i];
  }

  const LatentAttentionParams& op_;
  const Heads& heads_;
  const SplitKvTiling& tiling_;
  const QueryTile& queries_;
  std::byte* shared_;
};

/// A block computes one split.
template <class T, class Stored, bool kTiled>
__global__ void __launch_bounds__(kLatentThreads, 2)
    latent_attention_kernel(const __grid_constant__ LatentAttentionParams op,
                            const __grid_constant__ SplitKvTiling tiling) {
  std::byte* const shared = get_dynamic_shared_memory();
  chain_grid_dependency();
  for_each_sequence(op, tiling, [&](const QueryTile& queries) {
    LatentAttentionBlock<T, Stored, kTiled>(op, tiling, queries, shared).run();
  });
}

}  // namespace

void launch_latent_attention(CudaStream& stream, const PagedAttentionOp& attention, bool exact) {
  const LatentAttentionParams op(attention, exact);
  const Heads& heads = op.cache.heads;
  const DeviceProperties& device = stream.get_properties();
  const auto get_query_capacity = [&](int capacity) {
    return std::min(int{kMaxLatentQueries},
                    (capacity - op.get_tile_bytes()) / get_query_bytes(heads) / kMinLatentQueries * kMinLatentQueries);
  };
  require(get_query_capacity(device.shared_per_block) > 0,
          "latent attention with key_size={} and value_size={} exceeds this GPU's shared memory", heads.key_size,
          heads.value_size);
  const auto launch_tiles = [&](const SplitKvTiling& tiling) {
    const int shared_bytes =
        op.get_tile_bytes() + tiling.tokens_per_block * tiling.heads_per_block * get_query_bytes(heads);
    dispatch_cache_types(op.queries.type, op.cache.format, [&]<class T, class Stored>(T, Stored) {
      auto kernel = latent_attention_kernel<T, Stored, false>;
      if constexpr (!std::is_same_v<T, float>) {
        if (!op.has_latents()) kernel = latent_attention_kernel<T, Stored, true>;
      }
      launch(stream, kernel, {get_attention_grid(heads, tiling), kLatentThreads, shared_bytes}, op, tiling);
    });
  };

  // With an up-projection, a block takes as many queries as fit, to amortize it. Otherwise two blocks share an SM.
  const int query_count =
      std::max(int{kMinLatentQueries},
               get_query_capacity(op.has_up_projection() ? device.shared_per_block : device.shared_per_pair));
  const auto launch_splits = [&](SplitKvTiling tiling) {
    if (tiling.rows.empty()) return;
    const dim3 blocks = get_attention_grid(heads, tiling);
    const int splits_to_fill_device = ceil_div(4 * device.sm_count, static_cast<int>(blocks.x * blocks.y));
    tiling.split_count = exact ? kPageClassCount : std::min(splits_to_fill_device, device.sm_count);
    launch_splits_and_merge(stream, op, tiling, launch_tiles);
  };
  const SplitKvTiling chunks = make_tiling(heads, op.get_chunk_rows(), query_count, 1);
  if (exact || should_split_chunks(device, op, chunks)) {
    launch_splits(chunks);
  } else if (!chunks.rows.empty()) {
    launch_tiles(write_directly(op, chunks));
  }
  launch_splits(
      {.rows = {0, op.batch.decode_count}, .heads_per_block = std::min(query_count, heads.get_max_group_size())});
}

}  // namespace rankwise::cuda
