"""Offer a group of ranks as its worker's engine."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal
from weakref import WeakKeyDictionary

from ...engine import events
from ...engine.options import EngineOptions, Model
from ...engine.requests import Request, Result
from ...models.checkpoints.files import Checkpoint
from ...models.errors import names_missing_tool
from ...models.precision import Precision
from ...storage.errors import BatchlineError
from ..engine_client import Crash, EngineClient, EngineStatus, Unloadable
from ..rank import messages
from .kernel_compiler import KernelCompiler
from .ranks import Ranks, RanksFailed
from .rendezvous import Fault, Rendezvous

MAX_FALSE_STARTS = 6
MAX_HALVINGS = 5
MAX_RECORDED = 10_000
_FILES_CHANGED = "its files changed while the job was running"

log = logging.getLogger("batchline")


@dataclass
class _SentModel:
    """Track a model that the ranks have been told of, and how far they have got with it."""

    checkpoint: Checkpoint
    state: Literal["absent", "preparing", "loaded"] = "absent"


def _describe(checkpoint: Checkpoint, key: str, options: EngineOptions) -> Model:
    folder = str(checkpoint.folder)
    return Model(key, checkpoint.name, folder, options, checkpoint.commit, checkpoint.fingerprint)


class Group(EngineClient):
    """Own this host's ranks, and mirror what they report of their models.

    Until it is closed there are always ranks running or starting: when one fails, `poll` replaces them all.
    """

    def __init__(
        self, options: EngineOptions, step_seconds: float, rendezvous: Rendezvous | None = None
    ) -> None:
        self.options = options
        self.max_context = options.max_context
        self.path: str | None = None  # which runner the last model got, and why
        self.plain_because: set[str] = set()  # each reason that a tuned kernel has been replaced
        self._rendezvous = rendezvous or Rendezvous(options)
        self._step_seconds = step_seconds
        self._compiler = KernelCompiler()
        self._tokens = 0
        self._stage_seconds: tuple[float, ...] = ()
        self._kv_cache_use: float | None = None
        self._capabilities: set[int] = set()  # of the ranks' NVIDIA cards
        self._choosing: messages.Choosing | None = None
        self._profile: str | None = None
        self._recorded: deque[messages.Recorded] = deque(maxlen=MAX_RECORDED)
        self._preloaded: dict[Checkpoint, bool] = {}  # and whether each has ever loaded
        self._generation = 0  # part of a model's key, so that late news of a forgotten model is ignored
        self._false_starts = 0  # in a row
        self._halvings = 0  # of the batch, after running out of memory
        self._start()

    def _start(self) -> None:
        self._ranks = Ranks(self._rendezvous, self._step_seconds)
        self._profile_sent: str | None = None
        self._forget_models()

    def _forget_models(self) -> None:
        self._generation += 1
        self._models: dict[str, _SentModel] = {}  # by key
        self._adapter_keys = WeakKeyDictionary[Checkpoint, str]()  # for as long as a row may hold the adapter
        self._current: Checkpoint | None = None
        self._layers: list[list[int]] | None = None

    @property
    def status(self) -> EngineStatus:
        models = list(self._models.values())
        return EngineStatus(
            standing=self._rendezvous.standing(self._layers),
            device=self._ranks.device,
            kernel_work=self._kernel_work,
            model=self._current,
            layers=self._layers,
            loaded=[model.checkpoint for model in models if model.state == "loaded"],
            preparing=[model.checkpoint for model in models if model.state == "preparing"],
            tokens=self._tokens,
            devices=self._ranks.devices,
            stage_seconds=self._stage_seconds,
            kv_cache_use=self._kv_cache_use,
        )

    def precision(self, model: Checkpoint) -> str:
        return self.options.describe(self._precision(model))

    def _precision(self, model: Checkpoint) -> Precision:
        device, capability = self._ranks.device or "cpu", min(self._capabilities, default=None)
        return self.options.precision(device, model.stated_dtype, capability, model.fp8_activations)

    @property
    def _kernel_work(self) -> str | None:
        if self._compiler.running:
            return "compiling kernels for this processor"
        if (choosing := self._choosing) and choosing.done < choosing.total:
            return f"choosing kernels for this device ({choosing.done + 1} of {choosing.total})"
        return None

    def wait_for_device(self) -> None:
        """Wait until every rank on this host has its device. Raises BatchlineError if one cannot have it."""
        while not self._ranks.opened:
            with suppress(Crash):
                self.poll(1)

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        if self._profile != self._profile_sent:
            self._profile_sent = self._profile
            self._ranks.send(messages.SetProfile(self._profile))
        base = self._introduce(model.runs_on)
        adapter = self._introduce_adapter(model, base) if model.base else None
        self._ranks.send(messages.AddRows(base, requests, adapter))

    def abort(self, ids: Iterable[int]) -> None:
        self._ranks.send(messages.AbortRows(list(ids)))

    def prepare(self, model: Checkpoint) -> None:
        model = model.runs_on
        sent = self._models.get(self._key(model))
        if not sent or sent.state == "absent":
            self._ranks.send(messages.PrepareModel(self._introduce(model)))

    def preload(self, model: Checkpoint) -> None:
        self._preloaded[model.runs_on] = False
        self._prepare_preloaded()

    def rebalance(self) -> None:
        if self._layers and len(self._layers) > 1:
            self._ranks.send(messages.Rebalance())

    def regrow(self) -> None:
        if self._halvings:
            self._halvings = 0
            self.unload_models()

    def rest(self) -> None:
        if self._takes_commands:
            self._ranks.send(messages.Rest())

    def set_profile(self, mode: str | None) -> None:
        self._profile = mode

    def take_recorded(self) -> list[messages.Recorded]:
        recorded = list(self._recorded)
        self._recorded.clear()
        return recorded

    def unload_models(self) -> None:
        """Have every model load afresh, with the options as they are by then."""
        for key in self._models:
            self._ranks.send(messages.DropModel(key))
        self._forget_models()
        self._prepare_preloaded()

    def poll(self, timeout: float) -> list[Result]:
        try:
            for event in self._ranks.events(timeout):
                self._handle(event)
                if isinstance(event, messages.Results) and event.results:
                    return event.results
        except RanksFailed as failure:
            raise self._restart(failure.fault) from None
        return []

    def close(self) -> None:
        self._compiler.stop()
        self._ranks.kill()
        self._forget_models()

    @property
    def _takes_commands(self) -> bool:
        return bool(self._ranks.device) and self._rendezvous.standing(None).leads

    def _key(self, model: Checkpoint) -> str:
        return f"{self._generation}:{model.fingerprint}"

    def _introduce(self, model: Checkpoint) -> Model:
        """Describe a model for the ranks, and expect them to load it."""
        key = self._key(model)
        sent = self._models.setdefault(key, _SentModel(model))
        sent.checkpoint = model  # the same files may since have moved
        if sent.state == "absent":
            sent.state = "preparing"
        precision = self._precision(model)
        options = replace(self.options, device=self._ranks.device, dtype=precision.dtype)
        return replace(
            _describe(model, key, options), halvings=self._halvings, fp8_checkpoint=precision.fp8_checkpoint
        )

    def _introduce_adapter(self, adapter: Checkpoint, base: Model) -> Model:
        """Describe an adapter for the ranks. Its key covers its files' stamps, so a half-changed one is not reused."""
        stamps = hashlib.sha256(" ".join(adapter.stamps.values()).encode()).hexdigest()
        key = self._adapter_keys[adapter] = f"{self._key(adapter)}:{stamps[:16]}"
        return _describe(adapter, key, base.options)

    def _checkpoint_with(self, key: str) -> Checkpoint | None:
        if key in self._models:
            return self._models[key].checkpoint
        return next((adapter for adapter, own in self._adapter_keys.items() if own == key), None)

    def _prepare_preloaded(self) -> None:
        if self._takes_commands:
            for model in self._preloaded:
                self.prepare(model)

    def _handle(self, event: messages.Event) -> None:
        match event:
            case messages.Results():
                self._tokens += event.tokens
                if event.load:
                    pairs = zip_longest(self._stage_seconds, event.load.stage_seconds, fillvalue=0.0)
                    self._stage_seconds = tuple(map(sum, pairs))
                    self._kv_cache_use = event.load.kv_cache_use
            case messages.Recorded():
                self._recorded.append(event)
            case messages.Choosing():
                self._choosing = event
                if not event.done:
                    log.info("timing kernels on this device, once for these shapes, in under a minute")
            case messages.Opened():
                self._choosing = None
                if event.capability:
                    self._capabilities.add(event.capability)
                if event.why_plain:
                    self.plain_because.add(event.why_plain)
                    log.warning("the tuned kernels cannot run, so slower plain ones do: %s", event.why_plain)
                elif event.device == "cpu" and self.options.kernels != "plain":
                    self._compiler.start(self.options)
            case messages.Ready() if self._ranks.device:
                self._false_starts = 0
                self._prepare_preloaded()
            case events.ModelHeld(key) if key in self._models and self._models[key].state == "absent":
                self._models[key].state = "preparing"
            case events.ModelDropped(key) if key in self._models:
                self._models[key].state = "absent"
                if self._current and self._key(self._current) == key:
                    self._current = None
                    self._layers = None
            case events.ModelLoading(key) if key in self._models:
                self._current = self._models[key].checkpoint
                self._layers = None
            case events.ModelRunning(key) if key in self._models:
                self._note_running(self._models[key], event)
            case events.ModelUnbalanced(key) if key in self._models:
                name = self._models[key].checkpoint.name
                log.info("the stages of %s are out of balance; placing its layers again", name)
            case events.ModelUnloadable(key) if model := self._checkpoint_with(key):
                raise Unloadable(event.cause, model, "worker" if event.worker_lacks else "work")
            case events.AdapterLoaded(key) if adapter := self._checkpoint_with(key):
                if not adapter.unchanged():
                    raise Unloadable(_FILES_CHANGED, adapter)
                log.info("loaded %s, an adapter of %s", adapter.name, adapter.runs_on.name)

    def _note_running(self, sent: _SentModel, event: events.ModelRunning) -> None:
        model = sent.checkpoint
        if sent.state != "loaded":
            if not model.unchanged():
                self._ranks.send(messages.DropModel(event.key))
                raise Unloadable(_FILES_CHANGED, model)
            spans = ", ".join(f"{first}:{end}" for first, end in event.layers)
            log.info("loaded %s on %s; layers %s", model.name, event.path, spans)
            for kernel, fault in event.kernel_faults.items():
                log.warning("the %s kernel is replaced by a slower one, since %s", kernel, fault)
            self.plain_because.update(event.kernel_faults.values())
            sent.state = "loaded"
        for preloaded in self._preloaded:
            if preloaded.fingerprint == model.fingerprint:
                self._preloaded[preloaded] = True
        self._current = model
        self._layers = event.layers
        self.path = event.path

    def _restart(self, fault: Fault) -> Exception:
        """Replace the ranks. Returns what `poll` should raise."""
        shrunk = fault.out_of_memory and self._halvings < MAX_HALVINGS
        lacks = fault.out_of_memory or not fault.ours or names_missing_tool(fault.cause)
        crash = Crash(fault.cause, loaded=bool(self._layers), shrunk=shrunk, worker_lacks=lacks)
        if shrunk:
            self._halvings += 1
        started = self._ranks.device or (self._rendezvous.depends_on_others and self._ranks.opened)
        if not started:
            self._false_starts += 1
        if self.status.preparing and fault.ours:  # a preloaded model that has never loaded may be the cause
            self._preloaded = {model: True for model, ever_loaded in self._preloaded.items() if ever_loaded}
        self._ranks.kill()
        self._forget_models()
        self._rendezvous.end(fault)
        if self._false_starts >= MAX_FALSE_STARTS:
            return BatchlineError(f"the ranks do not start: {fault.cause}")
        log.warning("%s; starting the ranks again%s", fault.cause, " with half the batch" if shrunk else "")
        self._start()
        return crash
