#!/usr/bin/env python3
"""Checks bf16 logits at full size, on a GPU: a random checkpoint of Llama 1B's shape, through prefill and decode.

    benchmarks/gpu_accuracy.py build/rankwise [--device cuda]

Their error against transformers' f32 logits may be at most 1.5 times that of transformers' own bf16 logits.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

SHAPE = Path(__file__).parent / "shapes" / "llama-1b"
PREFILL_LENGTH = 600
DECODE_LENGTH = 8
MAX_ERROR_RATIO = 1.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    binary, device = arguments.binary.resolve(), arguments.device

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(SHAPE))
        tokens = torch.randint(model.config.vocab_size, (1, PREFILL_LENGTH + DECODE_LENGTH))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.normal_(1, 0.1)

    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        baseline = model(tokens).logits[0].float()
        reference = model.float()(tokens).logits[0]

        def compute_errors(logits: torch.Tensor) -> list[float]:
            """Returns the mean relative error of the prefilled rows, and of the decoded ones."""
            rows = (logits - reference).norm(dim=1) / reference.norm(dim=1)
            return [part.mean().item() for part in rows.split(PREFILL_LENGTH)]

        passed = True
        output = Path(directory) / "logits.npy"
        for tp_size in (1, 2):
            flags = f"--tp {tp_size} --device {device} --dtype bf16 --prefill {PREFILL_LENGTH} --force".split()
            ids = ",".join(map(str, tokens[0].tolist()))
            subprocess.run([binary, "logits", directory, "--tokens", ids, "-o", output, *flags], check=True)
            actual = torch.from_numpy(np.load(output)).to(device)
            for phase, error, baseline_error in zip(
                ("prefill", "decode"), compute_errors(actual), compute_errors(baseline), strict=True
            ):
                print(
                    f"{tp_size} rank(s), {phase}: error {error:.2e}, "
                    f"{error / baseline_error:.2f} times transformers' in bf16"
                )
                passed &= error <= MAX_ERROR_RATIO * baseline_error
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
