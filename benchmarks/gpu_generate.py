#!/usr/bin/env python3
"""On a random checkpoint of full size, times the first token, and a token of `generate` and `serve` beside `bench`.

    benchmarks/gpu_generate.py build/rankwise [--shape llama-8b] [--device cuda]

It writes the checkpoint to a temporary directory, so the files are in the page cache.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from serve_harness import Json, Server

PROMPT_LENGTH = 768
NEW_TOKEN_COUNT = 512
# The request's parameters, and the flags that give `bench` the same sampling. It has none for logprobs.
SETTINGS: dict[str, tuple[Json, list[str]]] = {
    "greedy": ({"temperature": 0}, []),
    "top-p": ({"temperature": 1, "top_p": 0.9}, ["--top-p", "0.9"]),
    "logprobs": ({"temperature": 0, "logprobs": 5}, []),
}


def time_first_output(command: list[str]) -> float:
    """Returns the seconds from the start of `command` to its first byte of output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode != 0:
        raise SystemExit("generate failed")
    return seconds


def time_generate(command: list[str], body: Json) -> float:
    """Returns the seconds between two rows' results, which excludes start-up and the first use of kernels."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as rows:
        print(json.dumps(body | {"max_tokens": 2}), json.dumps(body), sep="\n", file=rows, flush=True)
        flags = ["--prompts", rows.name, "--json", "--max-num-seqs", "1"]
        with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            first_time, second_time = (time.perf_counter() for _ in process.stdout)
    return second_time - first_time


def measure_token_ms(time_body: Callable[[Json], float], parameters: Json) -> float:
    """Subtracts the time of a one-token completion, which is the prefill's."""
    body = parameters | {"prompt": list(range(PROMPT_LENGTH)), "ignore_eos": True}
    _, short, long = (time_body(body | {"max_tokens": count}) for count in (2, 1, 1 + NEW_TOKEN_COUNT))
    return (long - short) / NEW_TOKEN_COUNT * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--shape", default="llama-8b")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    config = transformers.AutoConfig.from_pretrained(Path(__file__).parent / "shapes" / arguments.shape)
    with tempfile.TemporaryDirectory() as directory:
        with torch.device(arguments.device):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
        torch.cuda.empty_cache()
        vocabulary = {f"t{token}": token for token in range(config.vocab_size)}
        tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
        Path(directory, "tokenizer.json").write_text(json.dumps(tokenizer))

        model = [directory, "--device", arguments.device]
        generate = [arguments.binary, "generate", *model]
        print(f"first token after {time_first_output([*generate, '--tokens', '1,2,3', '-n', '2']):.2f} s")
        print("| sampling | bench ms | generate ms | serve ms |\n" + "| --- " * 4 + "|")
        for name, (parameters, flags) in SETTINGS.items():
            case = f"decode:1:{PROMPT_LENGTH + NEW_TOKEN_COUNT // 2}"
            bench = [arguments.binary, "bench", *model, case, "--json", "--no-limit", *flags]
            bench_ms = json.loads(subprocess.check_output(bench))["ms"]
            times = [measure_token_ms(partial(time_generate, generate), parameters)]
            with Server(arguments.binary, *model, "--no-enable-prefix-caching") as server:
                times.append(measure_token_ms(server.time_completion, parameters))
            cells = " | ".join(f"{ms:.3f} ({ms / bench_ms - 1:+.1%})" for ms in times)
            print(f"| {name} | {bench_ms:.3f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
