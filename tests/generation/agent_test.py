"""Tool calls and the Responses API, with the official client against two ranks."""

import json
import unittest

import openai
from scripted_model import TOOL_CALL, ScriptedTestCase

# The prompt ends with the last message's content, or with "S" if that is the result of the scripted call.
TEMPLATE = """{#- Calls are written as <tool_call>{"name": ...}. #}
{%- set last = messages[-1] %}
{%- if last.role == 'tool' %}
    {%- set call = messages[-2].tool_calls[0] %}
    {{- 'S' if call.id == last.tool_call_id and call.function.arguments.x == 1 and last.content == '2' }}
{%- else %}
    {{- last.content if tools and tools[0].function.name == 'add' else 'T' }}
{%- endif %}"""
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
CHAT = {"model": "tiny", "temperature": 0, "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSES = {"model": "tiny", "temperature": 0, "tools": [{"type": "function", "strict": False} | FUNCTION]}
QUESTION = {"role": "user", "content": "Q"}


class AgentTest(ScriptedTestCase):
    def setUp(self) -> None:
        super().setUp()
        self.start_client(["Q", "<think>", "a", "</think>", "b", "\n", *TOOL_CALL, "<end>"])

    def start_client(self, script: list[str]) -> None:
        self.write_model(script, ["S", "c", "d", "<end>"], ["T", "H", "<end>"], chat_template=TEMPLATE)
        server = self.start_server("--tp", "2", "--served-model-name", "tiny")
        http_client = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0, http_client=http_client)
        self.client = self.stack.enter_context(client)

    def test_a_chat_tool_call_makes_a_round_trip(self) -> None:
        chunks = [
            chunk.choices[0] for chunk in self.client.chat.completions.create(**CHAT, messages=[QUESTION], stream=True)
        ]
        deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
        self.assertEqual("".join(delta.function.arguments for delta in deltas), '{"x": 1}')
        self.assertEqual(
            (deltas[0].function.name, deltas[-1].index, chunks[-1].finish_reason), ("add", 0, "tool_calls")
        )

        choice = self.client.chat.completions.create(**CHAT, messages=[QUESTION]).choices[0]
        message, (call,) = choice.message, choice.message.tool_calls
        self.assertEqual((message.reasoning_content, message.content, choice.finish_reason), ("a", "b", "tool_calls"))
        self.assertEqual((call.function.name, call.function.arguments), ("add", '{"x": 1}'))
        messages = [QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
        choice = self.client.chat.completions.create(**CHAT, messages=messages).choices[0]
        self.assertEqual(
            (choice.message.content, choice.message.tool_calls, choice.finish_reason), ("cd", None, "stop")
        )

        line = json.loads(
            self.run_command("generate", "--prompts", self.write_jsonl(CHAT | {"messages": [QUESTION]}), "--json")
        )
        self.assertEqual(line["tool_calls"][0]["function"], {"name": "add", "arguments": '{"x": 1}'})

    def test_calls_repeat_unless_parallel_calls_are_off(self) -> None:
        self.start_client(["Q", *TOOL_CALL, TOOL_CALL[0]])
        choice = self.client.chat.completions.create(**CHAT, messages=[QUESTION], max_tokens=12).choices[0]
        arguments = [call.function.arguments for call in choice.message.tool_calls]
        self.assertEqual((arguments, choice.finish_reason), (['{"x": 1}', '{"x": 1}', '{"x"'], "length"))
        choice = self.client.chat.completions.create(**CHAT, messages=[QUESTION], parallel_tool_calls=False).choices[0]
        self.assertEqual((len(choice.message.tool_calls), choice.message.content), (1, None))
        self.assertEqual(choice.finish_reason, "tool_calls")

    def test_ordinary_tokens_that_spell_a_special_marker_are_text(self) -> None:
        self.start_client(["Q", "<tool_", "call>", *TOOL_CALL[1:], "<end>"])
        message = self.client.chat.completions.create(**CHAT, messages=[QUESTION]).choices[0].message
        self.assertEqual((message.content, message.tool_calls), ("".join(TOOL_CALL), None))

    def test_tool_choice_none_hides_the_tools_and_invalid_choices_are_rejected(self) -> None:
        response = self.client.chat.completions.create(**CHAT, messages=[QUESTION], tool_choice="none")
        self.assertEqual(response.choices[0].message.content, "H")
        for key, value in [
            ("tool_choice", "any"),
            ("tool_choice", {"type": "function", "function": {"name": "other"}}),
            ("tools", [{"type": "function", "function": {"name": "add", "strict": True, "parameters": {"not": {}}}}]),
            ("tools", [{"type": "custom"}]),
        ]:
            with self.assertRaises(openai.BadRequestError) as caught:
                self.client.chat.completions.create(**CHAT | {key: value}, messages=[QUESTION])
            self.assertEqual(caught.exception.param, key)

    def test_a_responses_tool_call_makes_a_round_trip(self) -> None:
        with self.client.responses.stream(**RESPONSES, input="Q") as stream:
            events = list(stream)
            streamed = stream.get_final_response()
        self.assertEqual([event.sequence_number for event in events], list(range(len(events))))
        for kind, expected in [("reasoning_text", "a"), ("output_text", "b"), ("function_call_arguments", '{"x": 1}')]:
            self.assertEqual("".join(e.delta for e in events if e.type == f"response.{kind}.delta"), expected)

        for response in (streamed, self.client.responses.create(**RESPONSES, input="Q", instructions="R")):
            reasoning, _, call = response.output
            self.assertEqual(
                (response.status, reasoning.content[0].text, response.output_text), ("completed", "a", "b")
            )
            self.assertEqual((call.name, call.arguments), ("add", '{"x": 1}'))
            usage = response.usage
            self.assertEqual(
                (usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens), (1, 11, 3)
            )
        items = [QUESTION, *response.output, {"type": "function_call_output", "call_id": call.call_id, "output": "2"}]
        self.assertEqual(self.client.responses.create(**RESPONSES, input=items).output_text, "cd")

    def test_a_response_may_be_incomplete_and_has_no_state(self) -> None:
        parts = [{"role": "user", "content": [{"type": "input_text", "text": "S"}]}]
        response = self.client.responses.create(**RESPONSES, input=parts, max_output_tokens=1)
        self.assertEqual((response.status, response.output_text), ("incomplete", "c"))
        self.assertEqual(response.incomplete_details.reason, "max_output_tokens")
        for key, value in [("previous_response_id", "resp_1"), ("store", True), ("tools", [{"type": "web_search"}])]:
            with self.assertRaises(openai.BadRequestError) as caught:
                self.client.responses.create(**RESPONSES | {key: value}, input="Q")
            self.assertEqual(caught.exception.param, key)


if __name__ == "__main__":
    unittest.main()
