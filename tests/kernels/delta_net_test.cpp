#include <cmath>

#include "kernels/fixtures.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

constexpr int kDeltaTokenCount = 200;
constexpr int kDeltaDraftLength = 5;
constexpr int kDeltaStateCount = 6;
constexpr int kPagesPerState = 3;

/// A state's slot, and the number of tokens in it.
struct StateSlot {
  int slot = 0;
  int length = 0;
};

/// One sequence's part of a step. Without positions, it is a padding row.
struct DeltaChunk {
  Range positions;
  StateSlot source;
  std::vector<StateSlot> targets;
};

/// Runs the value heads `value_heads` of a random layer on one random text. The states are initialized to NaN, and
/// their tiles alternate between pages.
class DeltaNetFixture {
 public:
  DeltaNetFixture(Backend& backend, const DeltaNetShape& global, Range value_heads)
      : backend_(backend),
        global_(global),
        value_heads_(value_heads),
        key_heads_{value_heads.begin / global.heads.group_size, ceil_div(value_heads.end, global.heads.group_size)},
        local_(make_local_shape()),
        tiles_per_page_(ceil_div(local_.get_tile_count(kDeltaDraftLength), kPagesPerState)),
        memory_(backend, Index{kDeltaStateCount} * kPagesPerState * tiles_per_page_ * local_.get_tile_size()) {
    Random random(41);
    const Index head_count = global.heads.query_count;
    inputs_ = HostMatrix::make_random(
        random, kDeltaTokenCount, global.get_channel_count() + global.heads.get_output_width(), backend.get_dtype());
    gates_ = HostMatrix::make_random(random, kDeltaTokenCount, 2 * head_count, DType::f32, 2);
    convolution_ = HostMatrix::make_random(random, global.kernel_size, global.get_channel_count(), DType::f32, 0.5);
    decay_biases_ = HostMatrix::make_random(random, 1, head_count, DType::f32);
    norm_weight_ = HostMatrix::make_random(random, 1, global.heads.value_size, DType::f32, 0.2, 1);
    // Some heads retain the whole text, and others almost nothing.
    decay_rates_ = HostMatrix(1, head_count);
    for (Index head = 0; head < head_count; ++head) decay_rates_[0][head] = std::array{0x1p-8, 0.125, 16.0}[head % 3];
  }

  HostMatrix run_step(const std::vector<DeltaChunk>& chunks) const {
    std::vector<SequenceRows> sequences;
    std::vector<std::int32_t> words;
    std::vector<Index> positions;
    for (const auto& [range, source, targets] : chunks) {
      sequences.push_back({static_cast<int>(positions.size()), std::max(1, static_cast<int>(range.size())),
                           static_cast<int>(range.end), static_cast<int>(words.size())});
      for (int row = 0; row < sequences.back().row_count; ++row) positions.push_back(range.begin + row);
      words.push_back(static_cast<int>(targets.size()));
      append_state(source, words);
      for (const StateSlot& target : targets) append_state(target, words);
    }
    const Index head_count = global_.heads.query_count;
    const Index value_size = global_.heads.value_size;
    const HostMatrix inputs = gather_rows(inputs_, positions);
    const HostMatrix gates = gather_rows(gates_, positions);
    const GuardedMatrix device_inputs(
        backend_, concatenate_columns({select_channels(inputs),
                                       select_heads(inputs, global_.get_channel_count(), value_size, value_heads_)}));
    const GuardedMatrix device_gates(backend_,
                                     concatenate_columns({select_heads(gates, 0, 1, value_heads_),
                                                          select_heads(gates, head_count, 1, value_heads_)}),
                                     DType::f32);
    const GuardedArray<float> convolution = upload_flattened(select_channels(convolution_));
    const GuardedArray<float> decay_rates = upload_flattened(select_heads(decay_rates_, 0, 1, value_heads_));
    const GuardedArray<float> decay_biases = upload_flattened(select_heads(decay_biases_, 0, 1, value_heads_));
    const GuardedArray<float> norm_weight = upload_flattened(norm_weight_);
    const GuardedArray tiles(backend_, make_tiles());
    const GuardedArray device_sequences(backend_, sequences);
    const GuardedArray device_words(backend_, words);
    const GuardedMatrix output(backend_, std::ssize(positions), local_.heads.get_output_width());
    backend_.run(GatedDeltaNetOp{
        device_inputs.get_view(), device_gates.get_view(), local_, convolution.data(), decay_rates.data(),
        decay_biases.data(), norm_weight.data(), kEpsilon,
        StateCache{reinterpret_cast<std::byte*>(memory_.data()), tiles.data(), kPagesPerState, kDeltaDraftLength},
        Batch{device_sequences.data(), device_words.data(), static_cast<int>(sequences.size()),
              static_cast<int>(std::ranges::count(sequences, 1, &SequenceRows::row_count))},
        output.get_view()});
    memory_.read();
    return output.read();
  }

