#include <array>
#include <map>
#include <optional>

#include "kernels/quantized_fixture.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

constexpr std::array<Index, 15> kRowCounts = {1, 2, 5, 8, 9, 16, 17, 32, 48, 64, 65, 128, 200, 300, 1000};
constexpr std::array kActivations = {Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::relu};

struct Shape {
  Index rows;
  Index columns;
  std::optional<Heads> heads;  ///< If the rows can be [Q|K|V].
  WeightFormat format;
};

/// A weight and its bias, on the host and on the device.
struct Projection {
  Projection(Backend& backend, Random& random, const Shape& shape)
      : bias(HostMatrix::make_random(random, 1, shape.rows, DType::f32)), device_bias(upload_vector(backend, bias)) {
    if (shape.format.is_quantized()) {
      const QuantizedFixture quantized(random, shape.rows, shape.columns, shape.format, ScaleKind::power_of_two);
      weight = quantized.get_values();
      device_weight = quantized.make_weight(backend, {0, shape.rows}, {0, shape.columns});
    } else {
      weight = HostMatrix::make_random(random, shape.rows, shape.columns, backend.get_dtype(),
                                       1 / std::sqrt(shape.columns + 1));
      device_weight = make_weight(backend, weight);
    }
  }

  HostMatrix weight, bias;
  std::unique_ptr<Weight> device_weight;
  GuardedArray<float> device_bias;
};

/// A projection of random rows, to be checked with any epilogues.
class LinearCase {
 public:
  LinearCase(Backend& backend, Random& random, const Projection& projection, Index rows, bool biased,
             std::optional<NormOptions> norm)
      : backend_(backend),
        random_(random),
        projection_(projection),
        precision_(backend),
        row_count_(rows),
        biased_(biased) {
    const Index columns = projection.weight.get_column_count();
    if (norm) {
      prologue_.emplace(backend, random, rows, columns, *norm);
    } else {
      input_ = HostMatrix::make_random(random, rows, columns, backend.get_dtype());
      device_input_.emplace(backend, input_);
    }
  }

  void check_store(DType type) {
    INFO("store as " << get_dtype_name(type));
    const GuardedMatrix output(backend_, row_count_, get_width(), type);
    run(StoreEpilogue{output.get_view()}, output);
    check(output, [&](Index row, Index column) { return compute_y(row, column, type); });
  }

  void check_activate(Activation function, bool gated) {
    INFO("activation " << static_cast<int>(function) << (gated ? ", gated" : ""));
    const GuardedMatrix output(backend_, row_count_, gated ? get_width() / 2 : get_width());
    run(ActivationEpilogue{function, gated, output.get_view()}, output);
    check(output, [&](Index row, Index column) {
      if (!gated) return activate(function, compute_y(row, column)).round_to(precision_.activations);
      return (activate(function, compute_y(row, 2 * column)) * compute_y(row, 2 * column + 1))
          .round_to(precision_.activations);
    });
  }

  /// The rows are one sequence that starts mid-page, and then a padding row if there are more than two.
  void check_rotate(const Heads& heads, Index rotated) {
    INFO("rotate " << rotated << " values and cache; " << describe(heads));
    constexpr int kCached = 37;
    const auto token_count = static_cast<std::int32_t>(row_count_ > 2 ? row_count_ - 1 : row_count_);
    const std::vector<std::int32_t> pages = make_permutation(random_, ceil_div(kCached + token_count, kPageTokens) + 1);
    std::vector<std::int32_t> slots(row_count_, -1);
    for (int row = 0; row < token_count; ++row) {
      slots[row] = pages[(kCached + row) / kPageTokens] * kPageTokens + (kCached + row) % kPageTokens;
    }
    cos_sin_ = HostMatrix::make_random(random_, row_count_, rotated, DType::f32, 0.7);
    const GuardedMatrix cos_sin(backend_, cos_sin_, DType::f32);
    const GuardedArray device_slots(backend_, slots);
    const GuardedCache cache(backend_, heads, std::ssize(pages));
    const GuardedMatrix queries(backend_, row_count_, heads.get_query_columns().size());
    run(RopeCacheEpilogue{cos_sin.get_view(), device_slots.data(), cache.get_view(), queries.get_view()}, queries);
    check(queries, [&](Index row, Index column) {
      return compute_rotated_y(row, column, heads).round_to(precision_.activations);
    });
    cache.read();

    check_cache(cache.get_view(), pages, {0, token_count, kCached + token_count, 0}, 1);
    if (token_count > 1) check_cache(cache.get_view(), pages, {0, token_count - 1, kCached + token_count, 0}, 2);
  }

