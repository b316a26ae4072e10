"""Meet through the database, as workers on several hosts do that were given one --group."""

import logging
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import psutil

from ...engine.options import EngineOptions
from ...jobs.backend import Backend
from ...jobs.leases import LeaseHolder
from ...jobs.queue import formations
from ...jobs.queue.formations import GroupView, Place
from ...jobs.queue.worker_state import Departure, Layers, Member, Role, Terms
from ...storage.errors import Refused, Unavailable
from ..engine_client import Standing
from ..rank.messages import Join, Open, Opened, Store
from .across_hosts import AcrossHosts, ThisHost
from .lineup import line_up
from .rendezvous import LOOPBACK, Fault

LOOK_SECONDS = 0.3  # while the group is changing
CALM_LOOK_SECONDS = 2.5  # once it has looked the same for CALM_SECONDS
CALM_SECONDS = 10
SETTLE_SECONDS = 2.5  # for the members of a broken formation to come back, before spares take their places
PROBE_SECONDS = 1.0
SHOWN_OBSTACLES = 6
SHARED_PACKAGES = ("batchline", "torch", "transformers")
SHARED_OPTIONS = ("pipeline", "tensor", "dtype", "quantize", "kv_cache_dtype", "compression")

log = logging.getLogger("batchline")


def address_of(interface: str) -> str:
    known = psutil.net_if_addrs()
    for address in known.get(interface, ()):
        if address.family == socket.AF_INET:
            return address.address
    problem = f"--net-interface {interface} has no IPv4 address here"
    raise Refused(f"{problem}. The interfaces are {', '.join(known)}.")


class Membership(AcrossHosts):
    """Own this host's place in its group.

    It reads the group from the database, and the worker's heartbeat publishes its `Member` there. Each start of the
    host's ranks gets a new ticket, and a formation stands for as long as every member still shows the ticket that it
    joined with.
    """

    depends_on_others = True

    def __init__(
        self, options: EngineOptions, host: ThisHost, backend: Backend, group: str, queues: list[str]
    ) -> None:
        super().__init__(options, host)
        self._database = backend.database
        self._holder = LeaseHolder(backend, host.name)
        self._interface = host.options.interface or LOOPBACK
        self._address = address_of(self._interface)
        self._group = group
        self._member = Member(
            id=host.name,
            ranks=self.ranks,
            since=self._database.clock(),
            terms=_terms(options, queues),
            pin=host.options.layers,
        )
        self._standing = Standing(role="waiting", leads=False, group=group)
        self._lineup: list[Place] = []  # of the formation that it is in
        self._looked_at = time.monotonic()
        self._stood_at = time.monotonic()  # when a formation was last seen standing
        self._last_members: dict[str, Member] = {}
        self._changed_at = time.monotonic()

    def standing(self, layers: Layers | None) -> Standing:
        return replace(
            self._standing,
            member=replace(self._member, lacks=self._lacks),
            speeds=self._speeds,
            layers_of=_layers_of(self._lineup, layers, self._options.tensor) if layers else {},
        )

    def count_devices(self, opened: list[Opened]) -> float:
        return len(self._lineup) if opened[0].device == "cpu" else super().count_devices(opened)

    def opening(self, index: int) -> Open:
        # Every member serves a store, which the others probe. The ranks meet at the leader's.
        return replace(super().opening(index), listen=(self._address, 0) if index == 0 else None)

    def join(self, opened: list[Opened]) -> list[Join] | None:
        if not self._member.ticket:
            self._remember_speeds(opened)
            self._member = replace(
                self._member,
                ticket=secrets.token_hex(8),
                address=(self._address, opened[0].port or 0),
                terms=self._member.terms | {"device": opened[0].device},
            )
        view = self._look()
        if view is None:
            return None
        if not view.stands:
            self._gather(view)
        elif any(place.ticket == self._member.ticket for place in view.lineup):
            return self._take_place(view)
        elif reason := _difference(self._member, view.members[view.lineup[0].id]) or self._lacks:
            self._become("refused", f"refused by the group {self._group}: {reason}")
        else:
            self._become("spare", f"a spare of the group {self._group}")
        return None

    def fault(self) -> Fault | None:
        view = self._look() if self._member.epoch else None
        if view is None:
            return None
        for place in self._lineup:
            if not view.is_present(place):
                return _why_gone(place, view)
        if view.epoch != self._member.epoch:
            return Fault("the group has formed again without this member", ours=False)
        if self._lacks and any(map(self._could_replace_us, _free_members(view))):
            return Fault(f"{self._lacks}, so it makes way for a spare")
        return None

    def end(self, fault: Fault) -> None:
        departure = Departure(self._member.ticket, fault.cause, fault.out_of_memory) if fault.ours else None
        self._member = replace(self._member, ticket=None, epoch=None, departure=departure)
        self._lineup = []
        self._stood_at = self._changed_at = time.monotonic()
        self._standing = replace(self._standing, leader_busy=False)
        self._become("waiting", None)

    def _look(self) -> GroupView | None:
        """Read the group. None if that was done just now, or the database is out, which formed ranks outlast."""
        calm = time.monotonic() - self._changed_at > CALM_SECONDS
        if time.monotonic() - self._looked_at < (CALM_LOOK_SECONDS if calm else LOOK_SECONDS):
            return None
        self._looked_at = time.monotonic()
        try:
            view = formations.look(self._database, self._group)
        except Unavailable:
            return None
        if view.stands:
            self._stood_at = self._looked_at
        if view.members != self._last_members:
            self._last_members = view.members
            self._changed_at = self._looked_at
        leader_busy = bool(self._lineup) and self._lineup[0].id in view.busy
        self._standing = replace(self._standing, leader_busy=leader_busy)
        return view

    def _become(self, role: Role, waiting: str | None) -> None:
        if waiting and waiting != self._standing.waiting:
            log.info("%s", waiting)
        # A leader that is waiting keeps its shards for a while, since it will most likely lead again.
        led_lately = self._standing.leads and time.monotonic() - self._stood_at < self._host.silence
        leads = role == "leader" or (role == "waiting" and led_lately)
        self._standing = replace(self._standing, role=role, waiting=waiting, leads=leads)

    def _take_place(self, view: GroupView) -> list[Join]:
        position = [place.ticket for place in view.lineup].index(self._member.ticket)
        first = sum(place.ranks for place in view.lineup[:position])
        self._member = replace(self._member, epoch=view.epoch)
        self._lineup = view.lineup
        self._become("member" if first else "leader", None)
        log.info("joining formation %d of %s as rank %d of %d", view.epoch, self._group, first, self._size)
        leader = view.lineup[0]
        store = Store(address=leader.address, prefix=str(leader.ticket))
        return self._joinings(first, store, self._interface, self._host.silence)

    def _gather(self, view: GroupView) -> None:
        """Make a formation if the free members allow it, and otherwise say what is missing."""
        free = _free_members(view)
        alike = [member for member in free if member.terms == self._member.terms]
        with ThreadPoolExecutor(16) as pool:
            reached = list(pool.map(_is_reachable, alike))
        usable = [member for member, answered in zip(alike, reached, strict=True) if answered]
        if lineup := line_up(usable, self._size, self._options.tensor):
            settled = len(free) == len(view.members) or time.monotonic() - self._stood_at > SETTLE_SECONDS
            if settled and any(member.id == self._member.id for member in lineup):
                with suppress(Unavailable):
                    formations.form(self._database, self._holder, self._group, view, lineup)
                self._looked_at = 0  # to see the outcome at once
            self._become("waiting", f"forming the group {self._group}")
        elif free and (reason := _difference(self._member, free[0])):
            self._become("refused", f"refused by the group {self._group}: {reason}")
        else:
            needs = self._needs(free, alike, usable)
            self._become("waiting", f"waiting: the group {self._group} needs {needs}")

    def _needs(self, free: list[Member], alike: list[Member], usable: list[Member]) -> str:
        missing = self._size - sum(member.ranks for member in usable)
        if missing > 0:
            needs = f"{missing} more of its {self._size} ranks"
        else:
            needs = "members whose --ranks and --layers fit together"
        silent = [(one.id, one.address[0]) for one in alike if one not in usable and one.address]
        obstacles = [f"; cannot reach {id} at {address}" for id, address in silent]
        unlike = [member for member in free if member not in alike]
        obstacles += [f"; {one.id} is refused: {_difference(one, self._member)}" for one in unlike]
        if self._address.startswith("127.") and len(usable) < len(alike):
            obstacles.append(" (across hosts, each needs --net-interface)")
        return needs + "".join(obstacles[:SHOWN_OBSTACLES])

    def _could_replace_us(self, spare: Member) -> bool:
        fits = spare.terms == self._member.terms and spare.ranks == self.ranks
        return fits and not spare.lacks and _is_reachable(spare)


