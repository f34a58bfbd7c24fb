"""Weight updates and shared prefills, on two ranks."""

import json
import os
import shutil
import struct
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from serve_harness import Server, read_sse_events, write_tiny_model

BINARY = Path(os.environ["RANKWISE_BINARY"])
UPDATE = "/update_weights_from_disk"
# The prompt fills a page, which the prefix cache keeps.
PROBE = {"prompt": list(range(70)), "max_tokens": 5, "seed": 1, "logprobs": 1, "ignore_eos": True}


def perturb_weights(path):
    """Changes the lowest mantissa bits of every element, whether it has 16 or 32 bits."""
    data = bytearray(path.read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    data[start::2] = bytes(byte ^ 7 for byte in data[start::2])
    path.write_bytes(data)


class RolloutTest(unittest.TestCase):
    def setUp(self):
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        self.old, self.new = (self.write_model() for _ in range(2))
        perturb_weights(self.new / "model.safetensors")

    def write_model(self):
        return write_tiny_model(Path(self.stack.enter_context(tempfile.TemporaryDirectory())), 400)

    def start_server(self, model, *flags):
        return self.stack.enter_context(Server(BINARY, model, "--device", "cpu", "--threads", "1", "--exact", *flags))

    def test_an_update_waits_for_running_requests_and_equals_a_fresh_start(self):
        fresh = self.start_server(self.new)
        self.assertEqual(fresh.request(UPDATE, {"model_path": str(self.old)})[0], 403)
        server = self.start_server(self.old, "--tp", "2", "--allow-weight-update")
        long_probe = PROBE | {"max_tokens": 200}
        old_logprobs = server.complete(long_probe)["choices"][0]["logprobs"]["token_logprobs"]

        with closing(server.send("/v1/completions", long_probe | {"stream": True})) as stream:
            events = read_sse_events(stream.getresponse())
            chunks = [next(events)]
            status, body = server.request(UPDATE, {"model_path": str(self.new)})
            chunks += events
        self.assertEqual((status, json.loads(body)["success"]), (200, True))
        streamed = [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]
        self.assertEqual(streamed, old_logprobs)

        response = server.complete(PROBE)
        self.assertEqual(response["choices"], fresh.complete(PROBE)["choices"])
        self.assertNotEqual(response["choices"][0]["logprobs"]["token_logprobs"], old_logprobs[:5])
        self.assertEqual(response["usage"]["prompt_tokens_details"]["cached_tokens"], 0)

        # Concurrent updates and requests all complete, and each request sees one checkpoint or the other.
        def update_and_probe(model):
            self.assertEqual(server.request(UPDATE, {"model_path": str(model)})[0], 200)
            return server.complete(PROBE)["choices"][0]["logprobs"]["token_logprobs"]

        with ThreadPoolExecutor(4) as threads:
            for logprobs in threads.map(update_and_probe, [self.old, self.new] * 2):
                self.assertIn(logprobs, (old_logprobs[:5], response["choices"][0]["logprobs"]["token_logprobs"]))

    def test_a_rejected_checkpoint_leaves_the_old_weights_serving(self):
        server = self.start_server(self.old, "--tp", "2", "--allow-weight-update")
        expected = server.complete(PROBE)["choices"]
        config = json.loads((self.new / "config.json").read_text())

        def check_rejection(model, message):
            status, body = server.request(UPDATE, {"model_path": str(model)})
            self.assertEqual(status, 400, body)
            self.assertIn(message, json.loads(body)["error"]["message"])
            self.assertEqual(server.complete(PROBE)["choices"], expected)

        check_rejection(self.new / "missing", "model_path")
        for changes, message in [({"num_hidden_layers": 1}, "num_hidden_layers"), ({"rope_theta": 7.0}, "RoPE")]:
            (self.new / "config.json").write_text(json.dumps(config | changes))
            check_rejection(self.new, message)
        shutil.copy(self.old / "config.json", self.new)
        os.truncate(self.new / "model.safetensors", 100_000)
        check_rejection(self.new, "model.safetensors")

    def test_an_error_while_overwriting_restores_the_old_weights(self):
        server = self.start_server(self.old, "--tp", "2", "--allow-weight-update", "--quantize", "int8")
        expected = server.complete(PROBE)["choices"]
        # A NaN in the last layer's value projection is found only when one rank quantizes it.
        path = self.new / "model.safetensors"
        data = path.read_bytes()
        path.write_bytes(data[:-200] + b"\xff\x7f" + data[-198:])
        status, body = server.request(UPDATE, {"model_path": str(self.new)})
        self.assertEqual((status, b"NaN" in body), (400, True), body)
        self.assertEqual(server.complete(PROBE)["choices"], expected)

        path.write_bytes(data)
        self.assertEqual(server.request(UPDATE, {"model_path": str(self.new)})[0], 200)
        fresh = self.start_server(self.new, "--quantize", "int8")
        self.assertEqual(server.complete(PROBE)["choices"], fresh.complete(PROBE)["choices"])

    def test_forks_of_a_cache_that_is_split_by_sequence_equal_those_of_one_rank(self):
        body = PROBE | {"n": 3}
        split = self.start_server(self.old, "--tp", "2", "--kv-split", "sequence")
        self.assertEqual(split.complete(body)["choices"], self.start_server(self.old).complete(body)["choices"])

    def test_choices_and_scored_continuations_compute_their_context_once(self):
        server = self.start_server(self.old, "--tp", "2", "--no-enable-prefix-caching")
        server.complete({"prompt": [1, 2, 3, 4, 5], "n": 8, "max_tokens": 3})
        server.wait_until_idle()
        self.assertEqual(server.get_metrics()["reused_tokens_total"], 7 * 4)

        scoring = {"echo": True, "logprobs": 2, "max_tokens": 0}
        prompts = [[*range(100), 120 + index, 7] for index in range(4)]
        choices = server.complete(scoring | {"prompt": prompts})["choices"]
        server.wait_until_idle()
        self.assertEqual(server.get_metrics()["reused_tokens_total"], 7 * 4 + 3 * 99)
        for prompt, choice in zip(prompts, choices, strict=True):
            alone = server.complete(scoring | {"prompt": prompt})["choices"][0]
            self.assertEqual(choice["logprobs"], alone["logprobs"])


if __name__ == "__main__":
    unittest.main()
