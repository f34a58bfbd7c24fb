#!/usr/bin/env python3
"""Times each attention variant on one shape with random weights, and prints Markdown tables.

    benchmarks/variant_speed.py build/rankwise                  # a small shape, for a CPU
    benchmarks/variant_speed.py build/rankwise --device cuda    # the 8B shape, at batch 8

Times are milliseconds in attention alone, from `bench --breakdown`.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

Json = dict[str, Any]
LLAMA_8B = json.loads((Path(__file__).parent / "shapes/llama-8b/config.json").read_text())
SMALL = LLAMA_8B | {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 1024}
SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}


def make_variant_config(config: Json, kind: str, **settings: int) -> Json:
    section = {"version": 1, "family": config["model_type"], "kind": kind, **settings}
    return config | {"model_type": "rankwise", "attention_variant": section}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    shape, batch = (LLAMA_8B, 8) if arguments.device == "cuda" else (SMALL, 2)
    head_count = shape["num_attention_heads"]

    def measure_attention(config: Json, case: str, *flags: str) -> tuple[float, int]:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "config.json").write_text(json.dumps(config))
            common = ["--random-weights", "--breakdown", "--json", "--device", arguments.device]
            result = json.loads(subprocess.check_output([arguments.binary, "bench", directory, case, *common, *flags]))
        return result["breakdown_ms"]["attention"], result["ranks"][0]["kv_bytes"]

    def print_comparison(case: str, rows: dict[str, tuple[Json, list[str]]]) -> None:
        print(f"\n| {case} | ms | speed-up | cache, MiB | smaller by |\n" + "| --- " * 5 + "|")
        baseline = None
        for name, (config, flags) in rows.items():
            attention_ms, kv_bytes = measure_attention(config, case, *flags)
            baseline = baseline or (attention_ms, kv_bytes)
            speedup, compression = baseline[0] / attention_ms, baseline[1] / kv_bytes
            cells = f"{attention_ms:.3f} | {speedup:.2f} | {kv_bytes / 2**20:.1f} | {compression:.2f}"
            print(f"| {name} | {cells} |", flush=True)

    mha = shape | {"num_key_value_heads": head_count}
    linear = make_variant_config(mha, "linear")
    latent_dim = head_count * shape["head_dim"] // 4
    grouped: dict[str, tuple[Json, list[str]]] = {
        f"KV heads: {count}": (shape | {"num_key_value_heads": count}, [])
        for count in (head_count, head_count // 2, head_count // 4, head_count // 8, 1)
    }
    others: dict[str, tuple[Json, list[str]]] = {
        f"rank {latent_dim}": (make_variant_config(mha, "low_rank", kv_rank=latent_dim), []),
        "linear": (linear, []),
    }
    print_comparison(f"decode:{batch}:8192", grouped | others)
    print_comparison(
        f"decode:{batch}:32768", {"dense": (shape, []), "sparse, 2,048": (shape, ["--sparse-budget", "2048"])}
    )
    print("\n| linear prefill | ms | µs a token |\n" + "| --- " * 3 + "|")
    for length in (4096, 16384, 65536):
        attention_ms, _ = measure_attention(linear, f"prefill:1:{length}")
        print(f"| {length} | {attention_ms:.1f} | {attention_ms / length * 1e3:.1f} |", flush=True)


if __name__ == "__main__":
    main()
