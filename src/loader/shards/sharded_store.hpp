#pragma once

#include <filesystem>
#include <memory>

#include "loader/shards/manifest.hpp"
#include "loader/tensor_store.hpp"

namespace rankwise {

/// Reads the manifest. The rank files are opened on first use.
std::unique_ptr<TensorStore> open_sharded_store(const std::filesystem::path& directory);

}  // namespace rankwise
