// The row-wise operations, and the backend's allocation and graph capture.

#include <catch2/matchers/catch_matchers_string.hpp>

#include "kernels/fixtures.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {

BACKEND_TEST("embedding scales a rank's rows and zeroes the others", "[rows]") {
  Random random(5);
  constexpr Token kFirstId = 100;
  const std::vector<PackedArgmax> samples = {pack_argmax(1, 7), pack_argmax(-2, kFirstId + 70),
                                             pack_argmax(0, kFirstId)};
  const std::vector<Token> ids = {kFirstId, 0, kFirstId + 130, kFirstId - 1, kFirstId + 131, -2, -1, -3, kFirstId + 64};
  const std::vector<Index> entries = {0, -1, 130, -1, -1, 70, -1, 0, 64};
  const GuardedArray device_samples(backend, samples);
  const GuardedArray device_ids(backend, ids);
  for (const auto& [rows, columns] : {std::pair{131, 1}, {131, 45}, {131, 576}, {131, 4096}, {0, 64}}) {
    INFO(fmt::format("table [{}, {}]", rows, columns));
    const HostMatrix table = HostMatrix::make_random(random, rows, columns, backend.get_dtype());
    const auto weight = make_weight(backend, table);
    const float scale = columns % 2 == 0 ? 1 : 4;  // Powers of two add no rounding error.
    const GuardedMatrix output(backend, std::ssize(ids), columns);
    backend.run(EmbedOp{weight.get(), kFirstId, device_ids.data(), device_samples.data(), output.get_view(), scale});
    Comparison comparison("embedding", output.read());
    for (Index row = 0; row < std::ssize(ids); ++row) {
      const bool is_local = Range{0, rows}.contains(entries[row]);
      for (Index i = 0; i < columns; ++i) comparison.expect(row, i, {is_local ? scale * table[entries[row]][i] : 0});
    }
    comparison.report();
  }
}

BACKEND_TEST("gather copies the selected rows", "[rows]") {
  Random random(6);
  const std::vector<std::int32_t> rows = {299, 0, 17, 17, 150};
  const GuardedArray device_rows(backend, rows);
  for (const Index columns : {1, 45, 4096}) {
    const HostMatrix table = HostMatrix::make_random(random, 300, columns, backend.get_activation_type());
    const GuardedMatrix input(backend, table);
    const GuardedMatrix output(backend, std::ssize(rows), columns);
    backend.run(GatherOp{input.get_view(), device_rows.data(), output.get_view()});
    Comparison comparison("gathered", output.read());
    for (Index row = 0; row < std::ssize(rows); ++row) {
      for (Index i = 0; i < columns; ++i) comparison.expect(row, i, {table[rows[row]][i]});
    }
    comparison.report();
  }
}

BACKEND_TEST("a sigmoid gate multiplies each value", "[rows]") {
  Random random(9);
  const DType type = backend.get_activation_type();
  for (const Index columns : {2, 46, 600}) {
    const HostMatrix gates = HostMatrix::make_random(random, 3, columns + 2, type, 4);
    const HostMatrix input = HostMatrix::make_random(random, 3, columns, type);
    const GuardedMatrix device_gates(backend, gates);
    const GuardedMatrix values(backend, input);
    backend.run(SigmoidGateOp{device_gates.get_view().slice_columns({2, columns + 2}), values.get_view()});
    Comparison comparison("gated values", values.read());
    for (Index row = 0; row < input.get_row_count(); ++row) {
      for (Index i = 0; i < columns; ++i) {
        const double expected = input[row][i] / (1 + std::exp(-gates[row][i + 2]));
        comparison.expect(row, i, Bounded{expected, 4 * kUlp * std::abs(input[row][i])}.round_to(type));
      }
    }
    comparison.report();
  }
}

BACKEND_TEST("a softcap bounds logits, and propagates NaN", "[rows]") {
  constexpr float kCap = 30;
  Random random(10);
  for (const Index columns : {1, 45, 600}) {
    HostMatrix input = HostMatrix::make_random(random, 3, columns, DType::f32, 2 * kCap);
    std::ranges::fill(input[2], std::numeric_limits<double>::quiet_NaN());
    const GuardedMatrix logits(backend, input, DType::f32);
    backend.run(SoftcapOp{logits.get_view(), kCap});
    Comparison comparison("capped logits", logits.read());
    for (Index row = 0; row < 2; ++row) {
      for (Index i = 0; i < columns; ++i) {
        comparison.expect(row, i, {kCap * std::tanh(input[row][i] / kCap), 4 * kUlp * kCap});
      }
    }
    comparison.expect_written(2, false);
    comparison.report();
  }
}

