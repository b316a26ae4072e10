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
from .fields import models_named

CHECK_PROGRAM = "batchline.workers.checking.upload_check"
LOOKUP_PROGRAM = "batchline.workers.checking.form_check"
CHECK_SECONDS = 600
LOOKUP_SECONDS = 120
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
        """Return what `batchline check --json` prints, with no more problems and lines than the page shows.

        It also has `labels`, by question: each with its description, or with an empty one.
        """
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
        return answer["report"] | {
            "problems": problems,
            "labels": _labels_of(JobOptions(**answer["options"])),
        }


def _labels_of(options: JobOptions) -> dict[str, dict[str, str]]:
    each = {phase.name: options.of_phase(phase) for phase in options.phases} or {"": options}
    return {
        f"{phase} {name}".strip(): {label: question.descriptions.get(label, "") for label in question.labels}
        for phase, own in each.items()
        for name, question in own.asked.items()
        if question.labels
    }


async def _run(given: bytes) -> dict[str, Any]:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", CHECK_PROGRAM, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        output, errors = await process.communicate(given)
    finally:
        if process.returncode is None:
            process.kill()
    return _answer(process.returncode, output, errors)


def _answer(code: int | None, output: bytes, errors: bytes) -> dict[str, Any]:
    if code:
        log.error("a check exited with code %s: %s", code, errors.decode(errors="replace")[-4000:])
        raise Unavailable("the check stopped unexpectedly, and the server's log says why.")
    return json.loads(output)


def known_models(backend: Backend) -> list[str]:
    """List the server's aliases, and the models of the hub that a worker holds or has lately run."""
    held = [name for worker in describe_workers(backend) if worker["alive"] for name in worker["models"]]
    others = {name for name in (*held, *models_that_ran(backend.database)) if not name.startswith("/")}
    return list(dict.fromkeys([*sorted(backend.settings.aliases), *sorted(others)]))


class ModelLookup:
    """Look for one job's models before it is made, unless the visitor knows already whether they can be found."""

    def __init__(self, backend: Backend, is_wanted: bool) -> None:
        self._aliases = backend.settings.aliases
        self._known = known_models(backend)
        self._found: set[str] = set()
        self._is_wanted = is_wanted

    def settle(self, options: JobOptions) -> JobOptions:
        """Return the options to submit, which say whether their model makes embeddings, or raise Refused."""
        return self._ask(models_named(options), options)

    def resolve(self, name: str, aliases: dict[str, str]) -> str:
        """Resolve a row's model as `resolve_for_caller` does, but refuse the whole job if it cannot be found."""
        self._ask([name], JobOptions())
        return resolve_for_caller(name, aliases)

    def _ask(self, names: list[str], options: JobOptions) -> JobOptions:
        unknown = [resolve_for_caller(name, self._aliases) for name in names if name not in self._known]
        new = [model for model in unknown if self._is_wanted and model not in (*self._known, *self._found)]
        models = new[: max(0, MOST_LOOKUPS - len(self._found))]
        if not models and not any(own.asked for own in options.asking):
            return options
        answer = _look({"aliases": self._aliases, "options": options.stored(), "models": models})
        if "missing" in answer:
            model, why = answer["missing"]
            guess = "".join(f" Did you mean {one}?" for one in get_close_matches(model, self._known, 1))
            raise UnknownModel(f"cannot find the model {model}: {why}.{guess}")
        if "error" in answer:
            raise Refused(answer["error"])
        self._found.update(models)
        return JobOptions(**answer["options"])


def _look(given: dict[str, Any]) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", LOOKUP_PROGRAM]
    try:
        done = subprocess.run(
            command, input=json.dumps(given).encode(), capture_output=True, timeout=LOOKUP_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(
            f"the model hub did not answer within {LOOKUP_SECONDS} seconds. Try again."
        ) from None
    return _answer(done.returncode, done.stdout, done.stderr)
