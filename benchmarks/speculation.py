#!/usr/bin/env python3
"""Times greedy decoding with and without speculation on speculation_prompts.json, and prints a Markdown table.

    benchmarks/speculation.py build/rankwise
    pip install --no-binary llama-cpp-python llama-cpp-python gguf safetensors ml_dtypes   # compiles llama.cpp
    benchmarks/speculation.py build/rankwise --llama-cpp

The three draft sources take turns on each prompt. A time runs from the first token to the last, so it includes the
draft model's prefill and excludes the model's. The models must use the ChatML template.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from serve_harness import Server, read_sse_events

PROMPTS: dict[str, list[str]] = json.loads(Path(__file__).with_name("speculation_prompts.json").read_text())
TOKEN_COUNTS = {"chat": 32, "code": 32, "editing": 64, "quoting": 64}
BASELINE_TOKEN_COUNT = 8  # Without speculation, the speed does not depend on the text.
BATCH_SIZE = 32
BATCH_TOKEN_COUNT = 5


@dataclass
class Measurement:
    """Excludes each completion's first token."""

    token_count: float = 0
    step_count: float = 0
    seconds: float = 0

    def __add__(self, other: "Measurement") -> "Measurement":
        return Measurement(
            self.token_count + other.token_count, self.step_count + other.step_count, self.seconds + other.seconds
        )

    def get_tokens_per_second(self) -> float:
        return self.token_count / self.seconds


Generator = Callable[[str, int], Measurement]


def time_request(server: Server, prompt: str | list[str], max_tokens: int) -> Measurement:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": isinstance(prompt, list)}
    accepted_before = server.get_metrics()["accepted_draft_tokens_total"]
    stream_fields = {"stream": True, "stream_options": {"include_usage": True}}
    with closing(server.send("/v1/completions", body | stream_fields)) as connection:
        events = [(time.perf_counter(), event) for event in read_sse_events(connection.getresponse())]
    server.wait_until_idle()
    accepted_count = server.get_metrics()["accepted_draft_tokens_total"] - accepted_before
    token_count = events[-1][1]["usage"]["completion_tokens"] - (len(prompt) if isinstance(prompt, list) else 1)
    return Measurement(token_count, token_count - accepted_count, events[-1][0] - events[0][0])


def print_row(task: str, results: list[Measurement]) -> None:
    baseline = results[0].get_tokens_per_second()
    cells = [task, f"{baseline:.1f}"]
    for result in results[1:]:
        speed = result.get_tokens_per_second()
        cells += [f"{speed:.1f} ({speed / baseline:.2f}×)", f"{result.token_count / result.step_count:.2f}"]
    print("| " + " | ".join(cells) + " |", flush=True)


def run_tasks(generators: list[Generator], prompt_count: int) -> None:
    """`generators` draft with nothing, by lookup, and with the draft model."""
    print("| task | tokens/s | lookup | tokens/step | draft model | tokens/step |\n" + "| --- " * 6 + "|")
    for generate in generators:
        generate("Once upon a time", 4)
    for task, messages in PROMPTS.items():
        totals = [Measurement() for _ in generators]
        for prompt_index, message in enumerate(messages[:prompt_count]):
            prompt = f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
            if prompt_index % 2 == 0:
                totals[0] += generators[0](prompt, BASELINE_TOKEN_COUNT)
            for index in (1, 2):
                totals[index] += generators[index](prompt, TOKEN_COUNTS[task])
        print_row(task, totals)


def run_rankwise(arguments: argparse.Namespace, flags: list[str]) -> None:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(Server(arguments.binary, arguments.model, "--speculate", source, *flags))
            for source in ("off", "lookup", arguments.draft_model)
        ]
        run_tasks([partial(time_request, server) for server in servers], arguments.prompts_per_task)
        batch = [f"{number}." for number in range(BATCH_SIZE)]
        print_row(f"batch {BATCH_SIZE}", [time_request(server, batch, BATCH_TOKEN_COUNT) for server in servers])


def run_llama_cpp(arguments: argparse.Namespace) -> None:
    from speculation_llama_cpp import open_generators

    def download_model(model: str) -> Path:
        return Path(subprocess.check_output([arguments.binary.resolve(), "download", model], text=True).strip())

    def wrap_generator(generate: Callable[[str, int], tuple[int, int, float]]) -> Generator:
        return lambda prompt, max_tokens: Measurement(*generate(prompt, max_tokens))

    with open_generators(download_model(arguments.model), download_model(arguments.draft_model)) as generators:
        run_tasks([wrap_generator(generate) for generate in generators], arguments.prompts_per_task)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, epilog="Other flags go to `rankwise serve`."
    )
    parser.add_argument("binary", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts-per-task", type=int, default=5)
    parser.add_argument("--llama-cpp", action="store_true", help="time llama.cpp instead")
    arguments, flags = parser.parse_known_args()
    if arguments.llama_cpp:
        run_llama_cpp(arguments)
    else:
        run_rankwise(arguments, flags)


if __name__ == "__main__":
    main()
