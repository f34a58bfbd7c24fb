"""`generate` as a batch job: samples, failed rows, progress, resumption, and rollouts that are scored elsewhere."""

import json
import os
import pty
import subprocess
import unittest

from scripted_model import ScriptedTestCase
from serve_harness import TIMEOUT, Json, wait_until, write_tiny_model


class BatchTest(ScriptedTestCase):
    def setUp(self) -> None:
        super().setUp()
        self.write_model(["Q", "a", "b", "<end>"])
        self.results = self.directory / "results.jsonl"

    def generate_lines(self, *flags: str) -> list[Json]:
        return [json.loads(line) for line in self.run_command("generate", "--json", *flags).splitlines()]

    def run_generate(self, *flags: str) -> subprocess.CompletedProcess[str]:
        command = self.make_command("generate", "--json", *flags)
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    def test_each_sample_has_a_seed_that_reproduces_it(self) -> None:
        flags = ["-p", "Q", "-n", "20", "--ignore-eos"]
        samples = self.generate_lines(*flags, "--samples", "3")
        self.assertEqual(len({tuple(sample["tokens"]) for sample in samples}), 3)
        for sample in samples:
            self.assertEqual(self.generate_lines(*flags, "--seed", str(sample["seed"])), [sample])

    def test_a_bad_row_fails_alone(self) -> None:
        path = self.write_jsonl({"id": 1, "prompt": "Q", "top_p": 2}, {"prompt": "Q"}, {"id": 3, "prompt": "Q" * 99})
        result = self.run_generate("--prompts", path, "-o", str(self.results), "--tp", "2")
        self.assertEqual(result.returncode, 1)
        self.assertIn("2 of 3 results failed", result.stderr)
        first, second, third = map(json.loads, self.results.read_text().splitlines())
        self.assertEqual((first["id"], second["text"], third["id"]), (1, "ab", 3))
        self.assertIn("line 1: 'top_p' is out of range", first["error"]["message"])
        self.assertIn("line 3: this model's maximum context", third["error"]["message"])

    def test_progress_is_drawn_on_a_terminal(self) -> None:
        controller, terminal = pty.openpty()
        self.addCleanup(os.close, controller)
        self.addCleanup(os.close, terminal)
        command = self.make_command("generate", "--prompts", self.write_jsonl({"prompt": "Q", "n": 2}))
        self.assertEqual(subprocess.check_output(command, stderr=terminal, timeout=TIMEOUT), b"ab\nab\n")
        output = b""
        while not output.endswith(b"tokens\r\n"):
            output += os.read(controller, 4096)
        self.assertIn(b"=] 2/2 completions, 6 tokens", output)

    def test_a_killed_job_resumes_to_the_uninterrupted_result(self) -> None:
        write_tiny_model(self.directory, 400)
        rows = ({"id": index, "prompt": "abc", "seed": index, "max_tokens": 1 + 15 * index} for index in range(5))
        flags = ["--prompts", self.write_jsonl(*rows), "--samples", "2", "--ignore-eos", "--exact"]
        expected = self.run_command("generate", "--json", *flags)
        flags += ["-o", str(self.results), "--resume"]
        with subprocess.Popen(self.make_command("generate", "--json", *flags)) as process:
            wait_until(lambda: self.results.exists() and self.results.stat().st_size > 0)
            process.kill()
        # The second pass starts inside a line, and the third has nothing left to generate.
        for removed_byte_count in (0, 900, 0):
            os.truncate(self.results, self.results.stat().st_size - removed_byte_count)
            self.run_command("generate", "--json", *flags)
            self.assertEqual(self.results.read_bytes(), expected)

    def test_resume_keeps_earlier_results_and_rejects_another_file(self) -> None:
        flags = ["--prompts", self.write_jsonl({"id": 1, "prompt": "Q"}, {"id": 2, "prompt": "Q"})]
        flags += ["-o", str(self.results), "--resume"]
        self.results.write_text('{"id": 1, "text": "kept", "finish_reason": "stop"}\n')
        self.assertEqual(self.run_generate(*flags).returncode, 0)
        self.assertEqual([json.loads(line)["text"] for line in self.results.read_text().splitlines()], ["kept", "ab"])
        for contents in ('{"id": 2, "finish_reason": "stop"}\n', '{"id": 1, "prompt": "Q"}\n', "notes"):
            self.results.write_text(contents)
            self.assertIn("cannot resume: line 1", self.run_generate(*flags).stderr)
            self.assertEqual(self.results.read_text(), contents)

    def test_exact_rollouts_on_three_ranks_have_the_logprobs_that_one_rank_scores(self) -> None:
        write_tiny_model(self.directory, 400)
        flags = ["--samples", "3", "-n", "20", "--ignore-eos", "--logprobs", "0", "--exact", "--tp", "3"]
        rollouts = self.generate_lines("--tokens", "1,2", "--seed", "1", *flags)
        path = self.write_jsonl(*({"tokens": [1, 2, *rollout["tokens"]]} for rollout in rollouts))
        scores = self.generate_lines("--prompts", path, "-n", "1", "--prompt-logprobs", "0", "--exact")
        self.assertEqual([score["prompt_logprobs"][1:] for score in scores], [each["logprobs"] for each in rollouts])


if __name__ == "__main__":
    unittest.main()
