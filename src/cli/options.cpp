#include "cli/options.hpp"

#include <ranges>
#include <utility>

#include "cli/tracing.hpp"
#include "core/parsing.hpp"
#include "loader/quantization/online_tensor.hpp"

namespace rankwise {

CLI::App& CommandRegistry::add_command(const std::string& name, const std::string& help, ExecutionMode mode,
                                       Invocation::Handler run) {
  Arguments& target = get_arguments();
  CLI::App& command = *app_.add_subcommand(name, help);
  command.callback([&invocation = invocation_, run = std::move(run), mode] {
    invocation.run = wrap_with_tracing(run);
    invocation.runs_on_ranks = mode == ExecutionMode::on_ranks;
  });
  command.add_option("MODEL", target.model, "A model directory (Hugging Face, sharded or converted), or a hub id")
      ->required();
  command.add_option("--revision", target.revision, "The hub branch, tag or commit; by default main");
  command.add_option("-o,--output", target.output, "Write the results to this file")->type_name("FILE");
  command.add_flag("--force", target.force, "Overwrite an existing output file");
  command.add_flag("--json", target.json, "Machine-readable results");
  if (mode == ExecutionMode::on_ranks) {
    add_tp_size_flag(command);
    add_runtime_flags(command);
    add_tensor_split_flag(command);
    command.add_option("--trace", target.trace, "Write a Perfetto timeline of each rank's operations")
        ->type_name("FILE");
  }
  return command;
}

void CommandRegistry::remove_model_options(CLI::App& command) {
  for (const char* name : {"MODEL", "--revision", "--exact", "--quantize", "--sparse-budget", "--max-context",
                           "--kv-memory", "--tensor-split"}) {
    command.remove_option(command.get_option(name));
  }
}

void CommandRegistry::require_output_directory(CLI::App& command) {
  command.get_option("--output")->description("The output directory")->type_name("DIR")->required();
  command.get_option("--force")->description("Overwrite an existing output directory");
}

CLI::Option& CommandRegistry::add_tp_size_flag(CLI::App& command) {
  return *command.add_option("--tp,--tensor-parallel-size", get_arguments().tp_size, "The tensor-parallel size")
              ->check(CLI::Range(1, kMaxRanks));
}

void CommandRegistry::add_model_flags(CLI::App& command) {
  std::map<std::string, std::optional<DType>> dtypes{{"auto", std::nullopt},
                                                     {"float32", DType::f32},
                                                     {"float16", DType::f16},
                                                     {"half", DType::f16},
                                                     {"bfloat16", DType::bf16}};
  for (const DType dtype : kDTypes) dtypes.emplace(get_dtype_name(dtype), dtype);
  add_enum_option(command, "--dtype", get_arguments().load.dtype, dtypes,
                  "The type of weights and activations; auto is the checkpoint's");
  add_quantize_flag(command);
  command.add_flag("--exact", get_arguments().load.rank.exact, "Bitwise-identical logits at every --tp and batch size");
  add_enum_option(command, "--kv-split", get_arguments().spec.splits_sequence, {{"heads", false}, {"sequence", true}},
                  "Whether ranks that share a KV head each store all of it (heads), or divide its pages (sequence)");
  add_enum_option(command, "--kv-dtype", get_arguments().spec.has_fp8_cache, {{"auto", false}, {"fp8", true}},
                  "The type of the KV cache; auto is --dtype");
  command
      .add_option("--sparse-budget", get_arguments().spec.sparse_budget,
                  "The maximum number of cached tokens per query")
      ->check(CLI::Range(Index{1}, kMaxCount));
}

CLI::Option& CommandRegistry::add_quantize_flag(CLI::App& command) {
  using enum WeightEncoding;
  std::map<std::string, WeightEncoding> encodings;
  for (const WeightEncoding each : {dense, fp8_e4m3, int8, int4}) encodings.emplace(get_encoding_name(each), each);
  return add_enum_option(command, "--quantize", get_arguments().spec.online_encoding, encodings,
                         "Quantize the weights of an unquantized model, with the LM head in int8");
}

CLI::Option& CommandRegistry::add_tensor_split_flag(CLI::App& command) {
  const auto assign_split = [&options = get_arguments().load.rank](const std::string& text) {
    options.splits_by_free_memory = text == "auto";
    if (options.splits_by_free_memory) return;
    std::vector<double> shares;
    for (const auto field : std::views::split(text, ',')) {
      shares.push_back(parse_number<double>(std::string_view(field)).value_or(0));
    }
    try {
      options.tensor_split = TensorSplit(shares);
    } catch (const Error&) {
      throw CLI::ValidationError("--tensor-split",
                                 fmt::format("expected auto, or numbers from {} to {} such as 3,1; got {}",
                                             TensorSplit::kMinShare, TensorSplit::kMaxShare, text));
    }
  };
  return *command
              .add_option_function<std::string>("--tensor-split", assign_split,
                                                "Each rank's relative share, such as 3,1; auto follows free memory")
              ->type_name("LIST");
}

void CommandRegistry::add_kv_memory_flag(CLI::App& command) {
  command.add_option("--kv-memory", get_arguments().kv_memory, "The maximum KV cache size per rank, such as 4GiB")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::PositiveNumber);
}

