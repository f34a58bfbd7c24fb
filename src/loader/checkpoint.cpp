#include "loader/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

/// Suffixes of the code and scale tensors of quantized checkpoints, including those of bitsandbytes and MLX.
constexpr std::array kQuantizedSuffixes{".qweight",      ".scales",           ".absmax",     ".SCB",
                                        ".weight_scale", ".weight_scale_inv", "_proj_blocks"};

/// A quantized checkpoint's static scales for activations and the KV cache, and its copies of weight shapes.
constexpr std::array kUnusedQuantizationSuffixes{".input_scale",      ".input_global_scale",
                                                 ".input_zero_point", ".output_scale",
                                                 ".activation_scale", ".q_scale",
                                                 ".k_scale",          ".v_scale",
                                                 ".kv_scale",         ".weight_shape"};

/// The heads of transformers' sequence classification, token classification and question answering models.
constexpr std::array kClassifierPrefixes{"score.", "classifier.", "qa_outputs."};

bool starts_with_any(std::string_view name, const auto& prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
}

bool ends_with_any(std::string_view name, const auto& suffixes) {
  return std::ranges::any_of(suffixes, [&](std::string_view suffix) { return name.ends_with(suffix); });
}

}  // namespace

Checkpoint::Checkpoint(std::filesystem::path directory, NamingRules rules,
                       std::optional<QuantizationConfig> quantization)
    : WeightSource(std::move(quantization)),
      directory_(std::move(directory)),
      rules_(std::move(rules)),
      store_(open_tensor_store(directory_)) {
  const bool is_quantized = get_quantization() && !get_quantization()->online_encoding;
  for (const auto& [name, tensor] : store_->get_tensors()) {
    require(is_quantized || !ends_with_any(name, kQuantizedSuffixes),
            "{} is quantized (tensor {}) without a supported \"quantization_config\"; use the unquantized checkpoint",
            directory_.string(), name);
    require(!name.contains(".lora_") && !name.contains(".base_layer."),
            "{} contains an unmerged LoRA adapter (tensor {}); merge it with PEFT's merge_and_unload, and call "
            "save_pretrained",
            directory_.string(), name);
    const std::string base_name = strip_prefixes(name);
    require(!starts_with_any(base_name, kClassifierPrefixes),
            "{} has a classification head (tensor {}), but only causal language models are supported; use a "
            "ForCausalLM checkpoint",
            directory_.string(), name);
    const bool is_new = stored_names_.emplace(base_name, name).second;
    require(is_new, "{} contains tensor {} twice", directory_.string(), name);
  }
  if (is_quantized) rules_.unused_suffixes.append_range(kUnusedQuantizationSuffixes);
  for (const auto& [alias, name] : rules_.aliases) {
    if (has_tensor(alias)) {
      stored_names_.emplace(strip_prefixes(name), get_stored_name(alias));
    }
  }
  for (const auto& [name, fallback] : rules_.fallbacks) {
    stored_names_.emplace(strip_prefixes(name), get_stored_name(fallback));
  }
}

void Checkpoint::validate_tensors(std::span<const WeightSpec> weights, Shard shard) const {
  std::set<std::string> declared;
  for (const WeightSpec& weight : weights) {
    for (const TensorSegment& segment : weight.segments) {
      require_tensor(segment.tensor, segment.shape);
      add_declared_names(segment, declared);
    }
  }
  for (const auto& [alias, name] : rules_.aliases) {
    if (!has_tensor(alias)) continue;
    const std::string& alias_name = get_stored_name(alias);
    require(alias_name == get_stored_name(name) || store_->is_in_unused_file(alias_name) ||
                are_local_rows_equal(name, alias, shard),
            "config.json ties {} to {}, but the two differ in {}; set \"tie_word_embeddings\" to false to use both",
            alias, name, directory_.string());
    add_declared_names({alias, get_tensor_info(alias).shape}, declared);
  }
  for (const auto& [name, stored] : stored_names_) {
    require(declared.contains(name) || ends_with_any(name, rules_.unused_suffixes) ||
                starts_with_any(name, rules_.unused_prefixes) || is_placeholder_bias(name),
            "{} contains an unexpected tensor '{}', which this model does not use; check that config.json matches the "
            "weights",
            directory_.string(), name);
  }
}

void Checkpoint::add_declared_names(const TensorSegment& segment, std::set<std::string>& names) const {
  if (!names.insert(strip_prefixes(segment.tensor)).second) return;
  if (const auto quantized = find_stored_tensor(segment.tensor, segment.shape)) {
    for (const std::string& name : quantized->list_stored_names()) names.insert(strip_prefixes(name));
  }
}

bool Checkpoint::is_placeholder_bias(const std::string& tensor) const {
  if (!tensor.ends_with(".bias") || !has_tensor(get_module_name(tensor) + ".qweight")) return false;
  if (store_->is_in_unused_file(get_stored_name(tensor))) return true;
  const TensorInfo& stored = get_tensor_info(tensor);
  if (stored.shape.size() != 1 || !stored.is_weight()) return false;
  std::vector<float> values(stored.shape.front());
  read(tensor, {{0, std::ssize(values)}, {0, 1}}, {values.data(), DType::f32, std::ssize(values), 1, 1});
  return std::ranges::count(values, 0.0F) == std::ssize(values);
}

DType Checkpoint::get_dtype(const std::string& tensor) const {
  const TensorInfo& stored = get_tensor_info(tensor);
  if (const std::optional<DType> type = stored.get_dtype()) return *type;
  fail("tensor {} has dtype {}, but only unquantized F32, F16 and BF16 are supported for it", tensor, stored.type_name);
}

