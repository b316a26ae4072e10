"""The ranks as a ring: each one hears from the rank before it and speaks to the rank after it."""

import json
import queue
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...models.devices import Device
from ...models.transfers import download, upload
from . import wire
from .links import FOREVER, Links
from .recorder import Recorder
from .watchdog import Watchdog

Message = dict[str, Any]
Later = Callable[[], Message]  # a message that waits for the device
PIECE_BYTES = 4 << 20  # each has to arrive within the time-out, however slow the link


class PeerLost(BaseException):
    """Another rank is gone. This one is not the cause, so no handler of errors may take it for its own."""


@contextmanager
def among_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(str(error)) from error


class Ring:
    """Threads do the sending and receiving, so that both overlap with compute. Nothing is pickled."""

    def __init__(
        self,
        device: Device,
        backend: str | None = None,
        silence: float | None = None,
        failed: Callable[[BaseException], None] | None = None,
    ) -> None:
        """Without a backend that links the devices, activations go through the host with their message.
        Across a network, a neighbour that says nothing for `silence` seconds is lost."""
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.device, self.silence = device, silence
        self._failed = failed  # how its threads end the rank, which may be waiting for something else
        self._links = Links(device, backend) if backend else None
        self.watchdog, self.recorder = Watchdog(), Recorder(self.rank)
        self._inbox: queue.SimpleQueue[tuple[Message | Later, Tensor | None]] = queue.SimpleQueue()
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

    def send_hidden(self, message: Message, hidden: Tensor, compression: str) -> None:
        """The same, with activations [tokens, width], which must not change afterwards."""
        data = wire.encode(hidden, compression)
        form = [len(data), list(hidden.shape), str(hidden.dtype).removeprefix("torch."), compression]
        self._outbox.put((message | {"hidden": form}, list if self._links else download(data)))
        if self._links:
            self._links.send(data)

    def receive(self) -> tuple[Message, Tensor | None]:
        with self.watchdog.resting():
            message, data = self._inbox.get()
        if callable(message):
            return message(), None
        if "hidden" not in message:
            return message, None
        size, shape, dtype, compression = message.pop("hidden")
        data = self._links.receive(size) if self._links else upload(data, self.device.place)  # pyright: ignore
        return message, wire.decode(data, shape, getattr(torch, dtype), compression)

    def _repeat(self, action: Callable[[], None]) -> None:
        try:
            self.device.enter_thread()
            while True:
                action()
        except (Exception, PeerLost) as error:
            assert self._failed
            self._failed(error)

    def _send_one(self) -> None:
        try:
            message, arrival = self._outbox.get(timeout=self.silence and self.silence / 5)
        except queue.Empty:  # a sign of life
            self._talk(dist.isend, [torch.zeros(2, dtype=torch.int64)], 1)
            return
        message, data = message() if callable(message) else message, arrival()
        began = time.time()
        text = torch.frombuffer(bytearray(zlib.compress(json.dumps(message).encode(), 1)), dtype=torch.uint8)
        body = torch.cat([*data, text])  # together, since each exchange takes a round trip
        self._talk(dist.isend, [torch.tensor([len(body), len(text)]), *body.split(PIECE_BYTES)], 1)
        self.recorder.span("send", message.get("mark"), began, bytes=len(body))

    def _receive_one(self) -> None:
        self._talk(dist.irecv, [header := torch.empty(2, dtype=torch.int64)], -1)
        began, (size, text) = time.time(), header.tolist()
        if size:
            self._talk(dist.irecv, (body := torch.empty(size, dtype=torch.uint8)).split(PIECE_BYTES), -1)
            message = json.loads(zlib.decompress(body[size - text :].numpy().tobytes()))
            self.recorder.span("receive", message.get("mark"), began)
            self._inbox.put((message, body[: size - text]))

    def _talk(self, start: Callable[[Tensor, int], Any], pieces: Sequence[Tensor], direction: int) -> None:
        with among_peers():
            for work in [start(piece, (self.rank + direction) % self.size) for piece in pieces]:
                work.wait(timedelta(seconds=self.silence) if self.silence else FOREVER)
