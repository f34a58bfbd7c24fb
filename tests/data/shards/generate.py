"""Writes a tiny Phi-3 in plain/, and the same model for three ranks in v1/, following docs/reference/formats.md.

v1/ is the backward-compatibility fixture: every release must read it, so it never changes.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

HERE = Path(__file__).parent
CHECKSUM_BLOCK_BYTES = 4096
TP_SIZE = 3
CONFIG = {
    "model_type": "phi3",
    "hidden_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 2,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
    "vocab_size": 150,
    "tie_word_embeddings": True,
}

# Each weight's shape, axis and ranges on each rank. The ranks hold Q0 KV0, Q1 KV0 and Q2-3 KV1.
LAYER = "model.layers.0."
WEIGHTS: dict[str, tuple[list[int], int | None, list[list[list[int]]]]] = {
    "model.embed_tokens.weight": ([150, 24], 0, [[[0, 64]], [[64, 128]], [[128, 150]]]),
    LAYER + "self_attn.qkv_proj.weight": (
        [16, 24],
        0,
        [[[0, 2], [8, 10], [12, 14]], [[2, 4], [8, 10], [12, 14]], [[4, 8], [10, 12], [14, 16]]],
    ),
    LAYER + "self_attn.o_proj.weight": ([24, 8], 1, [[[0, 2]], [[2, 4]], [[4, 8]]]),
    LAYER + "mlp.gate_up_proj.weight": ([8, 24], 0, [[], [], [[0, 8]]]),
    LAYER + "mlp.down_proj.weight": ([24, 4], 1, [[], [], [[0, 4]]]),
    LAYER + "input_layernorm.weight": ([24], None, []),
    LAYER + "post_attention_layernorm.weight": ([24], None, []),
    "model.norm.weight": ([24], None, []),
}
TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}

torch.manual_seed(1)
tensors = {name: torch.randn(shape).bfloat16() for name, (shape, _, _) in WEIGHTS.items()}
tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].float()  # A piece of it spans two blocks.
tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].bfloat16()
tensors[LAYER + "self_attn.rotary_emb.inv_freq"] = torch.tensor(7)

entries: dict[str, dict[str, Any]] = {}
contents: list[dict[str, torch.Tensor]] = [{} for _ in range(TP_SIZE + 1)]
for name, tensor in tensors.items():
    entry = entries[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "pieces": []}
    _, axis, rank_ranges = WEIGHTS.get(name, ([], None, []))
    if axis is None:
        for file in range(TP_SIZE) if name in WEIGHTS else [TP_SIZE]:
            contents[file][name] = tensor
            entry["pieces"].append({"file": file})
        continue
    is_split = any(ranges not in ([], [[0, tensor.shape[axis]]]) for ranges in rank_ranges)
    if is_split:
        entry["axis"] = axis
    for file, ranges in enumerate(rank_ranges):
        if ranges:
            contents[file][name] = torch.cat([tensor.narrow(axis, begin, end - begin) for begin, end in ranges], axis)
            entry["pieces"].append({"file": file, "ranges": ranges} if is_split else {"file": file})

for directory in ("plain", "v1"):
    (HERE / directory).mkdir(exist_ok=True)
    (HERE / directory / "config.json").write_text(json.dumps(CONFIG) + "\n")
(HERE / "plain/model.safetensors").write_bytes(save(tensors))

files = []
for file, pieces in enumerate(contents):
    table = b""
    for name in sorted(pieces):
        data = pieces[name].reshape(-1).view(torch.uint8).numpy().tobytes()
        blocks = (data[start : start + CHECKSUM_BLOCK_BYTES] for start in range(0, len(data), CHECKSUM_BLOCK_BYTES))
        checksums = b"".join(xxh3_64_intdigest(block).to_bytes(8, "little") for block in blocks)
        next(piece for piece in entries[name]["pieces"] if piece["file"] == file)["checksum"] = xxh3_64_hexdigest(
            checksums
        )
        table += checksums
    stored = save({**pieces, "__checksums__": torch.frombuffer(bytearray(table), dtype=torch.uint64)})
    file_name = f"rank-{file:05}-of-{TP_SIZE:05}.safetensors" if file < TP_SIZE else "unused.safetensors"
    (HERE / "v1" / file_name).write_bytes(stored)
    header = stored[: 8 + int.from_bytes(stored[:8], "little")]
    files.append({"name": file_name, "header_checksum": xxh3_64_hexdigest(header)})

manifest = {"format": "rankwise-shards", "version": 1, "tp_size": TP_SIZE, "files": files, "tensors": entries}
(HERE / "v1/rankwise-shards.json").write_text(json.dumps(manifest) + "\n")
