"""Run `check` on an upload, and look for a model. Each has a process of its own, so the server never loads torch."""

import asyncio
import json
import logging
import subprocess
import sys
from asyncio.subprocess import PIPE
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from ....jobs.backend import Backend
from ....jobs.phases.aliases import resolve_for_caller
from ....jobs.protocol.options import JobOptions
from ....jobs.queue.roster import describe_workers
from ....jobs.settings import Settings
from ....jobs.watching.history import models_that_ran
from ....storage.errors import Refused, Unavailable

CHECK_PROGRAM = "batchline.workers.checking.upload_check"
LOOKUP_PROGRAM = "batchline.workers.checking.model_lookup"
CHECK_SECONDS = 600
LOOKUP_SECONDS = 60
MOST_LOOKUPS = 10  # for one job
SHOWN_PROBLEMS = 20
SHOWN_RUNS = 10  # of the lines that have one problem

log = logging.getLogger("batchline")


class UnknownModel(Refused):
    """Say that this server cannot find a model, which a worker may still have."""


class Checker:
    """Own the process that checks. There is one at a time, since each takes several hundred MB.

    A check that is asked for again while it waits or runs is done once, for all who asked.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._turn = asyncio.Lock()
        self._under_way: dict[str, asyncio.Task[dict[str, Any]]] = {}  # by what the process is given

    async def check(self, uploads: Mapping[str, str], options: JobOptions) -> dict[str, Any]:
        """Return what `batchline check --json` prints, with no more problems and lines than the page shows."""
        settings = self._settings.model_dump(mode="json")
        given = json.dumps({"settings": settings, "uploads": uploads, "options": options.stored()})
        if given not in self._under_way:
            self._under_way[given] = asyncio.create_task(self._in_turn(given))
        return await asyncio.shield(self._under_way[given])

    async def _in_turn(self, given: str) -> dict[str, Any]:
        try:
            async with asyncio.timeout(CHECK_SECONDS), self._turn:
                answer = await _run(given.encode())
        except TimeoutError:
            advice = "Try the job on a few rows, or submit it unchecked."
            raise Refused(f"the check took over {CHECK_SECONDS // 60} minutes. {advice}") from None
        finally:
            del self._under_way[given]
        if "error" in answer:
            raise Refused(answer["error"])
        problems = [
            problem
            | {"lines": problem["lines"][:SHOWN_RUNS], "has_more_lines": len(problem["lines"]) > SHOWN_RUNS}
            for problem in answer["report"]["problems"][:SHOWN_PROBLEMS]
        ]
        return answer["report"] | {"problems": problems}


async def _run(given: bytes) -> dict[str, Any]:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", CHECK_PROGRAM, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        output, errors = await process.communicate(given)
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        log.error(
            "a check exited with code %s: %s", process.returncode, errors.decode(errors="replace")[-4000:]
        )
        raise Unavailable(
            "the check stopped unexpectedly, and the server's log says why. You can still submit."
        )
    return json.loads(output)


def known_models(backend: Backend) -> list[str]:
    """List the server's aliases, and the models of the hub that a worker holds or has lately run."""
    held = [name for worker in describe_workers(backend) if worker["alive"] for name in worker["models"]]
    others = {name for name in (*held, *models_that_ran(backend.database)) if not name.startswith("/")}
    return list(dict.fromkeys([*sorted(backend.settings.aliases), *sorted(others)]))


class ModelLookup:
    """Resolve one job's models as `resolve_for_caller` does, and refuse the job for one that cannot be found."""

    def __init__(self, backend: Backend) -> None:
        self._known = known_models(backend)
        self._found: set[str] = set()

    def __call__(self, name: str, aliases: dict[str, str]) -> str:
        model = resolve_for_caller(name, aliases)
        is_new = name not in self._known and model not in (*self._known, *self._found)
        if is_new and len(self._found) < MOST_LOOKUPS:
            if problem := _why_not_found(model):
                guess = "".join(f" Did you mean {one}?" for one in get_close_matches(name, self._known, 1))
                raise UnknownModel(f"cannot find the model {name}: {problem}.{guess}")
            self._found.add(model)
        return model


def _why_not_found(model: str) -> str:
    command = [sys.executable, "-P", "-m", LOOKUP_PROGRAM, model]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=LOOKUP_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        return f"the model hub did not answer within {LOOKUP_SECONDS} seconds"
    except subprocess.CalledProcessError as error:
        log.error("looking for a model exited with code %s: %s", error.returncode, error.stderr[-4000:])
        return "the search stopped unexpectedly, and the server's log says why"
    return done.stdout.strip()
