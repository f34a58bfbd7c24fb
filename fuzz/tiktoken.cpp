#include "text/tiktoken.hpp"

#include "fuzz/harness.hpp"

namespace rankwise {

void fuzz_tiktoken(std::string_view bytes) {
  write_input_file("tokenizer_config.json", R"({"tokenizer_class": "TikTokenTokenizer"})");
  exercise_tokenizer(write_input_file(kTiktokenFile, bytes));
}

}  // namespace rankwise
