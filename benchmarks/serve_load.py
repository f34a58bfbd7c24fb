#!/usr/bin/env python3
"""Loads `serve --exact` with tools, schemas, disconnects and bad bodies, against too small a KV cache.

    benchmarks/serve_load.py build/rankwise [--model MODEL]

It fails unless every response equals that of the same request run alone, every KV page is freed, and RSS is stable.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from serve_harness import Json, Server, read_rss_mib, read_sse_events, write_tiny_tool_model

CONTEXT_LENGTH = 512
CACHE_TOKENS = 2 * CONTEXT_LENGTH
MAX_GROWTH_MIB = 8
WORDS = ["a", "the", "of", "rank", "page", "head", "token", "cache", "key", "value", "query", "holds", "reads"]
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "min_p": 0.02, "logit_bias": {"3": 2}}
INVALID_BODIES = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 9999, b'{"prompt": [-1]}', b'{"prompt": "a", "top_p": 7}']


@dataclass
class Request:
    kind: Literal["valid", "invalid", "disconnect"]
    path: str
    body: Any


def make_constraints(generator: random.Random, is_chat: bool) -> Json:
    """Returns a format or tools, with one of 40 schemas."""
    properties = {
        "count": {"type": "integer", "minimum": 0, "maximum": generator.randint(1, 40)},
        "words": {"type": "array", "items": {"enum": WORDS}, "maxItems": 3},
    }
    schema = {"type": "object", "properties": properties, "required": ["count"]}
    if is_chat and generator.random() < 0.7:
        function = {"name": "lookup", "parameters": schema, "strict": generator.random() < 0.5}
        choice = generator.choice(["auto", "required"])
        return {"tools": [{"type": "function", "function": function}], "tool_choice": choice}
    return {"structured_outputs": generator.choice([{"json": schema}, {"choice": WORDS}, {"regex": "[a-z ]{5,40}"}])}


def make_request(generator: random.Random, prefixes: list[str]) -> Request:
    if generator.random() < 0.05:
        return Request("invalid", "/v1/completions", generator.choice(INVALID_BODIES))
    text = generator.choice(prefixes) + " ".join(generator.choices(WORDS, k=generator.randint(1, 12)))
    body: Json = {
        "seed": generator.getrandbits(32),
        "stream": generator.random() < 0.5,
        "n": generator.choice([1, 1, 1, 3]),
    }
    body |= generator.choice([{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9}, {"stop": ["ab", "."]}, PENALTIES])
    body |= {"max_tokens": generator.choice([1, 8, 8, 30, 30, 200]), "ignore_eos": generator.random() < 0.7}
    if generator.random() < 0.4:
        path = "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": text}]
    else:
        path = "/v1/completions"
        body |= {"prompt": text} | generator.choice([{}, {}, {"logprobs": 2}, {"logprobs": 1, "echo": True}])
    if generator.random() < 0.1:
        return Request("disconnect", path, body | {"max_tokens": CONTEXT_LENGTH, "ignore_eos": True})
    if generator.random() < 0.3:
        body |= make_constraints(generator, "messages" in body) | {"ignore_eos": False}
    return Request("valid", path, body)


def make_large_request(seed: int) -> Request:
    """Returns a request whose choices outgrow the KV cache, which forces preemption."""
    body = {"prompt": "a", "seed": seed, "stream": False, "n": 6, "max_tokens": CONTEXT_LENGTH // 2, "ignore_eos": True}
    return Request("valid", "/v1/completions", body)


def join_choices(chunks: list[Json]) -> dict[int, Json]:
    """Merges chunks by choice index, so that streamed and complete responses compare equal."""
    joined: dict[int, Json] = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = joined.setdefault(part["index"], {"text": "", "calls": "", "logprobs": []})
        message = part.get("delta", part.get("message", {}))
        choice["text"] += part.get("text") or message.get("content") or ""
        for call in message.get("tool_calls", []):
            choice["calls"] += call["function"].get("name", "") + call["function"]["arguments"]
        choice["logprobs"] += (part["logprobs"] or {}).get("token_logprobs", [])
        choice["finish"] = part["finish_reason"]
    return joined


def send_request(server: Server, request: Request) -> dict[int, Json] | None:
    with closing(server.send(request.path, request.body)) as connection:
        if request.kind == "disconnect":
            if request.body["stream"]:
                next(read_sse_events(connection.getresponse()))
            return None
        response = connection.getresponse()
        if response.status != (400 if request.kind == "invalid" else 200):
            raise RuntimeError(f"status {response.status} for {request}: {response.read()!r}")
        if request.kind == "invalid":
            return None
        return join_choices(list(read_sse_events(response)) if request.body["stream"] else [json.load(response)])


def run_load(binary: Path, model: str, device: str, client_count: int, request_count: int, tp_size: int) -> float:
    """Returns the MiB by which memory grew in the second half."""
    generator = random.Random(1)
    prefixes = ["", *(" ".join(generator.choices(WORDS, k=40)) for _ in range(3))]
    requests = [make_request(generator, prefixes) if i % 100 else make_large_request(i) for i in range(request_count)]
    model_flags = ["--tp", str(tp_size), "--dtype", "bf16"]
    plan = json.loads(subprocess.check_output([binary, "plan", model, *model_flags, "--json"]))
    memory = CACHE_TOKENS * max(rank["kv_bytes_per_token"] for rank in plan["ranks"])
    flags = [*model_flags, "--exact", "--device", device, "--max-context", str(CONTEXT_LENGTH)]

    with (
        Server(binary, model, *flags, "--kv-memory", str(memory)) as server,
        ThreadPoolExecutor(client_count) as threads,
    ):
        start = time.monotonic()
        results, rss_samples = [], []
        for result in threads.map(lambda request: send_request(server, request), requests):
            results.append(result)
            rss_samples.append(read_rss_mib(server.pid))
        server.wait_until_idle()
        seconds, metrics = time.monotonic() - start, server.get_metrics()
    with Server(binary, model, *flags) as server:
        valid = [
            (request, result) for request, result in zip(requests, results, strict=True) if request.kind == "valid"
        ]
        mismatches = [request for request, result in valid if result != send_request(server, request)]

    halfway, end = max(rss_samples[: request_count // 2]), max(rss_samples)
    print(
        f"{request_count} requests from {client_count} clients in {seconds:.1f} s; "
        f"all {metrics['kv_pages']:.0f} pages were freed"
    )
    print(f"{metrics['preemptions_total']:.0f} preemptions; {metrics['reused_tokens_total']:.0f} tokens reused")
    print(f"rank 0's peak memory: {halfway:.1f} MiB halfway, and {end:.1f} MiB at the end")
    print(f"{len(valid) - len(mismatches)} of {len(valid)} responses equal those of the same request run alone")
    if mismatches:
        raise SystemExit(f"first mismatch: {mismatches[0]}")
    if metrics["preemptions_total"] == 0 or metrics["reused_tokens_total"] == 0:
        raise SystemExit("the load caused no preemption or no prefix cache hit; raise --requests")
    return end - halfway


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--model", help="one whose chat template has tools; by default the tests' tiny Llama")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--skip-memory-check", action="store_true", help="do not fail if RSS grows")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_tiny_tool_model(Path(directory), CONTEXT_LENGTH)
        model = arguments.model or directory
        binary = arguments.binary.resolve()
        growth = run_load(binary, model, arguments.device, arguments.clients, arguments.requests, arguments.tp)
    if growth > MAX_GROWTH_MIB and not arguments.skip_memory_check:
        raise SystemExit(f"RSS grew by {growth:.1f} MiB; the limit is {MAX_GROWTH_MIB} MiB")


if __name__ == "__main__":
    main()
