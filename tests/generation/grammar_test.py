"""Structured output and constrained tool calls on a model with random weights, validated by pydantic and `re`."""

import json
import re
import subprocess
import unittest
from typing import Literal

import openai
import pydantic
from scripted_model import ScriptedTestCase
from serve_harness import HERMES_TEMPLATE, TIMEOUT, Json, write_tiny_tool_model

CONTEXT_LENGTH = 1024
QUESTION = [{"role": "user", "content": "Q"}]


class Point(pydantic.BaseModel, extra="forbid", strict=True):
    x: int = pydantic.Field(ge=-5, le=120)
    label: str = pydantic.Field(min_length=1, max_length=4)


class Shape(pydantic.BaseModel, extra="forbid", strict=True):
    color: Literal["red", "é"]
    is_closed: bool
    points: list[Point] = pydantic.Field(min_length=1, max_length=2)


class Palette(pydantic.BaseModel, extra="forbid", strict=True):
    colors: list[Literal["red", "é"]] = pydantic.Field(max_length=2)


class Empty(pydantic.BaseModel, extra="forbid"):
    pass


TOOL_MODELS = {"draw": Shape, "draw_all": Empty, "fill": Palette}
TOOLS = [openai.pydantic_function_tool(model, name=name) for name, model in TOOL_MODELS.items()]
# For each format: the tokens that a tokenizer adds, and the rest of the signature by which a template is recognized.
FORMATS = [
    (["<tool_call>", "</tool_call>"], '"name'),
    (["<tool_call>", "</tool_call>"], "<function=<parameter="),
    (["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"], ""),
    (["<minimax:tool_call>", "</minimax:tool_call>"], ""),
    (["｜DSML｜"], "function_calls"),
    (["｜DSML｜"], ""),
    ([f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")], "```json"),
    ([f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")], ""),
    (["[TOOL_CALLS]", "[ARGS]"], ""),
    (["[TOOL_CALLS]"], ""),
    (["<|tool_call|>", "<tool_call>"], "<|start_of_role|>"),
    (["<|python_tag|>"], 'ipython "parameters":'),
    (["<|tool_call>", "<tool_call|>", '<|"|>'], ""),
    (["<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"], ""),
]


def make_format(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "result", "schema": schema}}}


class GrammarTest(ScriptedTestCase):
    def setUp(self) -> None:
        super().setUp()
        self.token_ids = write_tiny_tool_model(self.directory, CONTEXT_LENGTH)

    def start_client(self, *flags: str) -> openai.OpenAI:
        server = self.start_server("--served-model-name", "tiny", *flags)
        http_client = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0, http_client=http_client)
        return self.stack.enter_context(client)

    def generate_rows(self, *rows: Json, flags: tuple[str, ...] = ()) -> list[Json]:
        path = self.write_jsonl(*({"seed": 1, "temperature": 1, "max_tokens": 900} | row for row in rows))
        command = self.make_command("generate", "--json", "--prompts", path, *flags)
        output = subprocess.run(command, capture_output=True, timeout=TIMEOUT, check=False)
        self.assertTrue(output.stdout, output.stderr)
        return [json.loads(line) for line in output.stdout.splitlines()]

    def check_calls(self, calls: list[Json]) -> None:
        for call in calls:
            TOOL_MODELS[call["function"]["name"]].model_validate_json(call["function"]["arguments"])

    def test_the_official_client_parses_a_pydantic_model_on_two_ranks(self) -> None:
        client = self.start_client("--tp", "2")
        chat = {"model": "tiny", "messages": QUESTION, "response_format": Shape, "seed": 1}
        parsed = client.chat.completions.parse(**chat).choices[0].message.parsed
        self.assertIsInstance(parsed, Shape)
        with client.chat.completions.stream(**chat) as stream:
            self.assertEqual(stream.get_final_completion().choices[0].message.parsed, parsed)
        responses = {"model": "tiny", "input": "Q", "text_format": Shape, "extra_body": {"seed": 1}}
        self.assertEqual(client.responses.parse(**responses).output_parsed, parsed)
        with client.responses.stream(**responses) as stream:
            self.assertEqual(stream.get_final_response().output_parsed, parsed)

    def test_every_tool_choice_selects_among_the_tools(self) -> None:
        client = self.start_client()
        named = {"type": "function", "function": {"name": "draw_all"}}
        for choice, expected_names in [
            ("required", set(TOOL_MODELS)),
            (named, {"draw_all"}),
            ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}, {"draw_all"}),
        ]:
            settings = {"tool_choice": choice, "parallel_tool_calls": False, "n": 12, "seed": 1}
            choices = client.chat.completions.create(model="tiny", messages=QUESTION, tools=TOOLS, **settings).choices
            calls = [call.model_dump() for each in choices for call in each.message.tool_calls]
            self.check_calls(calls)
            self.assertEqual((len(calls), {call["function"]["name"] for call in calls}), (12, expected_names))
            self.assertEqual({(each.finish_reason, each.message.content) for each in choices}, {("tool_calls", None)})

        # A forced call of a tool that is not strict follows its schema too, if a grammar can express it.
        forced = {"model": "tiny", "input": "Q", "tool_choice": {"type": "function", "name": "f"}}
        tool = {"type": "function", "name": "f", "parameters": Point.model_json_schema()}
        Point.model_validate_json(client.responses.create(**forced, tools=[tool]).output[0].arguments)
        tool["parameters"] = {"not": {"required": ["x"]}}
        self.assertEqual(client.responses.create(**forced, tools=[tool], max_output_tokens=90).output[0].name, "f")

    def test_calls_in_every_format_are_valid(self) -> None:
        for index, (markers, signature) in enumerate(FORMATS):
            with self.subTest(markers=markers, signature=signature):
                template = "{# tools " + "".join(markers) + signature + " #}Q"
                ids = write_tiny_tool_model(self.directory, CONTEXT_LENGTH, template, markers, index % 4 != 1)
                # Under the bias, prose is short, and often followed by a call.
                bias = {str(ids[token]): 4 for token in [*markers, "<end>"]}
                tools = TOOLS[1:] if '<|"|>' in markers else TOOLS  # Gemma's strings cannot have length bounds.
                row = {"messages": QUESTION, "tools": tools, "logit_bias": bias, "n": 4}
                results = self.generate_rows(row | {"tool_choice": "required"}, row)
                for result in results:
                    self.assertNotIn("error", result)
                    calls = result.get("tool_calls", [])
                    self.check_calls(calls[:-1] if result["finish_reason"] == "length" else calls)
                for result in results[:4]:
                    self.assertTrue(result["tool_calls"])
                    self.assertTrue(result["text"] == "" or result["finish_reason"] == "length")

    def test_a_grammar_applies_after_the_reasoning(self) -> None:
        think, channel = ["<think>", "</think>"], ["<|channel>", "<channel|>"]
        for tags, opening in [(think, ""), (think, "<think>"), (channel, "")]:
            template = f"{{# {tags[1]} #}}" + HERMES_TEMPLATE + opening
            ids = write_tiny_tool_model(self.directory, CONTEXT_LENGTH, template, tags)
            bias = {str(ids[token]): 5 for token in [*tags, "a"]}
            row = {"messages": QUESTION, "n": 4, "logit_bias": bias, "structured_outputs": {"regex": "[0-9]{3}"}}
            results = self.generate_rows(row)
            self.assertTrue(any(result.get("reasoning") for result in results))
            for result in results:
                self.assertRegex(result["text"], r"^\d{3}$")

    def test_each_kind_of_format_holds_with_speculation_on_three_ranks(self) -> None:
        cases = [
            ({"regex": r"(ab){6}-é\d{2}"}, r"(ab){6}-é\d{2}"),
            ({"json": {"type": "string", "pattern": r"\u00e9.{60}"}}, r'"é([^"\\\t\n\x01]|\\.)+"'),
            ({"choice": ["yes", "yes please", 'n"o']}, 'yes|yes please|n"o'),
            ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
            ({"json": '{"type": "array", "items": {"const": 1}, "minItems": 9, "maxItems": 9}'}, r"\[[1,\s]*\]"),
        ]
        rows = [{"prompt": "abababab", "n": 2, "logprobs": 0, "structured_outputs": each} for each, _ in cases]
        expected = self.generate_rows(*rows, flags=("--exact",))
        for index, result in enumerate(expected):
            self.assertTrue(re.fullmatch(cases[index // 2][1], result["text"]), result)
        results = self.generate_rows(*rows, flags=("--exact", "--tp", "3", "--speculate", "lookup"))
        self.assertEqual(*([(each["tokens"], each["logprobs"]) for each in run] for run in (results, expected)))
        alone = self.generate_rows(rows[0] | {"n": 1}, flags=("--exact", "--speculate", "lookup"))[0]
        self.assertEqual(alone["tokens"], expected[0]["tokens"])
        self.assertLess(alone["steps"], len(alone["tokens"]))

    def test_flags_constrain_generate_and_chat(self) -> None:
        schema = self.directory / "schema.json"
        schema.write_text(json.dumps(Point.model_json_schema()))
        Point.model_validate_json(self.run_command("generate", "-p", "Q", "-n", "900", "--json-schema", str(schema)))
        self.assertIn(self.run_command("chat", "--choice", "ab", "--choice", "cd", stdin=b"Q\n"), (b"ab\n", b"cd\n"))

    def test_a_format_that_cannot_be_enforced_is_rejected_by_name(self) -> None:
        server = self.start_server()
        for fields, expected in [
            (make_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
            (make_format({"properties": {"a": {"not": {}}}}), "'not'"),
            (make_format({"minimum": 3}), "needs a 'type'"),
            (make_format({"anyOf": [{"type": "string"}], "maxLength": 3}), "beside 'anyOf'"),
            (make_format({"type": "object", "required": ["a"]}), "required property"),
            (make_format({"type": "number", "multipleOf": 0.5}), "multipleOf"),
            (make_format({"type": "string", "pattern": "é.+"}), "must be ASCII"),
            (make_format({"$ref": "other.json"}), "URI"),
            (make_format({"enum": ["a" * 600_000]}), "its source takes"),
            (make_format({"properties": {f"k{i}": {} for i in range(6000)}}), "its automaton takes"),
            (make_format({"properties": {f"k{i}": {} for i in range(400)}, "maxProperties": 200}), "80000 states"),
            ({"response_format": {"type": "json_schema"}}, "response_format"),
            ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
            ({"structured_outputs": {"grammar": "root ::= other"}}, "other"),
            ({"structured_outputs": {"choice": []}}, "non-empty"),
            ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
            ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ]:
            with self.subTest(expected):
                status, body = server.request("/v1/completions", {"prompt": "Q"} | fields)
                self.assertEqual(status, 400, body)
                self.assertIn(expected, json.loads(body)["error"]["message"])

    def test_a_dead_end_fails_only_its_own_row(self) -> None:
        rows = [{"prompt": "Q", "structured_outputs": {"choice": [text]}} for text in ("a漢", "ab")]
        failed, succeeded = self.generate_rows(*rows)
        self.assertIn("no token of this model can continue", json.dumps(failed))
        self.assertEqual(succeeded["text"], "ab")


if __name__ == "__main__":
    unittest.main()
