#pragma once

#include <functional>
#include <memory>
#include <stop_token>

#include "generation/output_parser.hpp"
#include "generation/text_processor.hpp"

namespace rankwise {

/// The receivers of one choice's results. They run on the engine's thread.
struct ChoiceCallbacks {
  /// Called for each generated token, until the output is finished.
  std::function<void(ChoiceOutput)> on_output;
  /// If set, it receives this choice's errors, which are otherwise thrown from the engine.
  std::function<void(std::string_view)> on_error;
};

/// Returns the engine's request for one choice of `request`, which `processor` has prepared. `cancellation` belongs
/// to this choice alone: a stop string triggers it, and so may the caller. `processor` must outlive the result.
Request make_engine_request(const TextProcessor& processor, std::shared_ptr<const GenerationRequest> request,
                            Index choice_index, ChoiceCallbacks callbacks, const std::stop_source& cancellation = {});

}  // namespace rankwise
