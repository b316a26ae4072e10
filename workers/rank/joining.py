"""How a rank takes its device and finds the others, whoever launched them."""

import itertools
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...engine.options import EngineOptions, Model
from ...engine.pipeline.links import FOREVER, direct_backend
from ...engine.pipeline.ring import Ring, among_peers
from ...engine.pipeline.stage_cache import Host
from ...engine.pipeline.stage_runner import StageRunner
from ...models.devices import Device, open_device
from ...models.errors import MemberLacks, ModelError
from ...models.splitting.placement import Seat
from ...models.splitting.sizing import measure_speed
from ...models.splitting.tensor import Share
from .channel import Line

CACHE_SHARE = 0.3  # of a host's memory
HOSTS_OWN = ("kv_cache", "trust_remote_code", "graphs")
_served: list[Any] = []


def join(line: Line) -> StageRunner:
    opening = line.hear()
    options, (own, ranks) = EngineOptions(**opening["options"]), opening["local"]
    device = open_device(options.device, options.threads, own, ranks)
    dtype = options.precision(device.kind, "bfloat16").partition("+")[0]
    speed = opening["speed"] or measure_speed(device, dtype, options.quantize)
    line.tell(
        "opened", device=device.kind, speed=speed, port=opening["listen"] and _serve(*opening["listen"])
    )

    place = line.hear()
    backend, share = _form(place, device, options.tensor) if place["size"] > 1 else (None, Share())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cache = CACHE_SHARE * memory if options.model_cache is None else options.model_cache
    host = Host(Seat(speed, **opening["seat"]), cache / ranks)
    if place["elsewhere"]:
        host = replace(
            host, settings={name: getattr(options, name) for name in HOSTS_OWN}, locate=_asking(line)
        )
    return StageRunner(Ring(device, backend, place["silence"], line.fail), host, share)


def _serve(address: str, port: int) -> int:
    """Left to bind its own socket, the store would listen on every interface."""
    try:
        listener = socket.create_server((address, port))
    except OSError as error:
        raise ModelError(f"cannot listen on {address}:{port}: {error.strerror}") from error
    port = listener.getsockname()[1]
    _served.append(dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach()))
    return port


def _form(place: dict[str, Any], device: Device, tensor: int) -> tuple[str | None, Share]:
    if interface := place["interface"]:
        os.environ |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    rank, size, meeting = place["rank"], place["size"], place["meeting"]
    timeout = timedelta(seconds=place["form_seconds"])
    if "file" in meeting:
        store = dist.FileStore(meeting["file"], size)
    else:
        store = dist.PrefixStore(meeting["prefix"], dist.TCPStore(*meeting["address"], timeout=timeout))
    store.set_timeout(timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    backend = direct_backend(device, store)
    if tensor == 1:
        return backend, Share()
    # Noticing a hang is the worker's job, so these wait for as long as it takes.
    stages = [dist.new_group(list(range(at, at + tensor)), FOREVER, backend) for at in range(0, size, tensor)]

    def reduce(values: Tensor) -> None:
        with among_peers():
            dist.all_reduce(values, group=stages[rank // tensor])

    return backend, Share(rank % tensor, tensor, reduce)


def _asking(line: Line) -> Callable[[Model], str]:
    """On another host than the first rank, it is this rank's own worker that knows where a model's files are."""
    answers: dict[int, Future[dict[str, Any]]] = {}
    numbers = itertools.count()

    def listen() -> None:
        while answer := line.hear():
            answers.pop(answer["number"]).set_result(answer)

    def locate(model: Model) -> str:
        number = next(numbers)
        answer = answers[number] = Future()
        line.tell(
            "locate", number=number, name=model.name, commit=model.commit, fingerprint=model.fingerprint
        )
        if "error" in answer.result():
            raise MemberLacks(answer.result()["error"])
        return answer.result()["folder"]

    threading.Thread(target=listen, daemon=True).start()
    return locate
