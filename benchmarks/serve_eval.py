#!/usr/bin/env python3
"""Scores two small tasks with lm-evaluation-harness, through `rankwise serve` and through transformers, in f32.

    pip install 'lm-eval[api,hf]'
    benchmarks/serve_eval.py build/rankwise [MODEL]

One task ranks answers by log-likelihood and the other generates them. It fails unless the two backends agree.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from serve_harness import Json, Server

QUESTION_COUNT = 24
TOLERANCE = 1e-3
FEW_SHOT_PREFIX = "Q: What is 1 + 2?\nA: 3\n\nQ: What is 4 + 4?\nA: 8\n\n"
TASKS: dict[str, Json] = {
    "sums_ranked": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "sums_written": {
        "output_type": "generate_until",
        "doc_to_target": " {{options[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def write_tasks(directory: Path) -> None:
    generator = random.Random(1)
    questions = directory / "questions.jsonl"
    with questions.open("w") as file:
        for _ in range(QUESTION_COUNT):
            a, b, label = generator.randint(2, 12), generator.randint(2, 12), generator.randrange(3)
            options = [str(a + b + i - label) for i in range(3)]
            question = f"{FEW_SHOT_PREFIX}Q: What is {a} + {b}?\nA:"
            print(json.dumps({"question": question, "options": options, "label": label}), file=file)
    source = {"data_files": {"test": str(questions)}, "cache_dir": str(directory / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (directory / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def evaluate(directory: Path, backend: str, settings: Json) -> Json:
    tasks = TaskManager(include_path=str(directory), include_defaults=False)
    return lm_eval.simple_evaluate(backend, settings, list(TASKS), task_manager=tasks, batch_size=4, device="cpu")


def get_responses(results: Json, task: str) -> list[Any]:
    return [response for sample in results["samples"][task] for response in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_tasks(directory)
        with Server(arguments.binary.resolve(), arguments.model, "--dtype", "f32", "--tp", "2") as server:
            actual = evaluate(
                directory, "local-completions", {"model": arguments.model, "base_url": f"{server.url}/completions"}
            )
        baseline = evaluate(directory, "hf", {"pretrained": arguments.model, "dtype": "float32"})

    scores = [
        (
            task,
            [
                results["results"][task][f"{settings['metric_list'][0]['metric']},none"]
                for results in (actual, baseline)
            ],
        )
        for task, settings in TASKS.items()
    ]
    for task, (actual_value, baseline_value) in scores:
        print(f"{task}: {actual_value:.4f} through rankwise, and {baseline_value:.4f} through transformers")
    ranked = list(zip(get_responses(actual, "sums_ranked"), get_responses(baseline, "sums_ranked"), strict=True))
    error = max(abs(actual_value[0] - baseline_value[0]) for actual_value, baseline_value in ranked)
    same_flags = all(actual_value[1] == baseline_value[1] for actual_value, baseline_value in ranked)
    same_texts = get_responses(actual, "sums_written") == get_responses(baseline, "sums_written")
    print(f"{len(ranked)} log-likelihoods differ by {error:.1e} at most")
    print(f"equal greedy flags: {same_flags}; equal generated texts: {same_texts}")
    if (
        error > TOLERANCE
        or not same_flags
        or not same_texts
        or any(actual_value != baseline_value for _, (actual_value, baseline_value) in scores)
    ):
        raise SystemExit("the backends disagree")


if __name__ == "__main__":
    main()
