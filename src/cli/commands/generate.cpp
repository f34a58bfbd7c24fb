#include <ranges>
#include <utility>

#include "cli/completion_printer.hpp"
#include "cli/generation_flags.hpp"
#include "cli/launcher.hpp"
#include "cli/line_input.hpp"
#include "cli/model_files.hpp"
#include "cli/prompt_file.hpp"
#include "cli/resume_file.hpp"
#include "cli/text_output.hpp"
#include "core/log.hpp"
#include "generation/engine_request.hpp"

namespace rankwise {
namespace {

struct GenerateFlags {
  GenerationRequest request{.max_tokens = 256};
  bool resume = false;
};

std::vector<PromptRow> read_generate_input(const Arguments& arguments, const TextProcessor& processor,
                                           GenerationRequest request) {
  require(request.max_tokens > 0, "--max-tokens must be positive, not {}", request.max_tokens);
  request.sampling = arguments.sampling_overrides;
  if (request.sample_count > 1) request.sampling = merge_sampling(request.sampling, {.temperature = 1});
  processor.prepare_request(request);
  if (arguments.file) return read_prompt_file(*arguments.file, processor, request);
  request.sampling = merge_sampling_flags(request.sampling);
  request.prompts = {
      {arguments.tokens ? parse_tokens(*arguments.tokens) : processor.encode_text(arguments.prompt.value_or(""))}};
  processor.prepare_request(request);
  return {{std::move(request)}};
}

/// Returns one completion for each choice of a valid row, and one for each invalid row.
std::vector<CompletionPrinter::Completion> list_completions(std::vector<PromptRow> rows) {
  std::vector<CompletionPrinter::Completion> completions;
  for (PromptRow& row : rows) {
    const auto request = std::make_shared<const GenerationRequest>(std::move(row.request));
    for (Index index = 0; index < (row.error.empty() ? request->get_choice_count() : 1); ++index) {
      completions.emplace_back(row.id, request, index, row.error);
    }
  }
  return completions;
}

/// The root rank's side of `generate`. It validates the input before any weights are loaded.
class GenerateJob {
 public:
  GenerateJob(const ModelFiles& files, const Arguments& arguments, const GenerateFlags& flags, Output& output)
      : arguments_(arguments),
        processor_(files.make_text_processor()),
        completions_(list_completions(read_generate_input(arguments, *processor_, flags.request))),
        printer_(std::bind_front(&GenerateJob::write_text, this, std::ref(output)), get_format(),
                 arguments.file && is_stderr_terminal() && (arguments.output || !is_stdout_terminal())) {
    for (const auto& completion : completions_) {
      if (!completion.error.empty()) record_error(completion.error);
    }
    if (!flags.resume) return;
    const auto ids = completions_ | std::views::transform(&CompletionPrinter::Completion::id);
    resume_file_.emplace(arguments.output.value_or(""), std::vector<Json>(std::from_range, ids));
  }

  /// Returns the requests that remain to be run. Call it once.
  std::vector<Request> make_requests() {
    std::vector<Request> requests;
    for (auto& each : completions_ | std::views::drop(resume_file_ ? resume_file_->get_result_count() : 0)) {
      CompletionPrinter::Completion& completion = printer_.add_completion(std::move(each));
      if (!completion.error.empty()) continue;
      ChoiceCallbacks callbacks{std::bind_front(&CompletionPrinter::add_output, &printer_, std::ref(completion))};
      if (arguments_.file) {
        callbacks.on_error = [this, &completion](std::string_view message) {
          record_error(message);
          printer_.set_error(completion, message);
        };
      }
      requests.push_back(
          make_engine_request(*processor_, completion.request, completion.choice_index, std::move(callbacks)));
    }
    if (requests.empty()) printer_.print_available_output();
    return requests;
  }

  void require_no_errors() const {
    require(error_count_ == 0, "{} of {} results failed, and the others were written; the first error: {}",
            error_count_, completions_.size(), first_error_);
  }

 private:
  CompletionPrinter::Format get_format() const {
    using enum CompletionPrinter::Format;
    if (arguments_.json) return json;
    return processor_->find_tokenizer() != nullptr ? text : token_ids;
  }

  void write_text(Output& output, std::string_view text) {
    if (resume_file_) {
      resume_file_->append(text);
    } else {
      write_generated_text(output, arguments_, text);
    }
  }

  void record_error(std::string_view message) {
    log_warning(message);
    if (error_count_++ == 0) first_error_ = message;
  }

  const Arguments& arguments_;
  std::unique_ptr<const TextProcessor> processor_;
  std::vector<CompletionPrinter::Completion> completions_;
  CompletionPrinter printer_;
  std::optional<ResumeFile> resume_file_;
  Index error_count_ = 0;
  std::string first_error_;
};

void run_generate(const World& world, const Arguments& arguments, const GenerateFlags& flags) {
  Output output(world, flags.resume ? Arguments{} : arguments);
  const bool may_have_messages = arguments.file && is_jsonl_path(*arguments.file);
  const ModelFiles files(world, arguments, may_have_messages ? RequiredFiles::chat_template : RequiredFiles::tokenizer);
  std::optional<GenerateJob> job;
  std::vector<Request> requests;
  world.run_on_root([&] { requests = job.emplace(files, arguments, flags, output).make_requests(); });

  const Index request_count = world.broadcast_value(std::ssize(requests));
  if (request_count > 0) files.run_requests(std::move(requests), request_count);
  output.commit();
  world.run_on_root([&] { job->require_no_errors(); });
}

}  // namespace

void register_generate_command(CommandRegistry& registry) {
  constexpr Index kMaxSamples = 16384;
  auto [command, flags] =
      registry.add_command("generate", "Stream a completion", ExecutionMode::on_ranks, run_generate);
  Arguments& arguments = registry.get_arguments();
  GenerationRequest& request = flags.request;
  CLI::App& input = *command.add_option_group("input")->require_option(1);
  input.add_option("-p,--prompt", arguments.prompt, "The text to continue");
  input.add_option("--tokens", arguments.tokens, "The ids to continue, such as 1,2,3");
  input.add_option("--prompts", arguments.file, "A file with a prompt on each line, or a .jsonl file of requests")
      ->type_name("FILE");
  command.add_option("-n,--max-tokens", request.max_tokens, "The maximum number of new tokens")->capture_default_str();
  command.add_option("--samples", request.sample_count, "The number of samples of each prompt")
      ->check(CLI::Range(Index{1}, kMaxSamples));
  add_generation_flags(registry, command, request);
  command.add_option("--prompt-logprobs", request.prompt_top_logprob_count, "Like --logprobs, for the prompt's tokens");
  command.add_flag("--resume", flags.resume, "Append to the output file, and skip the results that it has")
      ->needs("--output", "--json")
      ->excludes("--force");
}

}  // namespace rankwise
