#pragma once

#include <string_view>

#include "cli/output.hpp"
#include "generation/output_parser.hpp"

namespace rankwise {

bool is_stdout_terminal();

/// Returns the `--json` keys of a finished choice of `request` that `generate` and `chat` share.
Json serialize_choice(const GenerationRequest& request, const ChoiceOutput& output);

/// Writes text that a model generated. Control characters are escaped on a terminal, and unchanged in a pipe or file.
void write_generated_text(Output& output, const Arguments& arguments, std::string_view text);

}  // namespace rankwise
