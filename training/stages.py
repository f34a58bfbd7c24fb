"""The two stages of uptraining, in one process or sharded with FSDP under torchrun."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from training import TrainingError
from training.checkpoint import Checkpoint, select_by_prefix
from training.families import Tensors
from training.gates import Gates

WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Recipe:
    query_steps: int
    full_steps: int
    learning_rate: float
    drop_heads: float | None
    gate_learning_rate: float
    bf16: bool
    checkpoint_activations: bool


class GatedModel(nn.Module):
    """The model with its gates, as the single root module that FSDP requires."""

    def __init__(self, checkpoint: Checkpoint, drop_heads: float | None) -> None:
        super().__init__()
        self.checkpoint, self.model = checkpoint, checkpoint.model
        self.gates: Gates | None = None
        if drop_heads is not None:
            self.gates = Gates(len(checkpoint.layers), self.model.config.num_attention_heads, drop_heads)

    def forward(self, tokens: Tensor) -> Tensor:
        penalty = 0
        if self.gates and self.gates.logits.requires_grad:
            self.checkpoint.set_gates(self.gates.sample(len(tokens)))
            penalty = self.gates.compute_penalty()
        return self.model(tokens, labels=tokens).loss + penalty


def uptrain(checkpoint: Checkpoint, batches: Iterator[Tensor], recipe: Recipe, device: torch.device) -> Tensors:
    """Returns the model's full state dict on rank 0. Learned gates go into `checkpoint.config`."""
    gated_model = GatedModel(checkpoint, recipe.drop_heads).train()
    if recipe.checkpoint_activations:
        gated_model.model.gradient_checkpointing_enable({"use_reentrant": False})
    if distributed.is_initialized():
        mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
        for path in checkpoint.layers:
            fully_shard(gated_model.model.get_submodule(path.rpartition(".")[0]), mesh=mesh)
        fully_shard(gated_model, mesh=mesh)
    gated_model.to(device)

    def run_stage(name: str, step_count: int, weights: list[nn.Parameter], gates: list[nn.Parameter]) -> None:
        if checkpoint.config.get("head_gates"):
            checkpoint.set_gates(checkpoint.get_live_head_mask()[:, None].to(device))
        gated_model.requires_grad_(False)
        for parameter in weights + gates:
            parameter.requires_grad_()
        groups = [{"params": weights, "lr": recipe.learning_rate}, {"params": gates, "lr": recipe.gate_learning_rate}]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: compute_learning_rate_factor(step, step_count)
        )
        for step in range(1, step_count + 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=recipe.bf16):
                loss = gated_model(next(batches).to(device))
            loss.backward()
            if not math.isfinite(gather_full_tensor(nn.utils.clip_grad_norm_(weights + gates, MAX_GRADIENT_NORM))):
                raise TrainingError(f"training diverged at {name} step {step}; lower --learning-rate")
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            log_loss(f"{name} step {step}/{step_count}", loss.detach())

    query_projections = (
        projection for layer in checkpoint.layers.values() for projection in (layer.q_proj, layer.o_proj)
    )
    query_weights = [weight for projection in query_projections for weight in projection.parameters()]
    run_stage("query", recipe.query_steps, query_weights, [gated_model.gates.logits] if gated_model.gates else [])
    if gated_model.gates:  # Freeze the pruning decision, so that the second stage adapts to it.
        checkpoint.config |= gated_model.gates.to_config(gather_full_tensor(gated_model.gates.logits.detach()))
    run_stage("full", recipe.full_steps, list(gated_model.model.parameters()), [])
    state = get_model_state_dict(gated_model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    return select_by_prefix(state, "model.")


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Linear warmup, then linear decay to zero."""
    warmup_step_count = max(1, round(WARMUP_FRACTION * step_count))
    return (
        (step + 1) / warmup_step_count
        if step < warmup_step_count
        else (step_count - step) / max(1, step_count - warmup_step_count)
    )


def gather_full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def log_loss(step: str, loss: Tensor) -> None:
    if distributed.is_initialized():
        distributed.all_reduce(loss)
        loss /= distributed.get_world_size()
        if distributed.get_rank() != 0:
            return
    print(f"{step}: loss {loss.item():.4f}", file=sys.stderr)
