#pragma once

#include "generation/json_fields.hpp"

namespace rankwise::server {

/// Rewrites the fields of a stateless /v1/responses request as those of a chat request. Returns the fields that a
/// response object repeats.
Json convert_responses_request(JsonFields& fields);

}  // namespace rankwise::server
