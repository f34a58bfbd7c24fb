"""Reference implementations of every attention variant: in float64, one query position and one head at a time.

It replaces the attention modules of a transformers model, which computes everything else. It shares no code with
rankwise or with the uptraining recipe.
"""

import functools
import math

import numpy as np
import torch
from transformers.models.falcon.modeling_falcon import build_alibi_tensor

PAGE_SIZE = 64


def apply_module(module, x):
    return module(torch.from_numpy(x)).numpy()


def apply_rope(heads, cos, sin):
    """Rotates elements i and i + pair_count of each head. `heads` is [tokens, heads, size]."""
    pair_count = cos.shape[-1] // 2
    cos, sin = cos[:, None, :pair_count], sin[:, None, :pair_count]
    first, second = heads[..., :pair_count], heads[..., pair_count : 2 * pair_count]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, heads[..., 2 * pair_count :]], -1)


def apply_feature_map(x):
    return np.where(x > 0, x + 1, np.exp(np.minimum(x, 0)))


class Reference:
    """Changes `model` to follow `config`. `tensors` holds the checkpoint's `attention.*`, if it has any."""

    def __init__(self, model, config, tensors, sparse_budget=None):
        self.family = model.config
        self.heads = model.config.num_attention_heads
        self.config = config
        self.variant = config.get("attention_variant", {})
        self.tensors = {name: tensor.double().numpy() for name, tensor in tensors.items()}
        self.sparse_budget = sparse_budget
        # For each position, the minimum relative gap between the scores of a selected page and a skipped page.
        self.min_score_gaps = {}
        modules = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
        for layer, module in enumerate(modules):
            module.forward = functools.partial(self.forward, layer, module)

    def forward(self, layer, module, hidden_states, position_embeddings=None, **_):
        x = hidden_states[0].numpy()
        alibi = getattr(self.family, "alibi", False)
        cos_sin = None if alibi or position_embeddings is None else [part[0].numpy() for part in position_embeddings]
        if hasattr(module, "kv_b_proj"):
            heads = self.compute_latent_attention(layer, module, x, cos_sin)
        else:
            q, k, v = self.compute_rotated_heads(layer, module, x, cos_sin, half_rank=False)
            _, truncated_k, truncated_v = self.compute_rotated_heads(layer, module, x, cos_sin, half_rank=True)
            truncate_from_position = self.variant.get("half_rank_from", len(x))
            heads = self.attend(
                layer,
                module,
                q,
                lambda position: (k, v) if position < truncate_from_position else (truncated_k, truncated_v),
            )
        [output] = [getattr(module, name) for name in ("o_proj", "c_proj", "dense") if hasattr(module, name)]
        return output(torch.from_numpy(heads.reshape(1, len(x), -1))), None

    def project(self, layer, name, x):
        return x @ self.tensors[f"attention.{layer}.{name}.weight"].T + self.tensors.get(
            f"attention.{layer}.{name}.bias", 0
        )

    def project_qkv(self, layer, module, x, half_rank):
        """Returns Q, K and V, as [tokens, heads * size]."""
        if self.tensors:
            u = self.project(layer, "kv_down", x) if self.variant["kind"] == "low_rank" else x.copy()
            if half_rank:
                u[:, u.shape[1] // 2 :] = 0
            return self.project(layer, "q_proj", x), self.project(layer, "k_proj", u), self.project(layer, "v_proj", u)
        if hasattr(module, "q_proj"):
            return apply_module(module.q_proj, x), apply_module(module.k_proj, x), apply_module(module.v_proj, x)
        if self.family.model_type == "gpt2":
            return np.split(apply_module(module.c_attn, x), 3, -1)
        size = self.family.hidden_size // self.heads
        fused = apply_module(module.query_key_value, x)
        kv_heads = (fused.shape[1] // size - self.heads) // 2
        groups = fused.reshape(len(x), kv_heads, -1, size)
        return [part.reshape(len(x), -1) for part in (groups[:, :, :-2], groups[:, :, -2], groups[:, :, -1])]

    def compute_rotated_heads(self, layer, module, x, cos_sin, half_rank):
        q, k, v = self.project_qkv(layer, module, x, half_rank)
        size = q.shape[1] // self.heads
        if self.family.model_type == "olmo2":
            q, k = apply_module(module.q_norm, q), apply_module(module.k_norm, k)
        q, k, v = (part.reshape(len(x), -1, size) for part in (q, k, v))
        if self.family.model_type == "qwen3":
            q, k = apply_module(module.q_norm, q), apply_module(module.k_norm, k)
        return (apply_rope(q, *cos_sin), apply_rope(k, *cos_sin), v) if cos_sin else (q, k, v)

    def compute_latent_attention(self, layer, module, x, cos_sin):
        """DeepSeek-V3's MLA with absorbed weights: one KV head, whose key is the latent and the rotated part."""

        def apply_interleaved_rope(part):
            return apply_rope(np.concatenate([part[..., 0::2], part[..., 1::2]], -1), *cos_sin)

        nope_dim, latent_dim = self.family.qk_nope_head_dim, self.family.kv_lora_rank
        q = apply_module(module.q_b_proj, apply_module(module.q_a_layernorm, apply_module(module.q_a_proj, x)))
        q = q.reshape(len(x), self.heads, -1)
        compressed = apply_module(module.kv_a_proj_with_mqa, x)[:, None]
        latent = apply_module(module.kv_a_layernorm, compressed[..., :latent_dim])
        up = module.kv_b_proj.weight.numpy().reshape(self.heads, -1, latent_dim)
        absorbed = np.einsum("thi,hir->thr", q[..., :nope_dim], up[:, :nope_dim])
        q = np.concatenate([absorbed, apply_interleaved_rope(q[..., nope_dim:])], -1)
        k = np.concatenate([latent, apply_interleaved_rope(compressed[..., latent_dim:])], -1)
        return np.einsum("thr,hir->thi", self.attend(layer, module, q, lambda _: (k, latent)), up[:, nope_dim:])

    def attend(self, layer, module, q, get_kv_at):
        """`get_kv_at(p)` returns the keys and values, [tokens, KV heads, size], for the query at position p."""
        token_count = len(q)
        scale = getattr(module, "scaling", q.shape[-1] ** -0.5)
        window = getattr(module, "sliding_window", getattr(self.family, "sliding_window", None)) or token_count
        bias = np.zeros((self.heads, token_count))
        if getattr(self.family, "alibi", False):
            bias = build_alibi_tensor(torch.ones(1, token_count, dtype=torch.long), self.heads, torch.float64)[
                :, 0
            ].numpy()
        gates = self.config["head_gates"][layer] if "head_gates" in self.config else [1] * self.heads
        live = [head for head in range(self.heads) if gates[head] >= self.config.get("head_gate_threshold", 0.1)]

        _, kv_heads, value_size = get_kv_at(0)[1].shape
        output = np.zeros((token_count, self.heads, value_size))
        for position in range(token_count):
            keys, values = get_kv_at(position)
            for kv_head in range(kv_heads):
                group = [head for head in live if head // (self.heads // kv_heads) == kv_head]
                key_positions = np.arange(max(0, position + 1 - window), position + 1)
                if self.sparse_budget and group:
                    score = functools.partial(compute_page_score, q[position, group], bias[group], get_kv_at, kv_head)
                    key_positions = key_positions[
                        np.isin(
                            key_positions // PAGE_SIZE,
                            self.select_pages(position, sorted(set(key_positions // PAGE_SIZE)), score),
                        )
                    ]
                for head in group:
                    if self.variant.get("kind") == "linear":
                        weights = apply_feature_map(keys[key_positions, kv_head]) @ apply_feature_map(q[position, head])
                        weights /= weights.sum() + 1e-6
                    else:
                        scores = scale * (keys[key_positions, kv_head] @ q[position, head] + bias[head, key_positions])
                        weights = np.exp(scores - scores.max())
                        weights /= weights.sum()
                    output[position, head] = weights @ values[key_positions, kv_head]
        return output

    def select_pages(self, position, visible, score):
        budget = self.sparse_budget // PAGE_SIZE
        if len(visible) <= budget:
            return visible
        scores = {page: score(page) for page in visible[1:-2]}
        order = [visible[-1], visible[0], visible[-2], *sorted(scores, key=lambda page: (-scores[page], page))]
        if budget > 3:
            last_selected, first_skipped = scores[order[budget - 1]], scores[order[budget]]
            self.min_score_gaps[position] = min(
                self.min_score_gaps.get(position, math.inf), (last_selected - first_skipped) / abs(last_selected)
            )
        return order[:budget]


def compute_page_score(queries, biases, get_kv_at, kv_head, page):
    last = (page + 1) * PAGE_SIZE - 1
    keys = get_kv_at(last)[0][page * PAGE_SIZE : last + 1, kv_head]
    return (np.maximum(queries * keys.min(0), queries * keys.max(0)).sum(1) + biases[:, last]).max()