BACKEND_TEST("query scaling multiplies each row by its position's factor", "[rows]") {
  Random random(8);
  const std::vector<std::int32_t> positions = {0, 15, 16, 31, 32, 1'000'000};
  const GuardedArray device_positions(backend, positions);
  for (const Index columns : {2, 46, 4096}) {
    const HostMatrix input =
        HostMatrix::make_random(random, std::ssize(positions), columns, backend.get_activation_type());
    const GuardedMatrix queries(backend, input);
    backend.run(ScaleQueriesOp{queries.get_view(), device_positions.data(), {.beta = 0.25F, .interval = 16}});
    Comparison comparison("scaled queries", queries.read());
    for (Index row = 0; row < std::ssize(positions); ++row) {
      const double factor = 1 + 0.25 * std::log1p(std::floor(positions[row] / 16.0));
      for (Index i = 0; i < columns; ++i) {
        const double expected = factor * input[row][i];
        comparison.expect(row, i,
                          Bounded{expected, 4 * kUlp * std::abs(expected)}.round_to(backend.get_activation_type()));
      }
    }
    comparison.report();
  }
}

BACKEND_TEST("RoPE factors stay accurate at large positions", "[rows]") {
  Random random(7);
  constexpr float kScale = 1.19F;
  for (const int pairs : {1, 10, 64}) {
    std::vector<float> frequencies(2 * pairs);
    for (int i = 0; i < 2 * pairs; ++i) frequencies[i] = static_cast<float>(std::pow(1e4, -0.5 * i / pairs));
    std::vector<std::int32_t> positions = {0, 1, 1'000'000};
    while (positions.size() < 300) positions.push_back(static_cast<std::int32_t>(sample_uniform_index(random, 131072)));
    std::vector<std::int32_t> tables(positions.size());
    for (std::int32_t& table : tables) table = sample_uniform_index(random, 2) == 0 ? 0 : pairs;
    const GuardedArray device_frequencies(backend, frequencies);
    const GuardedArray device_positions(backend, positions);
    const GuardedArray device_tables(backend, tables);
    const GuardedMatrix output(backend, std::ssize(positions), Index{2} * pairs, DType::f32);
    backend.run(RopeCosSinOp{device_positions.data(), device_tables.data(), device_frequencies.data(), kScale,
                             output.get_view()});
    Comparison comparison("cos_sin", output.read());
    for (Index row = 0; row < std::ssize(positions); ++row) {
      for (Index i = 0; i < pairs; ++i) {
        const double angle = static_cast<float>(positions[row]) * frequencies[tables[row] + i];
        comparison.expect(row, 2 * i, {kScale * std::cos(angle), 3 * kUlp});
        comparison.expect(row, 2 * i + 1, {kScale * std::sin(angle), 3 * kUlp});
      }
    }
    comparison.report();
  }
}

BACKEND_TEST("norms match float64", "[rows]") {
  Random random(8);
  for (const auto& [rows, columns] :
       {std::pair{1, 3}, {5, 45}, {select_size(300, 40), 72}, {17, 576}, {3, 4096}, {2, 16382}}) {
    for (int number = 0; number < NormOptions::kCount; ++number) {
      INFO(NormOptions::make_from_bits(number).describe());
      const NormFixture norm(backend, random, rows, columns, NormOptions::make_from_bits(number));
      backend.run(norm.get_op());
      norm.check_sum(random);
      Comparison output("normalized", norm.get_output().read());
      for (Index row = 0; row < rows; ++row) {
        const NoisyRow expected = norm.get_expected_output(row);
        for (Index i = 0; i < columns; ++i) output.expect(row, i, {expected.values[i], expected.errors[i]});
      }
      output.report();

      AddNormOp in_place = norm.get_op();
      in_place.output = in_place.update;
      backend.run(in_place);
      CHECK(download(backend, in_place.output) == norm.get_output().read());
    }
  }
}

BACKEND_TEST("without a norm, the output equals the sum", "[rows]") {
  Random random(9);
  const NormFixture norm(backend, random, 5, 45, {.residual = true, .update_bias = true});
  AddNormOp op = norm.get_op();
  op.norm = {NormKind::none};
  backend.run(op);
  norm.check_sum(random);
  CHECK(norm.get_output().read() == download(backend, op.sum));
}

