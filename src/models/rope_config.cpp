#include "models/rope_config.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace rankwise {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

struct RopeSettings {
  Config scaling;
  double theta = 0;
  double context = 0;
  double original_context = 0;  ///< The training context length before extension.

  double get_factor() const { return scaling.get_positive_number("factor", context / original_context); }
};

/// Interpolates from `frequency / factor` to `frequency` as `extrapolation_weight` goes from 0 to 1.
double interpolate_frequency(double frequency, double factor, double extrapolation_weight) {
  return std::lerp(frequency / factor, frequency, std::clamp(extrapolation_weight, 0.0, 1.0));
}

void apply_llama3(const RopeSettings& settings, Rope& rope) {
  const double low = settings.scaling.get_positive_number("low_freq_factor");
  const double high = settings.scaling.get_positive_number("high_freq_factor");
  for (double& frequency : rope.frequencies) {
    const double rotation_count = settings.original_context * frequency / kTwoPi;
    const double step = rotation_count > low ? 1 : 0;
    frequency = interpolate_frequency(frequency, settings.scaling.get_positive_number("factor"),
                                      high > low ? (rotation_count - low) / (high - low) : step);
  }
}

void apply_yarn(const RopeSettings& settings, Rope& rope) {
  const Config& scaling = settings.scaling;
  const double factor = settings.get_factor();
  const double size = rope.get_rotary_size();
  const auto find_correction_dim = [&](double rotation_count) {
    return size * std::log(settings.original_context / (rotation_count * kTwoPi)) / (2 * std::log(settings.theta));
  };
  double first = find_correction_dim(scaling.get_positive_number("beta_fast", 32));
  double last = find_correction_dim(scaling.get_positive_number("beta_slow", 1));
  if (scaling.get("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, size - 1);
  const double ramp = last == first ? 1e-3 : last - first;
  for (int pair = 0; double& frequency : rope.frequencies) {
    frequency = interpolate_frequency(frequency, factor, 1 - (pair++ - first) / ramp);
  }

  const auto get_mscale = [&](double weight) { return get_yarn_mscale(factor, weight); };
  const double mscale = scaling.get("mscale", 0.0);
  const double mscale_all_dim = scaling.get("mscale_all_dim", 0.0);
  rope.scale =
      scaling.get("attention_factor",
                  mscale != 0 && mscale_all_dim != 0 ? get_mscale(mscale) / get_mscale(mscale_all_dim) : get_mscale(1));
}

void apply_longrope(const RopeSettings& settings, Rope& rope) {
  const auto divide_frequencies = [&](const char* key) {
    auto table = settings.scaling.get<std::vector<double>>(key);
    if (table.size() != rope.frequencies.size() || std::ranges::min(table) <= 0) {
      settings.scaling.throw_invalid_value(key, fmt::format("should be {} positive numbers", rope.frequencies.size()));
    }
    std::ranges::transform(rope.frequencies, table, table.begin(), std::divides{});
    return table;
  };
  rope.long_frequencies = divide_frequencies("long_factor");
  rope.frequencies = divide_frequencies("short_factor");
  rope.original_length = static_cast<Index>(settings.original_context);
  const double growth = std::log(std::max(1.0, settings.get_factor())) / std::log(settings.original_context);
  rope.scale = settings.scaling.get("attention_factor", std::sqrt(1 + growth));
}

/// Proportional RoPE pairs elements across the whole head, and leaves the last pairs unrotated.
void apply_proportional(const Config& scaling, double rotated_fraction, Rope& rope) {
  const double rotated_count = std::floor(rotated_fraction * static_cast<double>(rope.frequencies.size()));
  const double factor = scaling.get_positive_number("factor", 1);
  for (int pair = 0; double& frequency : rope.frequencies) frequency = pair++ < rotated_count ? frequency / factor : 0;
}

const char* get_type_key(const Config& scaling) { return scaling.has("rope_type") ? "rope_type" : "type"; }

}  // namespace

Config get_rope_section(const Config& config) {
  const Config legacy_section = config.get_section("rope_scaling");
  return legacy_section.empty() ? config.get_section("rope_parameters") : legacy_section;
}

std::string get_rope_type(const Config& scaling) { return scaling.get<std::string>(get_type_key(scaling), "default"); }

double get_yarn_mscale(double factor, double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); }