CLI::Option& CommandRegistry::add_all_reduce_flag(CLI::App& command) {
  return add_enum_option(
      command, "--all-reduce", get_arguments().load.rank.all_reduce,
      {{"auto", AllReduceKind::automatic}, {"nccl", AllReduceKind::nccl}, {"direct", AllReduceKind::direct}},
      "The GPU all-reduce; auto is direct for small messages on one host, if verification succeeds");
}

void CommandRegistry::add_runtime_flags(CLI::App& command) {
  constexpr double kMaxSeconds = 1e9;
  Arguments& target = get_arguments();
  RankOptions& rank = target.load.rank;
  add_model_flags(command);
  add_enum_option(command, "--device", rank.device,
                  {{"auto", Device::automatic}, {"cpu", Device::cpu}, {"cuda", Device::cuda}},
                  "auto is CUDA if every rank sees a GPU");
  command
      .add_option("--threads", rank.thread_count, "Threads per rank; by default the cores are divided among the ranks")
      ->check(CLI::Range(1, 1024));
  add_enum_option(command, "--instruction-set", rank.instruction_set,
                  {{"auto", InstructionSet::best},
                   {"avx512", InstructionSet::avx512},
                   {"avx2", InstructionSet::avx2},
                   {"baseline", InstructionSet::baseline}},
                  "The newest x86 instruction set to use");
  add_all_reduce_flag(command);
  add_enum_option(command, "--overlap", rank.overlap,
                  {{"auto", OverlapMode::automatic}, {"on", OverlapMode::on}, {"off", OverlapMode::off}},
                  "Overlap a GPU prefill's all-reduces with GEMMs; auto does so where it is predicted to be faster");
  command.add_option("--gpus", rank.gpus, "The GPUs to use on each host, such as 0,2")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--max-context,--max-model-len", target.max_context, "The maximum sequence length, in tokens")
      ->check(CLI::Range(Index{1}, kMaxCount));
  add_kv_memory_flag(command);
  command.add_flag("!--no-graphs,!--enforce-eager", target.use_cuda_graphs,
                   "Launch every kernel, instead of replaying CUDA graphs");
  command.add_flag("--verbose", target.verbose, "Log the bytes read and the duration of each start-up stage");
  command.add_option("--timeout", target.timeout, "The timeout for an unresponsive rank; 0 disables it")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, kMaxSeconds));
}

void CommandRegistry::add_engine_flags(CLI::App& command) {
  Arguments& target = get_arguments();
  command
      .add_option("--gpu-memory-utilization", target.memory_utilization,
                  "The KV cache's maximum fraction of the free memory")
      ->check(CLI::PositiveNumber & CLI::Range(0.0, 1.0));
  command.add_option("--max-num-seqs", target.max_running_sequences, "The maximum number of sequences in a batch")
      ->check(CLI::Range(Index{1}, kMaxCount));
  command.add_option("--max-num-batched-tokens", target.max_step_token_count, "The maximum number of tokens in a step")
      ->check(CLI::Range(Index{1}, kMaxCount));
  command.add_flag("!--no-enable-prefix-caching", target.allows_prefix_caching, "Disable the prefix cache");
  const auto assign_speculation = [&target](const std::string& source) {
    if (source.empty()) throw CLI::ValidationError("--speculate", "expected off, lookup or a model");
    target.speculation = parse_speculation(source);
    target.draft_model = source;
  };
  command
      .add_option_function<std::string>("--speculate", assign_speculation,
                                        "The source of draft tokens: the sequence's own text, or a smaller model")
      ->type_name("off|lookup|MODEL");
  command.add_option("--num-speculative-tokens", target.draft_length, "A fixed draft length; by default it adapts")
      ->check(CLI::Range(Index{1}, kMaxDraftLength));
}

void CommandRegistry::add_sampling_flags(CLI::App& command) {
  SamplingOverrides& target = get_arguments().sampling_overrides;
  command.add_option("--temperature", target.temperature, "Sample at this temperature; 0 is greedy");
  command.add_option("--top-k", target.top_k, "Sample among the k most probable tokens");
  command.add_option("--top-p", target.top_p, "Sample among the most probable tokens with this cumulative probability");
  command.add_option("--min-p", target.min_p, "Sample among tokens with at least this fraction of the top probability");
  command.add_option("--repetition-penalty", target.repetition_penalty,
                     "Values above 1 penalize tokens in the prompt and the output");
  command.add_option("--presence-penalty", target.presence_penalty,
                     "Subtracted once from the logit of each generated token");
  command.add_option("--frequency-penalty", target.frequency_penalty,
                     "Subtracted from a token's logit for each occurrence");
  command.add_option("--seed", target.seed, "Sample with this seed");
}

void CommandRegistry::add_model_defaults_flag(CLI::App& command) {
  command.add_flag("!--no-model-defaults", get_arguments().use_model_defaults,
                   "Ignore the sampling settings in generation_config.json");
}

void CommandRegistry::add_prefill_flag(CLI::App& command) {
  command.add_option("--prefill", get_arguments().prefill, "Prefill this many tokens, and decode the rest one by one")
      ->check(CLI::Range(Index{0}, kMaxCount));
}

}  // namespace rankwise
