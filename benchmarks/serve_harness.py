"""Starts `rankwise serve` on a free loopback port and sends it requests, for the serve_*.py scripts and the tests."""

import http.client
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

TINY_MODELS = Path(__file__).resolve().parent.parent / "tests/data/models"
TINY_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}, {{ message.content }}\n{% endfor %}"
    "assistant, {% if enable_thinking %}<think>{% endif %}"
)
HERMES_TEMPLATE = '{# Calls of tools are written as <tool_call>{"name": ...}. #}' + TINY_TEMPLATE.partition("{% if")[0]
TIMEOUT = 300

Json = dict[str, Any]


def write_tiny_model(directory: Path, context: int) -> Path:
    """Writes the tests' tiny Llama with a chat template. Its vocabulary gains words, tags and partial UTF-8 tokens."""
    shutil.copy(TINY_MODELS / "llama/model.safetensors", directory)
    config = json.loads((TINY_MODELS / "llama/plain.json").read_text())
    (directory / "config.json").write_text(
        json.dumps(config | {"max_position_embeddings": context, "eos_token_id": 149})
    )
    tokenizer = json.loads((TINY_MODELS / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for token_text in ["<", ">", "</think>", "Ã", "©", "Ã©", *(a + b for a in "abcdefghi" for b in "abcdefgh")]:
        vocabulary[token_text] = len(vocabulary)
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "chat_template.jinja").write_text(TINY_TEMPLATE)
    return directory


def write_tiny_tool_model(
    directory: Path,
    context: int,
    template: str = HERMES_TEMPLATE,
    markers: Sequence[str] = ("<tool_call>", "</tool_call>"),
    are_markers_special: bool = True,
) -> dict[str, int]:
    """Writes that model with a vocabulary that can spell JSON and tool calls. Returns the ids of the token texts."""
    write_tiny_model(directory, context)
    texts = [*map(chr, range(32, 127)), "\n", "\t", "\x01", "<0xC3>", "<0xA9>", '{"', '":', '",', '"}', "ab", *markers]
    ids = {text: index for index, text in enumerate(texts)} | {"<end>": 149}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    tokenizer = {
        "added_tokens": [
            {"id": ids[text], "content": text, "special": are_markers_special or text == "<end>"} | flags
            for text in [*markers, "<end>"]
        ],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": []},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "chat_template.jinja").write_text(template)
    return ids


def wait_until(predicate: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition is still false after {TIMEOUT} s")
        time.sleep(0.02)


def read_sse_events(response: http.client.HTTPResponse) -> Iterator[Json]:
    """Yields a stream's chunks. Raises EOFError if the stream ends without [DONE]."""
    for line in response:
        if line.strip() == b"data: [DONE]":
            return
        if line.startswith(b"data: "):
            yield json.loads(line.removeprefix(b"data: "))
    raise EOFError("the stream ended without [DONE]")


class Client:
    def __init__(self, port: int) -> None:
        self.port = port
        self.default_headers = {"Content-Type": "application/json"}

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)

    def send(self, path: str, body: Json | bytes | None = None, **headers: str) -> http.client.HTTPConnection:
        """Sends a GET, or a POST if `body` is given. The caller reads the response."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self.default_headers | headers)
        return connection

    def request(self, path: str, body: Json | bytes | None = None, **headers: str) -> tuple[int, bytes]:
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def complete(self, body: Json) -> Json:
        status, response_body = self.request("/v1/completions", body)
        if status != http.client.OK:
            raise RuntimeError(f"status {status}: {response_body!r}")
        return json.loads(response_body)

    def time_completion(self, body: Json) -> float:
        """Returns the seconds until the response is complete."""
        start = time.perf_counter()
        self.complete(body)
        return time.perf_counter() - start


class Server(Client):
    """A context manager. `pid` is rank 0's."""

    def __init__(self, binary: Path, model: Path | str, *flags: str, launcher: tuple[str, ...] = ()) -> None:
        # Concurrent mpiruns race for one session directory, unless each has its own TMPDIR.
        self.directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log = Path(self.directory.name) / "log"
        command = [*launcher, str(binary), "serve", str(model), "--port", "0", "--json", *flags]
        with self.log.open("w") as log:
            environment = os.environ | {"TMPDIR": self.directory.name}
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
            )
        assert self.process.stdout is not None
        with self.process.stdout as output:
            line = output.readline()
        if not line:
            with self.directory:
                self.process.wait()
                raise RuntimeError(self.log.read_text())
        ready = json.loads(line)
        self.url: str = ready["url"]
        self.pid: int = ready["pid"]
        super().__init__(urlsplit(self.url).port or 0)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        """Drains the server if it is still running, and requires exit status 0."""
        with self.directory:
            if self.process.poll() is not None:
                return
            self.process.terminate()
            try:
                status = self.process.wait(30)
            finally:
                self.process.kill()
            if status != 0:
                raise RuntimeError(f"the server ended with status {status}:\n{self.log.read_text()}")

    def get_metrics(self) -> dict[str, float]:
        samples = (line.split() for line in self.request("/metrics")[1].decode().splitlines() if line[0] != "#")
        return {name.removeprefix("rankwise_"): float(value) for name, value in samples}

    def wait_until_idle(self) -> None:
        """Waits until the server holds no request, no request memory and no KV page."""
        gauges = ("requests_held", "requests_running", "requests_waiting", "request_memory_bytes", "kv_pages_used")
        wait_until(lambda: not any(map(self.get_metrics().__getitem__, gauges)))

    def get_rank_pids(self) -> list[int]:
        if self.pid == self.process.pid:
            return [self.pid]
        launcher = read_process_stat(self.pid)[1]
        return [int(pid) for pid in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()]


def read_process_stat(pid: int) -> list[str]:
    """Returns the fields of /proc/PID/stat, starting at the process state."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def read_cpu_seconds(pid: int) -> float:
    return sum(map(int, read_process_stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def read_rss_mib(pid: int) -> float:
    return int(read_process_stat(pid)[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20
