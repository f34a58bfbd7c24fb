#pragma once

// --kv-dtype fp8. docs/how-to/fp8-cache.md describes it.

#include "loader/config.hpp"
#include "models/model_spec.hpp"

namespace rankwise {

/// Stores keys, values and MLA latents in FP8, with scales of 1. Throws if an attention variant of `model` cannot.
void enable_fp8_cache(ModelSpec& model);
bool has_fp8_cache(const ModelSpec& model);

/// Sets the scales of `model`, which `has_fp8_cache`, to those that `checkpoint` stores, if any. Throws if they, or the
/// kv_cache_scheme in `config`, describe anything but one static e4m3 scale for a layer's keys and one for its values.
void read_fp8_cache_scales(const Config& config, const Checkpoint& checkpoint, ModelSpec& model);

}  // namespace rankwise
