#!/usr/bin/env python3
"""Checks `rankwise plan` against `rankwise bench` on this machine, and prints a Markdown table.

    benchmarks/cost_model.py build/rankwise [--quantize int4]

The profile comes from `rankwise profile`, which times single operations of its own shapes and never runs a model. It is
measured before each model, since a shared machine's memory bandwidth drifts. Exits with 1 if an error exceeds 20%.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SHAPE_NAMES = ["smollm2-135m", "qwen2.5-0.5b", "granite-1b-a400m", "hybrid-4-layers"]
SHAPES = [Path(__file__).parent / "shapes" / name for name in SHAPE_NAMES]
CASES = ["decode:1:128", "decode:1:4096", "decode:16:512", "prefill:1:512", "prefill:1:2048"]
TOLERANCE = 0.2


def run_json_command(*arguments: object) -> list[dict[str, Any]]:
    output = subprocess.run([*map(str, arguments), "--json"], check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def compare_prediction(options: argparse.Namespace, shape: Path, tp_size: int) -> list[tuple[float, float]]:
    """Returns the predicted and the measured milliseconds of each case."""
    binary, common_flags = options.binary, ["--tp", tp_size, "--dtype", "bf16"]
    model_arguments = [shape, *options.cases, *common_flags, "--quantize", options.quantize]
    with tempfile.TemporaryDirectory() as directory:
        profile = Path(directory) / "profile.json"
        run_json_command(binary, "profile", *common_flags, "--device", options.device, "-o", profile)
        (plan,) = run_json_command(binary, "plan", *model_arguments, "--hardware", profile)
    measured = run_json_command(binary, "bench", *model_arguments, "--device", options.device, "--random-weights")
    return [(case["predicted_ms"], line["ms"]) for case, line in zip(plan["sizes"][0]["cases"], measured, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--shapes", type=Path, nargs="+", default=SHAPES)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many runs")
    options = parser.parse_args()

    print("| shape | tp_size | case | predicted ms | measured ms | error |\n" + "| --- " * 6 + "|")
    errors = []
    for shape in options.shapes:
        for tp_size in options.tp:
            runs = [compare_prediction(options, shape, tp_size) for _ in range(options.repeats)]
            for case, pairs in zip(options.cases, zip(*runs, strict=True), strict=True):
                predicted, measured = map(statistics.median, zip(*pairs, strict=True))
                errors.append(predicted / measured - 1)
                print(f"| {shape.name} | {tp_size} | {case} | ~{predicted:.2f} | {measured:.2f} | {errors[-1]:+.0%} |")
    passed_count = sum(abs(error) <= TOLERANCE for error in errors)
    print(f"\n{passed_count} of {len(errors)} are within {TOLERANCE:.0%}; the worst is {max(errors, key=abs):+.0%}.")
    return 0 if passed_count == len(errors) else 1


if __name__ == "__main__":
    sys.exit(main())
