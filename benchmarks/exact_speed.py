#!/usr/bin/env python3
"""Times `rankwise bench` with and without --exact, in interleaved rounds, and prints a Markdown table of the medians.

benchmarks/exact_speed.py build/rankwise                  # two small shapes, on one rank and on two
benchmarks/exact_speed.py build/rankwise --device cuda    # the 1B and 8B shapes, on one rank
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

SHAPES = {"cpu": ("smollm2-135m", "qwen2.5-0.5b"), "cuda": ("llama-1b", "llama-8b")}
CASES = ("decode:1:512", "decode:16:512", "prefill:1:512")
ROUND_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    arguments = parser.parse_args()

    def measure_times(shape: str, tp_size: int, *flags: str) -> list[float]:
        command = [arguments.binary, "bench", Path(__file__).parent / "shapes" / shape, *CASES, *flags]
        command += ["--random-weights", "--json", "--device", arguments.device, "--tp", str(tp_size)]
        return [json.loads(line)["ms"] for line in subprocess.check_output(command).splitlines()]

    print("| shape | ranks | " + " | ".join(CASES) + " |\n" + "| --- " * (2 + len(CASES)) + "|")
    for shape in SHAPES[arguments.device]:
        for tp_size in (1, 2) if arguments.device == "cpu" else (1,):
            rounds = [
                (measure_times(shape, tp_size), measure_times(shape, tp_size, "--exact")) for _ in range(ROUND_COUNT)
            ]
            overheads = [
                statistics.median(exact[i] / default[i] - 1 for default, exact in rounds) for i in range(len(CASES))
            ]
            print(
                f"| {shape} | {tp_size} | " + " | ".join(f"{overhead:+.0%}" for overhead in overheads) + " |",
                flush=True,
            )


if __name__ == "__main__":
    main()
