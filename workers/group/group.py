"""A group of ranks as its worker uses it: models and rows go in, results come out, and a crash starts it again."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from ...engine.options import EngineOptions, Model
from ...engine.requests import Request, Result
from ...models.checkpoints.files import Checkpoint
from ...models.errors import ModelError
from ...storage.errors import BatchlineError
from .ranks import Failed, Ranks
from .rendezvous import Fault, Rendezvous

MAX_FALSE_STARTS = 6
MAX_HALVINGS = 5

log = logging.getLogger("batchline")


class Crash(Exception):
    """The ranks have lost every row that they held, and are starting again."""

    def __init__(self, cause: str, loaded: bool, shrunk: bool) -> None:
        super().__init__(cause)
        self.loaded = loaded  # the model had loaded, so a row may be to blame
        self.shrunk = shrunk  # memory ran out, and the batch is now smaller


class Unloadable(ModelError):
    """The ranks have dropped this model's rows."""

    def __init__(self, cause: str, model: Checkpoint, member: bool = False) -> None:
        super().__init__(cause)
        self.model, self.member = model, member  # whether only one member's copy is at fault


class Group:
    def __init__(
        self, options: EngineOptions, step_seconds: float, meeting: Rendezvous | None = None
    ) -> None:
        self.options, self.meeting, self._step_seconds = options, meeting or Rendezvous(options), step_seconds
        self.tokens = 0
        self.profile: str | None = None  # the mode for the rows that are added next
        self.recorded: deque[tuple[list[dict[str, Any]], str | None]] = deque(maxlen=10_000)
        self._kept: dict[Checkpoint, bool] = {}  # preloaded models, and whether each has ever loaded
        self._generation = self._false_starts = self._halvings = 0
        self._start()

    def _start(self) -> None:
        self._ranks = Ranks(self.options, self.meeting, self._step_seconds)
        self._profiling: str | None = None
        self._reset()

    def _reset(self) -> None:
        self._generation += 1
        self.model: Checkpoint | None = None  # the one that runs, or is loading in order to
        self.layers: list[list[int]] | None = None  # of each stage, once that has loaded
        self._known: dict[str, Checkpoint] = {}
        self._held: set[str] = set()
        self._loaded: set[str] = set()

    def close(self) -> None:
        self._ranks.kill()
        self._reset()

    @property
    def device(self) -> str | None:
        return self._ranks.device

    @property
    def has_news(self) -> bool:
        return self._ranks.has_news

    @property
    def models(self) -> list[Checkpoint]:
        """Those that are ready to run. Safe to read from another thread."""
        return [model for key, model in list(self._known.items()) if key in self._loaded]

    @property
    def preparing(self) -> list[Checkpoint]:
        return [model for key, model in list(self._known.items()) if key in self._held - self._loaded]

    def precision(self, model: Checkpoint) -> str:
        return self.options.precision(self.device or "cpu", model.stated_dtype)

    def holds(self, fingerprint: str, loaded: bool = False) -> bool:
        return self._key(fingerprint) in (self._loaded if loaded else self._held)

    def _key(self, fingerprint: str) -> str:
        return f"{self._generation}:{fingerprint}"

    def _describe(self, model: Checkpoint) -> dict[str, Any]:
        dtype, key = self.precision(model).partition("+")[0], self._key(model.fingerprint)
        options = replace(self.options, device=self.device, dtype=dtype, halvings=self._halvings)
        self._known[key] = model
        self._held.add(key)
        return asdict(Model(key, model.name, str(model.folder), options, model.commit, model.fingerprint))

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        """They run once their model has loaded, and no row is more urgent."""
        if self.profile != self._profiling:
            self._profiling = self.profile
            self._ranks.send("profile", mode=self.profile)
        self._ranks.send("add", model=self._describe(model), requests=[vars(request) for request in requests])

    def abort(self, ids: Iterable[int]) -> None:
        self._ranks.send("abort", ids=list(ids))

    def prepare(self, model: Checkpoint) -> None:
        """Load it in the background, if there is room."""
        if not self.holds(model.fingerprint):
            self._ranks.send("prepare", model=self._describe(model))

    def preload(self, model: Checkpoint) -> None:
        """The same, now and whenever the ranks have started afresh."""
        self._kept[model] = False
        self._prepare_kept()

    def _prepare_kept(self) -> None:
        for model in self._kept if self.device and self.meeting.leads else ():
            self.prepare(model)

    def rebalance(self) -> None:
        if self.layers and len(self.layers) > 1:
            self._ranks.send("rebalance")

    def rest(self) -> None:
        """Give a GPU's memory back, until the next row."""
        if self.device and self.meeting.leads:
            self._ranks.send("rest")

    def regrow(self) -> None:
        """Forget that memory ran out: the next job may need less."""
        if self._halvings:
            self._halvings = 0
            self.forget()

    def forget(self) -> None:
        """Have every model load afresh."""
        for key in self._known:
            self._ranks.send("drop", key=key)
        self._reset()
        self._prepare_kept()

    def poll(self, timeout: float) -> list[Result]:
        """Rows that have finished. Raises Crash, or Unloadable."""
        try:
            for event in self._ranks.events(timeout):
                if results := self._handle(event):
                    return results
        except Failed as failure:
            raise self._crash(failure.fault) from None
        return []

    def _handle(self, event: dict[str, Any]) -> list[Result]:
        model = self._known.get(key := event.get("key", ""))
        match event["event"]:
            case "results":
                self.tokens += event["tokens"]
                return event["results"]
            case "recorded":
                self.recorded.append((event["events"], event["table"]))
            case "ready" if self.device:
                self._false_starts = 0
                self._prepare_kept()
            case "ModelHeld" | "ModelDropped":
                event["held"] = event["event"] == "ModelHeld"
                self._held = (self._held | {key}) if event["held"] else self._held - {key}
                self._loaded = self._loaded & self._held
                if model is self.model and not event["held"]:
                    self.model = self.layers = None
            case "ModelLoading" if model:
                self.model, self.layers = model, None
            case "ModelRunning" if model:
                self._running(key, model, event)
            case "ModelUnbalanced" if model:
                log.info("the stages of %s are out of balance; placing its layers again", model.name)
            case "ModelUnloadable" if model:
                raise Unloadable(event["cause"], model, event["one_member"])
        return []

    def _running(self, key: str, model: Checkpoint, event: dict[str, Any]) -> None:
        if key not in self._loaded:
            if not model.unchanged():
                self._ranks.send("drop", key=key)
                raise Unloadable("its files changed while the job was running", model)
            spans = ", ".join(f"{first}:{end}" for first, end in event["layers"])
            log.info("loaded %s on %s; layers %s", model.name, event["path"], spans)
        self._loaded = self._loaded | {key}
        self._kept = {one: ever or one.fingerprint == model.fingerprint for one, ever in self._kept.items()}
        self.model, self.layers, self.path = model, event["layers"], event["path"]

    def _crash(self, fault: Fault) -> Exception:
        shrunk = fault.out_of_memory and self._halvings < MAX_HALVINGS
        crash = Crash(fault.cause, loaded=bool(self.layers), shrunk=shrunk)
        self._halvings += shrunk
        self._false_starts += not (self.device or (self.meeting.patient and self._ranks.opened))
        if self.preparing and fault.ours:  # one of them may be the cause
            self._kept = {model: True for model, ever in self._kept.items() if ever}
        self.close()
        self.meeting.end(fault)
        if self._false_starts >= MAX_FALSE_STARTS:
            return BatchlineError(f"the ranks do not start: {fault.cause}")
        log.warning("%s; starting the ranks again%s", fault.cause, " with half the batch" * shrunk)
        self._start()
        return crash
