"""A host's place in a group that the database coordinates."""

import logging
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import psutil

from ...engine.options import EngineOptions
from ...jobs.backend import Backend
from ...jobs.queue import formations
from ...storage.errors import Refused, Unavailable
from .lineup import Member, line_up
from .rendezvous import LOOPBACK, AcrossHosts, Fault, Local

LOOK_SECONDS = 0.3
SETTLE_SECONDS = 2.5  # for the members of a broken formation to come back, before spares take their places
PROBE_SECONDS = 1.0
SHARED = ("pipeline", "tensor", "dtype", "quantize", "compression")

log = logging.getLogger("batchline")


def address_of(interface: str) -> str:
    known = psutil.net_if_addrs()
    for address in known.get(interface, ()):
        if address.family == socket.AF_INET:
            return address.address
    raise Refused(
        f"--net-interface {interface} has no IPv4 address here. The interfaces are {', '.join(known)}."
    )


def _reachable(member: Member) -> bool:
    with suppress(OSError), socket.create_connection(tuple(member["address"]), PROBE_SECONDS):
        return True
    return False


def _difference(own: dict[str, Any], group: dict[str, Any]) -> str | None:
    differing = (name for name in own if own[name] != group.get(name))
    return next(
        (f"its {name} is {own[name]}, and the group's is {group.get(name)}" for name in differing), None
    )


