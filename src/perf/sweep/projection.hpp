#pragma once

// Series whose times come partly or entirely from the cost model.

#include <span>

#include "perf/model/prediction.hpp"
#include "perf/sweep/results.hpp"

namespace rankwise::perf {

/// Adds the profile's time for each of a step's collectives to every projected size, whose rank ran without
/// communication. `mode` supplies the settings that `bench` does not report.
void add_modeled_all_reduces(SweepSeries& series, const ModelSpec& spec, const HardwareProfile& profile, RunMode mode);

/// Converts the predictions of `plan` to a series. `scenario` must have hardware.
SweepSeries make_predicted_series(const ModelSpec& spec, const Scenario& scenario,
                                  std::span<const Prediction> predictions);

}  // namespace rankwise::perf
