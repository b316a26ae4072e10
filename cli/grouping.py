"""From the flags and the environment to a group of ranks."""

import os
from dataclasses import replace
from typing import Any

import click

from ..engine.options import EngineOptions
from ..jobs.settings import Settings
from ..workers.fetching import Fetcher
from ..workers.group.membership import address_of
from ..workers.group.rendezvous import Launched, Local
from ..workers.options import HostOptions

_ACROSS_HOSTS = {
    "ranks": None,
    "net_interface": None,
    "layers": None,
    "max_layers": None,
    "throughput": "auto",
}


def refuse_host_options(given: dict[str, Any], needs: str) -> None:
    for name, default in _ACROSS_HOSTS.items():
        if given.get(name) != default:
            raise click.UsageError(
                f"--{name.replace('_', '-')} is for a group that spans hosts, and needs {needs}."
            )


def this_host(name: str, given: dict[str, Any], settings: Settings, fetcher: Fetcher) -> Local:
    if interface := given["net_interface"]:
        address_of(interface)
    host = HostOptions(
        given.get("ranks") or 1, interface, given["throughput"], given["layers"], given["max_layers"]
    )
    return Local(name, host, settings.home, fetcher, settings.form_seconds, max(settings.lease_seconds, 3))


def under_torchrun(engine: EngineOptions, given: dict[str, Any]) -> EngineOptions | None:
    """The options with the pipeline that torchrun's ranks make, if it launched several."""
    if not all(name in os.environ for name in Launched.VARIABLES) or os.environ["WORLD_SIZE"] == "1":
        return None
    for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"):
        if not os.environ[name].isdecimal():
            raise click.UsageError(f"the variable {name} should be a number.")
    size = int(os.environ["WORLD_SIZE"])
    pipeline = given["pipeline"] or max(size // engine.tensor, 1)
    if pipeline * engine.tensor != size:
        raise click.UsageError(
            f"--pipeline {pipeline} with --tensor {engine.tensor} makes {pipeline * engine.tensor} ranks, "
            f"and WORLD_SIZE is {size}."
        )
    return replace(engine, pipeline=pipeline)
