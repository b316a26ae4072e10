"""A caching mirror of the model hub, on loopback. It lists files by branch only, as such mirrors may."""

import hashlib
import json
import math
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "team/model"
CONFIG = b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}'


class Mirror(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.lost = set()  # files that it lists and does not have
        self.flowing = threading.Event()  # weights wait for it
        self.flowing.set()
        self.answering = threading.Event()  # every request waits for it
        self.answering.set()
        self.token = None  # makes the model private
        self.turned_away = 0  # by the rate limit
        self.limited_for = 0
        self.limited_until = None
        self.status = None  # answers every request, if set
        self.asked, self.sent = 0, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def limit(self, seconds):
        """Answer 429 for this long, from the next request on."""
        self.limited_for = seconds
        self.limited_until = None

    def seconds_limited(self):
        self.limited_until = self.limited_until or time.monotonic() + self.limited_for
        return math.ceil(self.limited_until - time.monotonic())

    def push(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, path = self.server, self.path.split("?")[0]
        mirror.asked += 1
        mirror.answering.wait()
        if (seconds := mirror.seconds_limited()) > 0:
            mirror.turned_away += 1
            return self._answer(429, headers={"Retry-After": seconds})
        if mirror.token and self.headers["Authorization"] != f"Bearer {mirror.token}":
            return self._answer(401, headers={"X-Error-Code": "RepoNotFound"})
        asked = re.fullmatch(rf"(?:/api/models)?/{MODEL}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if mirror.status or not asked:
            return self._answer(mirror.status or 404)
        kind, revision, name = asked[1], asked[2] or "main", asked[3]
        commit = mirror.branches.get(revision, revision)
        if commit not in mirror.commits:
            return self._answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = mirror.commits[commit]
        if kind != "resolve" and revision not in mirror.branches:
            return self._answer(404)
        if kind == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in files]
            return self._answer(200, json.dumps(tree).encode())
        if kind != "resolve":
            return self._answer(200, json.dumps({"id": MODEL, "sha": commit}).encode())
        if name not in files or name in mirror.lost:
            return self._answer(404, headers={"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            mirror.sent.append(name)
            if name.endswith(".safetensors"):
                mirror.flowing.wait()
        etag = hashlib.sha256(files[name]).hexdigest()
        self._answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a test may have stopped the client
                self.wfile.write(body)

    def log_message(self, *_):
        pass
