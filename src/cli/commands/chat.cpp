#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "cli/generation_flags.hpp"
#include "cli/model_files.hpp"
#include "cli/text_output.hpp"
#include "core/log.hpp"
#include "core/terminal.hpp"
#include "generation/engine_request.hpp"
#include "generation/request_error.hpp"

namespace rankwise {
namespace {

/// Set by the process that the user started, because a launcher may replace a rank's standard streams.
constexpr const char* kInteractiveVariable = "RANKWISE_CHAT_AT_TERMINAL";

struct ChatFlags {
  std::optional<std::string> system;
  std::string template_kwargs = "{}";
  GenerationRequest request{.is_chat = true};
};

Json parse_template_kwargs(const std::string& text) {
  try {
    return parse_json(text);
  } catch (const Error&) {
    fail(R"(--template-kwargs should be a JSON object, such as '{{"enable_thinking": false}}')");
  }
}

/// Returns the next line of standard input, or nothing at its end.
std::optional<std::string> read_input_line() {
  constexpr std::size_t kMaxLineBytes = 4 << 20;
  std::string line;
  for (char byte = 0; std::cin.get(byte) && byte != '\n'; line += byte) {
    require(line.size() < kMaxLineBytes, "a line of the input has over {}", format_bytes(kMaxLineBytes));
  }
  if (!std::cin && line.empty()) return std::nullopt;
  if (line.ends_with('\r')) line.pop_back();
  return std::string(strip_byte_order_mark(line));
}

Json make_chat_message(const char* role, const std::string& content) { return {{"role", role}, {"content", content}}; }

/// The root rank's side of a chat.
class Conversation {
 public:
  /// Validates the flags and the template, before any weights are loaded.
  Conversation(const ModelFiles& files, const Arguments& arguments, const ChatFlags& flags, Output& output)
      : arguments_(arguments),
        flags_(flags),
        output_(output),
        processor_(files.make_text_processor()),
        template_kwargs_(parse_template_kwargs(flags.template_kwargs)),
        sampling_(merge_sampling_flags(arguments.sampling_overrides, files.get_default_sampling())) {
    require(flags.request.max_tokens > 0, "--max-tokens must be positive, not {}", flags.request.max_tokens);
    clear_history();
    make_request("Hi");
  }

  void run(Engine& engine) {
    processor_->set_context_length(engine.get_limits().context_length);
    if (is_interactive_) print_and_flush("/clear starts over; /exit or Ctrl-D ends.\n");
    while (true) {
      if (is_interactive_) print_and_flush("\n> ");
      std::optional<std::string> line;
      engine.run_idle([&] { line = read_input_line(); });
      if (!line && is_interactive_) print_and_flush("\n");
      if (!line || line == "/exit") return;
      if (line == "/clear") {
        clear_history();
      } else if (line->find_first_not_of(" \t") != std::string::npos) {
        run_turn(engine, *line);
      }
    }
  }

 private:
  void clear_history() {
    history_ = Json::array();
    if (flags_.system) history_.push_back(make_chat_message("system", *flags_.system));
  }

  std::shared_ptr<const GenerationRequest> make_request(const std::string& user_message) const {
    Json messages = history_;
    messages.push_back(make_chat_message("user", user_message));
    auto request = std::make_shared<GenerationRequest>(flags_.request);
    request->sampling = sampling_;
    try {
      request->prompts = {{processor_->encode_chat(std::move(messages), template_kwargs_)}};
    } catch (const RequestError& error) {
      if (error.get_code() != TextProcessor::kContextLengthExceeded) throw;
      fail(
          "the context is full: with this message the conversation exceeds {} tokens; /clear starts over, or raise "
          "--max-context or --kv-memory if either is set",
          processor_->get_context_length());
    }
    processor_->prepare_request(*request);
    return request;
  }

