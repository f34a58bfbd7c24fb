#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/files.hpp"
#include "core/json.hpp"

namespace rankwise::testing {

struct StoredTensor {
  std::string type;
  std::vector<Index> shape;
  std::string bytes;

  bool operator==(const StoredTensor&) const = default;
};

/// Reads the tensors of all safetensors files in `directory`, without the product's loader.
inline std::map<std::string, StoredTensor> read_stored_tensors(const std::filesystem::path& directory) {
  std::map<std::string, StoredTensor> tensors;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(directory)) {
    if (file.extension() != ".safetensors") continue;
    const std::string bytes = read_file(file);
    std::size_t length = 0;
    std::memcpy(&length, bytes.data(), 8);
    const Json header = Json::parse(bytes.substr(8, length));
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const std::vector<std::size_t> range = entry["data_offsets"];
      tensors[name] = {entry["dtype"], entry["shape"], bytes.substr(8 + length + range[0], range[1] - range[0])};
    }
  }
  return tensors;
}

/// Replaces the weight files of `directory` with one that contains `tensors`, without the product's writer.
inline void write_stored_tensors(const std::filesystem::path& directory,
                                 const std::map<std::string, StoredTensor>& tensors) {
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(directory)) {
    if (file.filename().string().contains(".safetensors")) std::filesystem::remove(file);
  }
  Json header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const std::array offsets{data.size(), data.size() + tensor.bytes.size()};
    header[name] = {{"dtype", tensor.type}, {"shape", tensor.shape}, {"data_offsets", offsets}};
    data += tensor.bytes;
  }
  const std::string text = header.dump();
  const auto length = std::bit_cast<std::array<char, 8>>(text.size());
  write_text(directory / "model.safetensors", std::string(length.begin(), length.end()) + text + data);
}

}  // namespace rankwise::testing
