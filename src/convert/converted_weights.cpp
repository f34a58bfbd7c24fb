#include "convert/converted_weights.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <utility>

#include "convert/low_rank.hpp"
#include "convert/qkv_component.hpp"
#include "models/registry.hpp"

namespace rankwise {
namespace {

/// Replaces each group of adjacent heads with its mean, which leaves `output_count` rows.
DenseMatrix mean_pool_heads(DenseMatrix heads, Index head_size, Index output_count) {
  const Index group_size = heads.row_count / output_count;
  if (group_size == 1) return heads;
  DenseMatrix means(output_count, heads.column_count);
  for (Index row = 0; row < heads.row_count; ++row) {
    const std::span sum = means.get_row(row / head_size / group_size * head_size + row % head_size);
    std::ranges::transform(sum, heads.get_row(row), sum.begin(), std::plus());
  }
  for (double& value : means.values) value /= static_cast<double>(group_size);
  return means;
}

/// Squared Frobenius norms of one projection's original weight, and of its difference from the converted weight.
struct SquaredNorms {
  double original = 0;
  double error = 0;
};

double compute_squared_norm(const DenseMatrix& matrix) {
  return std::ranges::fold_left(matrix.values, 0.0, [](double sum, double value) { return sum + value * value; });
}

/// Returns the squared norm of `weight - up * down`, using only the first `latent_dim` columns of `up`.
double compute_squared_residual(DenseMatrix weight, DenseMatrix up, const DenseMatrix& down, Index latent_dim) {
  for (Index row = 0; row < up.row_count; ++row) {
    for (Index column = 0; double& value : up.get_row(row)) value = column++ < latent_dim ? -value : 0;
  }
  add_matmul(up, down, weight);
  return compute_squared_norm(weight);
}

/// The tensors of the converted model. Converts a layer on the first read of one of its tensors, and caches one layer.
class ConvertedTensors {
 public:
  ConvertedTensors(const Checkpoint& source, const ConversionPlan& conversion,
                   std::span<const DenseMatrix> second_moments, const ProgressCallbacks& progress)
      : source_(source), conversion_(conversion), second_moments_(second_moments), progress_(progress) {
    for (Index layer = 0; layer < std::ssize(conversion.source.layers); ++layer) register_layer(layer);
  }

  const TensorInfos& get_tensor_infos() const { return tensor_infos_; }
  bool is_factorizing() const { return latent_dim_ > 0 && factorized_count_ < conversion_.source.layers.size(); }

  /// Returns the relative error of `kKeyComponent` or `kValueComponent`. Every tensor must have been read.
  double get_relative_error(std::size_t component_index) const {
    SquaredNorms total;
    for (const std::vector<SquaredNorms>& layer : norms_) {
      total = {total.original + layer[component_index].original, total.error + layer[component_index].error};
    }
    return total.original > 0 ? std::sqrt(std::max(0.0, total.error) / total.original) : 0;
  }

  void read(const std::string& tensor, const Region& region, ByteRows target) {
    if (!layer_indices_.contains(tensor)) return source_.get_store().read(tensor, region, target);
    if (!buffers_.contains(tensor)) convert_layer(layer_indices_.at(tensor));
    const Region full_region = tensor_infos_.at(tensor).get_full_region();
    const ByteRows buffer{buffers_.at(tensor).data(), full_region.bytes.size()};
    copy_rows(buffer.locate_region(region, full_region), region, target);
  }

 private:
  std::vector<QkvComponent> get_source_components(Index layer) const {
    return list_qkv_components(conversion_.source.layers[layer].attention);
  }

  /// Returns one component per source component, then any down projection. Existing tensors keep their stored names.
  std::vector<QkvComponent> get_target_components(Index layer) const {
    std::vector<QkvComponent> components = list_qkv_components(conversion_.target.layers[layer].attention);
    for (const QkvComponent& source_component : get_source_components(layer)) {
      for (QkvComponent& component : components) {
        if (component.segment.tensor == source_component.segment.tensor) {
          component.segment.tensor = source_.get_stored_name(source_component.segment.tensor);
        }
      }
    }
    return components;
  }

  void register_layer(Index layer) {
    const std::vector<QkvComponent> source_components = get_source_components(layer);
    std::vector<std::string> types;
    for (const QkvComponent& component : source_components) {
      const std::string& name = source_.get_stored_name(component.segment.tensor);
      types.push_back(source_.get_store().get_tensors().at(name).type_name);
      tensor_infos_.erase(name);
    }
    // Factors are stored in f32, so that a full-rank conversion is lossless. Loading rounds them to the run's dtype.
    if (latent_dim_ > 0) types[kKeyComponent] = types[kValueComponent] = types.emplace_back("F32");
    for (const auto& [component, type] : std::views::zip(get_target_components(layer), types)) {
      tensor_infos_.emplace(component.segment.tensor, TensorInfo(type, component.segment.shape));
      layer_indices_.emplace(component.segment.tensor, layer);
    }
  }

