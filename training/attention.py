"""The attention module that replaces each family's own, so that every variant is implemented once."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

LINEAR_CHUNK_SIZE = 256


@dataclass
class Variant:
    """The attention settings that apply to all layers of a model."""

    linear: bool = False
    half_rank_from: int | None = None


class Attention(nn.Module):
    """`submodules` has q_proj, k_proj, v_proj and o_proj, and may have kv_down, and q_norm with k_norm."""

    def __init__(
        self, submodules: dict[str, nn.Module], head_count: int, scale: float, use_rope: bool, variant: Variant
    ) -> None:
        super().__init__()
        self.kv_down, self.q_norm, self.k_norm = nn.Identity(), nn.Identity(), nn.Identity()
        for name, module in submodules.items():
            self.add_module(name, module)
        self.head_size = self.q_proj.out_features // head_count
        # Qwen3 normalizes each head, and OLMo 2 the entire projection.
        self.has_per_head_norm = "q_norm" in submodules and len(self.q_norm.weight) == self.head_size
        self.scale, self.use_rope, self.variant = scale, use_rope, variant
        self.gates: Tensor | None = None  # [batch or 1, heads]

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        """transformers' mask holds any window and ALiBi bias. If it is None, a causal mask applies."""
        cos_sin = position_embeddings if self.use_rope else None
        queries = apply_rope(self.split_heads(self.q_proj(hidden_states), self.q_norm), cos_sin)

        def attend_to(latent: Tensor) -> Tensor:
            keys = apply_rope(self.split_heads(self.k_proj(latent), self.k_norm), cos_sin)
            values = self.split_heads(self.v_proj(latent), nn.Identity())
            group_size = queries.size(1) // keys.size(1)
            keys, values = keys.repeat_interleave(group_size, 1), values.repeat_interleave(group_size, 1)
            if self.variant.linear:
                return compute_linear_attention(queries, keys, values)
            return functional.scaled_dot_product_attention(
                queries, keys, values, attention_mask, is_causal=attention_mask is None, scale=self.scale
            )

        latent = self.kv_down(hidden_states)
        heads = attend_to(latent)
        if (truncate_from_position := self.variant.half_rank_from) is not None:
            half_dim = latent.size(-1) // 2
            truncated_heads = attend_to(functional.pad(latent[..., :half_dim], (0, half_dim)))
            heads = torch.cat([heads[:, :, :truncate_from_position], truncated_heads[:, :, truncate_from_position:]], 2)
        if self.gates is not None:
            heads = heads * self.gates[..., None, None]
        return self.o_proj(heads.transpose(1, 2).flatten(2)), None

    def split_heads(self, rows: Tensor, norm: nn.Module) -> Tensor:
        """Normalizes `rows`, and reshapes [batch, tokens, heads * size] to [batch, heads, tokens, size]."""
        shape = (-1, self.head_size)
        heads = norm(rows.unflatten(-1, shape)) if self.has_per_head_norm else norm(rows).unflatten(-1, shape)
        return heads.transpose(1, 2)


def apply_rope(heads: Tensor, cos_sin: tuple[Tensor, Tensor] | None) -> Tensor:
    if cos_sin is None:
        return heads
    cos, sin = (part[:, None] for part in cos_sin)
    rotated, unrotated = heads.tensor_split([cos.size(-1)], -1)
    first, second = rotated.chunk(2, -1)
    return torch.cat([rotated * cos + torch.cat([-second, first], -1) * sin, unrotated], -1)


def compute_linear_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal and chunked, with an f32 recurrent state. A column of ones appended to V computes the denominator."""
    with torch.autocast(queries.device.type, enabled=False):
        queries, keys = (functional.elu(part.float()) + 1 for part in (queries, keys))
        values = functional.pad(values.float(), (0, 1), value=1)
        state = keys.new_zeros(keys.size(-1), values.size(-1))
        chunks = []
        for q, k, v in zip(*(part.split(LINEAR_CHUNK_SIZE, 2) for part in (queries, keys, values)), strict=True):
            chunks.append(q @ state + (q @ k.mT).tril() @ v)
            state = state + k.mT @ v
        sums = torch.cat(chunks, 2)
        return sums[..., :-1] / (sums[..., -1:] + 1e-6)
