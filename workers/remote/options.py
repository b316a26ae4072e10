"""Say how to reach another engine. All of it comes from the operator, and none from a job."""

import hashlib
import os
import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote, unquote_plus, urlsplit

from ...storage.errors import Refused

SHORTEST_SECRET = 4  # characters, of a value in the URL's query


@dataclass(frozen=True)
class RemoteOptions:
    """Hold either a URL or a command. Either may have a secret in it, so the repr shows neither."""

    url: str | None = field(default=None, repr=False)
    command: str | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)
    name: str | None = None  # for workers whose servers differ only in where they are
    max_concurrency: int = 1024
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    down_seconds: float = 180  # for which a server may fail before the worker steps aside
    load_seconds: float = 3600  # for a server that we start to become ready, and for any one answer
    trust_remote_code: bool = False  # of a tokenizer
    logs: Path | None = None  # the folder for the output of a server that we start
    cards: str | None = None  # that it may use, as CUDA_VISIBLE_DEVICES lists them

    def __post_init__(self) -> None:
        if self.key and not re.fullmatch(r"[!-~]+", self.key):
            raise Refused("the setting engine_api_key holds a space or a character that no HTTP header can.")
        if self.command is None:
            _check_url(self.url or "")
        else:
            _check_command(self.command)

    def redact(self, text: str) -> str:
        """Hide the secrets in a text, since a server may repeat the key that it refuses, its URL or its arguments."""
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    @cached_property
    def _secrets(self) -> list[str]:
        """List each secret in every spelling that a server may give it, the longest first."""
        arguments = re.findall(r"(?i)(?:key|token|secret|password)[= ]+['\"]?([^\s'\"]+)", self.command or "")
        query = urlsplit(self.url or "").query
        values = [
            value for part in query.split("&") if len(value := part.split("=", 1)[-1]) >= SHORTEST_SECRET
        ]
        spelt = [
            one
            for value in values
            for one in (value, unquote(value), unquote_plus(value), quote(unquote(value), ""))
        ]
        return sorted(filter(None, {self.key, query, *arguments, *spelt}), key=len, reverse=True)

    @property
    def takes_any_model(self) -> bool:
        """Say whether a server is started on each job's model, and not on one that its command names."""
        return "{model}" in (self.command or "")

    @property
    def stated_context(self) -> int | None:
        """Read the context that a command gives vLLM, SGLang or llama.cpp, for plans that are made before it runs."""
        flags = r"\s(?:--max[-_]model[-_]len|--context-length|--ctx-size|-c)[ =]+(\d{1,9})([kK]?)(?!\S)"
        found = re.search(flags, self.command or "")
        return int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]] if found else None

    @property
    def identity(self) -> str:
        """Name what a job is pinned to in place of a precision. It is stored and shown, so it holds no secret."""
        if self.name:
            return f"the engine {self.name}"
        if self.command:
            words = shlex.split(self.command)
            digest = hashlib.sha256(shlex.join(words).encode()).hexdigest()
            return f"the engine {os.path.basename(words[0])} {digest[:8]}"
        url = urlsplit(self.url or "")
        return f"the engine at {url.scheme}://{url.netloc.lower()}{url.path.rstrip('/')}"


def _check_url(address: str) -> None:
    try:
        url = urlsplit(address)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        url, is_valid = None, False
    if not url or not is_valid or not re.fullmatch(r"[!-~]+", address):
        raise Refused("--engine should be a URL, such as http://127.0.0.1:8000/v1.")
    if "@" in url.netloc:
        raise Refused("--engine cannot hold a password. Put the key in BATCHLINE_ENGINE_API_KEY.")


def _check_command(command: str) -> None:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise Refused(f"--engine-command cannot be split into words: {error}.") from None
    if "{port}" not in command:
        raise Refused("--engine-command needs {port}, as in 'vllm serve {model} --port {port}'.")
    if "{model}" in words[0] or any("{model}" in word and len(word.split()) > 1 for word in words):
        problem = "in --engine-command, {model} must be an argument of its own"
        raise Refused(f"{problem}, where no shell can read it.")
