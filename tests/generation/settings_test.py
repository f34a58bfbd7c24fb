"""Each sampling and stop setting has the same effect as a flag, in a JSONL row and in a request."""

import json
import math
import unittest

from scripted_model import VOCABULARY, ScriptedTestCase
from serve_harness import Json, read_sse_events

ID = {token: index for index, token in enumerate(VOCABULARY)}
MESSAGES = [{"role": "user", "content": "Q"}]
# The successor's logit is 4, and all others are 0.
OTHER_LOGPROB = -math.log(math.exp(4) + len(VOCABULARY) - 1)
SUCCESSOR_LOGPROB = 4 + OTHER_LOGPROB


def to_flags(settings: Json) -> list[str]:
    flags = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, dict):
            flags += [f"--{name}={token}={bias}" for token, bias in value.items()]
        else:
            flags += [f"--{name}={item}" for item in (value if isinstance(value, list) else [value])]
    return flags


class SettingsTest(ScriptedTestCase):
    def setUp(self) -> None:
        super().setUp()
        self.write_model(["Q", "a", "<turn>", "b", "c", "<end>", "d", "a"])
        self.server = self.start_server()

    def run_everywhere(self, settings: Json) -> tuple[str, int, str]:
        """Returns the text, the token count and the finish reason, after checking that all interfaces agree."""
        settings = {"temperature": 0, "max_tokens": 12} | settings
        flags = ["--json", *to_flags(settings)]
        outputs = [
            self.run_command("generate", "-p", "Q", *flags),
            self.run_command("generate", "--prompts", self.write_jsonl({"prompt": "Q"} | settings), "--json"),
            # The template adds no <s>, and a sample depends on its position.
            self.run_command("chat", "--chat-template", "<s>{{ messages[0].content }}", *flags, stdin=b"Q"),
        ]
        results = [(line["text"], line["tokens"], line["finish_reason"]) for line in map(json.loads, outputs)]
        choice = self.server.complete({"prompt": "Q", "return_token_ids": True} | settings)["choices"][0]
        text, tokens, finish_reason = expected = (choice["text"], choice["token_ids"], choice["finish_reason"])
        self.assertEqual(results, [expected] * 3, settings)
        return text, len(tokens), finish_reason

    def test_stop_settings(self) -> None:
        for settings, expected in [
            ({}, ("abc", 5, "stop")),
            ({"ignore_eos": True}, ("abcdabcd", 12, "length")),
            ({"stop_token_ids": [ID["d"]], "ignore_eos": True}, ("abc", 6, "stop")),
            ({"stop_token_ids": [ID["b"]], "include_stop_str_in_output": True}, ("ab", 3, "stop")),
            ({"stop": ["ab"], "include_stop_str_in_output": True}, ("ab", 3, "stop")),
            ({"skip_special_tokens": False}, ("a<turn>bc", 5, "stop")),
            ({"stop": ["bc"], "min_tokens": 3}, ("a", 4, "stop")),
            ({"stop": ["bc"], "min_tokens": 4, "ignore_eos": True}, ("abcda", 10, "stop")),
            # While <end> is banned, the bias makes "d" the most probable token after "c".
            ({"min_tokens": 5, "logit_bias": {str(ID["d"]): 1}}, ("abcdabc", 10, "stop")),
        ]:
            with self.subTest(settings):
                self.assertEqual(self.run_everywhere(settings), expected)

    def test_sampling_settings(self) -> None:
        base = {"seed": 7, "temperature": 2, "max_tokens": 24, "ignore_eos": True, "logit_bias": {str(ID["H"]): 3}}
        cases = [{}, {"top_k": 2}, {"top_p": 0.1}, {"min_p": 0.9}, {"repetition_penalty": 0.2}]
        cases += [{"presence_penalty": -2}, {"frequency_penalty": -2}]
        texts = [self.run_everywhere(base | settings)[0] for settings in cases]
        self.assertNotIn(texts[0], texts[1:])

    def test_invalid_settings_are_rejected_by_name(self) -> None:
        for settings in [
            {"min_tokens": 17},
            {"stop_token_ids": [len(VOCABULARY)]},
            {"prompt_logprobs": 0, "stream": True},
            {"continue_final_message": True},
        ]:
            status, text = self.server.request("/v1/completions", {"prompt": "Q"} | settings)
            self.assertEqual((status, json.loads(text)["error"]["param"]), (400, next(iter(settings))))

    def test_token_ids_are_returned_and_streamed(self) -> None:
        tokens = [ID[token] for token in ("a", "<turn>", "b", "c", "<end>")]
        response = self.post_chat(self.server, "Q", return_token_ids=True)
        self.assertEqual((response["prompt_token_ids"], response["choices"][0]["token_ids"]), ([ID["Q"]], tokens))
        body = {"temperature": 0, "return_token_ids": True, "stream": True}
        for route, prompt in [("/v1/completions", {"prompt": "Q"}), ("/v1/chat/completions", {"messages": MESSAGES})]:
            connection = self.server.send(route, body | prompt)
            self.addCleanup(connection.close)
            events = list(read_sse_events(connection.getresponse()))
            self.assertEqual([token for event in events for token in event["choices"][0]["token_ids"]], tokens)
            self.assertEqual((events[0] | events[0]["choices"][0])["prompt_token_ids"][-1], ID["Q"])

    def test_logprobs_of_the_prompt_and_the_completion(self) -> None:
        prompt = [ID["Q"], ID["a"], ID["c"]]
        choices = self.server.complete({"prompt": prompt, "prompt_logprobs": 1, "n": 2, "temperature": 0})["choices"]
        self.assertEqual(choices[0]["prompt_logprobs"], choices[1]["prompt_logprobs"])
        first, second, third = choices[0]["prompt_logprobs"]
        self.assertEqual((first, choices[0]["logprobs"], choices[0]["text"]), (None, None, ""))
        self.assertEqual(
            {key: (entry["rank"], entry["decoded_token"]) for key, entry in third.items()},
            {str(ID["c"]): (None, "c"), str(ID["<turn>"]): (1, "<turn>")},
        )
        flags = ["--tokens", ",".join(map(str, prompt)), "--json", "--logprobs", "2", "--prompt-logprobs", "0"]
        line = json.loads(self.run_command("generate", *flags))
        self.assertEqual((line["prompt_token_ids"], line["tokens"], line["steps"]), (prompt, [ID["<end>"]], 1))
        top_logprobs = line["top_logprobs"][0]
        self.assertEqual(top_logprobs[0]["token"], ID["<end>"])
        for actual in (
            line["prompt_logprobs"],
            [second[str(ID["a"])]["logprob"], third[str(ID["c"])]["logprob"]],
            [line["logprobs"][0], top_logprobs[1]["logprob"]],
        ):
            for value, expected in zip(actual, [SUCCESSOR_LOGPROB, OTHER_LOGPROB], strict=True):
                self.assertAlmostEqual(value, expected, delta=1e-5)


