"""Writes tokenizers with only their first merges into a corpus: shrink_tokenizers.py CORPUS TOKENIZER_JSON..."""

import json
import sys
from pathlib import Path

MERGE_COUNT = 8

for path in map(Path, sys.argv[2:]):
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    model = tokenizer["model"]
    model["merges"] = model["merges"][:MERGE_COUNT]
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    retained_tokens = {"<unk>", "<0xE4>", "<0xBD>", "<0xA0>", *"It's 2the"}
    retained_tokens.update(token for left, right in pairs for token in (left, right, left + right))
    model["vocab"] = {token: index for index, token in enumerate(sorted(retained_tokens))}
    Path(sys.argv[1], path.parent.name).write_text(json.dumps(tokenizer, separators=(",", ":")), encoding="utf-8")
