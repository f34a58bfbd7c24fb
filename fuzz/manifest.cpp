#include "loader/shards/manifest.hpp"

#include "fuzz/harness.hpp"

namespace rankwise {

/// Copies the seed fixture's rank files next to the manifest, so that a valid manifest also exercises tensor reads.
void fuzz_manifest(std::string_view bytes) {
  namespace fs = std::filesystem;
  const fs::path& directory = write_input_file(kManifestFile, bytes);
  fs::copy("tests/data/shards/v1", directory, fs::copy_options::skip_existing | fs::copy_options::recursive);
  for (const Shard shard : {Shard{1, 3}, Shard{0, 1}}) {
    const std::unique_ptr<TensorStore> store = open_tensor_store(directory);
    store->prepare_for_shard(shard);
    read_every_tensor(*store);
  }
}

}  // namespace rankwise
