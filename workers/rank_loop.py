"""What a rank does once torch is imported: join the ring, then lead it or follow it."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from ..engine.engine import Engine
from ..engine.links import direct_backend
from ..engine.options import EngineOptions
from ..engine.requests import Request
from ..engine.ring import Ring
from ..engine.station import Station
from ..models.devices import open_device
from ..models.errors import ModelError
from .rank import Line


def run_rank(line: Line, place: dict[str, Any]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rank, size, options = place["rank"], place["size"], EngineOptions(**place["options"])
    device = open_device(options.device, options.threads, rank, size)
    backend = None
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        # An idle rank waits in recv for as long as it likes. Noticing a hang is the worker's job.
        store, forever = dist.FileStore(place["meeting"], size), timedelta(days=3650)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=forever)
        backend = direct_backend(device, store)
    station = Station(Ring(device, backend))
    line.stuck_for = station.ring.pulse.stuck_for
    station.ring.recorder.sink = lambda events, table: line.tell("recorded", events=events, table=table)
    line.tell("ready", device=device.kind)
    if rank:
        station.follow()
    else:
        _lead(line, station)


def _lead(line: Line, station: Station) -> None:
    engine: Engine | None = None
    reported = 0
    while True:
        with station.ring.pulse.resting():
            command = line.hear(wait=not (engine and engine.busy))
        match command:
            case {"do": "load"}:
                if engine:
                    engine.close()
                engine, reported = _load(line, station, command), 0
            case {"do": "profile"}:
                station.ring.recorder.switch(command["mode"])
            case {"do": "add"} if engine:
                engine.add([Request(**request) for request in command["requests"]])
            case {"do": "abort"} if engine:
                engine.abort(command["ids"])
            case None if engine:
                if (results := engine.step()) or engine.generated - reported > 200:
                    line.tell("results", results=results, tokens=engine.generated - reported)
                    reported = engine.generated


def _load(line: Line, station: Station, command: dict[str, Any]) -> Engine | None:
    try:
        engine = Engine(
            station, command["name"], Path(command["folder"]), EngineOptions(**command["options"])
        )
    except ModelError as error:
        line.tell("unloadable", load=command["load"], cause=str(error))
        return None
    line.tell("loaded", load=command["load"], layers=engine.layers, path=engine.path)
    return engine
