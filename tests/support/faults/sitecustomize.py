"""Faults for real processes, so that the product needs no hooks for them. Python runs this at start-up."""

import json
import os
import signal
import sys
import time
from pathlib import Path

FAULTS = json.loads(os.environ.get("FAULTS", "{}"))


def before(owner, name):
    def install(action):
        original = getattr(owner, name)

        def both(*arguments, **options):
            action(*arguments, **options)
            return original(*arguments, **options)

        setattr(owner, name, both)

    return install


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def spoil_rank():
    from batchline.engine.engine import Engine
    from batchline.engine.shelf import Shelf
    from batchline.engine.station import Station

    if "slow_layer" in FAULTS:
        from batchline.models.stage import Stage

        before(Stage, "forward")(lambda stage, *_: time.sleep(FAULTS["slow_layer"] * len(stage.layers)))

    if stalls := FAULTS.get("stalls"):  # seconds, for each of the last stage's first steps
        from batchline.engine.sampler import Sampler

        before(Sampler, "sample")(lambda *_: stalls and time.sleep(stalls.pop(0)))

    def note(lines):
        with open(FAULTS.get("log", os.devnull), "a") as log:
            log.write("".join(f"{line}\n" for line in lines))

    before(Engine, "add")(lambda _, requests: note(text for row in requests for text in row.prompts))
    before(Shelf, "_build")(lambda _, folder, *__: note([f"built {folder}"]))

    @before(Station, "handle")
    def _(station, message, _hidden=None):
        if message["do"] != "step" or message["tokens"] == [0]:  # the warm-up
            return
        last = station.ring.rank == station.ring.size - 1
        if last and Path(FAULTS.get("slow_while", "/")).exists():
            time.sleep(FAULTS.get("slow", 0))
        if last and FAULTS.get("poison") in message["tokens"]:
            die()
        if last and "raise" in FAULTS and not Path(FAULTS["raise"]).exists():
            raise RuntimeError("the flux capacitor broke")
        if len(message["tokens"]) > FAULTS.get("room", 1 << 30):
            import torch

            torch.empty(1 << 60, dtype=torch.uint8)
        if last and "hang" in FAULTS and Path(FAULTS["hang"]).exists():
            Path(FAULTS["hang"]).unlink()
            time.sleep(1000)


def spoil_command():
    from batchline.jobs import queue, submission
    from batchline.workers import intake, service

    intake.PATIENCE_SECONDS = FAULTS.get("patience", intake.PATIENCE_SECONDS)
    service.SWEEP_SECONDS = FAULTS.get("sweep_seconds", service.SWEEP_SECONDS)

    @before(queue.Queue, "commit")
    def _(*_):
        flag = Path(FAULTS.get("before_commit", "/nowhere"))
        if flag.exists():
            number = signal.Signals[flag.read_text()]
            flag.unlink()
            os.kill(os.getpid(), number)

    @before(submission, "_file")
    def _(*_):
        if FAULTS.get("before_filing"):
            die()


if "batchline.workers.standby" in sys.orig_argv:
    spoil_rank()
elif FAULTS:
    spoil_command()
