#include "hub/settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <regex>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/parsing.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

fs::path get_user_home() {
  if (std::string home = get_environment_variable("HOME"); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  require(user != nullptr, "this user has no home directory for the Hugging Face cache; set HF_HOME");
  return user->pw_dir;
}

/// Replaces `$NAME` and `${NAME}` as Python's `os.path.expandvars` does: an unset variable is left unchanged.
std::string expand_variables(const std::string& text) {
  static const std::regex kReference(R"(\$(?:(\w+)|\{([^}]*)\}))");
  std::string expanded;
  std::string remainder = text;
  for (std::smatch match; std::regex_search(remainder, match, kReference); remainder = match.suffix()) {
    const char* const value = std::getenv((match.str(1) + match.str(2)).c_str());
    expanded += match.prefix().str() + (value != nullptr ? value : match.str());
  }
  return expanded + remainder;
}

fs::path expand_path(const std::string& path) {
  return expand_variables(path == "~" || path.starts_with("~/") ? get_user_home().string() + path.substr(1) : path);
}

std::string get_hub_home() {
  return get_environment_variable("HF_HOME", get_environment_variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface");
}

bool is_enabled(std::string value) {
  std::ranges::transform(value, value.begin(), [](unsigned char character) { return std::tolower(character); });
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds read_stall_timeout() {
  const std::string text = get_environment_variable("HF_HUB_DOWNLOAD_TIMEOUT", "30");
  const int seconds = parse_number<int>(text).value_or(0);
  require(seconds > 0, "HF_HUB_DOWNLOAD_TIMEOUT is {:?}; set it to a positive integer number of seconds", text);
  return std::chrono::seconds(seconds);
}

}  // namespace

HubSettings read_hub_settings() {
  std::string endpoint = get_environment_variable("HF_ENDPOINT", "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  require(endpoint.starts_with("https://") || endpoint.starts_with("http://"),
          "HF_ENDPOINT is {:?}; set it to a URL that starts with https://", endpoint);
  return {.cache = expand_path(get_environment_variable(
              "HF_HUB_CACHE", get_environment_variable("HUGGINGFACE_HUB_CACHE", get_hub_home() + "/hub"))),
          .endpoint = endpoint,
          .offline =
              is_enabled(get_environment_variable("HF_HUB_OFFLINE", get_environment_variable("TRANSFORMERS_OFFLINE"))),
          .sends_token = !is_enabled(get_environment_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
          .stall_timeout = read_stall_timeout(),
          .certificates = get_environment_variable("SSL_CERT_FILE")};
}

std::string read_hub_token() {
  std::string token = get_environment_variable("HF_TOKEN", get_environment_variable("HUGGING_FACE_HUB_TOKEN"));
  if (token.empty()) {
    const fs::path file = expand_path(get_environment_variable("HF_TOKEN_PATH", get_hub_home() + "/token"));
    // In a cache that several users share, the file may belong to another user.
    if (access(file.c_str(), R_OK) == 0) token = read_file(file);
  }
  std::erase_if(token, [](unsigned char character) { return std::isspace(character) != 0; });
  return token;
}

}  // namespace rankwise
