#pragma once

#include <optional>
#include <string>
#include <vector>

#include "layers/rope.hpp"
#include "loader/config.hpp"

namespace rankwise {

struct PositionConfig {
  Rope rope;
  Index max_context_length = 0;  ///< max_position_embeddings, or more if RoPE scaling extends it.
};

/// How a family's RoPE settings differ from Llama's.
struct RopeConventions {
  std::vector<std::string> longrope_aliases;  ///< Values of rope_type that mean longrope.
  const char* theta_key = "rope_theta";       ///< This and `partial_key` are top-level keys.
  const char* partial_key = "partial_rotary_factor";
  std::optional<double> default_partial;  ///< Absent if the family has no partial RoPE.
  std::optional<int> default_context;
  double default_theta = 10000;
};

/// These return rope_scaling or else rope_parameters, and the RoPE type in that section.
Config get_rope_section(const Config& config);
std::string get_rope_type(const Config& scaling);
/// Returns the factor by which YaRN scales queries and keys.
double get_yarn_mscale(double factor, double weight);

/// Reads the RoPE settings in the format of transformers 4 or 5.
PositionConfig read_position_config(const Config& config, int head_size, const RopeConventions& conventions);
/// The same, with `scaling` instead of `get_rope_section(config)`.
PositionConfig read_position_config(const Config& config, const Config& scaling, int head_size,
                                    const RopeConventions& conventions);

}  // namespace rankwise