  /// Checks the relative L2 error of every row.
  void check_step(const std::vector<DeltaChunk>& chunks) {
    if (expected_.empty()) {
      for (Index head = value_heads_.begin; head < value_heads_.end; ++head) expected_.push_back(compute_head(head));
    }
    const DType type = backend_.get_activation_type();
    const double tolerance = type == DType::f32 ? 2e-4 : type == DType::f16 ? 1.5e-2 : 1e-1;
    const HostMatrix actual = run_step(chunks);
    for (Index row = 0; const DeltaChunk& chunk : chunks) {
      if (chunk.positions.empty()) CHECK(std::isnan(actual[row++][0]));
      for (Index position = chunk.positions.begin; position < chunk.positions.end; ++position, ++row) {
        double squared_error = 0;
        double squared_norm = 0;
        for (Index column = 0; const HostMatrix& head : expected_) {
          for (const double value : head[position]) {
            squared_error += std::pow(actual[row][column++] - value, 2);
            squared_norm += value * value;
          }
        }
        CAPTURE(position);
        REQUIRE(std::sqrt(squared_error / squared_norm) <= tolerance);
      }
    }
  }

 private:
  static constexpr float kEpsilon = 1e-6F;

  DeltaNetShape make_local_shape() const {
    DeltaNetShape shape = global_;
    shape.heads.query_count = static_cast<int>(value_heads_.size());
    shape.heads.kv_count = static_cast<int>(key_heads_.size());
    shape.heads.group_offset = static_cast<int>(value_heads_.begin % shape.heads.group_size);
    return shape;
  }

  std::vector<StateTile> make_tiles() const {
    const int tile_bytes = local_.get_tile_size() * int{sizeof(float)};
    std::vector<StateTile> tiles(local_.get_tile_count(kDeltaDraftLength));
    for (int index = 0; StateTile& tile : tiles) {
      tile = {Index{index / kPagesPerState} * tile_bytes, tiles_per_page_ * tile_bytes, index % kPagesPerState};
      ++index;
    }
    return tiles;
  }

  static void append_state(StateSlot state, std::vector<std::int32_t>& words) {
    words.push_back(state.length);
    for (int entry = kPagesPerState; entry-- > 0;) words.push_back(entry * kDeltaStateCount + state.slot);
  }

  static HostMatrix gather_rows(const HostMatrix& table, const std::vector<Index>& rows) {
    HostMatrix result(std::ssize(rows), table.get_column_count());
    for (Index index = 0; const Index row : rows) std::ranges::copy(table[row], result[index++].begin());
    return result;
  }

  static HostMatrix select_heads(const HostMatrix& table, Index offset, Index size, Range heads) {
    return slice_table(table, {0, table.get_row_count()}, Range{heads.begin * size, heads.end * size}.shift_by(offset));
  }

  HostMatrix select_channels(const HostMatrix& table) const {
    const Heads& heads = global_.heads;
    const Index key_width = Index{heads.kv_count} * heads.key_size;
    return concatenate_columns({select_heads(table, 0, heads.key_size, key_heads_),
                                select_heads(table, key_width, heads.key_size, key_heads_),
                                select_heads(table, 2 * key_width, heads.value_size, value_heads_)});
  }

  GuardedArray<float> upload_flattened(const HostMatrix& table) const {
    std::vector<float> values;
    for (Index row = 0; row < table.get_row_count(); ++row) values.append_range(table[row]);
    return {backend_, values};
  }

  static double silu(double x) { return x / (1 + std::exp(-x)); }

  static void normalize_vector(std::span<double> values, double divisor) {
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    for (double& value : values) value /= std::sqrt(squares / divisor + kEpsilon);
  }

  std::vector<double> convolve_columns(Index position, Index first_column, Index size) const {
    std::vector<double> values(size);
    for (Index column = first_column; double& value : values) {
      for (Index lag = 0; lag < global_.kernel_size && lag <= position; ++lag) {
        value += inputs_[position - lag][column] * convolution_[global_.kernel_size - 1 - lag][column];
      }
      value = silu(value);
      ++column;
    }
    return values;
  }

  /// The float64 recurrence. Row c of `state` is column c of S.
  HostMatrix compute_head(Index head) const {
    const auto [head_count, key_count, group_size, offset, key_size, value_size, starts] = global_.heads;
    HostMatrix state(value_size, key_size);
    HostMatrix outputs(kDeltaTokenCount, value_size);
    for (Index position = 0; position < kDeltaTokenCount; ++position) {
      std::vector query = convolve_columns(position, head / group_size * key_size, key_size);
      std::vector key = convolve_columns(position, (key_count + head / group_size) * key_size, key_size);
      const std::vector value =
          convolve_columns(position, Index{2} * key_count * key_size + head * value_size, value_size);
      normalize_vector(query, 1);
      normalize_vector(key, 1);
      const double beta = 1 / (1 + std::exp(-gates_[position][head]));
      const double decay =
          std::pow(1 + std::exp(gates_[position][head_count + head] + decay_biases_[0][head]), -decay_rates_[0][head]);
      for (Index c = 0; c < value_size; ++c) {
        double* const column = state[c].data();
        const double update =
            beta * (value[c] - decay * std::inner_product(column, column + key_size, key.data(), 0.0));
        const double* const keys = key.data();
        for (Index i = 0; i < key_size; ++i) column[i] = decay * column[i] + update * keys[i];
        outputs[position][c] = std::inner_product(column, column + key_size, query.data(), 0.0) / std::sqrt(key_size);
      }
      normalize_vector(outputs[position], value_size);
      for (Index c = 0; c < value_size; ++c) {
        outputs[position][c] *=
            norm_weight_[0][c] * silu(inputs_[position][global_.get_channel_count() + head * value_size + c]);
      }
    }
    return outputs;
  }