  void convert_layer(Index layer) {
    buffers_.clear();
    const std::vector<QkvComponent> components = get_target_components(layer);
    std::vector<DenseMatrix> matrices;
    // A pooled head's error is orthogonal to every weight that its group shares, so the two stages' errors add.
    std::vector<SquaredNorms>& norms = norms_[layer];
    norms.clear();
    const int group_size = conversion_.source.get_heads().get_global_heads().kv_count /
                           conversion_.target.get_heads().get_global_heads().kv_count;
    for (const auto& [source_component, component] : std::views::zip(get_source_components(layer), components)) {
      DenseMatrix original = read_component(source_, source_component);
      const double squared_norm = compute_squared_norm(original);
      const DenseMatrix& means = matrices.emplace_back(mean_pool_heads(
          std::move(original), source_component.segment.sharding->unit_size, component.get_output_count()));
      norms.push_back({squared_norm, squared_norm - group_size * compute_squared_norm(means)});
    }
    if (latent_dim_ > 0) {
      KvFactors factors = factorize_kv(matrices[kKeyComponent], matrices[kValueComponent],
                                       second_moments_.empty() ? nullptr : &second_moments_[layer], latent_dim_);
      const Index min_latent_dim = conversion_.target.layers[layer].attention.get_latent_layout().get_page_width();
      for (const auto& [index, up] :
           {std::pair(kKeyComponent, &factors.key_up), std::pair(kValueComponent, &factors.value_up)}) {
        norms[index].error +=
            group_size * compute_squared_residual(std::move(matrices[index]), *up, factors.down, min_latent_dim);
      }
      matrices[kKeyComponent] = std::move(factors.key_up);
      matrices[kValueComponent] = std::move(factors.value_up);
      matrices.push_back(std::move(factors.down));
      progress_.log_message(fmt::format("factorized layer {}, keeping {:.1f}% of K's and V's energy ({} of {})", layer,
                                        100 * factors.retained_energy, ++factorized_count_,
                                        conversion_.source.layers.size()));
    }
    for (const auto& [matrix, component] : std::views::zip(matrices, components)) {
      write_component(matrix, component, get_buffer(component.segment.tensor));
    }
  }

  Matrix get_buffer(const std::string& tensor) {
    const TensorInfo& info = tensor_infos_.at(tensor);
    const Index column_count = info.shape.size() == 1 ? 1 : info.shape.back();
    return {buffers_.try_emplace(tensor, info.byte_count).first->second.data(), *info.get_dtype(), info.shape.front(),
            column_count, column_count};
  }

  const Checkpoint& source_;
  const ConversionPlan& conversion_;
  std::span<const DenseMatrix> second_moments_;
  const ProgressCallbacks& progress_;
  Index latent_dim_ = conversion_.target.get_common_attention().get_latent_layout().latent_dim;
  TensorInfos tensor_infos_ = source_.get_store().get_tensors();
  std::map<std::string, Index> layer_indices_;  ///< The layer index of each converted tensor.
  std::map<std::string, std::vector<std::byte>> buffers_;
  std::size_t factorized_count_ = 0;
  /// [layer_count, component_count]. Only the entries of `kKeyComponent` and `kValueComponent` are meaningful.
  std::vector<std::vector<SquaredNorms>> norms_{conversion_.source.layers.size()};
};

}  // namespace

KvWeightError write_converted_checkpoint(const Checkpoint& source, const ConversionPlan& conversion,
                                         std::span<const DenseMatrix> second_moments,
                                         const std::filesystem::path& directory, const ProgressCallbacks& progress) {
  ConvertedTensors tensors(source, conversion, second_moments, progress);
  // Factors sort first by name and dominate the run time. Per-layer messages replace byte progress while they run.
  const auto report_progress = [&](Index written_bytes, Index total_bytes) {
    if (!tensors.is_factorizing()) progress.update_progress(written_bytes, total_bytes);
  };
  write_tensors(tensors.get_tensor_infos(), std::bind_front(&ConvertedTensors::read, &tensors), directory,
                report_progress);
  write_text(directory / "config.json", conversion.config_text);

  const ModelSpec written_spec = read_model_spec(directory);
  Checkpoint(directory, written_spec.naming).validate_tensors(written_spec.list_weights());
  return {tensors.get_relative_error(kKeyComponent), tensors.get_relative_error(kValueComponent)};
}

}  // namespace rankwise
