#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise::perf {

/// The arguments of a child process. A flag and its value are one argument, as in "--dtype=bf16".
using CommandLine = std::vector<std::string>;

inline CommandLine operator+(CommandLine first, const CommandLine& second) {
  first.append_range(second);
  return first;
}

/// Returns "--dtype" for "--dtype=bf16".
inline std::string get_flag_name(const std::string& argument) { return argument.substr(0, argument.find('=')); }

inline bool has_flag(const CommandLine& arguments, std::string_view name) {
  return std::ranges::contains(arguments, name, get_flag_name);
}

inline CommandLine remove_flags(CommandLine arguments, const std::set<std::string>& names) {
  std::erase_if(arguments, [&](const std::string& argument) { return names.contains(get_flag_name(argument)); });
  return arguments;
}

}  // namespace rankwise::perf
