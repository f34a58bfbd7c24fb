"""Writes the tiny cases of tests/data as checkpoints, and runs the uptraining recipe on them."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import torch

from training.__main__ import main
from training.checkpoint import Checkpoint

DATA = Path(__file__).parents[1] / "data"
TEXT = "Ranks share out the heads, and sum what they find.\nA page holds 64 tokens.\n" * 8
SHORT_RUN_FLAGS = "--query-steps 3 --full-steps 3 --batch 2 --context 32 --learning-rate 3e-3 --device cpu"


def load_case(name):
    """Loads a case such as models/llama/plain or variants/linear/gqa, in the format of tests/data/variants."""
    stored = json.loads((DATA / f"{name}.json").read_text())
    if name.startswith("variants/"):
        return stored
    tokens = json.loads(f"[{(DATA / 'models/tokens.txt').read_text()}]")
    return {"weights": name.rpartition("/")[0], "config": stored, "tokens": tokens}


def write_checkpoint(case, directory):
    directory.mkdir()
    for file in [*(DATA / case["weights"]).glob("model*"), DATA / "models/tokenizer.json"]:
        shutil.copy(file, directory)
    (directory / "config.json").write_text(json.dumps(case["config"]))
    (directory.parent / "text").write_text(TEXT)
    return directory


def make_arguments(model, output, *flags):
    return [str(model), str(model.parent / "text"), "-o", str(output), *SHORT_RUN_FLAGS.split(), *flags]


def run_recipe(model, output, *flags):
    """Returns the recipe's exit status and standard error."""
    with contextlib.redirect_stderr(io.StringIO()) as errors, torch.enable_grad():
        return main(make_arguments(model, output, *flags)), errors.getvalue()


def compute_recipe_logits(directory, tokens):
    with torch.no_grad():
        return Checkpoint(directory).model(torch.tensor([tokens])).logits[0].numpy()
