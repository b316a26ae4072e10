"""A real Chromium, driven by Playwright."""

import os
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def tab(browser, url, **options):
    """With no cookies. It fails the test if a script throws, the policy blocks something, or another host is asked."""
    with browser.new_context(base_url=url, **options) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        page.on("request", lambda asked: asked.url.startswith(url) or problems.append(asked.url))
        yield page
        assert not problems


class SlowLine(socketserver.ThreadingTCPServer):
    """Stands between a browser and a server. While `holding`, POSTs reach the server, and their answers wait."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.held = 0  # answers
        self._port = port
        self._open = threading.Event()
        self._open.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextmanager
    def holding(self):
        self.held = 0
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    def finish_request(self, browser, _address):
        is_post = threading.Event()

        def forward():
            with suppress(OSError):
                while data := browser.recv(65536):
                    if data.startswith(b"POST "):
                        is_post.set()
                    server.sendall(data)
                server.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", self._port)) as server, suppress(OSError):
            threading.Thread(target=forward, daemon=True).start()
            while data := server.recv(65536):
                if is_post.is_set():
                    is_post.clear()
                    self.held += 1
                    self._open.wait()
                browser.sendall(data)
