#pragma once

// The "quantization_config" of config.json. Each quant_method has a reader in the file of its name.

#include <functional>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "loader/config.hpp"
#include "loader/quantization/stored_layout.hpp"

namespace rankwise {

/// Selects modules by name. It selects none until one of the `add_` functions is called.
class ModuleFilter {
 public:
  /// Selects each module whose name contains `name` as a run of complete components. Leading "model." and
  /// "language_model." are dropped from `name`, because a multimodal model's names differ in them between releases.
  void add_name(std::string_view name);
  /// Calls `add_name` for each element of the optional list at `key`.
  void add_names(const Config& section, std::string_view key);
  /// Selects each module whose name starts with a match of the regular expression `pattern`. Throws if it is invalid.
  void add_pattern(const std::string& pattern);
  /// Selects the routers and the shared-expert gates of mixture-of-experts layers.
  void add_routers();
  /// Returns true if the module that owns `tensor` is selected.
  bool matches(const std::string& tensor) const;

 private:
  std::set<std::string, std::less<>> names_;
  std::vector<std::function<bool(const std::string&)>> patterns_;
};

/// Assigns a scheme to modules.
struct QuantizationRule {
  QuantizationScheme scheme;
  bool targets_all_linear = true;  ///< It applies to each linear module of the decoder layers that no rule names.
  ModuleFilter targets;
};

struct QuantizationConfig {
  std::vector<QuantizationRule> rules;
  /// Returns where a quantized `tensor` is stored. The checkpoint may lack those tensors.
  std::function<StoredLayout(const Checkpoint&, const std::string& tensor, const QuantizationScheme&)> get_layout;
  ModuleFilter ignored;
  /// If set, the checkpoint is not quantized, there are no rules, and weights are quantized as they load.
  std::optional<WeightEncoding> online_encoding;

  /// Returns the scheme that the rules declare for `tensor`, or null. Only a rule that names it applies unless
  /// `is_linear`. A checkpoint's stored tensors take precedence over this.
  const QuantizationScheme* find_scheme(const std::string& tensor, bool is_linear) const;
};

/// Returns nothing for an unquantized model. Throws, naming the setting, for an unsupported scheme.
std::optional<QuantizationConfig> read_quantization_config(const Config& model_config);

QuantizationConfig read_awq_config(const Config& section);
QuantizationConfig read_compressed_tensors_config(const Config& section);
QuantizationConfig read_fp8_config(const Config& section);
QuantizationConfig read_gptq_config(const Config& section);
QuantizationConfig read_mxfp4_config(const Config& section);

/// Sets the block shape of `scheme` from the [rows, columns] pair at `key`.
void read_block_shape(const Config& section, std::string_view key, QuantizationScheme& scheme);
/// Returns the scheme of GPTQ and AWQ for the "bits" and "group_size" of `section`.
QuantizationScheme read_int4_group_scheme(const Config& section);
/// Throws if the string at `key` is present and not one of `supported`.
void require_supported_value(const Config& section, std::string_view key,
                             std::initializer_list<std::string_view> supported);
/// Throws the error for a `key` of `section` whose value selects an unsupported scheme.
[[noreturn]] void throw_unsupported_quantization(const Config& section, std::string_view key);

}  // namespace rankwise
