#!/usr/bin/env python3
"""Sends `serve` requests that are expensive to hold, and reports its peak memory and a one-token request's latency.

    benchmarks/serve_overload.py build/rankwise [--model MODEL]

Each load gets a new server on loopback, and is aborted after --seconds. It fails if the peak is over 512 MiB above the
idle size, KV pages aside, or if a one-token request waits a second or more.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from serve_harness import Json, Server, read_rss_mib, write_tiny_model

CONTEXT_LENGTH = 2048
PAGE_TOKENS = 64
MAX_GROWTH_MIB = 512
MAX_WAIT_SECONDS = 1
PROBE_INTERVAL_SECONDS = 0.1
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
PROBE = {"prompt": "Hello", "max_tokens": 1}


@dataclass
class Load:
    name: str
    route: str
    body: Json
    client_count: int = 1


def make_loads(echo_token_count: int) -> list[Load]:
    logprobs = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    logprobs |= {"max_tokens": 1000, "ignore_eos": True}
    echo = {"prompt": [10 + i % 50 for i in range(echo_token_count)], "echo": True, "logprobs": 20, "max_tokens": 1}
    long_text = "abcdefgh " * 450_000
    return [
        Load("n 512, top_logprobs 20, max_tokens 1000", CHAT, logprobs | {"n": 512}),
        Load("the same with n 384", CHAT, logprobs | {"n": 384}),
        Load(f"n 64, echo of {echo_token_count} tokens", COMPLETIONS, echo | {"n": 64}),
        Load("24 prompts of 4 MB", COMPLETIONS, {"prompt": long_text}, 24),
        Load("24 chats of 4 MB", CHAT, {"messages": [{"role": "user", "content": long_text}]}, 24),
    ]


def send_load(server: Server, route: str, body: bytes, deadline: float) -> str:
    """Returns the response's status, or "timed out" if it is incomplete at the deadline."""
    with closing(server.send(route, body)) as connection:
        connection.sock.settimeout(max(deadline - time.monotonic(), PROBE_INTERVAL_SECONDS))
        try:
            response = connection.getresponse()
            while response.read(1 << 20):
                if time.monotonic() > deadline:
                    return "timed out"
        except TimeoutError:
            return "timed out"
        return str(response.status)


def read_peak_mib(pid: int) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def measure_load(server: Server, load: Load, seconds: float, page_mib: float) -> bool:
    """Prints a row of the table. Returns true if the load is within both limits."""
    server.complete(PROBE)
    idle_mib = read_rss_mib(server.pid)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
    body = json.dumps(load.body).encode()
    start = time.monotonic()
    max_wait = max_page_count = 0.0
    with ThreadPoolExecutor(load.client_count) as threads:
        results = [
            threads.submit(send_load, server, load.route, body, start + seconds) for _ in range(load.client_count)
        ]
        while max_wait == 0 or not all(result.done() for result in results):
            time.sleep(PROBE_INTERVAL_SECONDS)
            probe_start = time.monotonic()
            server.complete(PROBE)
            max_wait = max(max_wait, time.monotonic() - probe_start)
            metrics = server.get_metrics()
            max_page_count = max(max_page_count, metrics["kv_pages_used"] + metrics["kv_pages_idle"])
    growth_mib, cache_mib = read_peak_mib(server.pid) - idle_mib, max_page_count * page_mib
    statuses = ", ".join(f"{count} x {status}" for status, count in Counter(r.result() for r in results).items())
    columns = [load.name, statuses, f"{time.monotonic() - start:.1f}", f"{growth_mib:.0f}", f"{cache_mib:.0f}"]
    print("|", " | ".join([*columns, f"{max_wait:.2f}"]), "|", flush=True)
    return growth_mib - cache_mib <= MAX_GROWTH_MIB and max_wait < MAX_WAIT_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--model", help="one with a chat template; by default the tests' tiny Llama")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=60, help="the longest that a load may run")
    parser.add_argument("--echo-tokens", type=int, default=1000)
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    with tempfile.TemporaryDirectory() as directory:
        model = arguments.model or str(write_tiny_model(Path(directory), CONTEXT_LENGTH))
        plan = json.loads(subprocess.check_output([binary, "plan", model, "--tp", "1", "--dtype", "bf16", "--json"]))
        page_mib = plan["ranks"][0]["kv_bytes_per_token"] * PAGE_TOKENS / 2**20 if arguments.device == "cpu" else 0
        print("| load | responses | seconds | peak MiB over idle | of which KV pages | longest wait, s |")
        print("| --- | --- | --- | --- | --- | --- |")
        failed_loads = []
        for load in make_loads(arguments.echo_tokens):
            with Server(binary, model, "--device", arguments.device, "--dtype", "bf16") as server:
                if not measure_load(server, load, arguments.seconds, page_mib):
                    failed_loads.append(load.name)
    if failed_loads:
        raise SystemExit(f"over {MAX_GROWTH_MIB} MiB or {MAX_WAIT_SECONDS} s: {'; '.join(failed_loads)}")


if __name__ == "__main__":
    main()
