#include "loader/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/json.hpp"

namespace rankwise {
namespace {

static_assert(std::endian::native == std::endian::little, "stored numbers are little-endian");

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr Index kLengthBytes = 8;
constexpr const char* kMetadata = "__metadata__";

int get_bit_width(const std::string& type_name) {
  static const std::map<std::string, int> kBits{
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"BOOL", 8},        {"U8", 8},      {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},       {"U32", 32},        {"I32", 32},    {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},        {"C64", 64},
  };
  const auto found = kBits.find(type_name);
  require(found != kBits.end(), "{:?} is not a safetensors type", type_name);
  return found->second;
}

bool has_weight_values(const TensorInfo& tensor) {
  constexpr std::array kQuantizedTypes{"F8_E4M3", "F8_E8M0", "I8", "U8", "I32"};
  return tensor.byte_count > 0 && (tensor.get_dtype() || std::ranges::contains(kQuantizedTypes, tensor.type_name));
}

/// Returns the 8-byte length prefix followed by the JSON header.
std::string read_header(const InputFile& file) {
  std::string header(kLengthBytes, '\0');
  file.read(0, std::as_writable_bytes(std::span(header)));
  reject_lfs_pointer(file.get_path(), header);
  require(!header.starts_with("GGUF") && !header.starts_with("PK\3\4"),
          "{} is a GGUF or pickled file under another name; use the model's safetensors release",
          file.get_path().string());
  std::uint64_t length = 0;
  std::memcpy(&length, header.data(), kLengthBytes);
  require(length <= kMaxHeaderBytes,
          "{} is not a safetensors file: it starts with a header length of {}; copy or download it again",
          file.get_path().string(), length);
  require(std::cmp_less_equal(kLengthBytes + length, file.size()),
          "{} is truncated inside its header; copy or download it again", file.get_path().string());
  header.resize(kLengthBytes + length);
  file.read(kLengthBytes, std::as_writable_bytes(std::span(header)).subspan(kLengthBytes));
  return header;
}

/// Fills `tensors` and `offsets`, which are relative to the header's end, and returns the tensors' total byte count.
Index parse_header(std::string_view text, TensorInfos& tensors, std::map<std::string, Index>& offsets) {
  const Json header = parse_json(text);
  require(header.is_object(), "it is not a JSON object");
  std::vector<std::pair<Index, Index>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadata) {
      require(entry.is_null() || (entry.is_object() && std::ranges::all_of(entry, &Json::is_string)),
              "its metadata is not an object of strings");
      continue;
    }
    const TensorInfo tensor = TensorInfo::from_json(entry);
    const Range range = to_range(entry.at("data_offsets"));
    require(range.size() == tensor.byte_count, "tensor {} does not fit its byte range", name);
    tensors.emplace(name, tensor);
    offsets.emplace(name, range.begin);
    ranges.emplace_back(range.begin, range.end);
  }
  std::ranges::sort(ranges);
  Index size = 0;
  for (const auto& [begin, end] : ranges) {
    require(begin == size, "its tensors {} at offset {}", begin < size ? "overlap" : "leave a gap", size);
    size = end;
  }
  return size;
}

}  // namespace

TensorInfo::TensorInfo(std::string type_name, Shape shape) : type_name(std::move(type_name)), shape(std::move(shape)) {
  Index bits = get_bit_width(this->type_name);
  bool overflows = false;
  for (const Index extent : this->shape) overflows |= __builtin_mul_overflow(bits, extent, &bits);
  require(!overflows && bits % 8 == 0, "the shape {} does not fit a 64-bit byte count", this->shape);
  byte_count = bits / 8;
}

TensorInfo TensorInfo::from_json(const Json& entry) {
  Shape shape;
  std::ranges::transform(entry.at("shape").get_ref<const Json::array_t&>(), std::back_inserter(shape), to_index);
  return {entry.at("dtype"), shape};
}

std::optional<DType> TensorInfo::get_dtype() const { return parse_safetensors_dtype(type_name); }

Index TensorInfo::get_element_size() const { return get_bit_width(type_name) / 8; }

bool TensorInfo::is_weight() const { return has_weight_values(*this) && (shape.size() == 1 || shape.size() == 2); }

bool TensorInfo::is_stack() const {
  return has_weight_values(*this) && (shape.size() == 3 || (shape.size() == 4 && type_name == "U8"));
}

Region TensorInfo::get_full_region() const {
  Index row_count = is_weight() ? shape.front() : 1;
  if (is_stack()) row_count = shape[0] * shape[1];
  return {{0, row_count}, {0, byte_count / row_count}};
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file(path) {
  const std::string header = read_header(file);
  header_checksum = compute_checksum(header);
  Index size = 0;
  try {
    size = parse_header(std::string_view(header).substr(kLengthBytes), tensors, offsets);
  } catch (const std::exception& error) {
    fail("{} has a corrupt header ({}); copy or download it again", path.string(), error.what());
  }
  const Index stored = file.size() - std::ssize(header);
  require(stored >= size, "{} is truncated: {} bytes are missing; copy or download it again", path.string(),
          size - stored);
  require(stored == size, "{} is corrupt: {} bytes follow its last tensor; copy or download it again", path.string(),
          stored - size);
  for (auto& [name, offset] : offsets) offset += std::ssize(header);
}

SafetensorsLayout::SafetensorsLayout(const TensorInfos& tensors) {
  std::multimap<int, std::string, std::greater<>> widest_first;
  for (const auto& [name, tensor] : tensors) widest_first.emplace(get_bit_width(tensor.type_name), name);
  std::map<std::string, Json> entries{{kMetadata, {{"format", "pt"}}}};
  Index size = 0;
  for (const auto& [bits, name] : widest_first) {
    const TensorInfo& tensor = tensors.at(name);
    entries[name] = {
        {"dtype", tensor.type_name}, {"shape", tensor.shape}, {"data_offsets", {size, size + tensor.byte_count}}};
    offsets[name] = std::exchange(size, size + tensor.byte_count);
  }
  std::string text = serialize_sorted_json(make_json_object(entries));
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(text.size());
  header = std::string(length.begin(), length.end()) + text;
  for (auto& [name, offset] : offsets) offset += std::ssize(header);
}

}  // namespace rankwise
