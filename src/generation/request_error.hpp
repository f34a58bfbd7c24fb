#pragma once

#include <string>
#include <utility>

#include "core/error.hpp"

namespace rankwise {

/// An invalid request, with the `param` and `code` of OpenAI's error object. Either may be empty.
class RequestError : public Error {
 public:
  explicit RequestError(const std::string& message, std::string parameter = {}, std::string code = {})
      : Error(message), parameter_(std::move(parameter)), code_(std::move(code)) {}

  const std::string& get_parameter() const { return parameter_; }
  const std::string& get_code() const { return code_; }

 private:
  std::string parameter_;
  std::string code_;
};

}  // namespace rankwise
