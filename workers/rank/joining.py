"""Take a rank's device and find the other ranks, whoever launched them."""

import itertools
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
from torch import Tensor

from ...engine.options import Model
from ...engine.pipeline.links import FOREVER, direct_backend
from ...engine.pipeline.ring import Ring, among_peers
from ...engine.pipeline.stage_cache import Host
from ...engine.pipeline.stage_runner import StageRunner
from ...models.errors import ModelError, WorkerLacks
from ...models.hardware.devices import Device, open_device
from ...models.loading.sizing import measure_speed
from ...models.splitting.tensor import Share
from .channel import Channel
from .hiding import UNUSED, reveal
from .messages import Join, Locate, Located, Open, Opened

CACHE_SHARE = 0.3  # of a host's memory, for the models that stay loaded
_served_stores: list[dist.TCPStore] = []  # a store stops listening once nothing refers to it


def join(channel: Channel, on_failure: Callable[[BaseException], NoReturn]) -> StageRunner:
    opening = channel.expect(Open)
    options = opening.options
    if options.trust_remote_code:  # a model's own code may import anything
        reveal(UNUSED)
    plain = options.kernels == "plain"
    device = open_device(options.device, options.threads, opening.local_rank, opening.local_ranks, plain)
    precision = options.precision(device.kind, "bfloat16", device.capability)
    speed = opening.speed or measure_speed(device, precision)
    port = _serve_store(*opening.listen) if opening.listen else None
    channel.send(Opened(device.kind, speed, port, device.capability, device.why_plain, device.sharers))

    joining = channel.expect(Join)
    backend = _meet(joining, device) if joining.size > 1 else None
    share = _share_stage(joining, options.tensor, backend) if options.tensor > 1 else Share()
    cache = options.model_cache
    if cache is None:
        cache = CACHE_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    host = Host(replace(opening.seat, speed=speed), cache / opening.local_ranks)
    if not joining.on_leaders_host:
        host = replace(host, options=options, locate=_ModelLocator(channel).locate)
    return StageRunner(Ring(device, backend, joining.silence, on_failure), host, share)


def _serve_store(address: str, port: int) -> int:
    """Serve a store and return its port. Left to bind its own socket, it would listen on every interface."""
    try:
        listener = socket.create_server((address, port))
    except OSError as error:
        raise ModelError(f"cannot listen on {address}:{port}: {error.strerror}") from error
    port = listener.getsockname()[1]
    _served_stores.append(dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach()))
    return port


def _meet(joining: Join, device: Device) -> str | None:
    """Form the process group. Returns the backend over which GPUs can talk directly, if there is one."""
    if joining.interface:
        os.environ |= {"GLOO_SOCKET_IFNAME": joining.interface, "NCCL_SOCKET_IFNAME": joining.interface}
    timeout = timedelta(seconds=joining.form_seconds)
    if address := joining.store.address:
        store = dist.PrefixStore(joining.store.prefix, dist.TCPStore(*address, timeout=timeout))
    else:
        store = dist.FileStore(str(joining.store.file), joining.size)
    store.set_timeout(timeout)
    dist.init_process_group("gloo", store=store, rank=joining.rank, world_size=joining.size, timeout=timeout)
    return direct_backend(device, store)


def _share_stage(joining: Join, tensor: int, backend: str | None) -> Share:
    """Make this rank's part of a stage that `tensor` ranks split between them."""
    # Every rank must make every stage's group. Noticing a hang is the worker's job, so these have no timeout.
    stages = [
        dist.new_group(list(range(first, first + tensor)), FOREVER, backend)
        for first in range(0, joining.size, tensor)
    ]

    def reduce(values: Tensor) -> None:
        with among_peers():
            dist.all_reduce(values, group=stages[joining.rank // tensor])

    return Share(joining.rank % tensor, tensor, reduce)


class _ModelLocator:
    """Ask this host's worker where a model's files are, since the leader's path means nothing here.

    It reads the channel from now on. A rank that does not lead gets no other command.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[Located]] = {}
        threading.Thread(target=self._listen, daemon=True).start()

    def locate(self, model: Model) -> str:
        number = next(self._numbers)
        answer = self._unanswered[number] = Future()
        self._channel.send(Locate(number, model.name, model.commit, model.fingerprint))
        located = answer.result()
        if located.folder is None:
            raise WorkerLacks(located.error)
        return located.folder

    def _listen(self) -> None:
        while True:
            located = self._channel.expect(Located)
            self._unanswered.pop(located.number).set_result(located)
