#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <utility>

#include "generation/request_error.hpp"

namespace rankwise::server {

enum class Status : std::uint16_t {
  ok = 200,
  bad_request = 400,
  unauthorized = 401,
  forbidden = 403,
  not_found = 404,
  content_too_large = 413,
  unsupported_media_type = 415,
  client_closed_request = 499,  ///< nginx's status for a client that has disconnected.
  internal_error = 500,
  unavailable = 503,
};

/// An error response.
class HttpError : public RequestError {
 public:
  HttpError(Status status, const std::string& message, std::string parameter = {}, std::string code = {})
      : RequestError(message, std::move(parameter), std::move(code)), status_(status) {}

  Status get_status() const { return status_; }

 private:
  Status status_;
};

/// An `Error` without a status becomes 400, and any other exception 500.
inline HttpError to_http_error(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const HttpError*>(&exception)) return *error;
  if (const auto* error = dynamic_cast<const RequestError*>(&exception)) {
    return {Status::bad_request, error->what(), error->get_parameter(), error->get_code()};
  }
  return {dynamic_cast<const Error*>(&exception) != nullptr ? Status::bad_request : Status::internal_error,
          exception.what()};
}

/// Returns OpenAI's error object.
std::string serialize_error(const HttpError& error);

}  // namespace rankwise::server