  /// Checks that all of y is written to `queries`, for any slots.
  void check_rotate_without_cache(const Heads& heads, Index rotated) {
    INFO("rotate " << rotated << " values and cache nothing; " << describe(heads));
    cos_sin_ = HostMatrix::make_random(random_, row_count_, rotated, DType::f32, 0.7);
    const GuardedMatrix cos_sin(backend_, cos_sin_, DType::f32);
    const GuardedArray slots(backend_, make_permutation(random_, row_count_));
    const GuardedMatrix output(backend_, row_count_, get_width());
    run(RopeCacheEpilogue{cos_sin.get_view(), slots.data(), {.heads = heads}, output.get_view()}, output);
    check(output, [&](Index row, Index column) {
      return compute_rotated_y(row, column, heads).round_to(precision_.activations);
    });
  }

 private:
  Index get_width() const { return projection_.weight.get_row_count(); }
  Index get_max_dot_count() const { return kMaxReferenceFlops / (projection_.weight.get_column_count() + 64); }

  /// Runs twice, since a kernel may keep counters or scratch from one run to the next.
  void run(const Epilogue& epilogue, const GuardedMatrix& output) {
    LinearOp op{.weight = projection_.device_weight.get(),
                .bias = biased_ ? projection_.device_bias.data() : nullptr,
                .epilogue = epilogue};
    if (prologue_) op.prologue = prologue_->get_op();
    op.input = prologue_ ? op.prologue->output : device_input_->get_view();
    backend_.run(op);
    const std::vector<std::byte> first = output.read_bytes();
    output.clear();
    backend_.run(op);
    const std::vector<std::byte> second = output.read_bytes();
    if (!std::ranges::equal(first, second)) FAIL_CHECK("the second run is not bit-identical");
    if (prologue_) prologue_->check_sum(random_);
  }

  template <class Expected>
  void check(const GuardedMatrix& output, const Expected& expected) {
    Comparison comparison("output", output.read());
    for (Index row = 0; row < row_count_; ++row) comparison.expect_written(row);
    const std::vector<Index> rows = sample_indices(random_, row_count_, 17);
    for (const Index row : rows) {
      for (const Index column :
           sample_indices(random_, output.get_view().column_count, get_max_dot_count() / std::ssize(rows))) {
        comparison.expect(row, column, expected(row, column));
      }
    }
    comparison.report();
  }

  const NoisyRow& get_input(Index row) {
    NoisyRow& input = inputs_[row];
    if (!input.values.empty()) return input;
    input = prologue_ ? prologue_->get_expected_output(row) : make_exact_row(input_[row]);
    for (std::size_t i = 0; prologue_ && i < input.values.size(); ++i) {
      input.errors[i] = Bounded{input.values[i], input.errors[i]}.round_to(precision_.weights).error;
    }
    return input = add_input_quantization_error(input, projection_.device_weight->get_format().encoding, backend_);
  }

  /// The GEMM's result may be rounded to `type` before the bias is added, and again before the epilogue.
  Bounded compute_y(Index row, Index column, DType type) {
    const Bounded product = dot(get_input(row), projection_.weight[column]).round_to(type);
    if (!biased_) return product;
    const double bias = projection_.bias[0][column];
    const auto additions = static_cast<double>(projection_.weight.get_column_count());  // If the bias starts the sum.
    return (product + Bounded{bias, std::sqrt(additions) * kUlp * std::abs(bias)}).round_to(type);
  }
  Bounded compute_y(Index row, Index column) { return compute_y(row, column, precision_.activations); }

