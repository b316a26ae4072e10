"""A receiver of webhooks on loopback, which checks each with the openai package."""

import base64
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import openai

from .servers import until

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes only for a test").decode()
TOKEN = "t0ken-in-the-url"


@dataclass(frozen=True)
class Post:
    path: str
    headers: dict[str, str]
    body: bytes
    seen: Any  # what the receiver's `look` returned as this came

    def event(self, secret=SECRET):
        with openai.OpenAI(api_key="unused", base_url="http://127.0.0.1:1") as client:
            return client.webhooks.unwrap(self.body, self.headers, secret=secret)


class Receiver:
    """Gives its `answers` in turn, and then 204. One is a status, "hang", "trickle" or "echo"."""

    def __init__(self):
        self.posts, self.answers = [], []
        self.look = lambda: None
        self.location = "/elsewhere"
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.receiver = self
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}/hook/{TOKEN}?key={TOKEN}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def events(self, count=0):
        """Waits until there are that many."""
        until(lambda: len(self.posts) >= count, 60, f"{count} webhooks")
        return [post.event() for post in self.posts]

    def heard(self, count=0):
        return [(event.type, event.data.id) for event in self.events(count)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = receiver.answers.pop(0) if receiver.answers else 204
        receiver.posts.append(Post(self.path, dict(self.headers), body, receiver.look()))
        if answer == "hang":
            receiver.closing.wait()
        elif answer == "trickle":
            self.wfile.write(b"HTTP/1.1 200 ")
            while not receiver.closing.wait(0.05):
                try:
                    self.wfile.write(b"H")
                except OSError:
                    return
        elif answer == "echo":
            self.wfile.write(self.raw_requestline)
        else:
            self.send_response(answer, self.path)
            self.send_header("Location", receiver.location)
            self.end_headers()

    do_GET = do_POST  # as which a redirect would be followed

    def log_message(self, *_):
        pass


def allow(site, *receivers):
    """Give the site's Client, and the processes that it starts from now on, the settings for these receivers."""
    hosts = [receiver.host for receiver in receivers]
    site.backend.settings.webhook_secret, site.backend.settings.webhook_hosts = SECRET, hosts
    site.environment |= {"BATCHLINE_WEBHOOK_SECRET": SECRET, "BATCHLINE_WEBHOOK_HOSTS": ",".join(hosts)}


def assert_no_secret_in(*texts):
    for text in map(str, texts):
        assert TOKEN not in text
        assert SECRET.removeprefix("whsec_") not in text
