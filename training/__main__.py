"""Uptrains a model on texts, and writes a checkpoint that rankwise loads. docs/how-to/uptraining.md has the details.

python -m training MODEL TEXT... -o DIR
torchrun --standalone --nproc-per-node 8 -m training MODEL TEXT... -o DIR
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor, distributed

from training import TrainingError
from training.checkpoint import Checkpoint
from training.stages import Recipe, uptrain

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("training", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_argument = parser.add_argument
    add_argument("model", type=Path, help="a Hugging Face model directory, or one that `rankwise convert` wrote")
    add_argument("texts", type=Path, nargs="+", help="UTF-8 files")
    add_argument("-o", "--output", type=Path, required=True, help="a directory that does not exist yet")
    add_argument("--query-steps", type=int, default=200, help="steps of stage one: the query heads (%(default)s)")
    add_argument("--full-steps", type=int, default=800, help="steps of stage two: all weights (%(default)s)")
    add_argument("--batch", type=int, default=8, help="sequences in a step, over all processes (%(default)s)")
    add_argument("--context", type=int, default=512, help="tokens in a sequence (%(default)s)")
    add_argument("--learning-rate", type=float, default=1e-4, help="the peak rate of each stage (%(default)s)")
    add_argument(
        "--drop-heads", type=float, metavar="FRACTION", help="learn gates that prune this fraction of the heads"
    )
    add_argument("--gate-learning-rate", type=float, default=0.1, help="the rate of the gate logits (%(default)s)")
    add_argument("--bf16", action="store_true", help="compute in bf16, keeping f32 weights")
    add_argument("--checkpoint-activations", action="store_true", help="recompute each block in the backward pass")
    add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add_argument("--seed", type=int, default=0, help="(%(default)s)")
    options = parser.parse_args(arguments)

    for flag, minimum in {"query_steps": 0, "full_steps": 0, "batch": 1, "context": 2}.items():
        if getattr(options, flag) < minimum:
            parser.error(f"--{flag.replace('_', '-')} must be at least {minimum}")
    if not (options.learning_rate > 0 and options.gate_learning_rate > 0):
        parser.error("learning rates must be positive")
    if options.batch % WORLD_SIZE:
        parser.error(f"--batch must be a multiple of the {WORLD_SIZE} processes")
    if options.drop_heads is not None and not (0 < options.drop_heads < 1 and options.query_steps):
        parser.error("--drop-heads must be between 0 and 1, and needs --query-steps")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch found no GPU; use --device cpu")
    return options


def read_tokens(model: Path, text_paths: list[Path]) -> Tensor:
    tokenizer = Tokenizer.from_str((model / "tokenizer.json").read_text("utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    token_chunks = []
    for text_path in text_paths:
        try:
            token_chunks.append(torch.tensor(tokenizer.encode(text_path.read_text("utf-8-sig")).ids, dtype=torch.int32))
        except UnicodeDecodeError as error:
            raise TrainingError(f"{text_path} is not UTF-8 at byte {error.start}; convert it with iconv") from None
    return torch.cat(token_chunks)


def generate_batches(tokens: Tensor, batch_size: int, context_length: int, seed: int) -> Iterator[Tensor]:
    """Yields this rank's shard of each batch of random windows. The global batch does not depend on WORLD_SIZE."""
    generator = torch.Generator().manual_seed(seed)
    windows = tokens.unfold(0, context_length, 1)
    while True:
        yield windows[torch.randint(len(windows), (batch_size,), generator=generator)[RANK::WORLD_SIZE]].long()


def run_uptraining(options: argparse.Namespace) -> None:
    if os.path.lexists(options.output):
        raise TrainingError(f"{options.output} exists; remove it, or choose another directory")
    checkpoint = Checkpoint(options.model)
    if options.drop_heads and checkpoint.config.get("head_gates"):
        raise TrainingError(f"{options.model} has head_gates already; remove --drop-heads to train with them")
    if options.drop_heads and checkpoint.family == "olmo2":
        raise TrainingError("OLMo 2 cannot drop heads, since its QK norms span all heads; remove --drop-heads")
    tokens = read_tokens(options.model, options.texts)
    for source, max_length in {"model": checkpoint.model.config.max_position_embeddings, "texts": len(tokens)}.items():
        if options.context > max_length:
            raise TrainingError(
                f"--context {options.context} exceeds the {max_length} tokens of the {source}; lower it"
            )
    if checkpoint.variant.half_rank_from is not None:  # Train the truncated latent too, even on short sequences.
        checkpoint.variant.half_rank_from = min(checkpoint.variant.half_rank_from, options.context // 2)

    device = torch.device(options.device)
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if WORLD_SIZE > 1:
        distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
    torch.manual_seed(options.seed + RANK)
    batches = generate_batches(tokens, options.batch, options.context, options.seed)
    recipe = Recipe(**{field.name: getattr(options, field.name) for field in fields(Recipe)})

    # Created before training, so that an unwritable output path fails early.
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        ".partial", f".{options.output.name}.", options.output.parent
    ) as staging_directory:
        state = uptrain(checkpoint, batches, recipe, device)
        if RANK == 0:
            (directory := Path(staging_directory) / "model").mkdir()
            checkpoint.save(state, directory)
            directory.rename(options.output)
    if WORLD_SIZE > 1:
        distributed.destroy_process_group()


def main(arguments: Sequence[str]) -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        run_uptraining(parse_arguments(arguments))
    except (TrainingError, OSError, SafetensorError, ValueError) as error:
        print(f"training: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
