#pragma once

#include <filesystem>
#include <functional>

#include "cli/arguments.hpp"
#include "loader/export.hpp"

namespace rankwise {

using WriteWeights = std::function<void(const std::filesystem::path& source, const std::filesystem::path& directory,
                                        const ProgressCallbacks&)>;

/// Writes the `-o` directory from the model's auxiliary files and the weights that `write_weights` writes in `layout`,
/// and prints its name. Collective; only the root rank writes.
void write_model_directory(const World& world, const Arguments& arguments, const WriteWeights& write_weights,
                           WeightLayout layout = WeightLayout::hugging_face);

}  // namespace rankwise
