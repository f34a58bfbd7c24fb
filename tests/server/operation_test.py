"""The server's limits, bad and slow clients, and its start-up and shutdown."""

import json
import os
import signal
import socket
import struct
import subprocess
import tempfile
import unittest
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from serve_harness import TIMEOUT, Server, read_sse_events, wait_until, write_tiny_model

BINARY = Path(os.environ["RANKWISE_BINARY"])
RANK_COUNT = "2"
CONTEXT_LENGTH = 1_000_000
COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "private words", "max_tokens": 5, "temperature": 0}
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT_LENGTH, "ignore_eos": True}


def get_listening_ports(pid):
    """Returns the TCP ports on which a process accepts connections, at any address."""
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # A connection closed meanwhile.
            sockets.add(link.readlink().name)
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


class OperationTest(unittest.TestCase):
    def setUp(self):
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        self.directory = write_tiny_model(Path(self.stack.enter_context(tempfile.TemporaryDirectory())), CONTEXT_LENGTH)

    def start_server(self, *flags, **settings):
        server = Server(BINARY, self.directory, "--device", "cpu", "--threads", "1", *flags, **settings)
        return self.stack.enter_context(server)

    def open_request(self, server, body):
        return self.stack.enter_context(closing(server.send(COMPLETIONS, body)))

    def check_rejected(self, reply, status, message):
        self.assertEqual(reply[0], status, reply[1])
        self.assertIn(message, json.loads(reply[1])["error"]["message"])

    def test_speculation_keeps_the_completion_and_reports_acceptance(self):
        body = {"prompt": "abcabc", "max_tokens": 60, "seed": 3, "frequency_penalty": -1, "ignore_eos": True}
        choices, metrics = {}, {}
        for source in ("off", "lookup", str(self.directory)):
            length_flags = () if source == "off" else ("--num-speculative-tokens", "3")
            server = self.start_server("--exact", "--speculate", source, *length_flags)
            choices[source] = json.loads(server.request(COMPLETIONS, body)[1])["choices"]
            server.wait_until_idle()
            metrics[source] = server.get_metrics()
        self.assertEqual(metrics["off"]["draft_tokens_total"], 0)
        for source in ("lookup", str(self.directory)):
            self.assertEqual(choices[source], choices["off"])
            self.assertTrue(0 < metrics[source]["accepted_draft_tokens_total"] <= metrics[source]["draft_tokens_total"])

    def test_bad_requests_get_errors_that_name_the_cause(self):
        server = self.start_server("--max-body", "100000", "--max-context", "200", "--max-requests", "4")
        for body, message in [
            (b"", "not valid JSON"),
            (b'{"prompt": "\xff"}', "not valid JSON"),
            (b'{"prompt": "a", "seed": 1e999}', "not valid JSON"),
            (b'{"user": ' + b"[" * 50000, "nested over 64"),
            (b"[]", "should be a JSON object"),
            ({}, "'prompt' must be"),
            ({"prompt": ""}, "no tokens"),
            ({"prompt": []}, "no tokens"),
            ({"prompt": [150]}, "out of range"),
            ({"prompt": [2**32]}, "'prompt' must be"),
            ({"prompt": [1, "a"]}, "'prompt' must be"),
            ({"prompt": "a" * 201}, "maximum context length is 200 tokens"),
            ({"prompt": ["a"] * 3, "n": 2}, "over 4 completions"),
            (SHORT | {"n": 0}, "'n' must be"),
            (SHORT | {"max_tokens": 1.5}, "'max_tokens' must be"),
            (SHORT | {"seed": 2**64 - 1}, "'seed' must be"),
            (SHORT | {"temperature": float("nan")}, "'temperature' must be"),
            (SHORT | {"top_p": -0.1}, "'top_p' is out of range"),
            (SHORT | {"logprobs": 21}, "'logprobs' must be"),
            (SHORT | {"stop": [1]}, "'stop' must be"),
            (SHORT | {"stream": "yes"}, "'stream' must be"),
            (SHORT | {"stream_options": {"more": 1}}, "'more' is not supported"),
            (SHORT | {"suffix": "a"}, "'suffix' is not supported"),
        ]:
            with self.subTest(message):
                self.check_rejected(server.request(COMPLETIONS, body), 400, message)
        self.check_rejected(server.request("/v1/chat/completions", {"messages": "hello"}), 400, "messages")
        self.check_rejected(server.request("/v1/embeddings", SHORT), 404, "no POST /v1/embeddings")
        self.check_rejected(
            server.request(COMPLETIONS, SHORT, **{"Content-Type": "text/plain"}), 415, "application/json"
        )
        # The first is rejected before its body is sent, and the second does not say its length.
        self.check_rejected(server.request(COMPLETIONS, b"", **{"Content-Length": "9999999999"}), 413, "--max-body")
        self.check_rejected(server.request(COMPLETIONS, iter([b" " * 100001])), 413, "--max-body")

        self.assertEqual(server.request(COMPLETIONS, b"\xef\xbb\xbf" + json.dumps(SHORT).encode())[0], 200)
        self.assertEqual(server.get_metrics()['responses_total{status="413"}'], 2)
        self.assertNotIn("private", server.log.read_text())

    def test_latency_histograms_count_completions_and_token_intervals(self):
        server = self.start_server()
        server.complete(SHORT | {"n": 2, "ignore_eos": True})
        metrics = server.get_metrics()
        for name, expected_count in [("queue", 2), ("first_token", 2), ("inter_token", 8), ("end_to_end", 2)]:
            counts = [value for key, value in metrics.items() if key.startswith(f"{name}_seconds_bucket")]
            self.assertEqual((counts, counts[-1]), (sorted(counts), expected_count))
        queue, first_token, inter_token, total = (
            metrics[f"{name}_seconds_sum"] for name in ("queue", "first_token", "inter_token", "end_to_end")
        )
        self.assertLessEqual(queue, first_token)
        self.assertAlmostEqual(first_token + inter_token, total)

    def test_vllm_flags_configure_the_server(self):
        flags = "--tensor-parallel-size 2 --max-model-len 300 --dtype bfloat16 --enforce-eager --max-num-seqs 2"
        server = self.start_server(*flags.split(), "--max-num-batched-tokens", "16", "--no-enable-prefix-caching")
        self.assertEqual(len(server.get_rank_pids()), 2)
        self.assertEqual(json.loads(server.request("/v1/models")[1])["data"][0]["max_model_len"], 300)
        self.assertEqual(server.get_metrics()["kv_pages"], 2 * 5)
        for _ in range(2):
            usage = server.complete(SHORT | {"prompt": "a" * 100, "n": 3})["usage"]
            self.assertEqual(usage["prompt_tokens_details"]["cached_tokens"], 0)
        with self.assertRaisesRegex(RuntimeError, "too little memory|insufficient"):
            self.start_server("--gpu-memory-utilization", "1e-9")

    def test_a_model_without_a_template_still_completes(self):
        (self.directory / "chat_template.jinja").unlink()
        server = self.start_server()
        self.assertEqual(server.request(COMPLETIONS, SHORT)[0], 200)
        chat = {"messages": [{"role": "user", "content": "a"}]}
        self.check_rejected(server.request("/v1/chat/completions", chat), 400, "chat template")

    def test_ranks_on_one_host_open_no_port_for_each_other(self):
        server = self.start_server("--tp", RANK_COUNT)
        self.assertEqual(get_listening_ports(server.pid), {server.port})

    def test_an_occupied_port_is_rejected(self):
        command = [BINARY, "serve", self.directory, "--tp", RANK_COUNT, "--port", str(self.start_server().port)]
        second = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        self.assertEqual((second.returncode, second.stdout), (1, ""))
        self.assertRegex(second.stderr, "error: cannot listen .* already in use; choose another --port")

    def test_a_full_server_rejects_at_once_until_clients_disconnect_and_free_their_pages(self):
        server = self.start_server("--max-requests", "80")
        connections = [self.open_request(server, ENDLESS | {"stream": i % 2 == 0}) for i in range(80)]
        wait_until(lambda: server.get_metrics()["requests_held"] == 80 and server.get_metrics()["kv_pages_used"] > 0)
        self.check_rejected(server.request(COMPLETIONS, SHORT), 503, "--max-requests")
        self.assertEqual(server.request("/health")[0], 200)
        for connection in connections:
            connection.close()
        server.wait_until_idle()
        self.assertEqual(server.request(COMPLETIONS, SHORT)[0], 200)

    def test_a_stalled_reader_does_not_block_other_clients(self):
        server = self.start_server()
        stalled = self.stack.enter_context(closing(server.connect()))
        stalled.sock = socket.socket()
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.sock.connect((stalled.host, stalled.port))
        # About 10 MB, which is more than the sockets hold.
        body = ENDLESS | {"max_tokens": 300, "n": 64, "logprobs": 20, "stream": True}
        stalled.request("POST", COMPLETIONS, json.dumps(body), {"Content-Type": "application/json"})
        wait_until(lambda: server.get_metrics()["generated_tokens_total"] == 64 * 300)
        self.assertEqual(server.request(COMPLETIONS, SHORT)[0], 200)
        chunks = read_sse_events(stalled.getresponse())
        self.assertEqual(sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks), 64 * 300)

    def test_nan_logits_fail_their_request_alone(self):
        body = SHORT | {"max_tokens": 40, "ignore_eos": True, "logprobs": 0}
        expected = self.start_server().complete(body)["choices"][0]["logprobs"]["tokens"]
        unused = next(token for token in range(26, 52) if chr(ord("A") + token - 26) not in expected)
        weights = bytearray((self.directory / "model.safetensors").read_bytes())
        (header,) = struct.unpack_from("<Q", weights)
        begin, end = json.loads(weights[8 : 8 + header])["model.embed_tokens.weight"]["data_offsets"]
        row = (end - begin) // 150
        struct.pack_into(f"{row}s", weights, 8 + header + begin + unused * row, b"\xff" * row)
        (self.directory / "model.safetensors").write_bytes(weights)

        server = self.start_server("--tp", RANK_COUNT)
        concurrent = self.open_request(server, body)
        self.check_rejected(server.request(COMPLETIONS, {"prompt": [1, unused, 2] * 30}), 500, "logits contain NaN")
        stream = self.open_request(server, {"prompt": [unused], "stream": True}).getresponse()
        self.assertIn("logits contain NaN", next(read_sse_events(stream))["error"]["message"])
        for response in (json.load(concurrent.getresponse()), server.complete(body)):
            self.assertEqual(response["choices"][0]["logprobs"]["tokens"], expected)

    def test_a_request_past_the_memory_budget_is_rejected_before_it_runs(self) -> None:
        server = self.start_server()
        body = {"prompt": "a", "n": 512, "logprobs": 20, "max_tokens": 1000}
        self.check_rejected(server.request(COMPLETIONS, body), 400, "--request-memory")
        self.assertEqual(server.get_metrics()["generated_tokens_total"], 0)

    def test_requests_share_the_memory_budget_and_return_it(self) -> None:
        server = self.start_server("--request-memory", "8MiB")
        body = ENDLESS | {"n": 180}  # Reserves over half of the budget.
        connection = self.open_request(server, body)
        wait_until(lambda: server.get_metrics()["requests_running"] > 0)
        self.check_rejected(server.request(COMPLETIONS, body), 503, "--request-memory")
        connection.close()
        server.wait_until_idle()
        self.check_rejected(server.request(COMPLETIONS, {"prompt": "a" * 2_000_000}), 400, "--request-memory")
        server.wait_until_idle()
        self.assertEqual(server.request(COMPLETIONS, SHORT)[0], 200)

    def test_output_that_outgrows_the_memory_budget_fails_its_request(self) -> None:
        server = self.start_server("--request-memory", "768KiB")
        self.check_rejected(server.request(COMPLETIONS, ENDLESS | {"logprobs": 20}), 400, "--request-memory")
        server.wait_until_idle()
        self.assertGreater(server.get_metrics()["generated_tokens_total"], 1024)

    def test_a_request_with_many_choices_leaves_batch_slots_for_others(self) -> None:
        server = self.start_server()
        self.open_request(server, ENDLESS | {"n": 512})
        wait_until(lambda: server.get_metrics()["requests_running"] == 60)
        self.assertEqual(server.request(COMPLETIONS, SHORT)[0], 200)

    def test_echoed_choices_compute_their_prompt_once_and_stream_it_first(self) -> None:
        server = self.start_server()
        body = SHORT | {"prompt": "abc" * 50, "n": 4, "echo": True, "logprobs": 1}
        choices = server.complete(body)["choices"]
        server.wait_until_idle()
        self.assertEqual(server.get_metrics()["reused_tokens_total"], 3 * 149)
        events = list(read_sse_events(self.open_request(server, body | {"stream": True}).getresponse()))
        for choice in choices:
            parts = [event["choices"][0] for event in events if event["choices"][0]["index"] == choice["index"]]
            self.assertEqual("".join(part["text"] for part in parts), choice["text"])
            for key in ("tokens", "text_offset"):
                self.assertEqual([value for part in parts for value in part["logprobs"][key]], choice["logprobs"][key])

    def test_slow_senders_do_not_delay_the_drain(self) -> None:
        server = self.start_server()
        head = b"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 1000000\r\n"
        senders = []
        for start in (head + b"X-Slow: ", head + b"\r\n"):
            senders.append(self.stack.enter_context(socket.create_connection(("127.0.0.1", server.port))))
            senders[-1].sendall(start)
        self.assertEqual(server.request(COMPLETIONS, SHORT)[0], 200)
        server.process.terminate()
        sent_byte_count = 0
        while server.process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(0.02)
            for sender, byte_count in zip(senders, (1, 400), strict=True):  # The body stays above the minimum rate.
                with suppress(ConnectionError):
                    sender.sendall(b" " * byte_count)
            sent_byte_count += 400
            self.assertLess(sent_byte_count, 1_000_000, "the server waited for the whole body")
        self.assertEqual(server.process.returncode, 0)

    def check_drains(self, server, pid):
        endless = self.open_request(server, ENDLESS)
        finite = self.open_request(server, ENDLESS | {"max_tokens": 500})
        wait_until(lambda: server.get_metrics()["first_token_seconds_count"] == 2)
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: server.request("/health")[0] == 503)
        self.check_rejected(server.request(COMPLETIONS, SHORT), 503, "shutting down")
        self.assertEqual(json.load(finite.getresponse())["usage"]["completion_tokens"], 500)
        self.assertEqual(server.get_metrics()["requests_held"], 1)
        return endless

    def test_sigterm_to_the_tp_parent_drains(self):
        server = self.start_server("--tp", RANK_COUNT)
        self.check_drains(server, server.process.pid).close()
        self.assertEqual(server.process.wait(TIMEOUT), 0, server.log.read_text())

    def test_sigterm_to_rank_0_drains_under_mpirun(self):
        server = self.start_server(launcher=("mpirun", "--allow-run-as-root", "--oversubscribe", "-np", RANK_COUNT))
        self.check_drains(server, server.pid).close()
        self.assertEqual(server.process.wait(TIMEOUT), 0, server.log.read_text())

    def test_a_second_sigterm_ends_the_job_at_once(self):
        server = self.start_server("--tp", RANK_COUNT)
        self.check_drains(server, server.process.pid)
        server.process.terminate()
        self.assertEqual(server.process.wait(TIMEOUT), -signal.SIGTERM)


if __name__ == "__main__":
    unittest.main()
