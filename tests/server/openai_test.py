"""The official client against two ranks. References come from the `generate` and `logits` commands."""

import array
import json
import math
import os
import random
import subprocess
import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path

import openai
from serve_harness import Server, write_tiny_model

BINARY = Path(os.environ["RANKWISE_BINARY"])
RANK_COUNT = "2"
VOCABULARY_SIZE = 150
CONTEXT_LENGTH = 400
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
RENDERED = "system, Be brief.\nuser, Hello\nassistant, "


class OpenAiTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        stack = ExitStack()
        cls.addClassCleanup(stack.close)
        cls.directory = write_tiny_model(Path(stack.enter_context(tempfile.TemporaryDirectory())), CONTEXT_LENGTH)
        (cls.directory / "generation_config.json").write_text('{"do_sample": true, "temperature": 1.5, "top_k": 90}')
        flags = ["--device", "cpu", "--dtype", "f32", "--tp", RANK_COUNT, "--threads", "1", "--model-name", "tiny"]
        cls.server = stack.enter_context(Server(BINARY, cls.directory, *flags))
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=cls.server.url, api_key="unused", max_retries=0, http_client=direct)
        cls.client = stack.enter_context(client)

    def run_command(self, name, *flags):
        return subprocess.check_output([BINARY, name, self.directory, "--device", "cpu", "--dtype", "f32", *flags])

    def generate(self, prompt, *flags):
        return json.loads(self.run_command("generate", "-p", prompt, "--json", *flags))

    def complete(self, prompt="Once upon a time", **settings):
        return self.client.completions.create(**{"model": "tiny", "prompt": prompt, "seed": 1} | settings)

    def chat(self, **settings):
        defaults = {"model": "tiny", "messages": MESSAGES, "seed": 1, "max_completion_tokens": 30}
        return self.client.chat.completions.create(**defaults | settings)

    def test_the_model_is_listed(self):
        self.assertEqual(
            [(model.id, model.max_model_len) for model in self.client.models.list()], [("tiny", CONTEXT_LENGTH)]
        )
        self.assertEqual(self.client.models.retrieve("tiny").max_model_len, CONTEXT_LENGTH)
        self.assertRaises(openai.NotFoundError, self.client.models.retrieve, "owner/other")
        with self.assertRaisesRegex(openai.NotFoundError, "has the model 'tiny'"):
            self.complete(model="other")

    def test_a_completion_is_what_generate_gives(self):
        for settings, flags in [
            ({"temperature": 0}, ""),
            ({}, "--seed 1 --temperature 1.5 --top-k 90"),
            ({"temperature": 0, "extra_body": {"repetition_penalty": 3}}, "--repetition-penalty 3"),
            (
                {"temperature": 0, "presence_penalty": -1, "frequency_penalty": 0.5},
                "--presence-penalty=-1 --frequency-penalty 0.5",
            ),
            ({"extra_body": {"min_p": 0.4}}, "--seed 1 --temperature 1.5 --top-k 90 --min-p 0.4"),
            ({"temperature": 0.7, "top_p": 0.8, "extra_body": {"top_k": -1}}, "--seed 1 --temperature 0.7 --top-p 0.8"),
        ]:
            expected = self.generate("Once upon a time", "-n", "60", *flags.split())
            response = self.complete(max_tokens=60, **settings)
            self.assertEqual(response.choices[0].text, expected["text"])
            self.assertEqual(response.choices[0].finish_reason, expected["finish_reason"])
            self.assertEqual(
                (response.usage.prompt_tokens, response.usage.completion_tokens), (16, len(expected["tokens"]))
            )

    def test_a_bias_forces_or_bans_a_token(self):
        self.assertEqual(self.complete(max_tokens=5, logit_bias={"2": 100}).choices[0].text, "ccccc")
        letters = {str(token): 100 for token in range(26)}
        self.assertIn("c", self.complete(max_tokens=300, logit_bias=letters).choices[0].text)
        self.assertNotIn("c", self.complete(max_tokens=300, logit_bias=letters | {"2": -100}).choices[0].text)
        for invalid_bias in [{"a": 1}, {"-1": 1}, {"1": 101}, {"1": "1"}, {str(VOCABULARY_SIZE): 1}, [1]]:
            with self.assertRaisesRegex(openai.BadRequestError, "bias"):
                self.complete(extra_body={"logit_bias": invalid_bias})

    def test_a_reply_ends_at_its_stop_token_or_with_the_context(self):
        self.assertIn("stop", [choice.finish_reason for choice in self.chat(max_completion_tokens=None, n=16).choices])
        response = self.chat(max_completion_tokens=None, extra_body={"ignore_eos": True})
        self.assertEqual(
            (response.choices[0].finish_reason, response.usage.total_tokens), ("length", CONTEXT_LENGTH + 1)
        )

    def test_choices_are_numbered_prompt_by_prompt_and_stream_as_they_are_returned(self):
        settings = {"prompt": ["abc", [3, 4]], "n": 3, "max_tokens": 25}
        unstreamed = self.complete(**settings)
        texts = [choice.text for choice in unstreamed.choices]
        self.assertEqual(len(set(texts)), 6)
        self.assertEqual(texts[3], self.complete("de", max_tokens=25).choices[0].text)
        *chunks, last = self.complete(**settings, stream=True, stream_options={"include_usage": True})
        for choice in unstreamed.choices:
            parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            self.assertEqual("".join(part.text for part in parts), choice.text)
            self.assertEqual([part.finish_reason for part in parts], [None] * (len(parts) - 1) + [choice.finish_reason])
        self.assertEqual((last.choices, last.usage), ([], unstreamed.usage))

    def test_text_ends_before_a_stop_string_wherever_tokens_split_it(self):
        generator = random.Random(1)
        for seed in range(25):
            settings = {"seed": seed, "max_tokens": 40, "extra_body": {"ignore_eos": True}}
            text = self.complete(**settings).choices[0].text
            start = generator.randrange(len(text))
            stop = text[start : start + generator.randint(1, 6)]
            settings["stop"] = [text[:3] + "#", stop]
            choice = self.complete(**settings).choices[0]
            self.assertEqual((choice.text, choice.finish_reason), (text[: text.index(stop)], "stop"))
            chunks = self.complete(**settings, stream=True)
            self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), choice.text)
            settings["stop"] = text[-2:] + "#"
            self.assertEqual(self.complete(**settings).choices[0].text, text)

    def test_echoed_log_probabilities_are_the_log_softmax_of_the_logits(self):
        prompt = random.Random(2).choices(range(26), k=140)
        text = "".join(chr(ord("a") + token) for token in prompt)
        tokens = prompt + self.generate(text, "-n", "4")["tokens"]
        self.run_command("logits", "--tokens", ",".join(map(str, tokens)), "-o", self.directory / "logits.npy")
        logits = array.array("f", (self.directory / "logits.npy").read_bytes()[128:])
        self.complete(prompt)  # Its cached pages must not replace rows that need logits.
        choice = self.complete(prompt, echo=True, logprobs=3, max_tokens=4, temperature=0).choices[0]
        logprobs = choice.logprobs
        self.assertEqual(("".join(logprobs.tokens[:140]), choice.text[:140]), (text, text))
        self.assertEqual(logprobs.text_offset[:141], list(range(141)))
        self.assertEqual(
            (logprobs.token_logprobs[0], logprobs.top_logprobs[0], len(logprobs.tokens)), (None, None, len(tokens))
        )
        for position in range(1, len(tokens)):
            row = logits[(position - 1) * VOCABULARY_SIZE : position * VOCABULARY_SIZE]
            total = math.log(sum(map(math.exp, row)))
            table = logprobs.top_logprobs[position]
            self.assertAlmostEqual(logprobs.token_logprobs[position], row[tokens[position]] - total, delta=1e-4)
            self.assertEqual(table[logprobs.tokens[position]], logprobs.token_logprobs[position])
            for value, logit in zip(sorted(table.values())[-3:], sorted(row)[-3:], strict=True):
                self.assertAlmostEqual(value, logit - total, delta=1e-4)

        scored = self.complete(text, echo=True, logprobs=0, max_tokens=0)
        self.assertEqual((scored.choices[0].text, scored.usage.completion_tokens), (text, 0))
        self.assertEqual(scored.choices[0].logprobs.tokens, logprobs.tokens[:140])

    def test_a_chat_reply_continues_the_rendered_messages(self):
        expected = self.complete(RENDERED, max_tokens=30, logprobs=2).choices[0]
        response = self.chat(logprobs=True, top_logprobs=2)
        message, scored = response.choices[0].message, response.choices[0].logprobs.content
        self.assertEqual((message.role, message.content), ("assistant", expected.text))
        self.assertEqual(response.usage.prompt_tokens, len(RENDERED))
        self.assertEqual([token.logprob for token in scored], expected.logprobs.token_logprobs)
        self.assertEqual({len(token.top_logprobs) for token in scored}, {2})
        self.assertEqual(b"".join(bytes(token.bytes) for token in scored).decode(errors="replace"), message.content)

        in_parts = [MESSAGES[0], {"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        with self.client.chat.completions.stream(model="tiny", messages=in_parts, seed=1, max_tokens=30) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices[0]
        self.assertEqual((streamed.message.role, streamed.message.content), ("assistant", expected.text))
        self.assertEqual(streamed.finish_reason, expected.finish_reason)

    def test_reasoning_is_separated_from_the_answer(self):
        settings = {"n": 12, "max_tokens": 150, "temperature": 50}
        raw = self.complete(RENDERED + "<think>", **settings, extra_body={"top_k": 0}).choices
        settings["extra_body"] = {"top_k": 0, "chat_template_kwargs": {"enable_thinking": True}}
        unstreamed = self.chat(**settings, max_completion_tokens=None).choices
        chunks = [chunk.choices[0] for chunk in self.chat(**settings, max_completion_tokens=None, stream=True)]
        self.assertTrue(any("</think>" in choice.text for choice in raw))
        for choice in raw:
            reasoning, _, answer = choice.text.partition("</think>")
            deltas = [chunk.delta for chunk in chunks if chunk.index == choice.index]
            for parts in ([unstreamed[choice.index].message], deltas):
                reasoning_text = "".join(getattr(part, "reasoning_content", "") for part in parts)
                self.assertEqual(reasoning_text.strip(), reasoning.strip())
                self.assertEqual("".join(part.content for part in parts), answer.lstrip())

    def test_a_repeated_prefix_is_not_computed_again(self):
        first = self.complete("Z" * 200).choices[0].text
        before = self.server.get_metrics()["reused_tokens_total"]
        second = self.complete("Z" * 200)
        self.assertEqual((second.choices[0].text, second.usage.prompt_tokens_details.cached_tokens), (first, 192))
        self.server.wait_until_idle()
        self.assertEqual(self.server.get_metrics()["reused_tokens_total"] - before, 192)

    def test_an_unsupported_setting_is_rejected_unless_it_has_its_default_value(self):
        tool = {"type": "function", "function": {"name": "f"}}
        for name, neutral, active in [
            ("best_of", 1, 2),
            ("tools", [], [tool]),
            ("response_format", {"type": "text"}, {"type": "yaml"}),
            ("top_logprobs", 0, 2),
            ("mirostat", None, 1),
        ]:
            self.assertEqual(self.chat(extra_body={name: neutral}).choices, self.chat().choices)
            with self.assertRaises(openai.BadRequestError) as caught:
                self.chat(extra_body={name: active})
            self.assertEqual((caught.exception.param, caught.exception.type), (name, "invalid_request_error"))


if __name__ == "__main__":
    unittest.main(warnings="ignore")  # The client calls its completions deprecated.
