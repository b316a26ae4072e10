"""A link with a delay and a rate between two network namespaces, made of TUN devices so that it needs no netem."""

import fcntl
import os
import select
import struct
import threading
import time
from collections import deque

from tests.support.hosts import Namespace

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
MTU = 9000  # fewer packets leave more of the processor to the ranks


def _open_device() -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", b"eth0", TUN_WITHOUT_HEADER))
    return device


class SlowLink:
    """The delay is each way's."""

    def __init__(self, delay: float, bits_per_second: float) -> None:
        self._delay, self._rate, self._open = delay, bits_per_second / 8, True
        self.hosts, self.carried = [Namespace(f"host{number}") for number in (1, 2)], 0
        self._devices = [host.within(_open_device) for host in self.hosts]
        for number, host in enumerate(self.hosts, 1):
            host.ip(f"address add 10.78.0.{number}/24 dev eth0")
            host.ip(f"link set eth0 mtu {MTU} txqueuelen 10000 up")
        self._threads = [
            threading.Thread(target=self._carry, args=ends) for ends in (self._devices, self._devices[::-1])
        ]
        for thread in self._threads:
            thread.start()

    def _carry(self, source: int, sink: int) -> None:
        packets, free_at = deque[tuple[float, bytes]](), 0.0
        while self._open:
            if select.select([source], [], [], max(packets[0][0] - time.monotonic(), 0) if packets else 0.2)[
                0
            ]:
                packet = os.read(source, MTU)
                self.carried += len(packet)
                free_at = max(free_at, time.monotonic()) + len(packet) / self._rate
                packets.append((free_at + self._delay, packet))
            while packets and packets[0][0] <= time.monotonic():
                os.write(sink, packets.popleft()[1])

    def close(self) -> None:
        self._open = False
        for thread, host in zip(self._threads, self.hosts, strict=True):
            thread.join()
            host.close()
        for device in self._devices:
            os.close(device)
