"""A mock of the Hugging Face hub and its file host, on two ports of 127.0.0.1.

Serves ROOT/served/OWNER/NAME/FILE, logs each request to ROOT/requests, prints the hub's URL, and runs until its
standard input closes. The owner's name selects a fault.
"""

import hashlib
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c0ffee" + "0" * 34
TOKEN = "test-token"
ROOT = Path(sys.argv[1])
RATE_LIMITS: dict[str, dict[str, object]] = {
    "rate-limit": {"RateLimit": '"resolvers";r=0;t=2'},
    "retry-after": {"Retry-After": 2},
    "long-limit": {"Retry-After": 3600},
}
seen: set[tuple[str, str]] = set()
first_request_times: dict[str, float] = {}


def get_commit(owner: str) -> str:
    return COMMIT.ljust(64, "0") if owner == "sha256" else COMMIT


def compute_etag(owner: str, file: Path, content: bytes) -> str:
    """An LFS file's ETag is its SHA-256 digest, and any other file's is its Git object id."""
    if file.suffix == ".safetensors":
        return hashlib.sha256(content).hexdigest()
    return hashlib.new("sha256" if owner == "sha256" else "sha1", b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass

    def send_reply(self, status: int, headers: dict[str, object], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        _, owner, model, action, revision, name = [*self.path.removeprefix("/api/models").split("/", 5), ""][:6]
        at_hub = self.server is hub
        with (ROOT / "requests").open("a") as log:
            extras = [self.headers[key] for key in ("Range", "Authorization") if key in self.headers]
            print("hub" if at_hub else "files", self.command, revision[:6], name, *extras, file=log)
        repeated = (self.command, self.path) in seen
        seen.add((self.command, self.path))
        file = ROOT / "served" / owner / model / name
        elapsed = time.monotonic() - first_request_times.setdefault(owner, time.monotonic())

        if owner == "down" or (owner == "busy" and not repeated) or (owner == "flaky" and name != "config.json"):
            self.send_reply(503, {}, b"busy")
        elif owner in RATE_LIMITS and elapsed < 1.95:  # Longer than the client's total exponential backoff.
            self.send_reply(429, RATE_LIMITS[owner])
        elif owner == "renamed":
            self.send_reply(307, {"Location": self.path.replace("renamed", "plain")})
        elif not (ROOT / "served" / owner / model).is_dir():
            self.send_reply(401, {"X-Error-Code": "RepoNotFound"})
        elif owner == "gated" and at_hub and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.send_reply(401, {"X-Error-Code": "GatedRepo"})
        elif revision not in ("main", "refs%2Fpr%2F1", get_commit(owner)):
            self.send_reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif owner == "mirror" and not file.is_file():
            self.send_reply(404, {})
        elif action == "tree" and file.is_dir():
            entries = [{"type": "file", "path": str(Path(name, child.name))} for child in file.iterdir()]
            links: dict[str, object] = {"Link": '<?cursor=1>; rel="next"'} if owner == "paging-mirror" else {}
            self.send_reply(200, links, json.dumps(entries).encode())
        elif owner.endswith("-mirror") and not file.is_file():
            self.send_reply(404, {})
        elif not file.is_file():
            self.send_reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": get_commit(owner)})
        else:
            self.send_file(owner, file, at_hub)

    def send_file(self, owner: str, file: Path, at_hub: bool) -> None:
        content = file.read_bytes()
        etag = '"../escape"' if owner == "bad-etag" else f'"{compute_etag(owner, file, content)}"'
        headers: dict[str, object] = {"X-Repo-Commit": get_commit(owner), "ETag": etag}
        if at_hub and file.suffix == ".safetensors":
            location = f"http://127.0.0.1:{files.server_port}{self.path}"
            linked = {"ETag": '"of-the-redirect"', "X-Linked-ETag": etag, "X-Linked-Size": len(content)}
            self.send_reply(302, headers | linked | {"Location": location}, b"moved")
            return
        resumes = "Range" in self.headers and owner != "no-ranges"
        body = content[int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) :] if resumes else content
        if owner == "oversized" and self.command == "GET":
            body += b"more"
        if owner == f"corrupt-{file.stem}":
            body = bytes([body[0] ^ 1]) + body[1:]
        headers["Content-Length"] = len(body)
        self.send_reply(206 if resumes else 200, headers, body[:4] if owner == "truncating" else body)


hub, files = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
for server in (hub, files):
    threading.Thread(target=server.serve_forever, daemon=True).start()
os.write(1, f"http://127.0.0.1:{hub.server_port}".encode())
os.close(1)
sys.stdin.read()
