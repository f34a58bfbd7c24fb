"""The uptraining recipe, run for a few steps. In the project's root: python -m tests.training.recipe_test BINARY"""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

try:
    import numpy as np
    import torch
    import transformers
except ModuleNotFoundError as error:
    print(f"skipped: {sys.executable} lacks {error.name}; see training/requirements.txt")
    sys.exit(4)

from safetensors.torch import load_file, save_file

from tests.training.cases import (
    DATA,
    TEXT,
    compute_recipe_logits,
    load_case,
    make_arguments,
    run_recipe,
    write_checkpoint,
)

BINARY = sys.argv.pop(1)
FAMILIES = [f"models/{file.parent.name}/plain" for file in sorted(DATA.glob("models/*/plain.json"))]
VARIANTS = [
    f"variants/{name}"
    for name in (
        "grouped/gpt2",
        "grouped/alibi",
        "low-rank/pooled-parallel",
        "dynamic-rank/key-norm",
        "dynamic-rank/window",
        "linear/long",
        "linear/pooled",
        "gates/linear",
    )
]
NO_STEPS = ("--query-steps", "0", "--full-steps", "0")


def compute_max_error(logits, expected):
    step = len(logits) // len(expected)
    return (np.linalg.norm(logits[step - 1 :: step] - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def load_tensors(directory):
    return {name: tensor for file in directory.glob("*.safetensors") for name, tensor in load_file(file).items()}


def load_config(directory):
    return json.loads((directory / "config.json").read_text())


class RecipeTest(unittest.TestCase):
    def make_temporary_path(self):
        temporary_directory = tempfile.TemporaryDirectory()
        self.addCleanup(temporary_directory.cleanup)
        return Path(temporary_directory.name) / "model"

    def make_model(self, name, **changes):
        case = load_case(name)
        return write_checkpoint(case | {"config": case["config"] | changes}, self.make_temporary_path())

    def train(self, model, *flags):
        output = self.make_temporary_path()
        status, errors = run_recipe(model, output, *flags)
        self.assertEqual(status, 0, errors)
        return output

    def compute_rankwise_logits(self, directory, tokens, tp_size):
        file = self.make_temporary_path()
        flags = f"--tokens {','.join(map(str, tokens))} --tp {tp_size} --prefill 40 --dtype f32 --device cpu".split()
        subprocess.run([BINARY, "logits", directory, "-o", file, *flags], check=True)
        return np.load(file)

    def assert_same_training(self, model, reference, candidate, tolerance):
        """Asserts that the two results differ by less than `tolerance` times the change made by training."""
        tokens = load_case("models/gpt2/plain")["tokens"]
        before, expected, actual = (
            compute_recipe_logits(directory, tokens) for directory in (model, reference, candidate)
        )
        self.assertLess(np.linalg.norm(actual - expected), tolerance * np.linalg.norm(expected - before))

    def test_the_forward_pass_gives_the_reference_logits(self):
        for file in sorted(DATA.glob("*/*/*.npy")):
            name = str(file.relative_to(DATA).with_suffix(""))
            if "sparse_budget" not in (case := load_case(name)) and "deepseek" not in case["weights"]:
                with self.subTest(name):
                    self.assertLess(
                        compute_max_error(compute_recipe_logits(self.make_model(name), case["tokens"]), np.load(file)),
                        1e-4,
                    )

    def test_zero_steps_round_trip_the_checkpoint(self):
        for name in FAMILIES + VARIANTS:
            if "no-prefix" not in name and "gates" not in name:
                with self.subTest(name):
                    model = self.make_model(name)
                    output = self.train(model, *NO_STEPS)
                    torch.testing.assert_close(load_tensors(output), load_tensors(model), rtol=0, atol=0)
                    self.assertEqual(load_config(output), load_config(model))

    def test_rankwise_matches_the_recipe_on_the_saved_checkpoint(self):
        for index, name in enumerate(FAMILIES + VARIANTS):
            with self.subTest(name):
                model, tokens = self.make_model(name), load_case(name)["tokens"]
                can_learn_gates = "olmo2" not in name and "gates" not in name
                output = self.train(model, *(["--drop-heads", "0.3"] if can_learn_gates else []))
                expected = compute_recipe_logits(output, tokens)
                self.assertGreater(compute_max_error(compute_recipe_logits(model, tokens), expected), 1e-2)
                self.assertLess(
                    compute_max_error(self.compute_rankwise_logits(output, tokens, 1 + index % 4), expected), 1e-4
                )

    def test_stage_one_trains_the_query_heads_and_stage_two_everything(self):
        model = self.make_model("variants/low-rank/biases")
        before = load_tensors(model)

        def list_changed_tensors(*flags):
            after = load_tensors(self.train(model, "--learning-rate", "2e-2", *flags))
            return {name for name in before if not before[name].equal(after[name])}

        self.assertEqual(
            list_changed_tensors("--full-steps", "0"), {name for name in before if "q_p" in name or "o_p" in name}
        )
        self.assertEqual(list_changed_tensors("--query-steps", "0"), set(before))

    def test_the_loss_decreases(self):
        _, log = run_recipe(self.make_model("variants/linear/gqa"), self.make_temporary_path(), "--full-steps", "40")
        losses = [float(line.split()[-1]) for line in log.splitlines()]
        self.assertLess(losses[-1], losses[0] / 2)

    def test_gates_learn_to_drop_a_harmful_head(self):
        model = self.train(self.make_model("models/llama/plain"), "--full-steps", "60")
        tensors = load_tensors(model)
        tensors["model.layers.1.self_attn.o_proj.weight"][:, 64:80].normal_(0, 0.3)
        save_file(tensors, model / "model.safetensors")
        (model.parent / "text").write_text(TEXT)
        output = self.train(model, "--drop-heads=0.1", "--query-steps=60", "--batch=4", "--learning-rate=1e-5")

        config = load_config(output)
        self.assertEqual(np.argwhere(np.array(config["head_gates"]) < config["head_gate_threshold"]).tolist(), [[1, 4]])
        tokens = load_case("models/llama/plain")["tokens"]
        ungated = transformers.AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
        logits = ungated(torch.tensor([tokens])).logits[0].detach().numpy()
        self.assertLess(compute_max_error(logits, compute_recipe_logits(output, tokens)), 1e-4)

    def test_checkpointed_activations_change_nothing_and_bf16_little(self):
        model = self.make_model("variants/linear/gpt2")
        baseline = self.train(model, "--drop-heads", "0.3")
        recomputed = self.train(model, "--drop-heads", "0.3", "--checkpoint-activations")
        torch.testing.assert_close(load_tensors(recomputed), load_tensors(baseline), rtol=0, atol=0)
        mixed = self.train(model, "--bf16")
        baseline = self.train(model)
        self.assert_same_training(model, baseline, mixed, 0.1)
        self.assertNotEqual(*((directory / "model.safetensors").read_bytes() for directory in (baseline, mixed)))

    def test_two_fsdp_processes_match_one_process(self):
        def train_sharded(*flags):
            output = self.make_temporary_path()
            torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m training"
            command = [sys.executable, *torchrun.split(), *make_arguments(model, output, *flags)]
            result = subprocess.run(command, capture_output=True, text=True)
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertEqual(list(output.parent.iterdir()), [output])
            return output

        model, tokens = self.make_model("variants/linear/gpt2"), load_case("variants/linear/gpt2")["tokens"]
        self.assert_same_training(model, self.train(model), train_sharded(), 1e-3)
        output = train_sharded("--drop-heads", "0.3", "--bf16", "--checkpoint-activations")
        config = load_config(output)
        self.assertEqual((np.array(config["head_gates"]) < config["head_gate_threshold"]).sum(), 2)
        self.assertLess(
            compute_max_error(self.compute_rankwise_logits(output, tokens, 2), compute_recipe_logits(output, tokens)),
            1e-4,
        )

    def test_a_byte_order_mark_and_crlf_change_nothing(self):
        model = self.make_model("models/llama/plain")
        clean = self.train(model)
        (model.parent / "text").write_text(TEXT, "utf-8-sig", newline="\r\n")
        torch.testing.assert_close(load_tensors(self.train(model)), load_tensors(clean), rtol=0, atol=0)

    def test_invalid_input_is_reported_and_writes_nothing(self):
        llama = self.make_model("models/llama/plain")
        sharded = write_checkpoint(
            load_case("models/llama/plain") | {"weights": "shards/v1"}, self.make_temporary_path()
        )
        (sharded / "rankwise-shards.json").touch()
        future = {"version": 2, "family": "llama", "kind": "linear"}
        windowed = {"version": 1, "family": "mistral", "kind": "linear"}
        for model, flags, message in [
            (self.make_model("variants/mla/v3"), [], '"deepseek_v3" models cannot be uptrained'),
            (self.make_model("variants/linear/gqa", attention_variant=future), [], "newer rankwise"),
            (self.make_model("models/mistral/window", attention_variant=windowed), [], "sliding window"),
            (self.make_model("models/llama/plain", num_hidden_layers=3), [], "lacks the tensor model.layers.2"),
            (self.make_model("models/llama/plain", num_hidden_layers=1), [], "model.layers.1"),
            (self.make_model("models/llama/plain", head_dim=8), [], "config.json implies"),
            (self.make_model("models/gpt2/plain", head_gates=[[1], [1]]), [], "2 lists of 3 numbers"),
            (self.make_model("models/olmo2/plain"), ["--drop-heads", "0.5"], "OLMo 2"),
            (self.make_model("variants/gates/uneven"), ["--drop-heads", "0.5"], "head_gates already"),
            (self.make_model("models/gpt2/plain"), ["--context", "81"], "80 tokens of the model"),
            (sharded, [], "rankwise merge"),
            (llama.parent / "nowhere", [], "no config.json"),
            (llama, ["--context", "1000"], "tokens of the texts"),
            (llama, ["--drop-heads", "0.01"], "0 of 12 heads"),
            (llama, ["--learning-rate", "inf"], "diverged"),
            (llama, ["-o", str(llama)], "exists"),
        ]:
            with self.subTest(message):
                output = self.make_temporary_path()
                status, errors = run_recipe(model, output, *flags)
                self.assertEqual(status, 1)
                self.assertIn(message, errors)
                self.assertEqual(list(output.parent.iterdir()), [])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    unittest.main()
