#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/range.hpp"

namespace rankwise {

/// A JSON object of settings. A null value counts as absent, and errors name the file and the key. Values are read as
/// bool, int, double, std::string, or a vector of int, double or std::string.
class Config {
 public:
  explicit Config(const std::filesystem::path& path);
  /// `origin` replaces the file name in error messages.
  Config(nlohmann::ordered_json json, std::string origin);

  /// Returns a copy in which each absent key of `defaults` has its default value. An explicit null stays null.
  Config with_defaults(std::initializer_list<std::pair<std::string_view, int>> defaults) const;
  Config with_defaults(const Config& defaults) const;

  bool has(std::string_view key) const;
  /// Returns true if the value is absent, null, `[]` or `{}`.
  bool is_empty(std::string_view key) const;
  /// Returns true for an explicit null, which a few settings distinguish from an absent key.
  bool is_null(std::string_view key) const;
  template <class T>
  std::optional<T> find(std::string_view key) const;
  template <class T>
  T get(std::string_view key, const T& fallback) const {
    return find<T>(key).value_or(fallback);
  }
  template <class T>
  T get(std::string_view key) const {
    require_key(key);
    return get(key, T{});
  }
  /// Throws unless the value is in [min, max]. T is int, Index or double.
  template <class T>
  T get_in_range(std::string_view key, T min, T max) const;

  /// Throws unless the value is a positive integer. An absent key gives `fallback`.
  int get_positive_int(std::string_view key, std::optional<int> fallback = std::nullopt) const;
  /// Throws unless the value is a positive number. An absent key gives `fallback`.
  double get_positive_number(std::string_view key, std::optional<double> fallback = std::nullopt) const;
  /// Returns a nested object, which is empty if `key` is absent.
  Config get_section(std::string_view key) const;
  /// Returns the elements of a list of objects. Throws if `key` is absent.
  std::vector<Config> get_section_list(std::string_view key) const;
  std::vector<std::string> list_keys() const;
  bool empty() const;

  /// Throws "FILE sets KEY to VALUE, which `reason`".
  [[noreturn]] void throw_invalid_value(std::string_view key, std::string_view reason) const;

 private:
  void require_key(std::string_view key) const;

  std::shared_ptr<const nlohmann::ordered_json> json_;
  std::string origin_;
};

/// Returns `eos_token_id` from generation_config.json, or else from config.json or its text_config.
std::vector<Token> read_stop_tokens(const std::filesystem::path& directory);

}  // namespace rankwise
