#include <catch2/catch_test_macros.hpp>
#include <cstring>
#include <set>

#include "core/files.hpp"
#include "engine/tiny_engine.hpp"
#include "models/fp8_cache.hpp"

namespace rankwise::testing {
namespace {

/// Flips a low bit of every other byte of the tensors, which changes each element and keeps it finite.
void perturb_checkpoint(const std::filesystem::path& directory) {
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    if (entry.path().extension() != ".safetensors") continue;
    std::string bytes(std::filesystem::file_size(entry), '\0');
    InputFile(entry).read(0, std::as_writable_bytes(std::span(bytes)));
    std::uint64_t header_size = 0;
    std::memcpy(&header_size, bytes.data(), sizeof header_size);
    for (std::size_t i = sizeof header_size + header_size; i < bytes.size(); i += 2) bytes[i] ^= 2;
    write_file(entry, bytes);
  }
}

DEVICE_TEST("after a weight update, every family's results equal a fresh start's", "") {
  std::set<std::filesystem::path> families;
  std::vector<std::string> names = TinyModel::list_names();
  names.append_range(TinyModel::list_variant_names());
  for (const std::string& name : names) {
    if (!families.insert(std::filesystem::path(name).parent_path()).second) continue;
    CAPTURE(name);
    const TinyModel old_files(name);
    const TinyModel new_files(name);
    perturb_checkpoint(old_files.get_directory());
    const auto generate = [](Engine& engine) {
      const GenerateTask task{.max_tokens = 4, .logprobs = LogprobsOptions{1}};
      return flatten_logprobs(run_requests(engine, {{{1, 2, 3}, task}}).front());
    };
    const EngineConfig config{.context_length = 8, .max_sequence_length = 8};
    const LoadedModel fresh_model = load_model(new_files, device);
    Engine fresh_engine(fresh_model, config);
    const std::vector<double> expected = generate(fresh_engine);

    const LoadedModel model(
        get_world(), old_files.get_directory(), read_model_spec(old_files.get_directory()),
        {.rank = {.device = device, .thread_count = 1}, .dtype = DType::f32, .allows_weight_updates = true});
    Engine engine(model, config);
    CHECK(generate(engine) != expected);
    engine.run([&] { CHECK(engine.update_weights(new_files.get_directory()).error_or("").empty()); });
    CHECK(generate(engine) == expected);
  }
}

TEST_CASE("a weight update accepts the running FP8 cache scales, and rejects other ones") {
  const TinyModel old_files("llama/plain");
  const TinyModel new_files("llama/plain");
  old_files.store_kv_scales({{"k_scale", {0.03F}}, {"v_scale", {0.07F}}});
  new_files.store_kv_scales({{"k_scale", {0.03F}}, {"v_scale", {0.08F}}});
  ModelSpec spec = read_model_spec(old_files.get_directory());
  enable_fp8_cache(spec);
  const LoadedModel model(get_world(), old_files.get_directory(), spec,
                          {.rank = {.device = Device::cpu, .thread_count = 1}, .allows_weight_updates = true});
  CHECK(model.update_weights(old_files.get_directory()).has_value());
  CHECK(model.update_weights(new_files.get_directory()).error_or("").contains("other scales for --kv-dtype fp8"));
}

}  // namespace
}  // namespace rankwise::testing
