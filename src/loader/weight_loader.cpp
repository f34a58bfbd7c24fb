#include "loader/weight_loader.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

constexpr Index kChunkBytes = 2 << 20;
constexpr int kMaxReaders = 12;

Index get_rows_per_chunk(const Weight& weight, DType dtype) {
  return kChunkBytes / (weight.get_column_count() * (weight.get_format().is_quantized() ? 1 : get_element_size(dtype)));
}

Index get_output_size(const WeightSpec& spec, const WeightPlan& plan) {
  return spec.transposed ? plan.column_count : plan.row_count;
}

Index get_input_size(const WeightSpec& spec, const WeightPlan& plan) {
  return spec.transposed ? plan.row_count : plan.column_count;
}

}  // namespace

Index get_local_byte_count(const WeightSource& source, const WeightSpec& spec, Shard shard, DType dtype) {
  const WeightPlan plan = plan_weight(spec, shard);
  const auto quantized = QuantizedWeightReader::try_create(source, spec, shard);
  const WeightFormat format = quantized ? quantized->make_format() : WeightFormat{};
  return format.get_byte_count(get_output_size(spec, plan), get_input_size(spec, plan),
                               spec.is_vector() || spec.is_f32 ? DType::f32 : dtype);
}

WeightLoader::WeightLoader(const WeightSource& source, const Rank& rank) : source_(source), rank_(rank) {
  std::generate_n(std::back_inserter(staging_buffers_), std::min(rank.thread_count, kMaxReaders),
                  [&] { return rank.backend->allocate_staging(kChunkBytes); });
}

std::unique_ptr<Weight> WeightLoader::load_matrix(const WeightSpec& spec, const RowOrder& order) {
  requested_specs_.push_back(spec);
  const WeightPlan local_plan = make_plan(spec);
  const auto quantized = QuantizedWeightReader::try_create(source_, spec, rank_.shard);
  const Index output_size = get_output_size(spec, local_plan);
  const Index input_size = get_input_size(spec, local_plan);
  std::unique_ptr<Weight> weight =
      rank_.backend->make_weight(output_size, input_size, quantized ? quantized->make_format() : WeightFormat{});
  if (local_plan.copies.empty() || !source_.has_values()) return weight;
  require(get_rows_per_chunk(*weight, rank_.backend->get_dtype()) > 0,
          "tensor {} has rows of {} values, which exceeds the 2 MiB staging buffer", spec.segments.front().tensor,
          input_size);

  loaded_weights_.push_back({spec, order, weight.get()});
  enqueue_load(*weight, spec, order);
  if (!is_batching_) load_pending();
  return weight;
}

void WeightLoader::enqueue_load(Weight& weight, const WeightSpec& spec, const RowOrder& order) {
  WeightPlan local_plan = make_plan(spec);
  auto quantized = QuantizedWeightReader::try_create(source_, spec, rank_.shard);
  require(weight.get_format() == (quantized ? quantized->make_format() : WeightFormat{}),
          "tensor {} is not quantized like the loaded one", spec.segments.front().tensor);
  std::vector<std::int32_t> target_rows(weight.get_row_count());
  for (Index row = 0; row < weight.get_row_count(); ++row) target_rows[row] = static_cast<std::int32_t>(order(row));
  pending_loads_.push_back(
      {&weight, spec, std::move(local_plan), *row_orders_.insert(std::move(target_rows)).first, std::move(quantized)});
}

std::unique_ptr<Weight> WeightLoader::load_linear_weight(WeightSpec spec, const RowOrder& order) {
  spec.use = WeightUse::linear;
  return load_matrix(spec, order);
}

Buffer WeightLoader::load_vector(const std::optional<WeightSpec>& spec, const RowOrder& order,
                                 const VectorTransform& transform) {
  if (!spec) return {};
  requested_specs_.emplace_back(*spec).is_f32 = true;
  const WeightPlan local_plan = make_plan(*spec);
  const Index element_count = local_plan.row_count * local_plan.column_count;
  if (!source_.has_values()) return rank_.backend->allocate_array<float>(element_count);
  Buffer buffer = rank_.backend->upload<float>(read_vector(*spec, order, transform));
  loaded_weights_.push_back({*spec, order, nullptr, get_data<float>(buffer), transform});
  return buffer;
}

