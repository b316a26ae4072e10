"""An engine in the test's own process, and rows whose results are compared to the bit."""

import itertools
import json
import random
from dataclasses import replace

import torch

from batchline.engine.loading.model_manager import ModelManager
from batchline.engine.options import EngineOptions, Model
from batchline.engine.pipeline.ring import Ring
from batchline.engine.pipeline.stage_runner import StageRunner
from batchline.engine.requests.tasks import ScoreLabels
from batchline.models.hardware.devices import Device

from .requests import request_of

PRECISIONS = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "int8": {"quantize": "int8"}}
_IDS = itertools.count(1)


def model_at(folder, **options):
    options = EngineOptions(**{"device": "cpu", "dtype": "float32", "kv_cache": 64 << 20} | options)
    return Model(f"{folder} {options}", str(folder), str(folder), options)


class LocalEngine:
    """A model manager on a ring of one rank, and the events that it has reported."""

    def __init__(self):
        self.events = []
        self.stage_runner = StageRunner(Ring(Device("cpu", torch.device("cpu"))))
        self.manager = ModelManager(self.stage_runner, self.events.append)

    def run(self, model, requests, adapters=(), between_steps=lambda: None):
        """The results, in order. `adapters` has one for each request, or None."""
        requests = [replace(request, id=next(_IDS)) for request in requests]
        for request, adapter in itertools.zip_longest(requests, adapters):
            self.manager.add(model, [request], adapter)
        results = {}
        while self.manager.busy:
            results.update((result["id"], result) for result in self.manager.step())
            between_steps()
        assert len(results) == len(requests), self.events
        assert not any(getattr(event, "kernel_faults", None) for event in self.events)
        return [results[request.id] for request in requests]


def answers(results):
    """Their tokens and logprobs as a worker gets them, without what says how they were computed."""
    return [json.loads(json.dumps(result["choices"])) for result in results]


def rows_of_every_kind(seed=0, prefix=40, longest=30, max_tokens=10, vocabulary=360):
    """Two in three start with the same `prefix` tokens."""
    rng = random.Random(seed)
    shared = rng.choices(range(2, vocabulary), k=prefix)
    kinds = [
        {"logprobs": 0},
        {"logprobs": None},
        {"logprobs": 5, "temperature": 1.0, "n": 2},
        {"logprobs": 20, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
        {"logprobs": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.37, "logit_bias": {"301": 1.7}},
        {"logprobs": 2, "echo": True},
        {"logprobs": 2, "echo": True, "max_tokens": 0},
        {"logprobs": 0, "prompt_logprobs": 1, "temperature": 1.0, "best_of": 2},
        {"grammar": ("regex", "[a-z ]{6}"), "ignore_eos": False},
        {"grammar": ("choice", ["yes", "no"]), "temperature": 1.0, "logprobs": 1, "ignore_eos": False},
        {"grammar": ("regex", "[0-9]"), "temperature": 1.0, "ignore_eos": False},
        {"task": ScoreLabels(["positive", "negative", "neither of them"])},
        {
            "task": ScoreLabels(
                [one + other for one in ("a", "b ", "no", "zq") for other in "xyz"], prunes=True
            )
        },
    ]
    rows = []
    for index, kind in enumerate(kinds):
        prompt = shared * bool(index % 3) + rng.choices(range(2, vocabulary), k=rng.randint(1, longest))
        usual = {"max_tokens": rng.randint(max_tokens // 2, max_tokens), "ignore_eos": True, "seed": index}
        rows.append(request_of(prompts=[prompt], **kind if "task" in kind else usual | kind))
    return rows