const std::string& Checkpoint::get_stored_name(const std::string& tensor) const {
  const auto found = stored_names_.find(strip_prefixes(tensor));
  if (found != stored_names_.end()) return found->second;
  fail("tensor {} is missing from {}; check that config.json matches the weights", tensor, directory_.string());
}

std::optional<DType> Checkpoint::find_dense_dtype(const TensorSegment& segment) const {
  return find_stored_tensor(segment.tensor, segment.shape) ? std::nullopt : std::optional(get_dtype(segment.tensor));
}

void Checkpoint::require_tensor(const std::string& tensor, const Shape& shape) const {
  if (find_stored_tensor(tensor, shape)) return;
  require_shape(tensor, get_tensor_info(tensor).shape, shape);
  get_dtype(tensor);
}

std::shared_ptr<const StoredQuantizedTensor> Checkpoint::find_stored_tensor(const std::string& tensor,
                                                                            const Shape& shape) const {
  const std::optional<QuantizationConfig>& config = get_quantization();
  if (!config || shape.size() < 2 || (has_tensor(tensor) && get_tensor_info(tensor).get_dtype())) return nullptr;
  const std::string& name = has_tensor(tensor) ? get_stored_name(tensor) : tensor;  // It may be an alias.
  std::vector<const QuantizationScheme*> schemes;
  if (config->rules.size() > 1) {
    if (const QuantizationScheme* declared = config->find_scheme(name, true)) schemes.push_back(declared);
  }
  for (const QuantizationRule& rule : config->rules) schemes.push_back(&rule.scheme);
  for (const QuantizationScheme* scheme : schemes) {
    const StoredLayout layout = config->get_layout(*this, name, *scheme);
    if (!has_tensor(layout.codes.tensor)) continue;
    // With the last scheme, the constructor reports a dtype that none has.
    if (get_tensor_info(layout.codes.tensor).type_name == layout.codes.type_name || scheme == schemes.back()) {
      return std::make_shared<StoredQuantizedTensor>(*this, layout, *scheme, shape);
    }
  }
  return nullptr;
}

std::vector<StoredSlice> Checkpoint::list_stored_slices(const TensorSegment& segment, const Slice2D& slice) const {
  const auto quantized = find_stored_tensor(segment.tensor, segment.shape);
  if (quantized) return quantized->list_stored_slices(slice);
  if (slice.rows.empty()) return {};
  return {{get_stored_name(segment.tensor), slice}};
}

void Checkpoint::read_segment(const TensorSegment& segment, const Slice2D& slice, const Matrix& target) const {
  const auto quantized = find_stored_tensor(segment.tensor, segment.shape);
  if (quantized) return quantized->read_dequantized(slice, target);
  read(segment.tensor, slice, target);
}

void Checkpoint::read_elements(const std::string& tensor, const Slice2D& slice, ByteRows target) const {
  const TensorInfo& stored = get_tensor_info(tensor);
  const Index size = stored.get_element_size();
  store_->read(get_stored_name(tensor), {slice.rows, {slice.columns.begin * size, slice.columns.end * size}}, target);
}

void Checkpoint::read(const std::string& tensor, const Slice2D& slice, const Matrix& target) const {
  const DType type = get_dtype(tensor);
  const Index size = get_element_size(type);
  if (type == target.type) return read_elements(tensor, slice, {target.get_row(0), target.stride * size});

  const Index width = slice.columns.size() * size;
  const auto unconverted = std::make_unique_for_overwrite<std::byte[]>(slice.rows.size() * width);
  read_elements(tensor, slice, {unconverted.get(), width});
  for (Index row = 0; row < target.row_count; ++row) {
    convert_elements(&unconverted[row * width], type, target.get_row(row), target.type, target.column_count);
  }
}

/// Removes the name components that wrappers add: "model." from a trainer, "module." from DistributedDataParallel, and
/// "_orig_mod." from torch.compile, which may wrap an inner module too.
std::string Checkpoint::strip_prefixes(std::string_view tensor) const {
  constexpr std::string_view kCompiledModule = "_orig_mod.";
  std::string name(tensor);
  while (name.contains(kCompiledModule)) name.erase(name.find(kCompiledModule), kCompiledModule.size());
  const auto has_prefix = [&] {
    return name.starts_with("model.") || name.starts_with("module.") ||
           (!rules_.optional_prefix.empty() && name.starts_with(rules_.optional_prefix));
  };
  while (has_prefix()) name.erase(0, name.find('.') + 1);
  return name;
}

bool Checkpoint::are_local_rows_equal(const std::string& first, const std::string& second, Shard shard) const {
  constexpr Index kRowsPerRead = 64;
  const Shape& shape = get_tensor_info(first).shape;
  if (shape != get_tensor_info(second).shape) return false;
  const Index width = shape.back();
  const auto read_rows = [&](const std::string& tensor, Range rows) {
    std::vector<float> result(rows.size() * width);
    read_segment({tensor, shape}, {rows, {0, width}}, {result.data(), DType::f32, rows.size(), width, width});
    return result;
  };
  const Range local_rows = partition_units(shard, shape.front());
  for (Index row = local_rows.begin; row < local_rows.end; row += kRowsPerRead) {
    const Range rows = local_rows.intersect({row, row + kRowsPerRead});
    if (read_rows(first, rows) != read_rows(second, rows)) return false;
  }
  return true;
}

}  // namespace rankwise
