"""Learns which heads to drop, with a keep-or-drop Gumbel-softmax for each."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from training import TrainingError

TEMPERATURE = 0.5
INITIAL_LOGIT = 3.0  # Keeps 95% of the heads.
PENALTY_WEIGHT = 10.0


class Gates(nn.Module):
    def __init__(self, layer_count: int, head_count: int, drop_fraction: float) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.full((layer_count, head_count), INITIAL_LOGIT))
        self.drop_count = round(drop_fraction * layer_count * head_count)
        if not 0 < self.drop_count < layer_count * head_count:
            raise TrainingError(
                f"--drop-heads {drop_fraction} is {self.drop_count} of {layer_count * head_count} heads; "
                "it must drop at least one head and keep at least one"
            )

    def sample(self, batch_size: int) -> Tensor:
        """Returns a binary [layers, batch, heads] mask, with a straight-through gradient."""
        keep_logits = self.logits[:, None].expand(-1, batch_size, -1)
        return functional.gumbel_softmax(
            torch.stack([keep_logits, torch.zeros_like(keep_logits)]), TEMPERATURE, hard=True, dim=0
        )[0]

    def compute_penalty(self) -> Tensor:
        """Returns a loss that raises the expected fraction of dropped heads to the requested fraction.

        It is one-sided: the least important heads respond fastest, so a two-sided penalty would restore them first.
        """
        shortfall = self.drop_count / self.logits.numel() - (-self.logits).sigmoid().mean()
        return PENALTY_WEIGHT * shortfall.relu().square()

    def to_config(self, logits: Tensor) -> dict[str, object]:
        """Returns each head's keep probability, and a threshold that exactly `drop_count` of them are below."""
        keep_probabilities = logits.double().sigmoid()
        threshold = keep_probabilities.flatten().sort().values[self.drop_count - 1 : self.drop_count + 1].mean()
        return {"head_gates": keep_probabilities.tolist(), "head_gate_threshold": threshold.item()}
