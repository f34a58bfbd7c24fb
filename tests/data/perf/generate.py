#!/usr/bin/env python3
"""Writes a sweep's results and a hardware profile as rankwise 0.3.0 stored them, to test that both still load.

    tests/data/perf/generate.py PATH_OF_RANKWISE_0.3.0

The times differ on every run, so the tests compare with the files' own values.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
SHAPE_CONFIG = """{"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128, "max_position_embeddings": 64}"""
SCALE_ARGUMENTS = "scale model --random-weights --tp 1,2 --batch 1 --context 8 --project 4 --hardware h100 -o sweep"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copy(sys.argv[1], directory / "rankwise")
        (directory / "model").mkdir()
        (directory / "model/config.json").write_text(SHAPE_CONFIG)
        for arguments in (SCALE_ARGUMENTS, "profile --tp 2 -o profile.json"):
            subprocess.run(["./rankwise", *arguments.split(), "--device", "cpu"], cwd=directory, check=True)
        results = (directory / "sweep/results.json").read_text().replace(name, ".")
        (OUTPUT_DIRECTORY / "results.json").write_text(results)
        shutil.copy(directory / "profile.json", OUTPUT_DIRECTORY)


if __name__ == "__main__":
    main()
