#include "fuzz/harness.hpp"
#include "loader/weight_files.hpp"

namespace rankwise {

void fuzz_safetensors(std::string_view bytes) {
  read_every_tensor(*open_tensor_store(write_input_file(kWeightFile, bytes)));
}

}  // namespace rankwise
