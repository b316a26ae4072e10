"""An OpenAI-compatible server that answers at once, and misbehaves as a test tells it to.

As a program, it takes a port and a model, and writes its process id and the model to the file that it is given.
It says that it is vLLM if the model's own name starts so.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def text_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][-1]["content"]


def completion(text, **choice):
    own = {"text": text, "message": {"content": text}, "finish_reason": "stop"} | choice
    return {"choices": [own], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}


def listing(kind, *names, **card):
    """The list of models of a server that calls itself `kind`."""
    return {"data": [{"id": name, "owned_by": kind, **card} for name in names]}


class Body(dict):
    path = ""  # that it was posted to


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 2048

    def __init__(self, port=0, script=lambda body: None, models=None):
        """`script` gives None for the usual answer, or a status, a body and perhaps headers. Status 0 hangs up."""
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = script
        self.pages = {"/v1/models": (200, models or {"data": []})}  # what a GET gets
        self.calls = []  # each one's time, body and Authorization header
        self.connections = set()
        self.thawed = threading.Event()
        self.thawed.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.socket.close()
        self.thawed.set()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, *_):
        """A client may hang up at any time."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        self.server.connections.add(self.connection)
        self.server.thawed.wait()
        self._answer(*self.server.pages.get(self.path.partition("?")[0], (404, b"no such page")))

    def do_POST(self):
        self.server.connections.add(self.connection)
        body = Body(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        body.path = self.path
        self.server.calls.append((time.monotonic(), body, self.headers["Authorization"]))
        self.server.thawed.wait()
        self._answer(*self.server.script(body) or (200, completion(str(text_of(body)).upper())))

    def _answer(self, status, body=None, headers=None):
        if not status:
            self.close_connection = True
            return
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    port, model, log = sys.argv[1:]
    with open(log, "a") as file:
        print(
            json.dumps([os.getpid(), model, [name for name in os.environ if "BATCHLINE" in name]]), file=file
        )
    name = os.path.basename(model)
    if name == "broken":
        sys.exit("no such weights")
    if name == "slow":
        time.sleep(3600)
    time.sleep(0.3)  # as loading would

    def answer(body):
        if text_of(body) == "poison":
            os._exit(9)
        time.sleep(0.05)
        return 200, completion(f"{model}: {text_of(body)}")

    ScriptedServer(int(port), answer, listing("vllm", model) if name.startswith("vllm") else None)
    time.sleep(3600)
