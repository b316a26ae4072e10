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

from .pulse import Pulse
from .recorder import Recorder

Message = tuple[dict[str, Any], Tensor | None]  # JSON, and perhaps activations [tokens, width]


class PeerLost(Exception):
    """Another rank is gone. This one is not the cause."""


class Ring:
    """Threads do the sending and receiving, so that both overlap with compute. Nothing is pickled."""

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.pulse, self.recorder = Pulse(), Recorder(self.rank)
        self._inbox: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        if self.size > 1:
            for loop in (self._send_one, self._receive_one):
                threading.Thread(target=self._repeat, args=[loop], daemon=True).start()

    def send(self, message: dict[str, Any], hidden: Tensor | None = None) -> None:
        """Never blocks. Rank 0 bounds what can pile up, by how many steps it keeps in flight."""
        (self._outbox if self.size > 1 else self._inbox).put((message, hidden))

    def receive(self) -> Message:
        with self.pulse.resting():
            item = self._inbox.get()
        if isinstance(item, Exception):
            raise PeerLost(str(item)) from item
        return item

    def _repeat(self, action: Callable[[], None]) -> None:
        try:
            while True:
                action()
        except Exception as error:
            self._inbox.put(error)

    def _send_one(self) -> None:
        message, hidden = self._outbox.get()
        began = time.time()
        text = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        header = torch.tensor([len(text), *((0, 0) if hidden is None else hidden.shape)])
        for tensor in (header, text) if hidden is None else (header, text, hidden.contiguous()):
            dist.send(tensor, (self.rank + 1) % self.size)
        self.recorder.span("send", message.get("mark"), began)

    def _receive_one(self) -> None:
        def fill(tensor: Tensor) -> Tensor:
            dist.recv(tensor, (self.rank - 1) % self.size)
            return tensor

        length, tokens, width = fill(torch.empty(3, dtype=torch.int64)).tolist()
        began = time.time()
        message = json.loads(fill(torch.empty(length, dtype=torch.uint8)).numpy().tobytes())
        hidden = fill(torch.empty(tokens, width)) if tokens else None
        self.recorder.span("receive", message.get("mark"), began)
        self._inbox.put((message, hidden))
