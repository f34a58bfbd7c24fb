#pragma once

#include "generation/text_processor.hpp"

namespace rankwise {

/// Returns the language of `request`'s replies as an xgrammar structural tag: optional reasoning, followed by content
/// or tool calls. Unless `enforces_all_tools`, a tool that is not strict takes any object as its arguments.
Json make_structural_tag(const GenerationRequest& request, const TextProcessor& processor, bool enforces_all_tools);

}  // namespace rankwise
