#include "fuzz/harness.hpp"

#include <fstream>
#include <numeric>

#include "core/temporary_directory.hpp"
#include "text/tokenizer.hpp"

namespace rankwise {

const std::filesystem::path& write_input_file(const std::filesystem::path& name, std::string_view bytes) {
  static const TemporaryDirectory directory;
  std::ofstream(directory.get_path() / name) << bytes;
  return directory.get_path();
}

void read_every_tensor(const TensorStore& store) {
  store.compute_fingerprint();
  for (const auto& [name, tensor] : store.get_tensors()) {
    const Region full_region = tensor.get_full_region();
    for (const Region& region : {full_region, Region{partition_evenly(full_region.rows.end, 1, 2),
                                                     partition_evenly(full_region.bytes.end, 1, 2)}}) {
      for_each_chunk(region, [&, &name = name](const Region& chunk, std::span<std::byte> memory) {
        store.read(name, chunk, {memory.data(), chunk.bytes.size()});
      });
    }
  }
}

void exercise_tokenizer(const std::filesystem::path& directory) {
  const Tokenizer tokenizer(directory);
  tokenizer.decode(tokenizer.encode("<s> It's 2024,\r\n\tthe cafe\u0301 said:  你好 🙂<|endoftext|> "));
  std::vector<Token> all_token_ids(64);
  std::ranges::iota(all_token_ids, -1);
  tokenizer.decode(all_token_ids);
}

}  // namespace rankwise

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) try {
  rankwise::RANKWISE_READER({data, size});
  return 0;
} catch (const rankwise::Error&) {
  return 0;
}
