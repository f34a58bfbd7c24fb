#!/usr/bin/env python3
"""Times a CPU decode step at several tensor-parallel sizes, on an idle host and with one busy loop on each core.

    benchmarks/contention.py build/rankwise

It prints a Markdown table of median milliseconds, and fails if --tp 2 takes over 3 times as long as --tp 1 under load.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

MODEL = Path(__file__).parent / "shapes/smollm2-135m"
MAX_SLOWDOWN = 3


@contextmanager
def run_busy_loops() -> Iterator[None]:
    with ExitStack() as stack:
        for cpu in os.sched_getaffinity(0):
            # The loop exits if this process is killed.
            loop = f"while kill -0 {os.getpid()}; do :; done"
            process = stack.enter_context(subprocess.Popen(["taskset", "-c", str(cpu), "sh", "-c", loop]))
            stack.callback(process.kill)
        yield


def measure_step_ms(binary: Path, rank_count: int, flags: list[str]) -> float:
    command = [
        str(binary),
        "bench",
        str(MODEL),
        "decode:1:16",
        "--random-weights",
        "--json",
        "--device",
        "cpu",
        "--no-limit",
    ]
    return float(json.loads(subprocess.check_output([*command, f"--tp={rank_count}", *flags]))["ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    arguments, bench_flags = parser.parse_known_args()
    binary = arguments.binary.resolve()
    oversubscribed_count = 2 * len(os.sched_getaffinity(0))

    idle = {count: measure_step_ms(binary, count, bench_flags) for count in (1, 2, oversubscribed_count)}
    with run_busy_loops():
        loaded = {count: measure_step_ms(binary, count, bench_flags) for count in (1, 2)}

    print("| ranks | idle | a busy loop on each core |\n| --- | --- | --- |")
    for count, idle_ms in idle.items():
        print(f"| {count} | {idle_ms:.1f} | {f'{loaded[count]:.1f}' if count in loaded else ''} |")
    slowdown = loaded[2] / loaded[1]
    print(f"\nUnder load, --tp 2 takes {slowdown:.2f} times as long as --tp 1.")
    sys.exit(slowdown > MAX_SLOWDOWN)


if __name__ == "__main__":
    main()
