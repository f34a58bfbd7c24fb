#pragma once

#include "cli/options.hpp"
#include "generation/generation_request.hpp"

namespace rankwise {

/// Unlike an option bound to a container, this one keeps every value as given, an empty one too.
void add_repeatable_option(CLI::App& command, const std::string& name, std::vector<std::string>& values,
                           const std::string& help);

void add_chat_template_flag(CommandRegistry& registry, CLI::App& command);

/// Adds the flags that `generate` and `chat` share. The sampling flags go to `Arguments`, and the others to `request`.
void add_generation_flags(CommandRegistry& registry, CLI::App& command, GenerationRequest& request);

}  // namespace rankwise