class Membership(AcrossHosts):
    patient = True

    def __init__(
        self, options: EngineOptions, local: Local, backend: Backend, group: str, queues: list[str]
    ) -> None:
        super().__init__(options, local)
        self._database, self._group, self._id = backend.database, group, local.name
        self._interface = local.options.interface or LOOPBACK
        self._host = address_of(self._interface)
        self._terms: dict[str, Any] = {
            name: version(name).partition("+")[0] for name in ("batchline", "torch", "transformers")
        }
        self._terms |= {f"--{name}": getattr(options, name) for name in SHARED} | {"--queue": sorted(queues)}
        self._own: dict[str, Any] = {
            "ranks": self.ranks,
            "pin": local.options.layers,
            "since": self._database.clock(),
        }
        self._own |= {"ticket": None, "epoch": None}
        self._lineup: list[dict[str, Any]] = []
        self._looked = self._stood = time.monotonic()
        self.role, self.leads = "waiting", False

    def opening(self, index: int) -> dict[str, Any]:
        # Every member has a store, which the others probe. The leader's is the one that the ranks meet at.
        return super().opening(index) | {"listen": None if index else [self._host, 0]}

    def state(self, layers: list[list[int]] | None) -> dict[str, Any]:
        held, first, tensor = {}, 0, self._options.tensor
        for member in self._lineup if layers else ():
            held[member["id"]] = (layers or [])[first // tensor : (first + member["ranks"] - 1) // tensor + 1]
            first += member["ranks"]
        member = self._own | {"terms": self._terms, "lacks": self.lacks}
        return {
            "role": self.role,
            "group": self._group,
            "member": member,
            "layers_of": held,
            "speeds": self._speeds,
        }

    def _look(self) -> formations.View | None:
        if time.monotonic() - self._looked < LOOK_SECONDS:
            return None
        self._looked = time.monotonic()
        try:
            view = formations.look(self._database, self._group)
        except Unavailable:  # ranks that have formed go on without it
            return None
        self._stood = self._looked if view.stands else self._stood
        self.busy = any(view.members.get(one["id"], {}).get("busy") for one in self._lineup[:1])
        return view

    def _become(self, role: str, waiting: str | None) -> None:
        if waiting and waiting != self.waiting:
            log.info("%s", waiting)
        # A leader that is waiting keeps its shards for a while, since it will most likely lead again.
        between = role == "waiting" and self.leads and time.monotonic() - self._stood < self._local.silence
        self.role, self.waiting, self.leads = role, waiting, role == "leader" or between

    def places(self, opened: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        if not self._own["ticket"]:
            self._remember(opened)
            self._terms = self._terms | {"device": opened[0]["device"]}
            self._own = self._own | {
                "ticket": secrets.token_hex(8),
                "address": [self._host, opened[0]["port"]],
            }
        if not (view := self._look()):
            return None
        if not view.stands:
            self._gather(view)
        elif self._own["ticket"] in (tickets := [one["ticket"] for one in view.lineup]):
            first = sum(one["ranks"] for one in view.lineup[: tickets.index(self._own["ticket"])])
            self._own, self._lineup = self._own | {"epoch": view.epoch}, view.lineup
            self._become("member" if first else "leader", None)
            log.info(
                "joining formation %d of %s as rank %d of %d", view.epoch, self._group, first, self._size
            )
            meeting = {"address": view.lineup[0]["address"], "prefix": tickets[0]}
            return self._places(first, self._size, meeting, self._interface, self._local.silence)
        elif reason := _difference(self._terms, view.members[view.lineup[0]["id"]]["terms"]) or self.lacks:
            self._become("refused", f"refused by the group {self._group}: {reason}")
        else:
            self._become("spare", f"a spare of the group {self._group}")
        return None

    def _free(self, view: formations.View) -> list[Member]:
        """A ticket serves for one formation, so a member that has not noticed the end of one cannot join the next."""
        used = {one["ticket"] for one in view.lineup}
        free = [
            one for one in view.members.values() if one["ticket"] not in {None, *used} and not one["epoch"]
        ]
        return sorted(free, key=lambda one: (bool(one["lacks"]), one["since"]))

    def _gather(self, view: formations.View) -> None:
        free = self._free(view)
        alike = [one for one in free if one["terms"] == self._terms]
        with ThreadPoolExecutor(16) as pool:
            near = [one for one, reached in zip(alike, pool.map(_reachable, alike), strict=True) if reached]
        if lineup := line_up(near, self._size, self._options.tensor):
            settled = len(free) == len(view.members) or time.monotonic() - self._stood > SETTLE_SECONDS
            if settled and self._id in [one["id"] for one in lineup]:
                brief = [{name: one[name] for name in ("id", "ticket", "ranks", "address")} for one in lineup]
                with suppress(Unavailable):
                    formations.propose(self._database, self._group, view, brief)
                self._looked = 0
            self._become("waiting", f"forming the group {self._group}")
            return
        if free and (reason := _difference(self._terms, free[0]["terms"])):
            self._become("refused", f"refused by the group {self._group}: {reason}")
            return
        short = self._size - sum(one["ranks"] for one in near)
        needs = (
            f"{short} more of its {self._size} ranks"
            if short > 0
            else "members whose --ranks and --layers fit together"
        )
        notes = [f"; cannot reach {one['id']} at {one['address'][0]}" for one in alike if one not in near]
        notes += [
            f"; {one['id']} is refused: {_difference(one['terms'], self._terms)}"
            for one in free
            if one not in alike
        ]
        if self._host.startswith("127.") and len(near) < len(alike):
            notes.append(" (across hosts, each needs --net-interface)")
        self._become("waiting", f"waiting: the group {self._group} needs {needs}{''.join(notes[:6])}")

    def fault(self) -> Fault | None:
        if not self._own["epoch"] or not (view := self._look()):
            return None
        for member in self._lineup:
            found = view.members.get(member["id"])
            if not found or found["ticket"] != member["ticket"]:
                ticket, cause, out_of_memory = (found or {}).get("left") or (None, None, False)
                if ticket == member["ticket"]:
                    return Fault(f"on {member['id']}, {cause}", out_of_memory, ours=False)
                return Fault(f"{member['id']} has left the group", ours=False)
        if view.epoch != self._own["epoch"]:
            return Fault("the group has formed again without this member", ours=False)
        spares = [one for one in self._free(view) if one["terms"] == self._terms and not one["lacks"]]
        if self.lacks and any(one["ranks"] == self.ranks and _reachable(one) for one in spares):
            return Fault(f"{self.lacks}, so it makes way for a spare")
        return None

    def end(self, fault: Fault) -> None:
        left = [self._own["ticket"], fault.cause, fault.out_of_memory] if fault.ours else None
        self._own, self._lineup = self._own | {"ticket": None, "epoch": None, "left": left}, []
        self._stood, self.busy = time.monotonic(), False
        self._become("waiting", None)
