#include "perf/measure/probes.hpp"

#include <numeric>

#include "loader/quantization/online_tensor.hpp"
#include "loader/weight_loader.hpp"

namespace rankwise {
namespace {

constexpr Index kRandomValueCount = 1 << 19;

Cost average_costs(const Cost& first, const Cost& second) {
  return {.name = first.name,
          .category = first.category,
          .bytes = std::midpoint(first.bytes, second.bytes),
          .flops = std::midpoint(first.flops, second.flops),
          .activation_bytes = std::midpoint(first.activation_bytes, second.activation_bytes),
          .encoding = first.encoding};
}

}  // namespace

/// Probes need random data: kernels run faster on zeros, and untouched pages all map to one physical page.
Matrix ProbeFactory::make_random_matrix(Index row_count, Index column_count, DType type) {
  OwnedMatrix matrix = backend_.make_matrix(row_count, column_count, type);
  std::vector<std::byte> block(kRandomValueCount * get_element_size(type));
  constexpr Index kWidth = 1024;
  RandomWeights(type).read("noise", {{0, kRandomValueCount / kWidth}, {0, kWidth}},
                           {block.data(), type, kRandomValueCount / kWidth, kWidth, kWidth});
  for (Index offset = 0; offset < matrix.view.get_byte_count(); offset += std::ssize(block)) {
    backend_.copy(matrix.memory.get() + offset, block.data(),
                  std::min(std::ssize(block), matrix.view.get_byte_count() - offset));
  }
  memory_.push_back(std::move(matrix.memory));
  return matrix.view;
}

AddNormOp ProbeFactory::make_add_norm(Index row_count, Index hidden_size) {
  return {.residual = make_activations(row_count, hidden_size),
          .update = make_activations(row_count, hidden_size),
          .sum = make_activations(row_count, hidden_size),
          .norm = {.epsilon = 1e-5F, .weight = upload(std::vector<float>(hidden_size, 1))},
          .output = make_activations(row_count, hidden_size)};
}

Probe ProbeFactory::make_gemm_probe(WeightEncoding encoding, Index row_count, Index hidden_size, Index max_count) {
  const Index intermediate_size = 2 * hidden_size;
  const Index pair_bytes = 3 * intermediate_size * hidden_size * get_element_size(backend_.get_dtype());
  const AddNormOp norm = make_add_norm(row_count, hidden_size);
  const Matrix activated = make_activations(row_count, intermediate_size);
  const Matrix result = make_activations(row_count, hidden_size);
  const RandomWeights source(backend_.get_dtype(), encoding == WeightEncoding::dense
                                                       ? std::nullopt
                                                       : std::optional(make_online_config(encoding)));
  WeightLoader loader(source, rank_);
  const auto weight = [&](Index output_size, Index input_size) {
    return weights_.emplace_back(loader.load_linear_weight(make_replicated_spec("probe", {output_size, input_size})))
        .get();
  };

  Probe probe;
  loader.load_batched([&] {
    for (Index pair = 0; pair < std::clamp<Index>(working_set_bytes_ / pair_bytes, 1, max_count / 2); ++pair) {
      probe.operations.emplace_back(LinearOp{norm, norm.output, weight(2 * intermediate_size, hidden_size), nullptr,
                                             ActivationEpilogue{Activation::silu, true, activated}});
      probe.operations.emplace_back(LinearOp{
          .input = activated, .weight = weight(hidden_size, intermediate_size), .epilogue = StoreEpilogue{result}});
    }
  });
  probe.cost = average_costs(compute_cost(probe.operations[0], backend_.get_dtype()),
                             compute_cost(probe.operations[1], backend_.get_dtype()));
  return probe;
}

Probe ProbeFactory::make_attention_probe(const Heads& heads, int sequence_count, int row_count, int length,
                                         Index max_count) {
  const int pages_per_sequence = ceil_div(length, kPageTokens);
  std::vector<SequenceRows> sequence_rows(sequence_count);
  for (int i = 0; i < sequence_count; ++i) {
    sequence_rows[i] = {i * row_count, row_count, length, i * pages_per_sequence};
  }
  std::vector<std::int32_t> pages(Index{sequence_count} * pages_per_sequence);
  std::ranges::iota(pages, 0);

  const Index page_element_count = kPageTokens * heads.get_kv_elements_per_token();
  const Index layer_bytes = std::ssize(pages) * page_element_count * get_element_size(backend_.get_kv_cache_type());
  const Index layer_count = std::clamp<Index>(working_set_bytes_ / layer_bytes, 1, max_count);
  const Matrix cache =
      make_random_matrix(layer_count * std::ssize(pages), page_element_count, backend_.get_kv_cache_type());
  PagedAttentionOp op{
      .queries = make_activations(Index{sequence_count} * row_count, heads.get_query_columns().size()),
      .cache = {nullptr, std::ssize(pages), heads},
      .batch = {sequence_rows.data(), upload(pages), sequence_count, row_count == 1 ? sequence_count : 0},
      .output = make_activations(Index{sequence_count} * row_count, heads.get_output_width())};
  Probe probe{compute_cost(op, backend_.get_dtype())};
  op.batch.sequences = upload(sequence_rows);
  for (Index layer = 0; layer < layer_count; ++layer) {
    op.cache.data = cache.get_row(layer * std::ssize(pages));
    probe.operations.emplace_back(op);
  }
  return probe;
}

Probe ProbeFactory::make_norm_probe(Index row_count, Index hidden_size, Index count) {
  const AddNormOp op = make_add_norm(row_count, hidden_size);
  return {compute_cost(op, backend_.get_dtype()), std::vector<Operation>(count, op)};
}

}  // namespace rankwise
