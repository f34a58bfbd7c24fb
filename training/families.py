"""Each family's attention weight layout, and the conversion between it and `Attention`'s separate projections."""

from dataclasses import dataclass

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

QKV = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class QkvLayout:
    """Tensor names here are relative to one layer's attention module."""

    output: str = "o_proj"
    fused: str | None = None
    per_group: bool = False  # The fused rows are interleaved: [Q|K|V] for each KV head.
    transposed: bool = False

    @property
    def qkv(self) -> tuple[str, ...]:
        return (self.fused,) if self.fused else QKV

    def split_qkv(self, stored: Tensors, head_size: int) -> Tensors:
        projections = {
            name.replace(self.output, "o_proj"): self.transpose_if_needed(tensor) for name, tensor in stored.items()
        }
        query_size = projections["o_proj.weight"].size(1)
        for kind in ("weight", "bias"):
            if (fused := projections.pop(f"{self.fused}.{kind}", None)) is not None:
                key_size = (len(fused) - query_size) // 2
                group_count = key_size // head_size if self.per_group else 1
                segments = fused.unflatten(0, (group_count, -1)).split(
                    [query_size // group_count, key_size // group_count, key_size // group_count], 1
                )
                projections |= {
                    f"{name}.{kind}": segment.flatten(0, 1) for name, segment in zip(QKV, segments, strict=True)
                }
        return projections

    def fuse_qkv(self, projections: Tensors, head_size: int) -> Tensors:
        """The inverse of `split_qkv`."""
        projections = dict(projections)
        for kind in ("weight", "bias"):
            if self.fused and f"q_proj.{kind}" in projections:
                segments = [projections.pop(f"{name}.{kind}") for name in QKV]
                group_count = len(segments[1]) // head_size if self.per_group else 1
                fused = torch.cat([segment.unflatten(0, (group_count, -1)) for segment in segments], 1)
                projections[f"{self.fused}.{kind}"] = fused.flatten(0, 1)
        return {
            name.replace("o_proj", self.output): self.transpose_if_needed(tensor)
            for name, tensor in projections.items()
        }

    def transpose_if_needed(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed else tensor


LAYOUTS = {
    "falcon": QkvLayout("dense", "query_key_value", per_group=True),
    "gpt2": QkvLayout("c_proj", "c_attn", transposed=True),
    "gpt_bigcode": QkvLayout("c_proj", "c_attn", per_group=True),
    "gpt_neox": QkvLayout("dense", "query_key_value", per_group=True),
    "llama": QkvLayout(),
    "mistral": QkvLayout(),
    "olmo2": QkvLayout(),
    "phi3": QkvLayout(fused="qkv_proj"),
    "qwen2": QkvLayout(),
    "qwen3": QkvLayout(),
}