class TemplateSettingsTest(ScriptedTestCase):
    def test_request_fields_become_template_variables(self) -> None:
        template = "{{ messages[-1].content }}|{{ 'R' if add_generation_prompt }}{{ 'S' if enable_thinking }}"
        self.write_model(["Q", "▁Hi", "<end>"], chat_template=template)
        server = self.start_server()
        for fields, expected in [
            ({}, "Q|R"),
            ({"add_generation_prompt": False}, "Q|"),
            ({"continue_final_message": True}, "Q"),
            ({"reasoning_effort": "low"}, "Q|RS"),
            ({"reasoning_effort": "none"}, "Q|R"),
        ]:
            tokens = json.loads(server.request("/tokenize", {"messages": MESSAGES} | fields)[1])["tokens"]
            self.assertEqual(tokens, [ID[character] for character in expected], fields)
        reply = self.post_chat(server, "Q", continue_final_message=True)["choices"][0]["message"]
        self.assertEqual(reply["content"], " Hi")

    def test_tokenize_and_detokenize_are_inverses(self) -> None:
        self.write_model()
        server = self.start_server()
        text = "aé<turn>" + "b" * 100
        result = json.loads(server.request("/tokenize", {"prompt": text})[1])
        self.assertEqual((result["count"], result["max_model_len"]), (105, 64))
        self.assertEqual(
            json.loads(server.request("/detokenize", {"tokens": result["tokens"]})[1]), {"prompt": "<s>" + text}
        )
        result = json.loads(server.request("/tokenize", {"prompt": "a", "add_special_tokens": False})[1])
        self.assertEqual(result["tokens"], [ID["a"]])
        for route, body in [
            ("/detokenize", {"tokens": [-1]}),
            ("/tokenize", {"messages": MESSAGES, "reasoning_effort": "low"}),
        ]:
            self.assertEqual(server.request(route, body)[0], 400)


if __name__ == "__main__":
    unittest.main()