  Backend& backend_;
  DeltaNetShape global_;
  Range value_heads_;
  Range key_heads_;
  DeltaNetShape local_;
  int tiles_per_page_;
  GuardedArray<float> memory_;
  HostMatrix inputs_, gates_, convolution_, decay_rates_, decay_biases_, norm_weight_;
  std::vector<HostMatrix> expected_;  ///< For each local value head.
};

/// Returns a chunk that continues the state in `slot`, and commits all its rows.
DeltaChunk make_committed_chunk(int slot, int begin, int end) { return {{begin, end}, {slot, begin}, {{slot, end}}}; }

}  // namespace

BACKEND_TEST("Gated DeltaNet matches float64 in prefills, decodes, snapshots and rollbacks", "[delta_net]") {
  for (const auto& [shape, value_heads] : {std::pair{DeltaNetShape{{4, 2, 2, 0, 128, 128}, 4}, Range{1, 3}},
                                           {{{3, 3, 1, 0, 128, 64}, 2}, {0, 3}},
                                           {{{9, 3, 3, 0, 22, 38}, 5}, {2, 7}},
                                           {{{1, 1, 1, 0, 200, 16}, 1}, {0, 1}}}) {
    INFO(describe(shape.heads) << "; kernel_size " << shape.kernel_size);
    DeltaNetFixture fixture(backend, shape, value_heads);
    const DeltaChunk padding;
    // Slots 3, 4 and 5 receive snapshots, the last so early in its chunk that it takes inputs from the history.
    fixture.check_step({make_committed_chunk(0, 0, 1),
                        make_committed_chunk(1, 0, 63),
                        {{0, 128}, {2, 0}, {{3, 64}, {4, 128}, {2, 128}}}});
    fixture.check_step({make_committed_chunk(0, 1, 2),
                        padding,
                        make_committed_chunk(2, 128, 129),
                        {{63, 130}, {1, 63}, {{5, 64}, {1, 130}}}});
    // Each snapshot is restored, and is unchanged for its second reader.
    fixture.check_step({{{64, 65}, {3, 64}, {{0, 65}}}, {{128, 170}, {4, 128}, {{1, 170}}}});
    fixture.check_step({{{64, 84}, {3, 64}, {{1, 84}}}, {{64, 67}, {5, 64}, {{2, 67}}}});
    // Drafts of five tokens, of which the next step replays all, two and none.
    fixture.check_step(
        {{{65, 71}, {0, 65}, {{0, 66}}}, {{84, 90}, {1, 84}, {{1, 85}}}, {{67, 73}, {2, 67}, {{2, 68}}}});
    fixture.check_step(
        {{{87, 88}, {1, 85}, {{1, 88}}}, {{71, 77}, {0, 66}, {{0, 72}}}, {{68, 100}, {2, 68}, {{2, 100}}}});
    // A draft model commits nothing for several steps.
    fixture.check_step({{{88, 89}, {1, 88}, {{1, 88}}}, {{74, 99}, {0, 72}, {{0, 99}}}});
    fixture.check_step({{{89, 90}, {1, 88}, {{1, 88}}}, make_committed_chunk(0, 99, 100)});
    fixture.check_step({{{89, 92}, {1, 88}, {{1, 92}}}});
  }
}

EXACT_TEST("Gated DeltaNet is bit-identical for every shard, step size and rollback", "[delta_net]") {
  const DeltaNetShape shape{{4, 2, 2, 0, 128, 64}, 4};
  const HostMatrix expected = DeltaNetFixture(backend, shape, {0, 4}).run_step({make_committed_chunk(0, 0, 80)});
  const DeltaNetFixture sharded(backend, shape, {1, 3});
  for (const DeltaChunk& chunk : {make_committed_chunk(0, 0, 1),
                                  make_committed_chunk(0, 1, 40),
                                  make_committed_chunk(0, 40, 41),
                                  {{41, 47}, {0, 41}, {{0, 42}}},
                                  {{45, 80}, {0, 42}, {{0, 80}}}}) {
    expect_same_bits(sharded.run_step({chunk}), slice_table(expected, chunk.positions, {64, 192}));
  }
}

}  // namespace rankwise::testing
