// The library's side of interface_speed.py:
//
//   library_driver MODEL FLAGS_JSON REQUEST_JSON
//
// FLAGS_JSON maps flags of `serve` to their values, and REQUEST_JSON is a body of /v1/completions. Prints the seconds
// that the request takes.

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <rankwise/language_model.hpp>

namespace {

using Json = nlohmann::json;

rankwise::ModelOptions read_model_options(const Json& flags) {
  return {.exact = flags.contains("--exact"),
          .quantize = flags.contains("--quantize") ? rankwise::Quantization::int4 : rankwise::Quantization::none,
          .fp8_kv_cache = flags.contains("--kv-dtype"),
          .split_kv_by_sequence = flags.contains("--kv-split"),
          .speculate = flags.value("--speculate", "off")};
}

rankwise::GenerationOptions read_generation_options(const Json& body) {
  rankwise::GenerationOptions options{.max_tokens = body.at("max_tokens"),
                                      .temperature = body.at("temperature"),
                                      .top_p = body.value("top_p", 1.0F),
                                      .seed = body.at("seed"),
                                      .repetition_penalty = body.value("repetition_penalty", 1.0F),
                                      .ignore_eos = body.at("ignore_eos"),
                                      .samples = body.value("n", 1),
                                      .regex = body.value("/structured_outputs/regex"_json_pointer, "")};
  if (body.contains("logprobs")) options.logprobs = body["logprobs"];
  if (body.contains("prompt_logprobs")) options.prompt_logprobs = body["prompt_logprobs"];
  if (const auto schema = "/structured_outputs/json"_json_pointer; body.contains(schema)) {
    options.json_schema = body[schema].dump();
  }
  return options;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: library_driver MODEL FLAGS_JSON REQUEST_JSON");
  const rankwise::Job job;
  rankwise::LanguageModel model(job, argv[1], read_model_options(Json::parse(argv[2])));
  const Json body = Json::parse(argv[3]);
  const auto start = std::chrono::steady_clock::now();
  model.generate({model.encode(body.at("prompt").get<std::string>())}, read_generation_options(body));
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (job.is_root()) std::cout << time.count() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
