"""Request fields, context errors and JSONL files."""

import json
import math
import subprocess
import tempfile
import unittest
from pathlib import Path

from scripted_model import BINARY, CONTEXT_LENGTH, VOCABULARY, ScriptedTestCase
from serve_harness import TIMEOUT, Json, write_tiny_model

USER_MESSAGE = {"role": "user", "content": "Q"}


class InputTest(ScriptedTestCase):
    def setUp(self) -> None:
        super().setUp()
        self.write_model(["Q", "a", "b", "c", "<end>"], ["R", "d", "<end>"])

    def generate_rows(self, path: str, *flags: str) -> list[Json]:
        output = self.run_command("generate", "--prompts", path, "--json", *flags)
        return [json.loads(line) for line in output.splitlines()]

    def check_fails(self, command: list[str], message: str) -> None:
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn(message, result.stderr)

    def test_a_null_empty_or_default_field_is_the_same_as_none(self) -> None:
        server = self.start_server()
        names = ["model", "stop", "logit_bias", "tools", "n", "max_tokens", "stream_options", "cache_salt", "unknown"]
        cases = [dict.fromkeys(names, value) for value in (None, "", [], {})]
        cases += [
            {"stop": [""], "top_k": -1, "min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": True},
            {"logprobs": False, "top_logprobs": 0, "echo": False, "length_penalty": 1.0, "use_beam_search": False},
        ]
        for fields in cases:
            with self.subTest(fields):
                self.assertEqual(self.post_chat(server, "Q", **fields)["choices"][0]["message"]["content"], "abc")
                choice = server.complete({"prompt": "Q", "temperature": 0} | fields)["choices"][0]
                self.assertEqual((choice["text"], choice["logprobs"]), ("abc", None))

    def test_a_null_key_or_empty_tool_calls_does_not_reach_the_template(self) -> None:
        template = "{% for m in messages %}{{ 'T' * (m | length) }}{{ m.content }}{% endfor %}"
        self.write_model(["Q", "<end>"], chat_template=template)
        server = self.start_server()
        for fields, expected_count in [
            ({"tool_calls": None, "name": None}, 6),
            ({"tool_calls": []}, 6),
            ({"content": None, "tool_calls": []}, 5),
            ({"name": "x"}, 7),
        ]:
            messages = [{"role": "assistant", "content": "a"} | fields, USER_MESSAGE]
            self.assertEqual(self.post_chat(server, "", messages=messages)["usage"]["prompt_tokens"], expected_count)

    def test_top_p_zero_keeps_the_most_probable_token(self) -> None:
        body = {"prompt": "Q", "top_p": 0, "temperature": 50, "n": 8}
        self.assertEqual({choice["text"] for choice in self.start_server().complete(body)["choices"]}, {"abc"})
        self.assertEqual(self.run_command("generate", "-p", "Q", "--top-p", "0", "--temperature", "50"), b"abc\n")

    def test_equal_prompts_without_a_seed_get_different_samples(self) -> None:
        body = {"prompt": ["Q", "Q"], "temperature": 50, "max_tokens": 40, "ignore_eos": True}
        server = self.start_server()
        first, second = server.complete(body)["choices"]
        self.assertNotEqual(first["text"], second["text"])
        first, second = server.complete(body | {"seed": 1})["choices"]
        self.assertEqual(first["text"], second["text"])

    def test_a_prompt_past_the_context_gets_the_standard_error(self) -> None:
        server = self.start_server()
        self.assertEqual(server.complete({"prompt": "Q" * (CONTEXT_LENGTH - 1)})["usage"]["completion_tokens"], 1)
        for route, body in [
            ("/v1/completions", {"prompt": "Q" * CONTEXT_LENGTH}),
            ("/v1/completions", {"prompt": ["Q", "Q" * 1_000_000], "stream": True}),
            ("/v1/completions", {"prompt": [5] * (CONTEXT_LENGTH + 1)}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Q" * (CONTEXT_LENGTH + 1)}]}),
        ]:
            status, text = server.request(route, body)
            error = json.loads(text)["error"]
            self.assertEqual((status, error["code"]), (400, "context_length_exceeded"))
            self.assertIn(f"maximum context length is {CONTEXT_LENGTH} tokens", error["message"])

    def test_jsonl_rows_have_their_own_inputs_ids_and_parameters(self) -> None:
        batch_row = {"custom_id": "x", "method": "POST", "url": "/v1/chat/completions"}
        path = self.write_jsonl(
            {"id": 7, "prompt": "Q"},
            {"tokens": [VOCABULARY.index("R")], "prompt": None},
            {"messages": [USER_MESSAGE], "max_tokens": 1},
            batch_row | {"body": {"model": "any", "messages": [USER_MESSAGE], "stop": "b"}},
            {"id": "y", "prompt": "Q", "logit_bias": {str(VOCABULARY.index("d")): 100}, "n": 2},
        )
        expected = [(7, "abc"), (None, "d"), (None, "a"), ("x", "a"), ("y", "ddd"), ("y", "ddd")]
        self.assertEqual([(row.get("id"), row["text"]) for row in self.generate_rows(path, "-n", "3")], expected)

        windows_path = self.directory / "windows.JSONL"
        lines = (self.directory / "rows.jsonl").read_bytes().splitlines()
        windows_path.write_bytes(b"\xef\xbb\xbf\r\n" + b"\r\n \t\r\n".join(lines))
        self.assertEqual(self.generate_rows(str(windows_path), "-n", "3"), self.generate_rows(path, "-n", "3"))

    def test_a_row_samples_as_the_server_does(self) -> None:
        row = {"prompt": "Q", "seed": 3, "temperature": 9, "top_k": 12, "max_tokens": 30, "ignore_eos": True}
        expected = self.start_server().complete(row)["choices"][0]["text"]
        self.assertEqual(self.generate_rows(self.write_jsonl(row), "--temperature", "0")[0]["text"], expected)

    def test_a_bad_row_is_reported_with_its_line(self) -> None:
        path = self.directory / "bad.jsonl"
        for row, message in [
            ("Q", "the row is not valid JSON"),
            ('"Q"', "the row should be a JSON object"),
            ('{"text": "Q"}', "a row needs exactly one"),
            ('{"prompt": "Q", "tokens": [1]}', "a row needs exactly one"),
            ('{"prompt": "Q", "top_p": 2}', "'top_p' is out of range"),
            ('{"prompt": "Q", "temprature": 2}', "'temprature' is not supported"),
            ('{"tokens": [-1]}', "'tokens' must be"),
        ]:
            path.write_text(f"\n\n{row}\n")
            self.check_fails(self.make_command("generate", "--prompts", str(path)), f"bad.jsonl, line 3: {message}")
        self.check_fails(self.make_command("perplexity", str(path)), "line 3: 'text' must be a string")

    def test_perplexity_scores_each_row_as_a_document(self) -> None:
        path = self.directory / "documents.jsonl"
        path.write_bytes(b'\xef\xbb\xbf{"text": "Qab", "url": 1}\r\n\r\n{"text": ""}\r\n{"text": "c\\n"}')
        result = json.loads(self.run_command("perplexity", str(path), "--json"))
        # Each document starts with <s>, after which all logits are 0. Elsewhere the successor's logit is 4.
        uniform = math.log(len(VOCABULARY))
        normalizer = math.log(math.exp(4) + len(VOCABULARY) - 1)
        losses = [uniform, normalizer - 4, normalizer - 4, uniform, normalizer]
        self.assertEqual(result["tokens"], len(losses))
        self.assertAlmostEqual(math.log(result["perplexity"]), sum(losses) / len(losses), delta=1e-5)

    def test_compare_and_calibration_read_jsonl_as_its_joined_documents(self) -> None:
        write_tiny_model(self.directory, 128)
        inputs = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        documents = ["The first document, of two.", "", "And a second\none, which ends it."]
        (inputs / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        (inputs / "text.txt").write_text(f"{documents[0]}\n\n{documents[2]}")
        weights, perplexities = [], []
        for path in (inputs / "text.jsonl", inputs / "text.txt"):
            flags = ["--kv-rank", "8", "--calibration", str(path), "-o", f"{path}.model"]
            subprocess.run(
                [BINARY, "convert", self.directory, *flags], check=True, capture_output=True, timeout=TIMEOUT
            )
            weights.append(Path(f"{path}.model/model.safetensors").read_bytes())
            lines = self.run_command("compare", str(path), "--variants", "mqa", "--json").splitlines()
            perplexities.append([json.loads(line)["perplexity"] for line in lines])
        self.assertEqual(weights[0], weights[1])
        self.assertEqual(perplexities[0], perplexities[1])
        command = self.make_command("compare", str(inputs / "text.txt"), "--calibration", str(inputs / "text.jsonl"))
        self.check_fails(command, "calibrate on another text")


if __name__ == "__main__":
    unittest.main()
