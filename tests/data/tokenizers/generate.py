"""Trains a tiny tokenizer for each pipeline, and records the `tokenizers` package's output for some texts."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import decoders as dec
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from tokenizers import processors as post

TRAINED_TEXTS = [
    "The capital of France is Paris. It's the city they've loved; I'LL go, we'd stay, he's there.",
    "def f(x):\n    if x >= 1234567:\n\t\treturn [x ** 2, 3.14159]  # ok...\r\n\r\n        y = {'a': $b}",
    "你好，世界！今天天气很好。你好吗？",
    "naïve café ²³ ½ ١٢٣ Привет мир 😀😀 aaaaaaa",
    "  two   three    \n\n \n end  ",
]
OTHER_TEXTS = [
    "",
    " ",
    "▁the ▁▁ end",
    "未见过的字 한국어 👩‍👩‍👧 🇫🇷 ❤️",
    "\u00a0a\u2003\u3000b \u180ec\u2028\u0085\x0b\x0c\x1c\x00 \u200b\ufeff",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u1112\u1161\u11ab \ufb01 \u212b \uff21 \u0958 \ufdfa \uac00\u11a7",
    "<s>the</s> the <s> the<0x41>",
    "a  <left>  b  <right>  c <right> <left><|end|>\n the",
    "word words sword word, _word word1 éword word",
    "café cafe\u0301 the café<<<<a<<",
]
FRAGMENTS = [*" ".join(TRAINED_TEXTS + OTHER_TEXTS).split(" "), *" \n\t'1a▁", *[" "] * 30]

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}]{upper}[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}]{lower}"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for upper, lower in ("*+", "+*")
]
O200K_PATTERN = "|".join([*O200K_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2_PRE_TOKENIZER = pre.ByteLevel(add_prefix_space=False)
BOS = post.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
BYTE_FALLBACK = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
SENTENCEPIECE = dec.Sequence([dec.Replace("▁", " "), dec.ByteFallback(), dec.Fuse(), dec.Strip(" ", left=1)])
ADDED = [
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<|end|>", rstrip=True, normalized=False, special=True),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("cafe\u0301", normalized=True),
    AddedToken("<<", normalized=True),
    AddedToken("<<<", normalized=True),
]


@dataclass
class Pipeline:
    pre_tokenizer: Any
    normalizer: Any = None
    post_processor: Any = None
    decoder: Any = field(default_factory=dec.ByteLevel)
    model: dict[str, Any] = field(default_factory=dict)
    added: list[AddedToken] = field(default_factory=list)
    merges_as_strings: bool = False


def make_isolating_split(pattern: str) -> Any:
    return pre.Split(Regex(pattern), "isolated")


PIPELINES = {
    "gpt2": Pipeline(GPT2_PRE_TOKENIZER, post_processor=post.ByteLevel(), merges_as_strings=True),
    "smollm2": Pipeline(pre.Sequence([pre.Digits(individual_digits=True), GPT2_PRE_TOKENIZER])),  # StarCoder's too
    "llama3": Pipeline(
        pre.Sequence([make_isolating_split(LLAMA3_PATTERN), BYTES]),
        post_processor=post.Sequence([post.ByteLevel(), BOS]),
        model={"ignore_merges": True},
    ),
    "qwen": Pipeline(
        pre.Sequence([make_isolating_split(LLAMA3_PATTERN.replace("{1,3}", "")), BYTES]), norm.NFC(), added=ADDED
    ),
    "neox": Pipeline(GPT2_PRE_TOKENIZER, norm.NFC(), added=[AddedToken(" " * n, normalized=True) for n in (4, 3, 2)]),
    "olmo2": Pipeline(pre.Sequence([pre.Split(Regex(LLAMA3_PATTERN), "removed", invert=True), BYTES])),
    "falcon": Pipeline(
        pre.Sequence(
            [pre.Punctuation("contiguous"), GPT2_PRE_TOKENIZER, pre.Digits(), make_isolating_split("[0-9][0-9][0-9]")]
        )
    ),
    "llama2": Pipeline(  # Phi-3's too
        None,
        norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]),
        BOS,
        SENTENCEPIECE,
        BYTE_FALLBACK,
        ADDED,
        merges_as_strings=True,
    ),
    "mistral": Pipeline(
        pre.Metaspace(prepend_scheme="first", split=False), None, BOS, SENTENCEPIECE, BYTE_FALLBACK, ADDED
    ),
    "gemma": Pipeline(
        pre.Split(" ", "merged_with_previous"),
        norm.Replace(" ", "▁"),
        BOS,
        dec.Sequence([dec.Replace("▁", " "), dec.ByteFallback(), dec.Fuse()]),
        BYTE_FALLBACK,
        [AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁", "\t")],
    ),
    "deepseek": Pipeline(pre.Sequence([*map(make_isolating_split, DEEPSEEK_PATTERNS), BYTES]), norm.Sequence([])),
    "gpt-oss": Pipeline(pre.Sequence([make_isolating_split(O200K_PATTERN), BYTES]), model={"ignore_merges": True}),
    # These synthetic pipelines cover the remaining settings.
    "metaspace": Pipeline(
        pre.Metaspace(prepend_scheme="always"),
        norm.NFKC(),
        post.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]),
        dec.Metaspace(prepend_scheme="always"),
        {"unk_token": "<unk>", "fuse_unk": True},
    ),
    "prefix-space": Pipeline(
        pre.Sequence([pre.Split(".", "merged_with_previous"), pre.ByteLevel(add_prefix_space=True)]),
        norm.Sequence([norm.NFKD(), norm.Replace(Regex(r"\s{2,}"), "\t")]),
    ),
    "characters": Pipeline(
        pre.Sequence([pre.Split(" ", "removed"), pre.Punctuation("merged_with_next")]),
        norm.NFD(),
        decoder=None,
        model={"unk_token": "<unk>"},
    ),
}


def train_tokenizer(pipeline: Pipeline) -> dict[str, Any]:
    tokenizer = Tokenizer(models.BPE(**pipeline.model))
    for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(tokenizer, stage, getattr(pipeline, stage))
    alphabet = pre.ByteLevel.alphabet() if isinstance(pipeline.decoder, dec.ByteLevel) else []
    trainer = trainers.BpeTrainer(
        vocab_size=380 if alphabet else 180,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(TRAINED_TEXTS, trainer)

    file = json.loads(tokenizer.to_str())
    model = file["model"]
    if model["byte_fallback"]:
        model["vocab"] |= {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    if model["ignore_merges"]:
        model["vocab"]["Ġwords"] = len(model["vocab"])  # No merge leads to it.
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_tokens(pipeline.added)
    file = json.loads(tokenizer.to_str())
    if pipeline.merges_as_strings:
        file["model"]["merges"] = [" ".join(pair) for pair in model["merges"]]
    return dict(file)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def main() -> None:
    here = Path(__file__).parent
    generator = random.Random(0)
    texts = TRAINED_TEXTS + OTHER_TEXTS + ["".join(generator.choices(FRAGMENTS, k=8)) for _ in range(12)]
    write_json(here / "texts.json", {"texts": texts})
    for name, pipeline in PIPELINES.items():
        write_json(here / name / "tokenizer.json", train_tokenizer(pipeline))
        tokenizer = Tokenizer.from_file(str(here / name / "tokenizer.json"))
        ids = [tokenizer.encode(text).ids for text in texts]
        expected = {
            "ids": ids,
            "decoded": tokenizer.decode_batch(ids),
            "first_without_special_tokens": tokenizer.encode(texts[0], add_special_tokens=False).ids,
        }
        write_json(here / name / "expected.json", expected)


if __name__ == "__main__":
    main()