PositionConfig read_position_config(const Config& config, int head_size, const RopeConventions& conventions) {
  return read_position_config(config, get_rope_section(config), head_size, conventions);
}

PositionConfig read_position_config(const Config& config, const Config& scaling, int head_size,
                                    const RopeConventions& conventions) {
  if (scaling.has("full_attention")) {
    scaling.throw_invalid_value("full_attention", "is not supported; give one set for all layers");
  }
  const int context = config.get_positive_int("max_position_embeddings", conventions.default_context);
  const char* const original_key = "original_max_position_embeddings";
  const RopeSettings settings{
      scaling,
      scaling.get_positive_number("rope_theta",
                                  config.get_positive_number(conventions.theta_key, conventions.default_theta)),
      static_cast<double>(context),
      static_cast<double>(config.get_positive_int(original_key, scaling.get_positive_int(original_key, context)))};

  const bool is_nested = scaling.has("partial_rotary_factor");
  const char* const partial_factor_key = is_nested ? "partial_rotary_factor" : conventions.partial_key;
  const Config& partial_section = is_nested ? scaling : config;
  const double rotated_fraction =
      partial_section.get_positive_number(partial_factor_key, conventions.default_partial.value_or(1));
  const std::string type = get_rope_type(scaling);
  const double rotary_size = head_size * (type == "proportional" ? std::max(1.0, rotated_fraction) : rotated_fraction);
  // For such a family, transformers reads the factor only with RoPE scaling, and then fails.
  if (!conventions.default_partial && rotary_size != head_size) {
    partial_section.throw_invalid_value(partial_factor_key,
                                        "is not supported by this family; remove it to rotate complete heads");
  }
  if (rotary_size < 2 || rotary_size > head_size || static_cast<int>(rotary_size) % 2 != 0) {
    partial_section.throw_invalid_value(partial_factor_key,
                                        fmt::format("must give an even rotary size from 2 to {}", head_size));
  }
  Rope rope;
  const int pair_count = static_cast<int>(rotary_size) / 2;
  for (int pair = 0; pair < pair_count; ++pair) {
    rope.frequencies.push_back(std::pow(settings.theta, -1.0 * pair / pair_count));
  }

  double extended_context = context;
  if (type == "longrope" || std::ranges::count(conventions.longrope_aliases, type) > 0) {
    apply_longrope(settings, rope);
  } else if (type == "llama3") {
    apply_llama3(settings, rope);
  } else if (type == "proportional") {
    apply_proportional(scaling, rotated_fraction, rope);
  } else if (type == "yarn") {
    apply_yarn(settings, rope);
    extended_context = settings.original_context * settings.get_factor();
  } else if (type == "linear") {
    for (double& frequency : rope.frequencies) frequency /= scaling.get_positive_number("factor");
    extended_context *= scaling.get_positive_number("factor");
  } else if (type == "dynamic") {
    rope.original_length = context;
    rope.dynamic_factor = scaling.get_positive_number("factor");
    extended_context *= rope.dynamic_factor;
  } else if (type != "default") {
    scaling.throw_invalid_value(
        get_type_key(scaling),
        "is not supported; the types are default, linear, dynamic, yarn, llama3, longrope and proportional");
  }
  const auto is_finite = [](double value) { return std::isfinite(value); };
  if (!is_finite(rope.scale) || !std::ranges::all_of(rope.frequencies, is_finite)) {
    scaling.throw_invalid_value(get_type_key(scaling), "gives a non-finite frequency or scale; check its settings");
  }
  return {rope,
          static_cast<Index>(std::clamp<double>(extended_context, context, std::numeric_limits<std::int32_t>::max()))};
}

}  // namespace rankwise
