#!/usr/bin/env python3
"""Times POST /update_weights_from_disk beside a start-up's weight loading, both from the page cache.

    benchmarks/serve_update.py build/rankwise MODEL_DIRECTORY [--rounds 5] [SERVE_FLAG ...]

Each round starts a server, and reloads the same checkpoint into it. It fails if a completion changes.
"""

import argparse
import json
import re
import statistics
import time
from pathlib import Path

from serve_harness import Server

PROBE = {"prompt": "The capital of France", "max_tokens": 4, "temperature": 0, "logprobs": 1}


def measure_round(binary: Path, model: Path, flags: list[str]) -> tuple[float, float]:
    """Returns the slowest rank's loading time at start-up, and the duration of the update request."""
    with Server(binary, model, "--allow-weight-update", "--verbose", *flags) as server:
        startup_seconds = max(map(float, re.findall(r"rank \d+ read .* in ([\d.]+) s", server.log.read_text())))
        expected = server.complete(PROBE)["choices"]
        start = time.monotonic()
        status, body = server.request("/update_weights_from_disk", {"model_path": str(model)})
        update_seconds = time.monotonic() - start
        if status != 200 or server.complete(PROBE)["choices"] != expected:
            raise SystemExit(f"the update failed, or changed a completion: {json.loads(body)}")
    return startup_seconds, update_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    binary, model = arguments.binary.resolve(), arguments.model.resolve()
    rounds = [measure_round(binary, model, flags) for _ in range(1 + arguments.rounds)][1:]
    startup, update = map(statistics.median, zip(*rounds, strict=True))
    print(f"start-up loading: {startup:.3f} s; update: {update:.3f} s, or {update / startup:.2f} times as long")


if __name__ == "__main__":
    main()
