#!/usr/bin/env python3
"""Times every command that takes an input, on a small one and on one ten times as large, from its start to its exit.

benchmarks/growth.py build/rankwise HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from serve_harness import Json, Server

SHAPE_70B = Path(__file__).parent / "shapes/llama-70b"
WORDS = ("the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as", "with", "they", "at")

# Takes the size multiplier k (1 or 10), prepares the input, and returns the function to time.
Workload = Callable[[int], Callable[[], object]]


def make_text(word_count: int) -> str:
    """Returns random text with one token per word, so that no request hits the prefix cache."""
    return " ".join(random.choices(WORDS, k=word_count))


def list_command_workloads(binary: Path, model: str, work_directory: Path) -> dict[str, Workload]:
    def bind(*arguments: object, lines: str = "") -> Callable[[], object]:
        command = [str(argument) for argument in (binary, *arguments)]
        return partial(subprocess.run, command, input=lines, text=True, capture_output=True, check=True)

    def write_text(word_count: int, line_count: int = 1) -> Path:
        (path := work_directory / "text").write_text("".join(make_text(word_count) + "\n" for _ in range(line_count)))
        return path

    def make_token_ids(count: int) -> str:
        return ",".join(map(str, range(count)))

    to_directory = ("--force", "-o", work_directory / "output")
    to_file = ("--force", "-o", work_directory / "file")
    convert = ("convert", model, "--kv-rank", 192, *to_directory)

    def prepare_merge(k: int) -> Callable[[], object]:
        bind("shard", model, "--tp", 2 * k, "--force", "-o", work_directory / "shards")()
        return bind("merge", work_directory / "shards", *to_directory)

    return {
        "generate, 50 new tokens": lambda k: bind("generate", model, "-p", "Hi", "--ignore-eos", "-n", 50 * k),
        "generate, 10 prompts": lambda k: bind("generate", model, "--prompts", write_text(20, 10 * k), "-n", 16),
        "chat, 3 turns": lambda k: bind("chat", model, "-n", 16, lines=f"{make_text(20)}\n" * 3 * k),
        "logits, 100 tokens": lambda k: bind("logits", model, "--tokens", make_token_ids(100 * k), *to_file),
        "perplexity, 500 tokens": lambda k: bind("perplexity", model, write_text(500 * k)),
        "tokenize, 100,000 words": lambda k: bind("tokenize", model, "--file", write_text(100_000 * k)),
        "bench, a context of 500": lambda k: bind("bench", model, f"decode:4:{500 * k}"),
        "bench, a prompt of 200": lambda k: bind("bench", model, f"prefill:1:{200 * k}"),
        "plan, 6 sizes of 70B": lambda k: bind("plan", SHAPE_70B, "--hardware", "h100", "--tp", f"1..{6 * k}"),
        "profile, 1 rank": lambda k: bind("profile", "--tp", k),
        "scale, 1 size": lambda k: bind("scale", model, "--tp", f"1..{k}", "--context", 64, *to_directory),
        "shard, 2 ranks": lambda k: bind("shard", model, "--tp", 2 * k, *to_directory),
        "merge, 2 ranks": prepare_merge,
        "convert, calibrated on 500 tokens": lambda k: bind(*convert, "--calibration", write_text(500 * k)),
        "compare, 500 tokens": lambda k: bind("compare", model, write_text(500 * k), "--context", 512),
    }


def list_request_workloads(server: Server) -> dict[str, Workload]:
    def bind(**body: object) -> Callable[[], object]:
        return partial(server.complete, {"prompt": make_text(20), "max_tokens": 16, "ignore_eos": True} | body)

    def prepare_concurrent_requests(k: int) -> Callable[[], object]:
        requests = [bind() for _ in range(10 * k)]
        return lambda: list(ThreadPoolExecutor(len(requests)).map(lambda send: send(), requests))

    def prepare_chat(k: int) -> Callable[[], object]:
        messages: list[Json] = [{"role": "user", "content": make_text(5)} for _ in range(20 * k)]
        return partial(server.request, "/v1/chat/completions", {"messages": messages, "max_tokens": 1})

    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "min_p": 0.05}
    return {
        "serve, 50 new tokens": lambda k: bind(max_tokens=50 * k),
        "serve, 50 new tokens with penalties": lambda k: bind(max_tokens=50 * k, **penalties),
        "serve, a prompt of 200": lambda k: bind(prompt=make_text(200 * k), max_tokens=1),
        "serve, a prompt of 200 with logprobs": lambda k: bind(prompt=make_text(200 * k), echo=True, logprobs=5),
        "serve, 4 choices after 500 tokens": lambda k: bind(prompt=make_text(500), n=4 * k),
        "serve, 10 clients": prepare_concurrent_requests,
        "serve, a chat of 20 messages": prepare_chat,
    }


def print_row(name: str, workload: Workload) -> None:
    seconds = []
    for k in (1, 10):
        timed = workload(k)
        start = time.perf_counter()
        timed()
        seconds.append(time.perf_counter() - start)
    print(f"| {name} | {seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[1] / seconds[0]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model")
    parser.add_argument("--only", default="", help="run only the rows whose names contain this")
    options = parser.parse_args()
    random.seed(1)
    print("| small input | seconds | ten times it | ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as work_directory, Server(options.binary, options.model) as server:
        workloads = list_command_workloads(options.binary, options.model, Path(work_directory))
        for name, workload in (workloads | list_request_workloads(server)).items():
            if options.only in name:
                print_row(name, workload)


if __name__ == "__main__":
    main()
