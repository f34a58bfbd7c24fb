#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace rankwise {

/// The settings from Hugging Face's environment variables.
struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;  ///< Without a trailing slash.
  bool offline = false;
  bool sends_token = true;
  std::chrono::seconds stall_timeout{};
  std::string certificates;  ///< The path of a CA bundle, or empty for the system's.
};

HubSettings read_hub_settings();

/// Returns the user's access token, or an empty string.
std::string read_hub_token();

}  // namespace rankwise