  /// An interactive warning goes to standard output, so that it stays in order with the replies.
  void print_warning(std::string_view text) const {
    if (is_interactive_) {
      print_and_flush(fmt::format("[{}]\n", escape_control_characters(text)));
    } else {
      log_warning(text);
    }
  }

  void run_turn(Engine& engine, const std::string& user_message) {
    std::shared_ptr<const GenerationRequest> request;
    try {
      request = make_request(user_message);
    } catch (const Error& error) {
      if (!is_interactive_) throw;
      print_warning(error.what());
      return;
    }

    ChoiceOutput reply;
    const auto on_output = [&](ChoiceOutput next) {
      if (!arguments_.json) print_increment(reply, next);
      reply.append(std::move(next));
    };
    engine.submit_request(make_engine_request(*processor_, request, 0, {on_output}));
    while (engine.run_step()) {
    }

    Json record = serialize_choice(*request, reply);
    record.update({{"reasoning", reply.reasoning},
                   {"prompt_tokens", request->prompts.front().tokens.size()},
                   {"cached_tokens", reply.stats.cached_token_count}});
    write_result(arguments_.json ? record.dump() + "\n" : "\n");
    if (reply.finish == FinishReason::length && std::ssize(reply.tokens) < request->max_tokens) {
      print_warning(fmt::format("the reply ends here because the context of {} tokens is full; /clear starts over",
                                processor_->get_context_length()));
    }
    history_.push_back(make_chat_message("user", user_message));
    history_.push_back(make_chat_message("assistant", reply.text));
    if (!reply.reasoning.empty()) history_.back()["reasoning_content"] = reply.reasoning;
  }

  /// Reasoning is printed only in an interactive chat, dimmed.
  void print_increment(const ChoiceOutput& previous, const ChoiceOutput& next) {
    if (is_interactive_) {
      if (!next.reasoning.empty()) {
        print_and_flush(fmt::format("\x1B[2m{}\x1B[0m", escape_control_characters(next.reasoning)));
      }
      const bool has_reasoning = !previous.reasoning.empty() || !next.reasoning.empty();
      if (has_reasoning && previous.text.empty() && !next.text.empty()) print_and_flush("\n\n");
    }
    write_result(next.text);
  }

  void write_result(std::string_view text) {
    if (is_interactive_) print_and_flush(escape_control_characters(text));
    if (!is_interactive_ || arguments_.output) write_generated_text(output_, arguments_, text);
  }

  const Arguments& arguments_;
  const ChatFlags& flags_;
  Output& output_;
  const bool is_interactive_ = std::getenv(kInteractiveVariable) != nullptr;
  std::unique_ptr<TextProcessor> processor_;
  Json template_kwargs_;
  SamplingOverrides sampling_;
  Json history_;
};

void run_chat(const World& world, const Arguments& arguments, const ChatFlags& flags) {
  Output output(world, arguments);
  const ModelFiles files(world, arguments, RequiredFiles::chat_template);
  std::optional<Conversation> conversation;
  world.run_on_root([&] { conversation.emplace(files, arguments, flags, output); });

  files.run_engine(EngineConfig::make_serving_config(files.get_context_length(), 1, {}),
                   [&](Engine& engine) { engine.run([&] { conversation->run(engine); }); });
  output.commit();
}

}  // namespace

void register_chat_command(CommandRegistry& registry) {
  auto [command, flags] =
      registry.add_command("chat", "Hold a conversation, a message a line", ExecutionMode::on_ranks, run_chat);
  command.add_option("--system", flags.system, "The system message");
  command.add_option("-n,--max-tokens", flags.request.max_tokens,
                     "The maximum number of tokens in a reply; by default, all that fit");
  command.add_option("--template-kwargs", flags.template_kwargs, "Variables for the chat template")->type_name("JSON");
  registry.add_model_defaults_flag(command);
  add_generation_flags(registry, command, flags.request);
  command.preparse_callback([](std::size_t /*argument_count*/) {
    if (isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0) setenv(kInteractiveVariable, "1", 1);
  });
}

}  // namespace rankwise
