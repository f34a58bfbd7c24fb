#!/usr/bin/env python3
"""Times one request for each feature through `generate`, `serve` and the library, and one ten times as large.

    benchmarks/interface_speed.py build HuggingFaceTB/SmolLM2-135M-Instruct

The time of `generate` includes its start-up. Each figure is the median of interleaved rounds, in new processes.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from growth import make_text
from serve_harness import Json, Server

PROMPT_LENGTH = 200
NEW_TOKEN_COUNT = 20


@dataclass(frozen=True)
class Feature:
    flags: dict[str, str] = field(default_factory=dict)
    # Takes the size multiplier, and returns the request's parameters that differ from the defaults.
    make_parameters: Callable[[int], Json] = lambda _: {}
    tp_size: int = 1

    def list_flags(self) -> list[str]:
        return [f"--tp={self.tp_size}", *(f"{name}={value}" if value else name for name, value in self.flags.items())]


def constrain_output(**constraint: object) -> Json:
    return {"ignore_eos": False, "structured_outputs": constraint}


def make_schema(property_count: int) -> Json:
    properties = {f"field_{i}": {"type": "string", "maxLength": 20} for i in range(property_count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def list_features(model: str) -> dict[str, Feature]:
    return {
        "none": Feature(),
        "two ranks": Feature(tp_size=2),
        "two ranks, split cache": Feature({"--kv-split": "sequence"}, tp_size=2),
        "exact": Feature({"--exact": ""}),
        "int4": Feature({"--quantize": "int4"}),
        "FP8 cache": Feature({"--kv-dtype": "fp8"}),
        "lookup": Feature({"--speculate": "lookup"}),
        "itself as the draft model": Feature({"--speculate": model}),
        "top-p and a penalty": Feature({}, lambda _: {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}),
        "logprobs": Feature({}, lambda _: {"logprobs": 20}),
        "prompt logprobs": Feature({}, lambda _: {"prompt_logprobs": 20}),
        "8 samples": Feature({}, lambda _: {"temperature": 1, "n": 8}),
        "regex": Feature({}, lambda k: constrain_output(regex=rf"(\w+ ){{{NEW_TOKEN_COUNT * k}}}")),
        "JSON schema": Feature({}, lambda k: constrain_output(json=make_schema(5 * k))),
    }


def time_command(build: Path, model: str, feature: Feature, body: Json) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as rows:
        print(json.dumps(body), file=rows, flush=True)
        command = [build / "rankwise", "generate", model, "--prompts", rows.name, "--json", *feature.list_flags()]
        start = time.perf_counter()
        subprocess.check_output([str(word) for word in command])
        return time.perf_counter() - start


def time_server(build: Path, model: str, feature: Feature, body: Json) -> float:
    with Server(build / "rankwise", model, *feature.list_flags()) as server:
        return server.time_completion(body)


def time_library(build: Path, model: str, feature: Feature, body: Json) -> float:
    launcher = [build / "rankwise", "launch", f"--ranks={feature.tp_size}", "--"] if feature.tp_size > 1 else []
    command = [*launcher, build / "benchmarks/library_driver", model, json.dumps(feature.flags), json.dumps(body)]
    return float(subprocess.check_output([str(word) for word in command]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("build", type=Path, help="the build directory")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only the features whose names contain this")
    options = parser.parse_args()
    print("| feature | generate | serve | library | 10x: generate | serve | library |\n" + "| --- " * 7 + "|")
    for name, feature in list_features(options.model).items():
        if options.only not in name:
            continue
        random.seed(1)
        seconds: list[float] = []
        for k in (1, 10):
            body: Json = {"prompt": make_text(PROMPT_LENGTH * k), "max_tokens": NEW_TOKEN_COUNT * k}
            body |= {"temperature": 0, "seed": 1, "ignore_eos": True} | feature.make_parameters(k)
            timers = (time_command, time_server, time_library)
            rounds = [
                [timer(options.build, options.model, feature, body) for timer in timers] for _ in range(options.rounds)
            ]
            seconds += map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in seconds) + " |", flush=True)


if __name__ == "__main__":
    main()