std::vector<float> WeightLoader::read_vector(const WeightSpec& spec, const RowOrder& order,
                                             const VectorTransform& transform) const {
  const WeightPlan local_plan = make_plan(spec);
  const Index row_count = local_plan.row_count;
  const Index width = local_plan.column_count;
  std::vector<float> stored(row_count * width);
  read_slice(spec, local_plan, {{0, row_count}, {0, width}}, {stored.data(), DType::f32, row_count, width, width});
  std::vector<float> ordered(stored.size());
  for (Index i = 0; i < std::ssize(stored); ++i) ordered[order(i)] = stored[i];
  if (transform) transform(ordered);
  return ordered;
}

void WeightLoader::reload_weights(std::span<const LoadedWeight> weights) {
  for (const LoadedWeight& weight : weights) {
    if (weight.matrix != nullptr) enqueue_load(*weight.matrix, weight.spec, weight.order);
  }
  load_pending();
  for (const LoadedWeight& weight : weights) {
    if (weight.matrix != nullptr) continue;
    const std::vector<float> values = read_vector(weight.spec, weight.order, weight.transform);
    rank_.backend->copy(weight.vector, values.data(), std::ssize(values) * Index{sizeof(float)});
  }
}

void WeightLoader::load_batched(const std::function<void()>& make_layers) {
  is_batching_ = true;
  try {
    make_layers();
  } catch (...) {
    pending_loads_.clear();
    is_batching_ = false;
    throw;
  }
  is_batching_ = false;
  load_pending();
}

void WeightLoader::load_pending() {
  const std::vector<PendingLoad> matrices = std::exchange(pending_loads_, {});
  std::vector<std::pair<const PendingLoad*, Range>> tasks;
  for (const PendingLoad& matrix : matrices) {
    const Index row_count = matrix.weight->get_row_count();
    const Index step = get_rows_per_chunk(*matrix.weight, rank_.backend->get_dtype());
    for (Index first = 0; first < row_count; first += step) {
      tasks.emplace_back(&matrix, Range{first, std::min(row_count, first + step)});
    }
  }

  std::atomic<std::size_t> next_task = 0;
  const auto run_tasks = [&](std::byte* memory) {
    try {
      for (std::size_t i = next_task++; i < tasks.size(); i = next_task++) {
        load_chunk(*tasks[i].first, tasks[i].second, memory);
      }
    } catch (...) {
      next_task = tasks.size();  // Cancels the remaining tasks.
      throw;
    }
  };
  std::vector<std::future<void>> workers;
  for (std::size_t i = 1; i < std::min(staging_buffers_.size(), tasks.size()); ++i) {
    workers.push_back(std::async(std::launch::async, run_tasks, staging_buffers_[i].get()));
  }
  run_tasks(staging_buffers_.front().get());
  for (std::future<void>& worker : workers) worker.get();
}

void WeightLoader::load_chunk(const PendingLoad& matrix, Range rows, std::byte* memory) const {
  const Index input_size = matrix.weight->get_column_count();
  const auto target_rows = matrix.target_rows.subspan(rows.begin, rows.size());
  if (matrix.quantized) {
    return matrix.quantized->load_rows(rows, {memory, memory + rows.size() * input_size}, *matrix.weight, target_rows);
  }
  const Matrix chunk{memory, rank_.backend->get_dtype(), rows.size(), input_size, input_size};
  if (matrix.spec.transposed) {
    const Slice2D stored{{0, input_size}, rows};
    read_transposed([&](const Matrix& buffer) { read_slice(matrix.spec, matrix.plan, stored, buffer); }, chunk);
  } else {
    read_slice(matrix.spec, matrix.plan, {rows, {0, input_size}}, chunk);
  }
  matrix.weight->write_rows(chunk, target_rows);
}

WeightPlan WeightLoader::make_plan(const WeightSpec& spec) const {
  for (const TensorSegment& segment : spec.segments) source_.require_tensor(segment.tensor, segment.shape);
  return plan_weight(spec, rank_.shard);
}

void WeightLoader::read_slice(const WeightSpec& spec, const WeightPlan& plan, const Slice2D& slice,
                              const Matrix& target) const {
  for (const SliceCopy& copy : clip_copies(plan, slice)) {
    source_.read_segment(spec.get_segment(copy.tensor), copy.source,
                         target.slice_rows(copy.target.rows).slice_columns(copy.target.columns));
  }
}

}  // namespace rankwise
