"""API keys, Host checks, prefix-cache namespaces, and the file of `serve -o`."""

import json
import os
import subprocess
import tempfile
import unittest
from contextlib import ExitStack, closing
from pathlib import Path

from serve_harness import TIMEOUT, Server, wait_until, write_tiny_model

BINARY = Path(os.environ["RANKWISE_BINARY"])
CPU_FLAGS = ("--device", "cpu", "--threads", "1")
MODELS = "/v1/models"


class AccessTest(unittest.TestCase):
    def setUp(self) -> None:
        self.stack = ExitStack()
        self.addCleanup(self.stack.close)
        self.directory = write_tiny_model(Path(self.stack.enter_context(tempfile.TemporaryDirectory())), 400)

    def start_server(self, *flags: str, **environment: str) -> Server:
        launcher = ("env", *(f"{name}={value}" for name, value in environment.items()))
        return self.stack.enter_context(Server(BINARY, self.directory, *CPU_FLAGS, *flags, launcher=launcher))

    def test_a_key_from_either_variable_guards_everything_but_health(self) -> None:
        for variable in ("RANKWISE_API_KEY", "VLLM_API_KEY"):
            server = self.start_server(**{variable: "secret"})
            self.assertEqual(server.request("/health")[0], 200)
            for path, body in [
                ("/v1/completions", {"prompt": "a"}),
                (MODELS, None),
                ("/metrics", None),
                ("/tokenize", {"prompt": "a"}),
                ("/detokenize", {"tokens": [1]}),
                (f"{MODELS}/{self.directory}", None),
            ]:
                self.assertEqual(json.loads(server.request(path, body)[1])["error"]["code"], "invalid_api_key")
                for header in ("Bearer secre", "Bearer secrets", "Bearer Secret", "Bearer ", "Basic secret", "secret"):
                    self.assertEqual(server.request(path, body, Authorization=header)[0], 401)
                self.assertEqual(server.request(path, body, Authorization="Bearer secret")[0], 200)

    def test_an_unusable_key_is_an_error(self) -> None:
        for flags, environment, message in [
            (["--api-key", ""], {}, "empty; give one in --api-key"),
            (["--api-key", "a", "--api-key", "", "--tp", "2"], {}, "empty; give one in --api-key"),
            ([], {"RANKWISE_API_KEY": ""}, "empty; give one in RANKWISE_API_KEY"),
            ([], {"VLLM_API_KEY": ""}, "empty; give one in VLLM_API_KEY"),
            ([], {"RANKWISE_API_KEY": "a\n"}, "control character"),
        ]:
            with self.subTest(message), self.assertRaisesRegex(RuntimeError, message):
                self.start_server(*flags, **environment)

    def test_keys_are_compared_as_sent_and_the_scheme_in_any_case(self) -> None:
        server = self.start_server("--api-key", "a%41", "--api-key", "B", "--api-key", "[c,d]", "--api-key", "{}")
        for header in ("Bearer a%41", "bearer B", "BEARER  B", "Bearer [c,d]", "Bearer {}"):
            self.assertEqual(server.request(MODELS, Authorization=header)[0], 200, header)
        for header in ("Bearer aA", "Bearer a%2541", "Bearer %42", "Bearer c"):
            self.assertEqual(server.request(MODELS, Authorization=header)[0], 401, header)

    def test_a_server_without_a_key_accepts_only_loopback_and_allowed_hosts(self) -> None:
        # Only the header varies: every request goes to this test's server on 127.0.0.1.
        default_server = self.start_server()
        server = self.start_server("--allowed-host", "One.test", "--allowed-host", "two.test:80")
        for host in ("localhost", "LOCALHOST.:1", "127.0.0.1:8000", "127.1.2.3", "[::1]:8000"):
            self.assertEqual(
                [each.request(MODELS, Host=host)[0] for each in (default_server, server)], [200, 200], host
            )
        for host in ("one.test:8000", "two.test"):
            self.assertEqual(
                [each.request(MODELS, Host=host)[0] for each in (default_server, server)], [403, 200], host
            )
        for host in ("other.test", "127.0.0.1.other.test", "localhost.other.test", "one.test.other.test"):
            for path, body in [("/v1/completions", {"prompt": "a"}), ("/health", None), ("/metrics", None)]:
                status, text = server.request(path, body, Host=host)
                self.assertEqual(status, 403, host)
                self.assertIn("--allowed-host", json.loads(text)["error"]["message"])
        keyed_server = self.start_server("--api-key", "a")
        self.assertEqual(keyed_server.request(MODELS, Host="other.test", Authorization="Bearer a")[0], 200)

    def test_only_listed_origins_get_cors_headers(self) -> None:
        server = self.start_server("--allowed-origin", "https://one.test", "--api-key", "a")
        for method, origin, expected in [
            ("OPTIONS", "https://one.test", (204, "https://one.test", "authorization")),
            ("OPTIONS", "https://one.test.other.test", (403, None, None)),
            ("GET", "https://one.test", (401, "https://one.test", None)),
            ("GET", "http://one.test", (401, None, None)),
        ]:
            with closing(server.connect()) as connection:
                headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
                connection.request(method, MODELS, headers=headers)
                response = connection.getresponse()
            allowed = [response.getheader(f"Access-Control-Allow-{name}") for name in ("Origin", "Headers")]
            self.assertEqual((response.status, *allowed), expected)
        with self.assertRaisesRegex(RuntimeError, "must be SCHEME://HOST"):
            self.start_server("--allowed-origin", "*")

    def test_prefixes_are_shared_only_within_a_key_and_a_salt(self) -> None:
        server = self.start_server("--api-key", "a", "--api-key", "b")
        server.default_headers["Authorization"] = "Bearer a"

        def count_reused_tokens(key: str, salt: str | None) -> float:
            before = server.get_metrics()["reused_tokens_total"]
            body = {"prompt": "Z" * 200, "max_tokens": 2, "cache_salt": salt}
            self.assertEqual(server.request("/v1/completions", body, Authorization=f"Bearer {key}")[0], 200)
            server.wait_until_idle()
            return server.get_metrics()["reused_tokens_total"] - before

        namespaces = [("a", None), ("b", None), ("a", "x"), ("b", "x"), ("a", "y")]
        self.assertEqual([count_reused_tokens(*namespace) for namespace in namespaces], [0] * 5)
        self.assertEqual([count_reused_tokens(*namespace) for namespace in namespaces], [192] * 5)

    def test_the_address_file_blocks_only_while_its_server_runs(self) -> None:
        path = self.directory / "address"
        command = [BINARY, "serve", self.directory, *CPU_FLAGS, "--port", "0", "--json", "-o", path]

        def read_address() -> dict[str, object]:
            try:
                return json.loads(path.read_text())
            except FileNotFoundError:
                return {}

        def start_process() -> subprocess.Popen[bytes]:
            process = self.stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            self.stack.callback(process.kill)
            wait_until(lambda: process.poll() is not None or read_address().get("pid") == process.pid)
            self.assertIsNone(process.poll())
            return process

        def check_rejected() -> None:
            contents = path.read_text()
            result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
            self.assertIn("pass --force", result.stderr)
            self.assertEqual(path.read_text(), contents)

        killed = start_process()
        check_rejected()
        killed.kill()
        killed.wait(TIMEOUT)
        drained = start_process()
        drained.terminate()
        self.assertEqual((drained.wait(TIMEOUT), path.exists()), (0, False))
        path.write_text("unrelated\n")
        check_rejected()


if __name__ == "__main__":
    unittest.main()
