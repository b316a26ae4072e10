"""A rank that needs no torch, for tests of the queue's and the worker's policy.

It is a real process that speaks the real messages, and it meets the same faults as a real rank. Only the model is made
up: a row's text is a hash of the model, the prompt and, if it is sampled, its seed.
"""

import math
import os
import socket
import sys
import threading
import time
from dataclasses import dataclass, field

from made_up import made_up_scores, made_up_text, made_up_vector
from patching import FAULTS, note
from rank_faults import disturb_step

from batchline.engine.events import ModelDropped, ModelHeld, ModelLoading, ModelRunning, ModelUnloadable
from batchline.engine.options import DevicePolicy
from batchline.engine.pipeline.watchdog import Watchdog
from batchline.engine.requests.tasks import Embed, ScoreLabels
from batchline.workers.rank import messages
from batchline.workers.rank.channel import Channel

KEYS = {
    "fake",  # use this rank in place of the real one
    "lacks",  # what this worker lacks, so that no model loads
    "crashes",  # the message of an error that loading a model raises
    "only_model",  # part of the name of the one model that "crashes" is for
    "hangs_after",  # by a model's name: the rows that it answers before its next step hangs
}
LAYERS_IN_A_STAGE = 2


@dataclass
class Row:
    request: object
    unread: list  # the prompt's tokens, one for each byte
    generated: int = 0


@dataclass
class HeldModel:
    model: object
    rows: dict = field(default_factory=dict)
    built: bool = False
    loaded: bool = False
    answered: int = 0


def prompt_tokens(request):
    prompt = request.input.messages or request.input.prompts[0]
    return (
        prompt
        if request.input.prompts and isinstance(prompt, list)
        else list(str(prompt).encode(errors="replace"))
    )


def answer(model, row):
    request = row.request
    if isinstance(request.task, Embed):
        return {
            "id": request.id,
            "embeddings": [made_up_vector(request.input.prompts[0])],
            "prompt_tokens": 1,
        }
    choices = []
    for sample in range(request.sampling.n):
        seed = request.seed if request.sampling.temperature else None
        text = made_up_text(
            model.fingerprint, request.input.messages or request.input.prompts[0], seed, sample
        )
        choices.append({"text": text, "finish_reason": "length", "token_ids": [1] * row.generated})
    if isinstance(request.task, ScoreLabels):
        scores = made_up_scores(
            model.fingerprint, request.input.messages or request.input.prompts[0], request.task.labels
        )
        choices[0] |= {"text": max(scores, key=scores.get), "finish_reason": "stop", "label_logprobs": scores}
    return {
        "id": request.id,
        "choices": choices,
        "prompt_tokens": len(prompt_tokens(request)),
        "cached_tokens": 0,
        "completion_tokens": row.generated * request.sampling.n,
        "batch_time": 0.0,
        "batch_size": 1,
    }


class FakeEngine:
    """Like the model manager, it runs the model with the most urgent row. With --model-cache 1 it keeps only that."""

    def __init__(self, channel, options):
        self.channel = channel
        self.options = options
        self.models = {}
        self.current = None

    def obey(self, command):
        match command:
            case messages.AddRows(model, requests):
                rows = self.models.setdefault(model.key, HeldModel(model)).rows
                rows.update((request.id, Row(request, prompt_tokens(request))) for request in requests)
                note(*(text for request in requests for text in request.input.prompts))
            case messages.AbortRows(ids):
                for held in self.models.values():
                    held.rows = {id: row for id, row in held.rows.items() if id not in ids}
            case messages.PrepareModel(model) if self.options.model_cache == 1 and self.current:
                self.channel.send(ModelDropped(model.key))
            case messages.PrepareModel(model):
                self.build(self.models.setdefault(model.key, HeldModel(model)))
            case messages.DropModel(key):
                self.models.pop(key, None)
                self.channel.send(ModelDropped(key))

    @property
    def busy(self):
        return any(held.rows or (held.built and not held.loaded) for held in self.models.values())

    def work(self):
        wanted = [held for held in self.models.values() if held.rows]
        if not wanted:
            self.switch(next(held for held in self.models.values() if held.built and not held.loaded))
            return
        held = max(wanted, key=self.urgency)
        if "lacks" in FAULTS:
            self.obey(messages.DropModel(held.model.key))
            self.channel.send(
                ModelUnloadable(held.model.key, f"it lacks {FAULTS['lacks']}", worker_lacks=True)
            )
            return
        if "crashes" in FAULTS and FAULTS.get("only_model", "") in held.model.name:
            self.channel.send(ModelLoading(held.model.key))
            raise RuntimeError(FAULTS["crashes"])
        self.switch(held)
        if held.answered >= FAULTS.get("hangs_after", {}).get(held.model.name, math.inf):
            time.sleep(1000)
        self.step(self.current)

    def urgency(self, held):
        return max(row.request.scheduling.priority for row in held.rows.values()), held is self.current

    def build(self, held):
        if not held.built:
            held.built = True
            note(f"built {held.model.folder}")
            self.channel.send(ModelHeld(held.model.key))

    def switch(self, held):
        if held is self.current:
            return
        if self.current and self.options.model_cache == 1:
            self.current.built = self.current.loaded = False
            self.channel.send(ModelDropped(self.current.model.key))
        if not held.loaded:
            self.channel.send(ModelLoading(held.model.key))
            self.build(held)
            held.loaded = True
        self.current = held
        ends = range(LAYERS_IN_A_STAGE, LAYERS_IN_A_STAGE * self.options.pipeline + 1, LAYERS_IN_A_STAGE)
        layers = [[end - LAYERS_IN_A_STAGE, end] for end in ends]
        self.channel.send(ModelRunning(held.model.key, layers, "a fake rank"))

    def step(self, held):
        """Each row in turn gets the rest of its prompt, or one more token, until the step is full."""
        tokens, results, generated = [], [], 0
        for row in sorted(held.rows.values(), key=lambda row: -row.request.scheduling.priority):
            room = held.model.step_tokens(DevicePolicy()) - len(tokens)
            if not room:
                break
            tokens += row.unread[:room] or [1]
            row.unread = row.unread[room:]
            wanted = 16 if row.request.max_tokens is None else row.request.max_tokens
            if not row.unread and row.generated < wanted:
                row.generated += 1
                generated += 1
            if not row.unread and row.generated == wanted:
                results.append(answer(held.model, held.rows.pop(row.request.id)))
        held.answered += len(results)
        disturb_step(tokens, last=True)
        self.channel.send(messages.Results(results, generated))


def answer_probes(address):
    listener = socket.create_server(address)

    def accept():
        while True:
            listener.accept()[0].close()

    threading.Thread(target=accept, daemon=True).start()
    return listener.getsockname()[1]


def import_ahead():
    assert "torch" not in sys.modules
    assert not FAULTS.keys() & {"room", "stalls", "slow_layer"}, "these faults need a real rank"


def main():
    channel = Channel()
    opening = channel.expect(messages.Open)
    channel.send(
        messages.Opened("fake", opening.speed or 1.0, opening.listen and answer_probes(opening.listen))
    )
    channel.expect(messages.Join)
    channel.watchdog = Watchdog()
    channel.send(messages.Ready())
    engine = FakeEngine(channel, opening.options)
    try:
        while True:
            with channel.watchdog.resting():
                command = channel.receive(0 if engine.busy else None)
            if command:
                engine.obey(command)
            else:
                engine.work()
    except Exception as error:
        channel.send(messages.Crashed(f"{type(error).__name__}: {error}", out_of_memory=False))
        os._exit(1)
