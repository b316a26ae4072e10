"""Callers who wait for their answers. One task watches the database for all of them."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from ..engine.requests import Refusal
from ..jobs.api import direct
from ..jobs.backend import Backend
from ..jobs.protocol.options import JobOptions
from ..storage.errors import BatchlineError
from .options import ServerOptions

# Between looks. The more callers wait, the longer each waits anyway, and the more one look can gather.
LOOK_SECONDS, MAX_LOOK_SECONDS = 0.02, 0.2
HOPE_SECONDS = 3.0  # for which a request waits though no worker will take it: one may be starting
SUBMITTERS = 2  # more would only wait for each other, in the database and for the interpreter

Answer = asyncio.Future[dict[str, Any] | Refusal]


class Waiting:
    def __init__(self, backend: Backend, options: ServerOptions) -> None:
        self._backend, self._options = backend, options
        default: dict[str, Any] = {"model": options.model} if options.model else {}
        self._job_options = JobOptions(queue=options.queue, priority=options.priority, default=default)
        self._submitters = ThreadPoolExecutor(SUBMITTERS)
        self._answers: dict[str, tuple[Answer, float]] = {}  # by job, with when it was asked
        self._done: list[str] = []
        self._stirred = asyncio.Event()
        self._next_doubt = 0.0
        self.pending = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before a body is read, so that the limit also bounds what bodies take."""
        if self.pending >= (most := self._options.max_pending):
            raise Refusal(
                f"{most:,} requests are waiting already. Try again, or send a batch.",
                code="rate_limit_exceeded",
            )
        self.pending += 1
        try:
            yield
        finally:
            self.pending -= 1

    async def answer(self, request: Request, url: str, body: dict[str, Any]) -> dict[str, Any]:
        """Raises a Refusal."""
        asked = (self._backend, url, body, self._job_options, self._options.timeout)
        job_id = await asyncio.get_running_loop().run_in_executor(self._submitters, direct.ask, *asked)
        line = await self._wait(request, job_id)
        if response := line["response"]:
            if response["status_code"] == 200:
                return response["body"]
            failure = response["body"]["error"]
        else:
            failure = line["error"] | (
                {"param": "model"}
                if line["error"]["code"] == "model_not_available"
                else {"code": "server_error"}
            )
        raise Refusal(failure["message"].removeprefix("line 1: "), failure.get("param"), failure["code"])

    async def _wait(self, request: Request, job_id: str) -> dict[str, Any]:
        answer: Answer = asyncio.Future()
        self._answers[job_id] = (answer, time.monotonic())
        self._stirred.set()
        left = asyncio.ensure_future(request.receive())  # after the body, nothing comes but a disconnect
        try:
            await asyncio.wait(
                [answer, left], timeout=self._options.timeout, return_when=asyncio.FIRST_COMPLETED
            )
            if not answer.done() and left.done():
                raise ClientDisconnect
            if not answer.done():
                raise Refusal(f"there was no answer within {self._options.timeout:g} s.", code="timeout")
        finally:
            left.cancel()
            del self._answers[job_id]
            self._done.append(job_id)
            self._stirred.set()
        if isinstance(found := answer.result(), Refusal):
            raise found
        return found

    async def watch(self) -> None:
        while await self._stirred.wait():
            await asyncio.sleep(min(LOOK_SECONDS * max(len(self._answers) / 6, 1), MAX_LOOK_SECONDS))
            with suppress(BatchlineError):  # the next look may do better, and each caller has a time-out
                await self.tidy()
                asked = {job_id: at for job_id, (answer, at) in self._answers.items() if not answer.done()}
                for job_id, found in (await run_in_threadpool(self._look, asked)).items():
                    if job_id in self._answers:
                        self._answers[job_id][0].set_result(found)
            if not self._answers and not self._done:
                self._stirred.clear()

    async def tidy(self) -> None:
        if done := self._done[:]:
            await run_in_threadpool(direct.forget, self._backend, done)
            del self._done[: len(done)]

    def _look(self, asked: dict[str, float]) -> dict[str, dict[str, Any] | Refusal]:
        now, refused = time.monotonic(), {}
        if now >= self._next_doubt and (old := [job for job, at in asked.items() if now - at > HOPE_SECONDS]):
            self._next_doubt = now + 1
            refused = direct.hopeless(self._backend, old, self._options.queue)
        return {**refused, **direct.answers(self._backend, list(asked))}
