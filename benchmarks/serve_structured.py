#!/usr/bin/env python3
"""Checks and times structured output through `rankwise serve`.

    pip install jsonschema
    benchmarks/serve_structured.py build/rankwise validate [--schemas 50] [--samples 10]
    benchmarks/serve_structured.py build/rankwise cost [--batch 16] [--rounds 5]

`validate` samples at temperature 1.2 under random schemas with Unicode, nesting and bounds, and fails unless the
jsonschema package accepts every sample. `cost` compares the throughput with and without a schema.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
from serve_harness import Json, Server

KEYS = ["name", "größe", "名前", "emoji😀", 'say "hi"', "back\\slash", "цвет", "id", "total", "a b"]
CONSTANTS = ["red", "naïve", "東京", "🙂", "line\nbreak", 7, -1.5, None, True]
PATTERNS = ["^[A-Z]{2}-[0-9]{3}$", "^(yes|no)!?$", "^[а-я]{2,6}$"]
TOKENS_PER_ROUND = 96
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "city": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "user", "guest"]},
    },
    "required": ["name", "city", "age", "role"],
}


def make_scalar_schema(generator: random.Random) -> Json:
    low = generator.randint(-50, 50)
    return generator.choice(
        [
            {"type": "string", "minLength": generator.randint(0, 3), "maxLength": generator.randint(3, 24)},
            {"type": "string", "pattern": generator.choice(PATTERNS)},
            {"type": "string", "format": "date"},
            {"type": "integer", "minimum": low, "maximum": low + generator.randint(0, 1000)},
            {"type": "integer", "exclusiveMinimum": low, "exclusiveMaximum": low + 30, "multipleOf": 7},
            {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + 2.5},
            {"enum": generator.sample(CONSTANTS, 4)},
            {"type": ["boolean", "null"]},
        ]
    )


def make_object_schema(generator: random.Random, depth: int) -> Json:
    keys = generator.sample(KEYS, generator.randint(2, 3))
    properties = {key: make_schema(generator, depth - 1) for key in keys}
    return {"type": "object", "properties": properties, "required": keys[1:], "additionalProperties": False}


def make_schema(generator: random.Random, depth: int) -> Json:
    kind = generator.choice(["scalar", "scalar", "object", "array", "anyOf"]) if depth > 0 else "scalar"
    if kind == "object":
        return make_object_schema(generator, depth)
    if kind == "array":
        return {"type": "array", "items": make_schema(generator, depth - 1), "minItems": 1, "maxItems": 3}
    if kind == "anyOf":
        return {"anyOf": [make_schema(generator, depth - 1), make_scalar_schema(generator)]}
    return make_scalar_schema(generator)


def make_response_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "result", "schema": schema}}


def list_invalid_samples(server: Server, seed: int, sample_count: int) -> list[str]:
    schema = make_object_schema(random.Random(seed), 3)
    body = {"prompt": "A JSON record:\n", "temperature": 1.2, "seed": seed, "n": sample_count, "max_tokens": 2000}
    errors = []
    for choice in server.complete(body | {"response_format": make_response_format(schema)})["choices"]:
        try:
            jsonschema.validate(json.loads(choice["text"]), schema)
        except (ValueError, jsonschema.ValidationError) as error:
            errors.append(f"seed {seed}, finish_reason {choice['finish_reason']}: {choice['text']!r}: {error}")
    return errors


def validate_samples(server: Server, schema_count: int, sample_count: int) -> None:
    with ThreadPoolExecutor(6) as threads:
        results = threads.map(lambda seed: list_invalid_samples(server, seed, sample_count), range(schema_count))
        errors = [error for result in results for error in result]
    total = schema_count * sample_count
    print(f"{total - len(errors)} of {total} samples over {schema_count} schemas are valid")
    if errors:
        raise SystemExit("\n".join(errors))


def measure_throughput(server: Server, batch_size: int, seed: int, settings: Json) -> float:
    body = {"prompt": "Our users, as JSON:\n", "n": batch_size, "seed": seed, "max_tokens": TOKENS_PER_ROUND}
    start = time.monotonic()
    token_count = server.complete(body | settings)["usage"]["completion_tokens"]
    assert token_count == batch_size * TOKENS_PER_ROUND
    return token_count / (time.monotonic() - start)


def measure_cost(server: Server, batch_size: int, round_count: int) -> None:
    # The array cannot end within a round, so both variants generate the same number of tokens.
    constrained = {"response_format": make_response_format({"type": "array", "items": RECORD, "minItems": 50})}
    start = time.monotonic()
    server.complete({"prompt": "a", "max_tokens": 1} | constrained)
    print(f"the first request, with compilation, took {time.monotonic() - start:.2f} s")
    variants: list[Json] = [{"ignore_eos": True}, constrained]
    rounds = [[measure_throughput(server, batch_size, seed, each) for each in variants] for seed in range(round_count)]
    free, masked = map(statistics.median, zip(*rounds, strict=True))
    costs = [1 - masked_rate / free_rate for free_rate, masked_rate in rounds]
    print(f"batch {batch_size}: {free:.1f} tokens/s without a schema, and {masked:.1f} with one")
    print(f"cost: median {statistics.median(costs):.1%}, from {min(costs):.1%} to {max(costs):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("task", choices=["validate", "cost"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemas", type=int, default=50)
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, server_flags = parser.parse_known_args()
    with Server(arguments.binary.resolve(), arguments.model, *server_flags) as server:
        if arguments.task == "validate":
            validate_samples(server, arguments.schemas, arguments.samples)
        else:
            measure_cost(server, arguments.batch, arguments.rounds)


if __name__ == "__main__":
    main()
