#include "engine/model_runner.hpp"

#include <algorithm>
#include <utility>

#include "engine/sampling/gather_results.hpp"

namespace rankwise {
namespace {

/// The input buffers initially hold 1,024 token records for each sequence, and grow on demand.
constexpr Index kInitialRecordWords = 1024 * sizeof(TokenRecord) / sizeof(std::int32_t);

/// Returns the largest step within `limits`, including padding.
StepShape get_max_shape(const EngineLimits& limits) {
  const int output_count = get_padded_row_count(static_cast<int>(limits.max_output_count));
  return {.row_count = std::max(static_cast<int>(limits.max_row_count), output_count),
          .sequence_count = output_count,
          .output_count = output_count,
          .group_count = static_cast<int>(limits.cache_groups.size())};
}

}  // namespace

ModelRunner::ModelRunner(const LoadedModel& model, const EngineLimits& limits, bool use_cuda_graphs)
    : world_(model.get_world()),
      backend_(*model.get_rank().backend),
      model_(model.get_transformer()),
      max_shape_(get_max_shape(limits)),
      workspace_(model_.make_workspace(max_shape_.row_count, max_shape_.output_count, limits.max_sequence_length)),
      sampler_(model.get_rank(), max_shape_.output_count),
      masks_(backend_, max_shape_.output_count, model.get_spec().vocab_size),
      forward_graphs_(backend_, use_cuda_graphs),
      sampling_graphs_(backend_, use_cuda_graphs) {
  const Index sequence_words = model.get_spec().get_rope_tables().get_table_size() + kInitialRecordWords;
  const Index table_words = limits.get_max_table_entry_count() + limits.max_running_sequences * sequence_words;
  allocate_input_buffers(StepArrays::get_byte_count(max_shape_, table_words));
  for (Staging& staging : staging_) {
    staging.samples = backend_.allocate_staging(max_shape_.output_count * Index{sizeof(PackedArgmax)});
    staging.logprobs = backend_.allocate_staging(max_shape_.output_count * Index{sizeof(PartialLogprobs)});
  }
}

void ModelRunner::allocate_input_buffers(Index bytes) {
  backend_.synchronize();
  forward_graphs_.clear();
  sampling_graphs_.clear();
  input_capacity_ = bytes;
  inputs_ = backend_.allocate(bytes);
  for (Staging& staging : staging_) staging.inputs = backend_.allocate_staging(bytes);
}

void ModelRunner::allocate_cache(KvCacheLayout layout, Index page_count) {
  cache_ = std::make_unique<KvCacheStorage>(backend_, std::move(layout), page_count);
}

void ModelRunner::launch_forward(const Step& step) {
  if (std::ssize(step.buffer) > input_capacity_) allocate_input_buffers(2 * std::ssize(step.buffer));
  ++step_count_;
  backend_.emit_marker(Marker::step_begin);
  Staging& staging = get_current_staging();
  staging.wait();
  staging.launch_time = std::chrono::steady_clock::now();
  std::ranges::copy(step.buffer, staging.inputs.get());
  backend_.copy(inputs_.get(), staging.inputs.get(), std::ssize(step.buffer));
  cache_->copy_pages(step.get_page_copies(inputs_.get()));
  cache_->zero_pages(step.get_zeroed_pages(inputs_.get()));

  StepShape shape = step.shape;
  shape.flags = {};  // They affect only sampling, so steps that differ in them share a graph.
  forward_graphs_.run(shape, [this, shape] { enqueue_forward(shape); });
}

ModelRunner::PendingResults ModelRunner::launch_sampling(const StepShape& shape,
                                                         std::span<const std::uint32_t> mask_table) {
  const StepFlags& flags = shape.flags;
  if (flags.needs_masks) masks_.upload_table(mask_table);
  // Logprobs are relative to the maximum logit, which sampling finds.
  if (flags.needs_sampling || flags.needs_logprobs) {
    sampling_graphs_.run(shape, [this, shape] { enqueue_sampling(shape); });
  }
  Staging& staging = get_current_staging();
  const Index sample_count = flags.needs_sampling ? shape.output_count : 0;
  const Index logprob_count = flags.needs_logprobs ? shape.output_count : 0;
  backend_.copy(staging.samples.get(), sampler_.get_samples(), sample_count * Index{sizeof(PackedArgmax)});
  backend_.copy(staging.logprobs.get(), sampler_.get_logprobs(), logprob_count * Index{sizeof(PartialLogprobs)});
  staging.wait = backend_.fence();

  StepResults results{.time = {shape}};
  if (flags.needs_logits) results.logits = gather_logits(world_, backend_, get_logits(shape).values);
  std::vector top_counts(std::from_range, std::span(StepArrays(staging.inputs.get(), shape).top_counts, logprob_count));
  return [this, &staging, sample_count, top_counts = std::move(top_counts), results = std::move(results)]() mutable {
    staging.wait();
    results.time.seconds = measure_step_time(staging).count();
    results.samples.assign_range(std::span(get_data<PackedArgmax>(staging.samples), sample_count));
    if (!top_counts.empty()) {
      const std::span parts(get_data<PartialLogprobs>(staging.logprobs), top_counts.size());
      results.logprobs = gather_logprobs(world_, {std::from_range, parts}, top_counts);
    }
    return std::move(results);
  };
}

Seconds ModelRunner::measure_step_time(const Staging& staging) {
  const auto start_time = std::max(staging.launch_time, completion_time_);
  completion_time_ = std::chrono::steady_clock::now();
  return completion_time_ - start_time;
}

void ModelRunner::enqueue_forward(const StepShape& shape) {
  const StepArrays arrays(inputs_.get(), shape);
  const std::vector<KvCacheView> caches = cache_->make_views(arrays);
  const StepInputs inputs{.row_count = shape.row_count,
                          .caches = caches,
                          .tokens = arrays.tokens,
                          .previous_samples = sampler_.get_samples(),
                          .positions = arrays.positions,
                          .rope_tables = arrays.rope_tables,
                          .rope_frequencies = reinterpret_cast<const float*>(arrays.tables),
                          .output_count = shape.output_count,
                          .output_rows = arrays.output_rows};
  logits_ = model_.forward(inputs, workspace_);
}

void ModelRunner::enqueue_sampling(const StepShape& shape) {
  const StepArrays arrays(inputs_.get(), shape);
  const LogitSlice logits = get_logits(shape);
  const StepFlags& flags = shape.flags;
  if (flags.needs_penalties) backend_.run(PenalizeOp{logits, arrays.penalties, arrays.tables, sampler_.get_samples()});
  if (flags.needs_masks) masks_.apply_masks(logits);
  sampler_.sample_tokens(logits, arrays.sampling_states, flags);
  if (flags.needs_logprobs) sampler_.compute_logprobs(logits, arrays.targets, arrays.top_counts, flags);
}

LogitSlice ModelRunner::get_logits(const StepShape& shape) const {
  LogitSlice logits = logits_;
  logits.values.row_count = shape.output_count;
  return logits;
}

}  // namespace rankwise
