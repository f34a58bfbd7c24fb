"""Text, stop strings, reasoning, offsets and bytes are the same through `serve`, `chat` and `generate`."""

import json
import math
import os
import pty
import subprocess
import unittest
from contextlib import suppress

from scripted_model import VOCABULARY, ScriptedTestCase
from serve_harness import TIMEOUT, Server

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]


class OutputTest(ScriptedTestCase):
    def check_reply(self, server: Server, prompt: str, stop: list[str], expected: tuple[str, str, int]) -> None:
        """`expected` is the text, the reasoning and the token count of a reply that ends with "stop"."""
        with self.subTest(prompt=prompt, stop=stop):
            response = self.post_chat(server, prompt, stop=stop)
            message = response["choices"][0]["message"]
            token_count = response["usage"]["completion_tokens"]
            self.assertEqual((message["content"], message.get("reasoning_content", ""), token_count), expected)
            self.assertEqual(response["choices"][0]["finish_reason"], "stop")

            flags = ["--json", *(argument for text in stop for argument in ("--stop", text))]
            rows = self.write_jsonl({"messages": [{"role": "user", "content": prompt}]})
            for output in (
                self.run_command("chat", *flags, stdin=prompt.encode()),
                self.run_command("generate", "--prompts", rows, *flags),
            ):
                line = json.loads(output)
                self.assertEqual((line["text"], line.get("reasoning", ""), len(line["tokens"])), expected)
                self.assertEqual(line["finish_reason"], "stop")

    def test_a_stop_string_matches_whole_special_tokens_and_skips_others(self) -> None:
        self.write_model(["Q", "a", "<turn>", "b", "c", "<end>"])
        server = self.start_server()
        self.check_reply(server, "Q", [], ("abc", "", 5))
        self.check_reply(server, "Q", ["<turn>"], ("a", "", 2))
        self.check_reply(server, "Q", ["a<turn>b"], ("", "", 3))
        self.check_reply(server, "Q", ["ab"], ("", "", 3))
        self.check_reply(server, "Q", ["c<end>"], ("ab", "", 5))
        self.check_reply(server, "Q", ["<turn>d", "turn", ">b"], ("abc", "", 5))
        self.assertEqual(self.run_command("generate", "-p", "Q", "--stop", "c", "--stop", "<turn>"), b"a\n")

    def test_stop_strings_apply_to_the_answer_whether_or_not_the_tags_are_special(self) -> None:
        for has_special_tags in (False, True):
            script = ["Q", "<think>", "a", "\n", "<turn>", "b", "</think>", "c", "|", "d", "<end>"]
            self.write_model(script, has_special_tags=has_special_tags)
            server = self.start_server()
            self.check_reply(server, "Q", ["\n", "<turn>"], ("c|d", "a\nb", 10))
            self.check_reply(server, "Q", ["|"], ("c", "a\nb", 8))

    def test_a_template_may_open_the_reasoning_with_a_special_token(self) -> None:
        script = ["<think>", "a", "</think>", "b", "<end>"]
        self.write_model(script, has_special_tags=True, chat_template="{{ messages[-1].content }}<think>")
        self.check_reply(self.start_server(), "Q", [], ("b", "a", 4))

    def test_a_reply_is_decoded_alone_and_a_completion_after_its_prompt(self) -> None:
        self.write_model(["Q", "▁Hi", "▁there", "<end>"], ["R", "▁", "▁Hi"])
        server = self.start_server()
        self.check_reply(server, "Q", [], ("Hi there", "", 3))
        self.check_reply(server, "R", [], (" Hi there", "", 4))
        self.assertEqual(server.complete({"prompt": "Q", "temperature": 0})["choices"][0]["text"], " Hi there")
        self.assertEqual(self.run_command("generate", "-p", "Q"), b" Hi there\n")

    def test_the_tokenizers_eos_token_ends_a_reply(self) -> None:
        self.write_model(["Q", "a", "<turn>", "b", "<end>"], eos_token="<turn>")
        self.check_reply(self.start_server(), "Q", [], ("a", "", 2))

    def test_each_token_has_its_own_bytes_and_logprob(self) -> None:
        self.write_model(["Q", "<0xC3>", "<0xA9>", "<turn>", "a", "<end>"])
        choice = self.post_chat(self.start_server(), "Q", logprobs=True, top_logprobs=1)["choices"][0]
        self.assertEqual(choice["message"]["content"], "éa")
        entries = choice["logprobs"]["content"]
        self.assertEqual([bytes(entry["bytes"]) for entry in entries], [b"\xc3", b"\xa9", b"<turn>", b"a", b"<end>"])
        first_label = f"token_id:{VOCABULARY.index('<0xC3>')}"
        self.assertEqual([entry["token"] for entry in entries], [first_label, "é", "<turn>", "a", "<end>"])
        for entry in entries:
            # The successor's logit is 0.5 * sqrt(hidden_size) = 4, and all others are 0.
            self.assertAlmostEqual(entry["logprob"], 4 - math.log(math.exp(4) + len(VOCABULARY) - 1), delta=1e-5)
            self.assertEqual(entry.pop("top_logprobs"), [entry])

    def test_offsets_index_the_returned_text_in_every_choice(self) -> None:
        self.write_model(["Q", "c", "<turn>", "d", "<end>"])
        server = self.start_server()
        body = {"prompt": "a<turn>é bQ", "echo": True, "logprobs": 0, "temperature": 0, "n": 2}
        first, second = server.complete(body)["choices"]
        self.assertEqual(first["text"], "a<turn>é bQcd")
        # <s> a <turn> C3 A9 space b Q, and then c <turn> d <end>.
        self.assertEqual(first["logprobs"]["text_offset"], [0, 0, 1, 7, 7, 8, 9, 10, 11, 12, 12, 13])
        self.assertEqual(second, first | {"index": 1})
        choice = server.complete(body | {"echo": False})["choices"][0]
        self.assertEqual((choice["text"], choice["logprobs"]["text_offset"]), ("cd", [0, 1, 1, 2]))

    def run_on_terminal(self, command: list[str], stdin: bytes | None) -> bytes:
        """Returns what the terminal receives. Without `stdin`, the terminal also types "Q" and "/exit"."""
        controller, terminal = pty.openpty()
        self.addCleanup(os.close, controller)
        os.write(controller, b"Q\n/exit\n" if stdin is None else b"")
        source = {"stdin": terminal} if stdin is None else {"input": stdin}
        subprocess.run(command, stdout=terminal, check=True, timeout=TIMEOUT, **source)
        os.close(terminal)
        output = b""
        with suppress(OSError):  # EIO marks the end.
            while chunk := os.read(controller, 4096):
                output += chunk
        return output

    def test_control_characters_are_escaped_on_a_terminal_and_kept_in_a_pipe(self) -> None:
        self.write_model(["Q", "a", "\x1b[2J", "\x9b", "b", "<end>"])
        generate, chat = self.make_command("generate", "-p", "Q"), self.make_command("chat")
        for command, stdin in [
            (generate, b""),
            ([*generate, "--tp", "2"], b""),
            (MPIRUN + generate, b""),
            (chat, b"Q\n"),
        ]:
            with self.subTest(command):
                self.assertEqual(self.run_on_terminal(command, stdin).strip(), rb"a\x1b[2J\xc2\x9bb")
                piped = subprocess.check_output(command, input=stdin, timeout=TIMEOUT)
                self.assertEqual(piped, "a\x1b[2J\x9bb\n".encode())

    def test_an_interactive_chat_escapes_reasoning_and_answer(self) -> None:
        self.write_model(["Q", "<think>", "\x1b[2J", "</think>", "\x9b", "<end>"])
        output = self.run_on_terminal(self.make_command("chat"), None)
        self.assertIn(b"\x1b[2m" + rb"\x1b[2J" + b"\x1b[0m\r\n\r\n" + rb"\xc2\x9b", output)


if __name__ == "__main__":
    unittest.main()
