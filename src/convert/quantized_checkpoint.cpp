#include "convert/quantized_checkpoint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <ranges>
#include <set>
#include <vector>

#include "core/json.hpp"

namespace rankwise {
namespace {

/// How a module is stored. The config lists groups in this order: transformers decodes experts with the first.
struct ConfigGroup {
  enum class Modules : std::uint8_t { experts, linear, vocabulary };

  Modules modules;
  QuantizationScheme scheme;

  /// transformers reads the integer codes of experts only if they are packed, and ties only unpacked ones.
  bool is_packed() const {
    return scheme.encoding == WeightEncoding::int4 ||
           (scheme.encoding == WeightEncoding::int8 && modules == Modules::experts);
  }
  auto operator<=>(const ConfigGroup&) const = default;
};

struct QuantizedModule {
  std::shared_ptr<const QuantizedTensor> weight;
  Index row_count = 0;
  ConfigGroup group;
};

/// Keyed by the name of the weight in the output.
using QuantizedModules = std::map<std::string, QuantizedModule>;

ConfigGroup select_config_group(const std::string& name, WeightUse use, QuantizationScheme scheme) {
  using enum ConfigGroup::Modules;
  if (scheme.encoding != WeightEncoding::int4) scheme.block.column_count = kFullExtent;
  if (use != WeightUse::linear) return {vocabulary, scheme};
  return {name.contains(".experts.") ? experts : linear, scheme};
}

/// Returns the names under which the output stores `tensor`. transformers needs a tied one under those of both modules.
std::vector<std::string> list_output_names(const Checkpoint& source, const ModelSpec& model, const std::string& tensor,
                                           WeightUse use) {
  const std::string& name = source.get_stored_name(tensor);
  if (use == WeightUse::lm_head && name == source.get_stored_name(model.embedding.segments.front().tensor)) {
    return {tensor};  // The LM head falls back to the embedding, which stays dense.
  }
  if (use != WeightUse::tied_lm_head) return {name};
  std::vector names{name};
  for (const std::string& alias : model.naming.aliases | std::views::keys) {
    const std::string& alias_name = source.has_tensor(alias) ? source.get_stored_name(alias) : alias;
    names.push_back(alias_name == name ? tensor : alias_name);
  }
  return names;
}

QuantizedModules list_quantized_modules(const Checkpoint& source, const ModelSpec& model) {
  QuantizedModules modules;
  for (const WeightSpec& weight : model.list_weights()) {
    if (weight.use == WeightUse::dense) continue;
    for (const TensorSegment& segment : weight.segments) {
      const auto tensor = source.find_quantized_tensor({segment.tensor, segment.shape, weight.use});
      if (!tensor) continue;
      require(!weight.transposed && !segment.outer_index,
              "tensor {} is stored {}, which compressed-tensors cannot represent; pass --quantize to the command that "
              "runs this model instead",
              segment.tensor, weight.transposed ? "as [inputs, outputs]" : "as a stack of experts");
      for (const std::string& name : list_output_names(source, model, segment.tensor, weight.use)) {
        modules[name] = {tensor, segment.shape.front(), select_config_group(name, weight.use, tensor->get_scheme())};
      }
    }
  }
  return modules;
}

/// The tensors of the output, which `write_tensors` reads in name order: a weight's codes precede its scales.
class QuantizedOutput {
 public:
  QuantizedOutput(const Checkpoint& source, const QuantizedModules& modules)
      : source_(source.get_store()), infos_(source_.get_tensors()) {
    for (const auto& [name, module] : modules) {
      infos_.erase(name);
      add_weight(name, module);
    }
  }

  const TensorInfos& get_tensor_infos() const { return infos_; }

  void read(const std::string& name, const Region& region, ByteRows target) const {
    if (const auto reader = readers_.find(name); reader != readers_.end()) return reader->second(region, target);
    source_.read(name, region, target);
  }

 private:
  using Reader = std::function<void(const Region&, ByteRows)>;

  void add_tensor(const std::string& name, TensorInfo info, Reader reader) {
    infos_.insert_or_assign(name, std::move(info));
    readers_.emplace(name, std::move(reader));
  }

  void add_weight(const std::string& name, const QuantizedModule& module) {
    constexpr Index kWordBits = 32;
    const QuantizedTensor& tensor = *module.weight;
    const WeightEncoding encoding = tensor.get_scheme().encoding;
    const std::array shape{module.row_count, tensor.get_column_count()};
    const Reader read_codes = [this, &module](const Region& region, ByteRows target) {
      quantize_rows(module, region.rows, target);
    };
    if (module.group.is_packed()) {
      add_tensor(name + "_packed", {"I32", {shape[0], ceil_div(shape[1] * get_code_bits(encoding), kWordBits)}},
                 read_codes);
      add_tensor(name + "_shape", {"I64", {2}}, [shape](const Region& /*region*/, ByteRows target) {
        std::ranges::copy(std::as_bytes(std::span(shape)), target.data);
      });
    } else {
      add_tensor(name, {encoding == WeightEncoding::int8 ? "I8" : "F8_E4M3", {shape[0], shape[1]}}, read_codes);
    }
    const Index group_count = tensor.get_all_groups().size();
    add_tensor(
        name + "_scale", {"BF16", {shape[0], group_count}}, [this, group_count](const Region& region, ByteRows target) {
          encode_scales(std::span(scales_).subspan(region.rows.begin * group_count, region.rows.size() * group_count),
                        ScaleType::bf16, target.data);
        });
  }

