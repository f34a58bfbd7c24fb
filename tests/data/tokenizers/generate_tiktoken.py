"""Makes a tiny tokenizer in Kimi K2's format, and records the `tiktoken` package's output. Run generate.py first."""

import base64
import json
from pathlib import Path

import tiktoken
from generate import TRAINED_TEXTS, write_json

HERE = Path(__file__).parent
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{PREFIX}{UPPER}*{LOWER}+{SUFFIX}|{PREFIX}{UPPER}+{LOWER}*{SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Each name's offset from the end of the vocabulary. The gap has reserved tokens.
NAMED_TOKENS = {"<s>": 0, "</s>": 1, "<left>": 5}


def main() -> None:
    # These tokens cross the boundaries of words, so a wrong split changes the ids.
    corpus = " ".join(TRAINED_TEXTS).encode()
    substrings = [corpus[i : i + size] for size in (2, 3) for i in range(0, len(corpus) - size, size - 1)]
    tokens = list(dict.fromkeys([bytes([byte]) for byte in range(256)] + substrings))
    named = {text: len(tokens) + offset for text, offset in NAMED_TOKENS.items()}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("tiny", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=named)
    texts = json.loads((HERE / "texts.json").read_text())["texts"]
    ids = [encoding.encode(text, allowed_special="all") for text in texts]
    special_ids = (named["<s>"], named["</s>"])
    decoded = [encoding.decode([token for token in row if token not in special_ids]) for row in ids]

    directory = HERE / "kimi"
    write_json(directory / "expected.json", {"ids": ids, "decoded": decoded, "first_without_special_tokens": ids[0]})
    added_tokens = {token: {"content": text, "special": token in special_ids} for text, token in named.items()}
    write_json(
        directory / "tokenizer_config.json",
        {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added_tokens},
    )
    (directory / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    )


if __name__ == "__main__":
    main()
