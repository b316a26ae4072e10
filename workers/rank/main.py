"""Run a rank, which joins the ring and then leads it or follows it."""

import gc
import os
import time
import traceback
from functools import partial
from importlib import import_module
from typing import NoReturn

import transformers

from ...engine.loading.model_manager import ModelManager
from ...engine.pipeline.ring import PeerLost
from ...engine.pipeline.stage_runner import StageRunner
from ...models.errors import ModelError, out_of_memory
from . import messages
from .channel import Channel
from .joining import join

PREPARING_SECONDS = 0.05  # between looks at a model that is loading in the background
REPORT_SECONDS = 0.25  # the worker hears this often even if no row has finished, to show its speed and load


def import_ahead() -> None:
    """Import what every model needs, and transformers would import only when the first one loads."""
    import_module("transformers.modeling_utils")
    import_module("transformers.tokenization_utils_tokenizers")


def make_collections_rare() -> None:
    """Collect garbage seldom. A step makes thousands of objects and no cycles, and Python would search them often."""
    gc.set_threshold(100_000, 20, 100)


def main() -> None:
    channel = Channel()
    make_collections_rare()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        stage_runner = join(channel, on_failure=partial(_fail, channel))
        channel.watchdog = stage_runner.ring.watchdog
        stage_runner.ring.recorder.sink = lambda events, table: channel.send(messages.Recorded(events, table))
        stage_runner.progress = lambda done, total: channel.send(messages.Choosing(done, total))
        channel.send(messages.Ready())
        if stage_runner.ring.rank == 0:
            _lead(channel, stage_runner)
        else:
            stage_runner.follow()
    except (Exception, PeerLost) as error:
        _fail(channel, error)


def _lead(channel: Channel, stage_runner: StageRunner) -> None:
    """Obey the worker's commands, and run a step whenever none is waiting."""
    models = ModelManager(stage_runner, channel.send)
    reported_at = 0.0
    while True:
        with stage_runner.ring.watchdog.resting():
            command = channel.receive(_time_to_wait(models))
        match command:
            case messages.AddRows(model, requests, adapter):
                models.add(model, requests, adapter)
            case messages.AbortRows(ids):
                models.abort(ids)
            case messages.PrepareModel(model):
                models.prepare(model)
            case messages.DropModel(key):
                models.drop(key)
            case messages.Rebalance():
                models.rebalance()
            case messages.Rest():
                models.rest()
            case messages.SetProfile(mode):
                stage_runner.ring.recorder.switch(mode)
            case None if models.busy:
                results = models.step()
                if results or time.monotonic() - reported_at > REPORT_SECONDS:
                    channel.send(messages.Results(results, models.generated, models.take_load()))
                    reported_at = time.monotonic()
                    models.generated = 0
            case None:
                models.finish_preparing()


def _time_to_wait(models: ModelManager) -> float | None:
    if models.busy:
        return 0
    return PREPARING_SECONDS if models.preparing else None


def _fail(channel: Channel, error: BaseException) -> NoReturn:
    """Tell the worker why, and end the process. Any thread may call it."""
    if isinstance(error, PeerLost):
        time.sleep(1)  # the rank that failed has the real cause, so let it be heard first
        channel.send(messages.LostPeer())
    elif isinstance(error, ModelError):
        channel.send(messages.Fatal(str(error)))
    else:
        traceback.print_exception(error)
        channel.send(messages.Crashed(f"{type(error).__name__}: {error}"[:2000], out_of_memory(error)))
    os._exit(1)  # the ring's threads may be inside gloo, which would abort an orderly exit