  /// Writes the stored codes of `rows` to the contiguous `target`, and appends their scales to `scales_`.
  void quantize_rows(const QuantizedModule& module, Range rows, ByteRows target) {
    const QuantizedTensor& tensor = *module.weight;
    const Index codes_per_byte = 8 / get_code_bits(tensor.get_scheme().encoding);
    const Index stride = target.stride * codes_per_byte;
    std::vector<std::byte> codes(rows.size() * stride);
    if (rows.begin == 0) scales_.clear();
    scales_.append_range(
        tensor.read({rows, {0, tensor.get_column_count()}}, tensor.get_all_groups(), {codes.data(), stride}).scales);
    const std::byte bias{static_cast<std::uint8_t>(module.group.is_packed() ? 128 : 0)};  // Packed codes are unsigned.
    for (Index i = 0; i < rows.size() * target.stride; ++i) {
      target.data[i] = codes_per_byte == 1 ? codes[i] ^ bias : codes[2 * i] | codes[2 * i + 1] << 4;
    }
  }

  const TensorStore& source_;
  TensorInfos infos_;
  std::map<std::string, Reader> readers_;
  std::vector<float> scales_;  ///< Of the weight whose codes were read last.
};

Json serialize_config_group(const ConfigGroup& config_group, const std::vector<std::string>& targets) {
  const QuantizationScheme& scheme = config_group.scheme;
  const bool has_groups = scheme.block.column_count != kFullExtent;
  const bool is_float = scheme.encoding == WeightEncoding::fp8_e4m3;
  const auto make_arguments = [&](const char* strategy, bool is_dynamic) {
    return Json{{"num_bits", get_code_bits(scheme.encoding)},
                {"type", is_float ? "float" : "int"},
                {"symmetric", true},
                {"strategy", strategy},
                {"dynamic", is_dynamic}};
  };
  Json group{{"format", is_float ? "float-quantized" : "int-quantized"},
             {"targets", targets},
             {"weights", make_arguments(has_groups ? "group" : "channel", false)}};
  if (config_group.is_packed()) group["format"] = "pack-quantized";
  if (has_groups) group["weights"]["group_size"] = scheme.block.column_count;
  if (scheme.allows_quantized_input) group["input_activations"] = make_arguments("token", true);
  return group;
}

/// Returns transformers' name for the module of a stored tensor. Older multimodal checkpoints order the wrappers
/// differently.
std::string get_target_name(const std::string& tensor) {
  constexpr std::string_view kWrapper = "language_model.";
  constexpr std::string_view kWrappedDecoder = "language_model.model.";
  const std::string module = get_module_name(tensor);
  if (module.starts_with(kWrappedDecoder)) return "model.language_model." + module.substr(kWrappedDecoder.size());
  return module.substr(module.starts_with(kWrapper) ? kWrapper.size() : 0);
}

/// Returns the entry of "ignore" for a matrix that stays dense. A part of the model that is not run, such as a vision
/// tower, gets one pattern, since transformers may rename its modules.
std::string make_ignore_entry(const std::string& tensor, const NamingRules& naming) {
  for (const std::string& prefix : naming.unused_prefixes) {
    if (!('.' + tensor).contains('.' + prefix)) continue;
    return fmt::format(
        R"(re:(.*\.)?{})",
        fmt::join(prefix | std::views::split('.') | std::ranges::to<std::vector<std::string>>(), R"(\.)"));
  }
  return get_target_name(tensor);
}

/// The first group targets "Linear". Every other matrix is named, in its group or in "ignore".
Json make_quantization_config(const TensorInfos& stored, const QuantizedModules& modules, const NamingRules& naming) {
  std::map<ConfigGroup, std::vector<std::string>> group_targets;
  for (const auto& [name, module] : modules) group_targets[module.group].push_back(get_target_name(name));
  group_targets.begin()->second = {"Linear"};
  Json groups = Json::object();
  for (const auto& [group, targets] : group_targets) {
    groups.emplace(fmt::format("group_{}", groups.size()), serialize_config_group(group, targets));
  }
  std::set<std::string> ignored;
  for (const auto& [name, info] : stored) {
    if (info.shape.size() == 2 && name.ends_with(".weight") && !modules.contains(name)) {
      ignored.insert(make_ignore_entry(name, naming));
    }
  }
  const Json& format = groups.front().at("format");
  const bool has_one_format =
      std::ranges::all_of(groups, [&](const Json& group) { return group.at("format") == format; });
  return {{"quant_method", "compressed-tensors"},
          {"format", has_one_format ? format : Json("mixed-precision")},
          {"quantization_status", "compressed"},
          {"config_groups", groups},
          {"ignore", ignored}};
}

}  // namespace

void write_quantized_checkpoint(const std::filesystem::path& source_directory, ModelSpec model,
                                const std::filesystem::path& directory, const ProgressCallback& on_progress) {
  const std::unique_ptr<Checkpoint> source = model.open_checkpoint(source_directory);
  source->validate_tensors(model.list_weights());
  const QuantizedModules modules = list_quantized_modules(*source, model);
  QuantizedOutput output(*source, modules);
  write_tensors(output.get_tensor_infos(), std::bind_front(&QuantizedOutput::read, &output), directory, on_progress);

  Json config = read_json(source_directory / "config.json");
  config["quantization_config"] = make_quantization_config(source->get_store().get_tensors(), modules, model.naming);
  write_text(directory / "config.json", config.dump(2) + "\n");
}

}  // namespace rankwise
