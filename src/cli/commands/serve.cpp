#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "cli/address_file.hpp"
#include "cli/generation_flags.hpp"
#include "cli/launcher.hpp"
#include "cli/model_files.hpp"
#include "cli/output.hpp"
#include "core/log.hpp"
#include "server/server.hpp"

namespace rankwise {
namespace {

using server::ServerOptions;

/// Returns the keys of --api-key, or else those of the environment. An unusable key is an error, never an open server.
std::vector<std::string> resolve_api_keys(std::vector<std::string> keys) {
  const auto validate_key = [](std::string_view key, std::string_view source) {
    require(!key.empty(), "the API key is empty; give one in {0}, or remove {0}", source);
    const auto is_control = [](unsigned char byte) { return byte < ' ' || byte == '\x7F'; };
    require(!key.starts_with(' ') && !key.ends_with(' ') && std::ranges::none_of(key, is_control),
            "the API key in {} has a control character or an outer space, which a header cannot carry; remove it",
            source);
  };
  for (const std::string& key : keys) validate_key(key, "--api-key");
  for (const char* variable : {"RANKWISE_API_KEY", "VLLM_API_KEY"}) {
    const char* const key = std::getenv(variable);
    if (key != nullptr && keys.empty()) validate_key(keys.emplace_back(key), variable);
  }
  return keys;
}

ServerOptions resolve_server_options(ServerOptions options, const Arguments& arguments, const ModelFiles& files) {
  if (options.model_name.empty()) options.model_name = arguments.model;
  options.api_keys = resolve_api_keys(std::move(options.api_keys));
  require(!options.host.empty(), "--host is empty; give an address, such as 127.0.0.1");
  for (const std::string& origin : options.allowed_origins) {
    require(origin.contains("://") && std::ranges::count(origin, '/') == 2 && !origin.contains('*'),
            "--allowed-origin {:?} must be SCHEME://HOST or SCHEME://HOST:PORT, without a path or a wildcard", origin);
  }
  options.allows_weight_updates = arguments.load.allows_weight_updates;
  options.default_sampling = files.get_default_sampling();
  return options;
}

void log_cache_size(const EngineLimits& limits, Index requested_context) {
  log_info(fmt::format("the KV cache has {} pages of {} tokens", limits.page_count, kPageTokens));
  if (limits.context_length < requested_context) {
    log_warning(fmt::format("that cuts the context from {} tokens to {}; raise --kv-memory, or use more devices",
                            requested_context, limits.context_length));
  }
}

void run_serve(const World& world, const Arguments& arguments, const ServerOptions& options) {
  world.run_on_root([&] {
    if (arguments.output) remove_stale_address_file(*arguments.output);
  });
  Output output(world, arguments);
  const ModelFiles files(world, arguments, RequiredFiles::chat_template);
  std::unique_ptr<TextProcessor> processor;
  std::optional<server::Server> http_server;
  world.run_on_root([&] {
    processor = files.make_text_processor();
    http_server.emplace(resolve_server_options(options, arguments, files), *processor, get_drain_flag());
  });

  EngineConfig config = EngineConfig::make_serving_config(files.get_context_length(), options.max_requests, {});
  config.needs_all_logits = true;
  files.run_engine(config, [&](Engine& engine) {
    world.run_collectively([&] {
      if (!http_server) return;
      log_cache_size(engine.get_limits(), files.get_context_length());
      drain_on_sigterm();
      log_info(fmt::format("ready; SIGTERM to process {} finishes the open requests and stops", getpid()));
      const std::string url = http_server->get_url();
      output.write((arguments.json ? Json{{"pid", getpid()}, {"url", url}}.dump() : url) + "\n");
    });
    output.commit();
    engine.run([&] {
      std::optional<AddressFileLock> address_file;
      if (arguments.output) address_file.emplace(*arguments.output);
      if (http_server) http_server->run(engine);
    });
  });
}

}  // namespace

void register_serve_command(CommandRegistry& registry) {
  constexpr int kMaxPort = 65535;
  constexpr Index kMaxRequests = 16384;
  auto [command, options] = registry.add_command("serve", "Serve the OpenAI API", ExecutionMode::on_ranks, run_serve);
  command.add_option("--host", options.host, "The address to listen on")->capture_default_str();
  command.add_option("--port", options.port, "0 selects a free port")
      ->check(CLI::Range(0, kMaxPort))
      ->capture_default_str();
  command.add_option("--model-name,--served-model-name", options.model_name,
                     "What clients call the model; by default MODEL");
  add_repeatable_option(command, "--api-key", options.api_keys,
                        "Clients must send this key; may be repeated. RANKWISE_API_KEY keeps it out of ps");
  add_repeatable_option(command, "--allowed-host", options.allowed_hosts,
                        "Accept this Host header besides loopback names; may be repeated");
  add_repeatable_option(command, "--allowed-origin", options.allowed_origins,
                        "Allow web pages from this origin, such as https://example.com; may be repeated");
  command.add_flag("--allow-weight-update", registry.get_arguments().load.allows_weight_updates,
                   "Let clients replace the weights, with POST /update_weights_from_disk");
  add_chat_template_flag(registry, command);
  registry.add_engine_flags(command);
  registry.add_model_defaults_flag(command);
  command.add_option("--max-requests", options.max_requests, "The maximum number of completions, running or waiting")
      ->check(CLI::Range(Index{1}, kMaxRequests))
      ->capture_default_str();
  command.add_option("--max-body", options.max_body_bytes, "The largest request; by default 4MiB")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::Range(Index{1}, kMaxCount));
  command
      .add_option("--request-memory", options.request_memory_bytes,
                  "Host memory for all requests and their unsent output; by default 256MiB")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::PositiveNumber);
}

}  // namespace rankwise
