#!/usr/bin/env python3
"""Prints the tables of docs/reference/quality.md: each variant's perplexity before and after a short uptraining.

    benchmarks/variant_quality.py build/rankwise MODEL --scored A.txt --training B.txt --calibration C.txt --work DIR

The three texts must not overlap, and MODEL must never have seen the scored one. Models that DIR holds already are
reused, so an interrupted run resumes. It needs training/requirements.txt.
"""

import argparse
import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONTEXT = 512
SPARSE_CONTEXTS = (2048, 4096)

MIN_OVERLAP_LENGTH = 80  # Two texts must not have a common line of this many characters.


@dataclass(frozen=True)
class Variant:
    title: str
    convert: str = ""
    learning_rate: float = 1e-4
    recipe: str = ""


def list_variants(kv_head_count: int, rank: int, calibration: Path) -> dict[str, Variant]:
    """Pooling and linear attention change the model most, so they use a higher learning rate."""
    calibrated = f"--kv-rank {rank} --calibration {shlex.quote(str(calibration))}"
    return {
        "original": Variant("original"),
        "pooled": Variant(
            f"GQA, {kv_head_count} KV heads" if kv_head_count > 1 else "MQA", f"--kv-heads {kv_head_count}", 5e-4
        ),
        "low-rank": Variant(f"rank {rank}", f"--kv-rank {rank}"),
        "calibrated": Variant(f"rank {rank}, calibrated", calibrated),
        "dynamic": Variant(
            f"rank {rank}, calibrated, halved from {CONTEXT // 2}", f"{calibrated} --half-rank-from {CONTEXT // 2}"
        ),
        "linear": Variant("linear", "--attention linear", 5e-4),
        "gates": Variant("20% of heads dropped", recipe="--drop-heads 0.2 --gate-learning-rate 0.3"),
    }


class Experiment:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model = Path(self.run_rankwise("download", options.model).strip()).resolve()

    def run_rankwise(self, *arguments: object) -> str:
        return subprocess.check_output([self.options.binary, *map(str, arguments)], text=True)

    def measure_perplexity(self, model: Path, context: int = CONTEXT, *flags: object) -> float:
        result = self.run_rankwise("perplexity", model, self.options.scored, "--json", "--max-context", context, *flags)
        return json.loads(result)["perplexity"]

    def measure_row(self, name: str, variant: Variant) -> str:
        converted, uptrained = self.options.work / name, self.options.work / f"{name}-uptrained"
        if not variant.convert:
            converted = self.model
        elif not converted.exists():
            self.run_rankwise("convert", self.model, "-o", converted, *shlex.split(variant.convert))
        if not uptrained.exists():
            steps = self.options.steps
            flags = f"--query-steps {steps} --full-steps {steps} --batch 1 --context {CONTEXT} --bf16 {variant.recipe}"
            command = [sys.executable, "-m", "training", converted, self.options.training, "-o", uptrained]
            subprocess.run([*command, *flags.split(), f"--learning-rate={variant.learning_rate}"], cwd=ROOT, check=True)
        [rank] = json.loads(self.run_rankwise("plan", uptrained, "--tp", 1, "--dtype", "bf16", "--json"))["ranks"]
        before = "" if variant.recipe else f"{self.measure_perplexity(converted):,.1f}"
        after = f"{self.measure_perplexity(uptrained):,.1f}"
        return f"| {variant.title} | {rank['kv_bytes_per_token']:,} | {before} | {after} |"

    def measure_sparse_row(self, context: int) -> str:
        dense = self.measure_perplexity(self.model, context, "--prefill", 0)
        sparse = self.measure_perplexity(self.model, context, "--prefill", 0, "--sparse-budget", context // 4)
        return f"| {context:,} | {context // 4:,} | {dense:.2f} | {sparse:.2f} | {sparse / dense - 1:+.1%} |"


def check_disjoint(texts: list[Path]) -> None:
    line_sources: dict[str, Path] = {}
    for text in texts:
        for line in {line for line in text.read_text("utf-8-sig").splitlines() if len(line) >= MIN_OVERLAP_LENGTH}:
            if line in line_sources:
                sys.exit(f"{line_sources[line]} and {text} overlap; remove this line from one: {line}")
            line_sources[line] = text


def check_same_experiment(options: argparse.Namespace) -> None:
    setting_names = ("model", "training", "calibration", "kv_heads", "kv_rank", "steps")
    settings = json.dumps({name: str(getattr(options, name)) for name in setting_names})
    options.work.mkdir(parents=True, exist_ok=True)
    file = options.work / "settings.json"
    if not file.exists():
        file.write_text(settings)
    elif file.read_text() != settings:
        sys.exit(f"{options.work} was made with other settings, {file.read_text()}; choose another --work")


def main() -> None:
    def resolve_path(argument: str) -> Path:
        return Path(argument).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=resolve_path)
    parser.add_argument("model")
    for flag in ("--scored", "--training", "--calibration", "--work"):
        parser.add_argument(flag, type=resolve_path, required=True)
    parser.add_argument("--kv-heads", type=int, default=1, help="KV heads after pooling (%(default)s)")
    parser.add_argument("--kv-rank", type=int, default=192, help="(%(default)s)")
    parser.add_argument("--steps", type=int, default=30, help=f"of {CONTEXT} tokens, in each stage (%(default)s)")
    names = [*list_variants(1, 1, Path()), "sparse"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    check_disjoint([options.scored, options.training, options.calibration])
    check_same_experiment(options)

    experiment = Experiment(options)
    print("| variant | KV bytes per token | converted | uptrained |\n| --- | --- | --- | --- |")
    for name, variant in list_variants(options.kv_heads, options.kv_rank, options.calibration).items():
        if name in options.only:
            print(experiment.measure_row(name, variant), flush=True)
    if "sparse" in options.only:
        print("\n| context | budget | dense | sparse | change |\n| --- | --- | --- | --- | --- |")
        for context in SPARSE_CONTEXTS:
            print(experiment.measure_sparse_row(context), flush=True)


if __name__ == "__main__":
    main()
