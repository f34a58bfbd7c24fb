#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/range.hpp"

namespace rankwise {

/// Objects keep their keys in insertion order, as Python's do, which chat templates depend on. So key lookup takes
/// linear time, inserting a key invalidates references into the object, and `==` compares the order too.
using Json = nlohmann::ordered_json;

/// Copying or printing a value recurses, so parsers reject deeper nesting.
inline constexpr int kMaxJsonDepth = 64;

/// Parses JSON as Python writes it: `Infinity`, `-Infinity` and `NaN` are read as strings. An object with n keys takes
/// O(n log n) time, where `Json::parse` takes O(n²).
Json parse_json(std::string_view text);

/// Parses a file whose top level is an object.
Json read_json(const std::filesystem::path& path);

/// Serializes `json` on one line. Paths and quoted input may contain invalid UTF-8, which becomes U+FFFD.
std::string serialize_json(const Json& json);
/// Like `serialize_json`, with every object's keys sorted, so that values that differ only in key order compare equal.
std::string serialize_sorted_json(const Json& json);

/// Returns an object with the entries of `entries`, in linear time.
Json make_json_object(const std::map<std::string, Json>& entries);

/// Throws unless `value` is an integer in [0, 2⁶³).
Index to_index(const Json& value);
/// Throws unless `value` is a pair of such integers with begin <= end.
Range to_range(const Json& value);

}  // namespace rankwise
