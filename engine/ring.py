"""The ranks as a ring: each one hears from the rank before it and speaks to the rank after it."""

import json
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..models.devices import Device
from ..models.transfers import download, upload
from . import wire
from .links import Links
from .pulse import Pulse
from .recorder import Recorder

Message = dict[str, Any]
Later = Callable[[], Message]  # a message that waits for the device


class PeerLost(Exception):
    """Another rank is gone. This one is not the cause."""


class Ring:
    """Threads do the sending and receiving, so that both overlap with compute. Nothing is pickled."""

    def __init__(self, device: Device, backend: str | None = None, compression: str = "none") -> None:
        """Without a backend that links the devices, activations go through the host with their message."""
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.device, self._compression = device, compression
        self._links = Links(device, backend) if backend else None
        self.pulse, self.recorder = Pulse(), Recorder(self.rank)
        self._inbox: queue.SimpleQueue[tuple[Message | Later, Tensor | None] | Exception] = (
            queue.SimpleQueue()
        )
        self._outbox: queue.SimpleQueue[tuple[Message | Later, Callable[[], list[Tensor]]]] = (
            queue.SimpleQueue()
        )
        if self.size > 1:
            for loop in (self._send_one, self._receive_one):
                threading.Thread(target=self._repeat, args=[loop], daemon=True).start()

    def send(self, message: Message | Later) -> None:
        """Never blocks. Rank 0 bounds what can pile up, by how many steps it keeps in flight."""
        if self.size > 1:
            self._outbox.put((message, list))
        else:
            self._inbox.put((message, None))

    def send_hidden(self, message: Message, hidden: Tensor) -> None:
        """The same, with activations [tokens, width], which must not change afterwards."""
        data = wire.encode(hidden, self._compression)
        form = [len(data), list(hidden.shape), str(hidden.dtype).removeprefix("torch."), self._compression]
        self._outbox.put((message | {"hidden": form}, list if self._links else download(data)))
        if self._links:
            self._links.send(data)

    def receive(self) -> tuple[Message, Tensor | None]:
        with self.pulse.resting():
            item = self._inbox.get()
        if isinstance(item, Exception):
            raise item
        message, data = item
        if callable(message):
            return message(), None
        if "hidden" not in message:
            return message, None
        size, shape, dtype, compression = message.pop("hidden")
        data = self._links.receive(size) if self._links else upload(data, self.device.place)  # pyright: ignore
        return message, wire.decode(data, shape, getattr(torch, dtype), compression)

    def _repeat(self, action: Callable[[], None]) -> None:
        try:
            if self.device.place.type == "cuda":
                torch.cuda.set_device(self.device.place)
            while True:
                action()
        except Exception as error:
            self._inbox.put(error)

    def _send_one(self) -> None:
        message, arrival = self._outbox.get()
        message, data = message() if callable(message) else message, arrival()
        began = time.time()
        text = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        body = torch.cat([*data, text])  # in one piece, since each send takes a round trip
        for tensor in (torch.tensor([len(body), len(text)]), body):
            _talk(dist.send, tensor, (self.rank + 1) % self.size)
        self.recorder.span("send", message.get("mark"), began, bytes=len(body))

    def _receive_one(self) -> None:
        _talk(dist.recv, header := torch.empty(2, dtype=torch.int64), (self.rank - 1) % self.size)
        began, (size, text) = time.time(), header.tolist()
        _talk(dist.recv, body := torch.empty(size, dtype=torch.uint8), (self.rank - 1) % self.size)
        message = json.loads(body[size - text :].numpy().tobytes())
        self.recorder.span("receive", message.get("mark"), began)
        self._inbox.put((message, body[: size - text]))


def _talk(action: Callable[[Tensor, int], Any], tensor: Tensor, rank: int) -> None:
    try:
        action(tensor, rank)
    except RuntimeError as error:
        raise PeerLost(str(error)) from error
