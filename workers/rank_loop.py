"""A rank's life: join the ring, then lead it or follow it."""

import transformers

from ..engine.library import Library
from ..engine.options import Model
from ..engine.requests import Request
from ..engine.ring import PeerLost
from ..engine.station import Station
from .joining import join
from .line import Line

PREPARING_SECONDS = 0.05  # between looks at a model that is loading in the background


def main() -> None:
    line = Line()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        station = join(line)
        pulse = station.ring.pulse
        line.pulse = lambda: {"stuck_for": pulse.stuck_for(), "loading": pulse.loading}
        station.ring.recorder.sink = lambda events, table: line.tell("recorded", events=events, table=table)
        line.tell("ready")
        if station.ring.rank:
            station.follow()
        _lead(line, station)
    except (Exception, PeerLost) as error:
        line.fail(error)


def _lead(line: Line, station: Station) -> None:
    library = Library(station, line.tell)
    while True:
        with station.ring.pulse.resting():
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
                station.ring.recorder.switch(command["mode"])
            case None if library.busy:
                if (results := library.step()) or library.generated > 200:
                    line.tell("results", results=results, tokens=library.generated)
                    library.generated = 0
            case None:
                library.finish_preparing()