def _terms(options: EngineOptions, queues: list[str]) -> Terms:
    terms: Terms = {name: version(name).partition("+")[0] for name in SHARED_PACKAGES}
    terms |= {f"--{name.replace('_', '-')}": getattr(options, name) for name in SHARED_OPTIONS}
    terms["--queue"] = sorted(queues)
    return terms


def _difference(member: Member, other: Member) -> str | None:
    for name, value in member.terms.items():
        if value != other.terms.get(name):
            return f"its {name} is {value}, and the group's is {other.terms.get(name)}"
    return None


def _free_members(view: GroupView) -> list[Member]:
    """List the free members, the preferred first. One that has not noticed its formation end shows a used ticket."""
    used = {place.ticket for place in view.lineup}
    free = [one for one in view.members.values() if one.ticket and one.ticket not in used and not one.epoch]
    return sorted(free, key=lambda member: (bool(member.lacks), member.since))


def _is_reachable(member: Member) -> bool:
    if member.address:
        with suppress(OSError), socket.create_connection(member.address, PROBE_SECONDS):
            return True
    return False


def _why_gone(place: Place, view: GroupView) -> Fault:
    member = view.members.get(place.id)
    if member and member.departure and member.departure.ticket == place.ticket:
        return Fault(f"on {place.id}, {member.departure.cause}", member.departure.out_of_memory, ours=False)
    return Fault(f"{place.id} has left the group", ours=False)


def _layers_of(lineup: list[Place], layers: Layers, tensor: int) -> dict[str, Layers]:
    """Map each member to its stages' layers."""
    held = {}
    first = 0
    for place in lineup:
        last = first + place.ranks - 1
        held[place.id] = layers[first // tensor : last // tensor + 1]
        first = last + 1
    return held
