#pragma once

#include <vector>

#include "core/json.hpp"
#include "text/pipeline.hpp"

namespace rankwise {

// Each function parses one section of tokenizer.json, which may be null or a Sequence.

std::vector<Normalizer> read_normalizers(const Json& section);
std::vector<PreTokenizer> read_pre_tokenizers(const Json& section);
SpecialTokenFrame read_post_processors(const Json& section);
std::vector<Decoder> read_decoders(const Json& section);

}  // namespace rankwise
