#include "fuzz/harness.hpp"

namespace rankwise {

void fuzz_tokenizer(std::string_view bytes) { exercise_tokenizer(write_input_file("tokenizer.json", bytes)); }

}  // namespace rankwise
