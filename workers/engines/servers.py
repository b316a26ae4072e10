"""Run several servers from one command, each on its own share of the GPUs."""

import logging
import os
import re
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from ...models.checkpoints.files import Checkpoint
from ..engine_client import Unloadable
from ..remote.engine import RemoteEngine
from ..remote.options import RemoteOptions
from ..remote.routes import Route
from .replicas import Replicas

LIST_SECONDS = 30  # for nvidia-smi, which first wakes each card

log = logging.getLogger("batchline")


class ServerReplicas(Replicas[RemoteEngine]):
    """Own the servers, which start and stop side by side. The limits a minute are the worker's, so each gets a part."""

    def __init__(self, options: RemoteOptions, count: int) -> None:
        self.options = options
        each = replace(
            options,
            requests_per_minute=options.requests_per_minute and options.requests_per_minute / count,
            tokens_per_minute=options.tokens_per_minute and options.tokens_per_minute / count,
        )
        shares = share_cards(visible_cards(), count)
        super().__init__([RemoteEngine(replace(each, cards=cards)) for cards in shares])

    def meet(self, model: Checkpoint, insists: bool) -> Route | None:
        """Ask every server about a model, since that may start them, and return the first answer. Raises Unloadable."""
        pool = ThreadPoolExecutor(len(self.engines))
        meetings = [pool.submit(engine.meet, model, insists) for engine in self.engines]
        pool.shutdown(wait=False)
        for meeting in as_completed(meetings):
            with suppress(Unloadable):
                return meeting.result()
        return meetings[0].result()

    def rest(self) -> None:
        self._side_by_side(RemoteEngine.rest)

    def close(self) -> None:
        self._side_by_side(RemoteEngine.close)

    def _side_by_side(self, method: Callable[[RemoteEngine], None]) -> None:
        threads = [threading.Thread(target=method, args=[engine], daemon=True) for engine in self.engines]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def visible_cards() -> list[str]:
    """List the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (stated := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA too stops at the first that names no card, such as -1.
        return list(takewhile(re.compile(r"\d+$|GPU-|MIG-").match, map(str.strip, stated.split(","))))
    try:
        listed = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=LIST_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    # A card that MIG divides can be used only through its parts.
    return re.findall(r"UUID: (MIG-[^)]+)", listed) or re.findall(r"^GPU (\d+):", listed, re.MULTILINE)


def share_cards(cards: list[str], count: int) -> list[str | None]:
    """Give each of so many servers its CUDA_VISIBLE_DEVICES. All get as many cards, since they run one command."""
    if not cards:
        log.warning("no NVIDIA GPU is visible, so the %d servers get no devices of their own", count)
        return [None] * count
    if count > len(cards):
        advice = "Have the command leave memory for the others, or lower --replicas"
        log.warning("%d servers take the GPUs %s in turn. %s", count, ",".join(cards), advice)
        return [cards[replica % len(cards)] for replica in range(count)]
    each = len(cards) // count
    if unused := cards[each * count :]:
        log.warning(
            "%d servers cannot share %d GPUs evenly, and leave out %s", count, len(cards), ",".join(unused)
        )
    return [",".join(cards[replica * each : (replica + 1) * each]) for replica in range(count)]