  Bounded compute_rotated_y(Index row, Index column, const Heads& heads) {
    const Index element = column % heads.key_size;
    if (column >= heads.get_key_columns().end || element >= cos_sin_.get_column_count()) return compute_y(row, column);
    const Bounded cosine{cos_sin_[row][element / 2 * 2]};
    const Bounded sine{cos_sin_[row][element / 2 * 2 + 1]};
    if (element % 2 == 0) return compute_y(row, column) * cosine - compute_y(row, column + 1) * sine;
    return compute_y(row, column - 1) * sine + compute_y(row, column) * cosine;
  }

  /// The cache is opaque, so it is read by attention: a window of 1 checks values, and of 2, keys.
  void check_cache(const KvCache& cache, const std::vector<std::int32_t>& pages, SequenceRows sequence, int window) {
    const Heads& heads = cache.heads;
    const HostMatrix queries =
        HostMatrix::make_random(random_, sequence.row_count, heads.get_query_columns().size(), backend_.get_dtype());
    const GuardedMatrix device_queries(backend_, queries);
    const GuardedMatrix output(backend_, sequence.row_count, heads.get_output_width());
    const GuardedArray device_pages(backend_, pages);
    const GuardedArray sequences(backend_, std::vector{sequence});
    const Batch batch{sequences.data(), device_pages.data(), 1, sequence.row_count == 1 ? 1 : 0};
    const float scale = 0.5F / std::sqrt(static_cast<float>(heads.key_size));
    backend_.run(PagedAttentionOp{device_queries.get_view(), cache, batch, scale, {window}, output.get_view()});

    Comparison comparison(window == 1 ? "cached values" : "attention to cached keys", output.read());
    const Index max_sample_count = get_max_dot_count() / window / (heads.key_size + heads.value_size);
    for (const Index pair : sample_indices(random_, Index{sequence.row_count} * heads.query_count, max_sample_count)) {
      const Index row = pair / heads.query_count;
      const auto head = static_cast<int>(pair % heads.query_count);
      HostMatrix cached(window, heads.key_size + heads.value_size);
      std::vector<AttendedKey> keys(window);
      for (int k = 0; k < window; ++k) keys[k] = get_expected_key(row + k, heads.get_kv_head(head), heads, cached[k]);
      const Row query = queries[row].subspan(Index{head} * heads.key_size, heads.key_size);
      Index column = Index{head} * heads.value_size;
      for (const Bounded value : attend(query, keys, heads.value_size, scale, precision_)) {
        comparison.expect(row, column++, value);
      }
    }
    comparison.report();
  }

  AttendedKey get_expected_key(Index row, Index kv_head, const Heads& heads, std::span<double> storage) {
    AttendedKey key{storage.first(heads.key_size), storage.last(heads.value_size)};
    for (Index i = 0; i < std::ssize(storage); ++i) {
      const Index column = i < heads.key_size
                               ? heads.get_key_columns().begin + kv_head * heads.key_size + i
                               : heads.get_value_columns().begin + kv_head * heads.value_size + i - heads.key_size;
      const Bounded value = compute_rotated_y(row, column, heads).round_to(precision_.weights);
      storage[i] = value.value;
      key.error = std::max(key.error, value.error);
    }
    return key;
  }

  Backend& backend_;
  Random& random_;
  const Projection& projection_;
  Precision precision_;
  Index row_count_;
  bool biased_;
  std::optional<NormFixture> prologue_;
  HostMatrix input_, cos_sin_;
  std::optional<GuardedMatrix> device_input_;
  std::map<Index, NoisyRow> inputs_;
};

