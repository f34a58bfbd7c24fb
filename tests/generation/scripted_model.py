"""A Llama whose most probable next token depends only on the last one, and a test case that runs commands on it."""

import array
import itertools
import json
import os
import struct
import subprocess
import tempfile
import unittest
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from serve_harness import TIMEOUT, Json, Server, read_sse_events

BINARY = Path(os.environ["RANKWISE_BINARY"])
CPU_FLAGS = ("--device", "cpu", "--threads", "1")
HIDDEN_SIZE = 64
CONTEXT_LENGTH = 64
SPECIAL_TOKENS = ["<s>", "<end>", "<turn>", "<tool_call>"]
TAGS = ["<think>", "</think>"]
TOOL_CALL = ["<tool_call>", '{"name": "add", "arguments": {"x"', ": 1", "}}", "</tool_call>"]
WORDS = ["▁Hi", "▁there", "<0xC3>", "<0xA9>", "\x1b[2J", "\x9b", "<tool_", "call>"]
VOCABULARY = [*SPECIAL_TOKENS, *TAGS, *"HiQRSTabcd▁\n|", *WORDS, *TOOL_CALL[1:]]


def write_weights(path: Path, scripts: Sequence[Sequence[str]]) -> None:
    """Embeddings are one-hot and the layer adds nothing, so lm_head is the table of successors."""
    embedding = [[float(i == token) for i in range(HIDDEN_SIZE)] for token in range(len(VOCABULARY))]
    lm_head = [[0.0] * HIDDEN_SIZE for _ in VOCABULARY]
    for script in scripts:
        for token, successor in itertools.pairwise(script):
            lm_head[VOCABULARY.index(successor)][VOCABULARY.index(token)] = 0.5
    tensors = {"model.embed_tokens": embedding, "lm_head": lm_head}
    for name in ["mlp.gate", "mlp.up", "mlp.down", "self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o"]:
        tensors[f"model.layers.0.{name}_proj"] = [[0.0] * HIDDEN_SIZE] * HIDDEN_SIZE
    for name in ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]:
        tensors[f"model.{name}"] = [[1.0] * HIDDEN_SIZE]
    header, data = {}, b""
    for name, rows in tensors.items():
        values = array.array("f", itertools.chain(*rows)).tobytes()
        shape = [HIDDEN_SIZE] if name.endswith("norm") else [len(rows), HIDDEN_SIZE]
        offsets = [len(data), len(data) + len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    header_bytes = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(header_bytes)) + header_bytes + data)


def make_tokenizer(has_special_tags: bool) -> Json:
    """SentencePiece-style: it adds <s>, and its decoder strips the first token's leading space."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added_tokens = [
        {"id": VOCABULARY.index(token), "content": token, "special": has_special_tags or token not in TAGS} | flags
        for token in SPECIAL_TOKENS + TAGS
    ]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "added_tokens": added_tokens,
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: index for index, token in enumerate(VOCABULARY)},
            "merges": [],
        },
    }


class ScriptedTestCase(unittest.TestCase):
    def setUp(self) -> None:
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        self.directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))

    def write_model(self, *scripts: Sequence[str], has_special_tags: bool = False, **tokenizer_config: str) -> None:
        """In each script, a token is followed by the next one. <end> is the model's stop token."""
        config = {
            "model_type": "llama",
            "vocab_size": len(VOCABULARY),
            "hidden_size": HIDDEN_SIZE,
            "intermediate_size": HIDDEN_SIZE,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": CONTEXT_LENGTH,
            "rms_norm_eps": 1e-12,
            "eos_token_id": VOCABULARY.index("<end>"),
        }
        defaults = {"chat_template": "{{ messages[-1].content }}", "tokenizer_class": "PreTrainedTokenizerFast"}
        (self.directory / "config.json").write_text(json.dumps(config))
        (self.directory / "tokenizer.json").write_text(json.dumps(make_tokenizer(has_special_tags)))
        (self.directory / "tokenizer_config.json").write_text(json.dumps(defaults | tokenizer_config))
        write_weights(self.directory / "model.safetensors", scripts)

    def start_server(self, *flags: str) -> Server:
        return self.stack.enter_context(Server(BINARY, self.directory, *CPU_FLAGS, *flags))

    def make_command(self, name: str, *flags: str) -> list[str]:
        return [str(BINARY), name, str(self.directory), *CPU_FLAGS, *flags]

    def run_command(self, name: str, *flags: str, stdin: bytes = b"") -> bytes:
        return subprocess.check_output(self.make_command(name, *flags), input=stdin, timeout=TIMEOUT)

    def write_jsonl(self, *rows: Json) -> str:
        path = self.directory / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def post_chat(self, server: Server, prompt: str, **fields: object) -> Json:
        """Returns the response, after checking that a stream delivers the same message."""
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0} | fields
        status, text = server.request("/v1/chat/completions", body)
        self.assertEqual(status, 200, text)
        response = json.loads(text)
        connection = server.send("/v1/chat/completions", body | {"stream": True})
        self.addCleanup(connection.close)
        deltas = [event["choices"][0]["delta"] for event in read_sse_events(connection.getresponse())]
        for key in ("content", "reasoning_content"):
            expected = response["choices"][0]["message"].get(key, "")
            self.assertEqual("".join(delta.get(key, "") for delta in deltas), expected)
        return response
