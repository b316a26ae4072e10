"""A rank's life: join the ring, then lead it or follow it."""

import transformers

from ...engine.model_manager import ModelManager
from ...engine.options import Model
from ...engine.pipeline.ring import PeerLost
from ...engine.pipeline.stage_runner import StageRunner
from ...engine.requests import Request
from .channel import Line
from .joining import join

PREPARING_SECONDS = 0.05  # between looks at a model that is loading in the background


def main() -> None:
    line = Line()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        stage_runner = join(line)
        pulse = stage_runner.ring.watchdog
        line.watchdog = lambda: {"stuck_for": pulse.stuck_for(), "loading": pulse.loading}
        stage_runner.ring.recorder.sink = lambda events, table: line.tell(
            "recorded", events=events, table=table
        )
        line.tell("ready")
        if stage_runner.ring.rank:
            stage_runner.follow()
        _lead(line, stage_runner)
    except (Exception, PeerLost) as error:
        line.fail(error)


def _lead(line: Line, stage_runner: StageRunner) -> None:
    library = ModelManager(stage_runner, lambda event: line.tell(type(event).__name__, **vars(event)))
    while True:
        with stage_runner.ring.watchdog.resting():
            command = line.hear(0 if library.busy else PREPARING_SECONDS if library.preparing else None)
        match command.get("do"):
            case "add":
                library.add(
                    Model.from_json(command["model"]), [Request(**row) for row in command["requests"]]
                )
            case "abort":
                library.abort(command["ids"])
            case "prepare":
                library.prepare(Model.from_json(command["model"]))
            case "drop":
                library.drop(command["key"])
            case "rebalance":
                library.rebalance()
            case "rest":
                library.rest()
            case "profile":
                stage_runner.ring.recorder.switch(command["mode"])
            case None if library.busy:
                if (results := library.step()) or library.generated > 200:
                    line.tell("results", results=results, tokens=library.generated)
                    library.generated = 0
            case None:
                library.finish_preparing()