BACKEND_TEST("allocations are zeroed and aligned, or fail with a clear error", "[memory]") {
  for (const Index bytes : {1, 1000, 3 << 20, 1000}) {
    const Buffer buffer = backend.allocate(bytes);
    CHECK(reinterpret_cast<std::uintptr_t>(buffer.get()) % 64 == 0);
    CHECK(std::ranges::count(download(backend, buffer.get(), bytes), std::byte{0}) == bytes);
    backend.copy(buffer.get(), std::vector(bytes, kGuard).data(), bytes);
    backend.synchronize();
  }
  CHECK(backend.get_free_memory() > 0);
  CHECK_THROWS_WITH(backend.allocate(Index{1} << 58), Catch::Matchers::ContainsSubstring("memory"));
}

BACKEND_TEST("a captured graph replays a decode step bit-identically on new inputs", "[record]") {
  constexpr Index kWidth = 256;
  constexpr Index kHidden = 640;
  const std::int32_t page_count = select_size(8, 2);
  const Heads heads{4, 2, 2, 0, 64, 64};
  Random random(9);
  const auto weight = [&](Index rows, Index columns) {
    return make_weight(backend, HostMatrix::make_random(random, rows, columns, backend.get_dtype(), 1.0 / 16));
  };
  const auto qkv = weight(heads.get_value_columns().end, kWidth);
  const auto up = weight(2 * kHidden, heads.get_output_width());
  const auto head = weight(1000, kHidden);
  for (const int rows : {1, 5, select_size(48, 9)}) {
    INFO(rows << " rows");
    const GuardedCache cache(backend, heads, Index{rows} * page_count);
    const Index tokens = Index{rows} * page_count * kPageTokens;
    cache.fill(HostMatrix::make_random(random, tokens, 3 * heads.get_key_columns().size(), backend.get_dtype()),
               make_permutation(random, tokens));
    const std::vector<std::int32_t> pages = make_permutation(random, Index{rows} * page_count);
    const GuardedArray device_pages(backend, pages);
    const GuardedArray<SequenceRows> sequences(backend, rows);
    const GuardedArray<std::int32_t> slots(backend, rows);
    const GuardedArray<PackedArgmax> samples(backend, rows);
    const NormFixture norm(backend, random, rows, kWidth, {.residual = true});
    const GuardedMatrix cos_sin(backend, HostMatrix::make_random(random, rows, heads.key_size, DType::f32), DType::f32);
    const GuardedMatrix queries(backend, rows, heads.get_query_columns().size());
    const GuardedMatrix attention_output(backend, rows, heads.get_output_width());
    const GuardedMatrix hidden(backend, rows, kHidden);
    const GuardedMatrix logits(backend, rows, head->get_row_count(), DType::f32);

    const auto write_random_inputs = [&] {
      std::vector<SequenceRows> batch;
      std::vector<std::int32_t> new_slots;
      for (std::int32_t row = 0; row < rows; ++row) {
        const auto position = static_cast<std::int32_t>(sample_uniform_index(random, Index{page_count} * kPageTokens));
        batch.push_back({row, 1, position + 1, row * page_count});
        new_slots.push_back(pages[row * page_count + position / kPageTokens] * kPageTokens + position % kPageTokens);
      }
      sequences.write(batch);
      slots.write(new_slots);
      upload(backend, HostMatrix::make_random(random, rows, kWidth, backend.get_dtype()), norm.get_op().update);
    };
    const auto step = [&] {
      backend.run(LinearOp{norm.get_op(), norm.get_op().output, qkv.get(), nullptr,
                           RopeCacheEpilogue{cos_sin.get_view(), slots.data(), cache.get_view(), queries.get_view()}});
      backend.run(PagedAttentionOp{queries.get_view(),
                                   cache.get_view(),
                                   {sequences.data(), device_pages.data(), rows, rows},
                                   0.125F,
                                   {},
                                   attention_output.get_view()});
      backend.run(LinearOp{{},
                           attention_output.get_view(),
                           up.get(),
                           nullptr,
                           ActivationEpilogue{Activation::silu, true, hidden.get_view()}});
      backend.run(LinearOp{{}, hidden.get_view(), head.get(), nullptr, StoreEpilogue{logits.get_view()}});
      backend.run(SampleOp{.logits = {logits.get_view()}, .samples = samples.data()});
    };

    write_random_inputs();
    step();
    const std::function<void()> replay = backend.capture_graph(step);
    for (int iteration = 0; iteration < 3; ++iteration) {
      write_random_inputs();
      replay();
      const HostMatrix replayed = logits.read();
      const std::vector<PackedArgmax> replayed_samples = samples.read();
      for (const GuardedMatrix* matrix : {&queries, &attention_output, &hidden, &logits}) matrix->clear();
      step();
      CHECK(logits.read() == replayed);
      CHECK(samples.read() == replayed_samples);
    }
  }
}

}  // namespace rankwise::testing