/// Checks one kind of epilogue, or the next kind that the shape allows.
void check_epilogue(Backend& backend, Random& random, LinearCase& test, const Shape& shape, Index kind) {
  const Activation function = kActivations[sample_uniform_index(random, kActivations.size())];
  if (kind == 4 && shape.heads) {
    const std::array<Index, 4> rotated = {0, Index{shape.heads->key_size} / 4 * 2, shape.heads->key_size,
                                          shape.heads->key_size};
    test.check_rotate(*shape.heads, rotated[sample_uniform_index(random, rotated.size())]);
  } else if (kind >= 2) {
    test.check_activate(function, kind >= 3 && shape.rows % 2 == 0);
  } else {
    test.check_store(kind == 0 ? backend.get_activation_type() : DType::f32);
  }
}

constexpr Index kEpilogueCount = 5;

/// For each row count, checks `variant_count` combinations of epilogue, bias and prologue, in round-robin order.
void sweep_row_counts(Backend& backend, const Shape& shape, Index variant_count) {
  Random random(shape.rows + shape.columns);
  const Projection projection(backend, random, shape);
  Index variant = shape.rows + shape.columns / 64;
  for (const Index rows : kRowCounts) {
    if (rows * (shape.rows + shape.columns) > 5'000'000 || (is_gpu_emulated && rows > 300)) continue;
    for (Index i = 0; i < (rows <= 65 ? variant_count : std::max<Index>(1, variant_count / 4)); ++i, ++variant) {
      const bool biased = variant / 2 % 2 == 0;
      std::optional<NormOptions> norm;
      if (variant % 2 == 0 && shape.columns > 0) {
        norm = NormOptions::make_from_bits(sample_uniform_index(random, NormOptions::kCount));
      }
      INFO(fmt::format("{} rows times weight [{}, {}]{}, {}", rows, shape.rows, shape.columns, biased ? " +bias" : "",
                       norm ? norm->describe() : "no prologue"));
      LinearCase test(backend, random, projection, rows, biased, norm);
      check_epilogue(backend, random, test, shape, variant % kEpilogueCount);
    }
  }
}

}  // namespace

BACKEND_TEST("small and ragged projections match float64", "[linear]") {
  for (const Shape& shape : {Shape{2, 40}, Shape{131, 72}, Shape{70, 33}, Shape{64, 0, Heads{2, 1, 2, 0, 16, 16}},
                             Shape{136, 44, Heads{4, 1, 4, 0, 20, 36}}}) {
    sweep_row_counts(backend, shape, select_size(4, 1) * kEpilogueCount);
  }
}

BACKEND_TEST("quantized projections match float64 with every epilogue", "[linear][quantized]") {
  using enum WeightEncoding;
  for (const Shape& shape :
       {Shape{136, 141, Heads{4, 1, 4, 0, 20, 36}, {fp8_e4m3, {0, 1, 64, 77}}},
        Shape{64, 1100, Heads{2, 1, 2, 0, 16, 16}, {int8, {0, 1030}}}, Shape{70, 0, {}, {int8}},
        Shape{144, 520, Heads{4, 1, 4, 0, 24, 24}, make_grouped_format({int4, {0}, ScaleType::bf16}, 32, 520)},
        Shape{192, 72, Heads{1, 1, 1, 0, 64, 64}, {fp8_e4m3}}}) {
    sweep_row_counts(backend, shape, select_size(kEpilogueCount, Index{1}));
  }
}

