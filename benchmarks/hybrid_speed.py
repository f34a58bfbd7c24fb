#!/usr/bin/env python3
"""Times Gated DeltaNet's prefill up to 64k tokens, and a hybrid's first token with and without a cached prefix.

benchmarks/hybrid_speed.py build/rankwise --device cpu

The weights are random. Other options go to rankwise. It needs torch and transformers.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from serve_harness import TINY_MODELS, Json, Server
from transformers import AutoConfig, AutoModelForCausalLM

# Four layers of a small Qwen3.5, with a vocabulary that takes no time.
CONFIG: Json = json.loads((Path(__file__).parent / "shapes/hybrid-4-layers/config.json").read_text())
# One layer, whose projections are narrow enough for the recurrence to take about half of the time.
RECURRENT_CONFIG = CONFIG | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
PREFIX_LENGTH = 2000


def measure_prefill(binary: Path, directory: Path, options: list[str]) -> None:
    (directory / "config.json").write_text(json.dumps(RECURRENT_CONFIG))
    cases = [f"prefill:1:{length}" for length in (1024, 8192, 65536)]
    command = [str(binary), "bench", str(directory), "--random-weights", "--dtype", "bf16", *cases, *options]
    subprocess.run(command, check=True)


def measure_prefix_cache(binary: Path, directory: Path, options: list[str]) -> None:
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.bfloat16).save_pretrained(directory)
    shutil.copy(TINY_MODELS / "tokenizer.json", directory)
    generator = random.Random(0)
    with Server(binary, directory, *options) as server:
        for suffix_length in (20, 100):
            prefix = generator.choices(range(64), k=PREFIX_LENGTH)
            for label in ("new", "repeated"):
                prompt = prefix + generator.choices(range(64), k=suffix_length)
                start = time.perf_counter()
                usage = server.complete({"prompt": prompt, "max_tokens": 1})["usage"]
                print(
                    f"{label} prefix and {suffix_length} tokens: {1e3 * (time.perf_counter() - start):.0f} ms, "
                    f"{usage['prompt_tokens_details']['cached_tokens']} tokens cached"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    arguments, options = parser.parse_known_args()
    for measure in (measure_prefill, measure_prefix_cache):
        with tempfile.TemporaryDirectory() as directory:
            measure(arguments.binary, Path(directory), options)


if __name__ == "__main__":
    main()
