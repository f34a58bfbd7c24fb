#pragma once

// Helpers for the families with mixture-of-experts layers.

#include "models/families/common.hpp"

namespace rankwise {

/// The module names of an expert's projections.
struct ExpertNames {
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
};

inline constexpr ExpertNames kMixtralExpertNames{"w1", "w3", "w2"};

struct MoeConfig {
  int expert_count = 0;
  Index intermediate_size = 0;  ///< Of one expert.
  RoutingRule routing;
};

/// Reads the expert count from `count_key`, unless the config has its alias `alias_key`. `config` has the family's
/// defaults.
MoeConfig read_moe_config(const Config& config, std::string_view count_key, std::string_view alias_key,
                          std::string_view size_key);
/// Reads n_group and topk_group into `moe.routing`.
void read_expert_groups(const Config& config, MoeConfig& moe);
/// Throws if `key` is present with a value other than `supported`.
template <class T>
void require_setting(const Config& config, std::string_view key, const T& supported) {
  if (config.get(key, supported) != supported) {
    config.throw_invalid_value(key, fmt::format("is not supported by this family; only {} is", supported));
  }
}

/// Returns an expert whose modules are `prefix` followed by `names`.
MlpSpec make_expert_spec(const std::string& prefix, ExpertNames names, Index hidden_size, Index intermediate_size,
                         Activation activation);
/// Returns a layer whose router is `module`.gate, and whose experts are `module`.experts.N.
MoeSpec make_moe_spec(const LlamaLayer& layer, const std::string& module, const MoeConfig& moe, ExpertNames names = {});

/// Returns an expert whose `gate_up` module outputs all gate values, and then all up values.
MlpSpec make_fused_expert(const LlamaLayer& layer, const std::string& gate_up, const std::string& down,
                          Index intermediate_size);
/// For tensors that are bare parameters, whose names do not end in ".weight".
MlpSpec remove_weight_suffix(MlpSpec expert);
/// Returns `MoeSpec::make_expert` for 3D tensors that each stack `expert_count` matrices like those of `expert`.
std::function<MlpSpec(int)> stack_experts(MlpSpec expert, int expert_count);

/// DeepSeek's routed and shared experts, which replace the MLP from layer first_k_dense_replace on.
class DeepseekExperts {
 public:
  enum class Version : std::uint8_t {
    v2,  ///< Softmax scores, and optionally groups.
    v3,  ///< Sigmoid scores with a correction bias, and groups. GLM-4.5 has the same.
  };

  /// `config` has the family's integer defaults. `default_scale` is that of routed_scaling_factor.
  DeepseekExperts(const Config& config, Version version, double default_scale = 1);

  void customize_layer(LlamaLayer& layer) const;

 private:
  Version version_;
  int dense_layer_count_;
  MoeConfig moe_;
  Index shared_size_ = 0;
};

/// Declares the multi-token prediction layers, which follow the last decoder layer, as unused.
void ignore_prediction_layers(const Config& config, ModelSpec& model);

}  // namespace rankwise