BACKEND_TEST("model-sized projections match float64", "[linear]") {
  if (is_gpu_emulated) {
    // On its 8 SMs, these have several tiles per block, 2 splits of K, and 8 splits of K.
    sweep_row_counts(backend, {592, 264, Heads{3, 2, 3, 2, 80, 96}}, 2);
    sweep_row_counts(backend, {1152, 72, Heads{12, 3, 4, 0, 64, 64}}, 1);
    sweep_row_counts(backend, {192, 1096, Heads{1, 1, 1, 0, 64, 64}}, 2);
    sweep_row_counts(backend, {64, 2048}, 2);
    return;
  }
  sweep_row_counts(backend, {592, 264, Heads{3, 2, 3, 2, 80, 96}}, kEpilogueCount);
  sweep_row_counts(backend, {960, 576, Heads{9, 3, 3, 0, 64, 64}}, kEpilogueCount);
  if (backend.get_description().contains("SSE2")) return;  // Slow, and these shapes add no coverage.
  sweep_row_counts(backend, {768, 4096, Heads{4, 1, 4, 0, 128, 128}}, 3);
  sweep_row_counts(backend, {4096, 512, Heads{48, 8, 6, 0, 64, 64}}, 3);
  sweep_row_counts(backend, {3584, 4096, Heads{20, 4, 5, 0, 128, 128}}, 1);
  sweep_row_counts(backend, {20000, 256}, 1);
}

// Thousands of rows, with each epilogue that runs as a separate kernel after cuBLAS.
BACKEND_TEST("long prefill projections match float64", "[linear]") {
  Random random(4);
  for (const Shape& shape : select_size<std::vector<Shape>>(
           {Shape{3552, 328, Heads{29, 4, 8, 2, 96, 96}}, Shape{3136, 200, Heads{33, 8, 5, 3, 64, 64}},
            Shape{2688, 72, Heads{15, 3, 5, 0, 128, 128}}},
           {Shape{672, 72, Heads{3, 2, 2, 1, 96, 96}}})) {
    INFO("weight [" << shape.rows << ", " << shape.columns << "]");
    const Projection projection(backend, random, shape);
    LinearCase test(backend, random, projection, select_size(2290, 500), true, std::nullopt);
    if (!backend.is_gpu()) return test.check_store(DType::f32);  // These sizes add no CPU coverage.
    for (const Index kind : {2, 3, 4}) check_epilogue(backend, random, test, shape, kind);
  }
}

BACKEND_TEST("a GEMV with a fused norm matches float64", "[linear]") {
  Random random(5);
  for (const Shape& shape : {Shape{768, select_size(4096, 1024), Heads{4, 1, 4, 0, 128, 128}},
                             Shape{select_size(9000, 1100), 200}, Shape{130, 2056}}) {
    const Projection projection(backend, random, shape);
    for (Index kind = 0; kind < kEpilogueCount; ++kind) {
      LinearCase test(backend, random, projection, 1, kind % 2 == 0, NormOptions{.residual = kind > 0});
      check_epilogue(backend, random, test, shape, kind);
    }
  }
}

BACKEND_TEST("the RoPE epilogue can write K and V next to Q, or have no K and V", "[linear]") {
  Random random(6);
  for (const Heads& heads : {Heads{3, 2, 2, 1, 32, 24}, Heads{2, 1, 2, 0, 18, 10}, Heads{5, 0, 1, 0, 24, 0}}) {
    const Projection projection(backend, random, {heads.get_value_columns().end, 72});
    for (const Index rows : {1, 20, 70}) {
      LinearCase(backend, random, projection, rows, true, NormOptions{}).check_rotate_without_cache(heads, 16);
    }
  }
}

BACKEND_TEST("a weight with no rows still runs its prologue", "[linear]") {
  Random random(1);
  const Projection projection(backend, random, {0, 64});
  for (const Index rows : {1, 65}) {
    LinearCase(backend, random, projection, rows, true, NormOptions{.residual = true}).check_store(DType::f32);
  }
}

BACKEND_TEST("rows with negative slots leave the cache unchanged", "[linear]") {
  Random random(2);
  const Heads heads{2, 2, 1, 0, 64, 64};
  const GuardedCache cache(backend, heads, 2);
  const std::vector<std::byte> before = cache.read();
  for (const Index rows : {1, 16, 200}) {
    cache.fill(HostMatrix::make_random(random, rows, heads.get_value_columns().end, backend.get_dtype()),
               std::vector<std::int32_t>(rows, -1));
    CHECK(std::ranges::equal(cache.read(), before));
  }
}

}  // namespace rankwise::testing
