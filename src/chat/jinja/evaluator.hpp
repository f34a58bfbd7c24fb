#pragma once

#include "chat/jinja/parser.hpp"

namespace rankwise::jinja {

/// Renders a parsed template, within the caller's `Budget`. Threads may share `root`.
Text render(const Node& root, Variables variables);

}  // namespace rankwise::jinja
