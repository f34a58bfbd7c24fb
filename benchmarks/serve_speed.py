#!/usr/bin/env python3
"""Times `rankwise serve` beside `generate --prompts` and llama.cpp's server, and prints a Markdown table.

    benchmarks/serve_speed.py build/rankwise MODEL [--llama-server PATH --gguf FILE]

The GGUF file should hold the same model in the same type. Each program works alone, on all the cores of this process.
A server and `generate` run in interleaved rounds, since a shared machine drifts; a percentage is the median of the
rounds' ratios. No prompt hits the prefix cache, except in the measurement of that cache.
"""

import argparse
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from serve_harness import Client, Server, read_cpu_seconds, read_sse_events, wait_until

WORDS = ["time", "year", "people", "way", "day", "thing", "life", "child", "world", "school", "state", "family"]
PROMPT_WORD_COUNT = 32
GENERATOR = random.Random(1)


def make_prompts(count: int) -> list[str]:
    return [" ".join(GENERATOR.choices(WORDS, k=PROMPT_WORD_COUNT)) for _ in range(count)]


def measure_http_throughput(client: Client, client_count: int, token_count: int, stream: bool) -> float:
    """Returns generated tokens per second, with one request per client."""

    def complete(prompt: str) -> int:
        body = {"prompt": prompt, "max_tokens": token_count, "temperature": 0, "ignore_eos": True}
        if not stream:
            return client.complete(body)["usage"]["completion_tokens"]
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with closing(client.send("/v1/completions", body)) as connection:
            return list(read_sse_events(connection.getresponse()))[-1]["usage"]["completion_tokens"]

    with ThreadPoolExecutor(client_count) as threads:
        start = time.perf_counter()
        return sum(threads.map(complete, make_prompts(client_count))) / (time.perf_counter() - start)


def measure_generate_throughput(command: list[str], prompt_count: int, token_count: int) -> float:
    """Returns generated tokens per second of `generate`, from the KV cache's allocation to the last result."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(*make_prompts(prompt_count), sep="\n", file=file, flush=True)
        flags = ["--prompts", file.name, "-n", str(token_count), "--ignore-eos", "--json", "--verbose"]
        with subprocess.Popen(command + flags, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            lines = [(time.perf_counter(), line) for line in process.stdout or ()]
    start = next(timestamp for timestamp, line in lines if b"allocated the workspace" in line)
    ends = [timestamp for timestamp, line in lines if line.startswith(b"{")]
    return len(ends) * token_count / (ends[-1] - start)


def measure_first_token_seconds(client: Client, prompt: list[int]) -> float:
    start = time.perf_counter()
    client.complete({"prompt": prompt, "max_tokens": 1, "temperature": 0})
    return time.perf_counter() - start


def measure_prefix_seconds(client: Client, length: int) -> list[float]:
    """Returns the time to first token without and with a cached prefix. 16 random tokens follow the prefix."""
    prefix = GENERATOR.choices(range(10, 100), k=length)
    return [measure_first_token_seconds(client, prefix + GENERATOR.choices(range(10, 100), k=16)) for _ in range(2)]


def measure_idle_cpu_utilization(server: Server, seconds: float) -> list[float]:
    before = {pid: read_cpu_seconds(pid) for pid in server.get_rank_pids()}
    time.sleep(seconds)
    return [(read_cpu_seconds(pid) - used) / seconds for pid, used in before.items()]


def is_healthy(client: Client) -> bool:
    try:
        return client.request("/health")[0] == 200
    except ConnectionError:
        return False


def report_throughput(name: str, client: Client, arguments: argparse.Namespace) -> None:
    generate = [str(arguments.binary.resolve()), "generate", arguments.model, "--tp", str(arguments.tp)]
    size = (arguments.clients, arguments.tokens)
    measure_http_throughput(client, arguments.clients, 2, stream=False)
    rounds = [
        (
            measure_generate_throughput(generate, *size),
            measure_http_throughput(client, *size, stream=False),
            measure_http_throughput(client, *size, stream=True),
        )
        for _ in range(arguments.rounds)
    ]
    for column, label in enumerate(("`generate --prompts`", name, f"{name}, streaming")):
        throughput = statistics.median(round_results[column] for round_results in rounds)
        ratio = statistics.median(round_results[column] / round_results[0] for round_results in rounds)
        print(f"| {label} | {throughput:.1f} tokens/s ({ratio:.1%}) |", flush=True)


def report_llama(arguments: argparse.Namespace) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client = Client(probe.getsockname()[1])
    flags = {
        "--model": arguments.gguf,
        "--host": "127.0.0.1",
        "--port": client.port,
        "--parallel": arguments.clients,
        "--ctx-size": arguments.clients * (4 * PROMPT_WORD_COUNT + arguments.tokens),
        "--threads": len(os.sched_getaffinity(0)),
    }
    command = [arguments.llama_server, *(str(argument) for pair in flags.items() for argument in pair)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_healthy(client))
            if process.poll() is not None:
                raise SystemExit(f"llama-server exited; run it to see the error: {' '.join(command)}")
            report_throughput("llama.cpp's server", client, arguments)
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model")
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf")
    numbers = {"tp": 1, "clients": 16, "tokens": 256, "rounds": 5, "prefix": 2000, "idle-seconds": 10}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"by default {default}")
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("--llama-server and --gguf require each other")
    binary, flags = arguments.binary.resolve(), ["--tp", str(arguments.tp)]

    print(f"| {arguments.clients} prompts at once, {arguments.tokens} new tokens each | result |\n| --- | --- |")
    with Server(binary, arguments.model, *flags) as server:
        report_throughput("`serve`", server, arguments)
        pairs = [measure_prefix_seconds(server, arguments.prefix) for _ in range(arguments.rounds)]
        cold, warm = map(statistics.median, zip(*pairs, strict=True))
        times = f"{cold * 1e3:.0f} ms, then {warm * 1e3:.0f} ms ({cold / warm:.1f}x)"
        print(f"| first token after a {arguments.prefix}-token prefix | {times} |")
        utilizations = ", ".join(
            f"{ratio:.1%}" for ratio in measure_idle_cpu_utilization(server, arguments.idle_seconds)
        )
        print(f"| CPU utilization of each idle rank | {utilizations} |", flush=True)
    if arguments.llama_server:
        report_llama(arguments)


if __name__ == "__main__":
    main()
