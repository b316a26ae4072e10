"""Network namespaces as hosts, each with its own name and an eth0 on one switch. Making them takes root."""

import ctypes
import itertools
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from .relay import join

SWITCH = "10.77.0.1"  # where the hosts find the site's servers
CLONE_NEWNET = 0x40000000


class Namespace:
    """It lasts as long as its keeper, which ends with us. The machine's own network is not touched."""

    def __init__(self, name):
        self.name = name
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", f"hostname {name}; ip link set lo up; echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline(), "cannot make a network namespace"
        self.pid = self._keeper.pid
        self.prefix = ["nsenter", "--target", str(self.pid), "--net", "--uts"]

    def ip(self, command):
        subprocess.run([*self.prefix, "ip", *command.split()], check=True)

    def within(self, action):
        """For opening a socket or a device there."""

        def enter():
            with open(f"/proc/{self.pid}/ns/net") as file:
                assert not ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET)
            return action()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter).result()

    def close(self):
        self._keeper.communicate()


def _forward(listener, port):
    with suppress(OSError), listener:
        while True:
            join(listener.accept()[0], socket.create_connection(("127.0.0.1", port)))


class Hosts:
    """With servers, a host that is cut off loses them too. An embedded site's files stay within reach."""

    def __init__(self, site):
        if os.geteuid() and not os.environ.get("CI"):
            pytest.skip("making network namespaces takes root")
        self._site, self._numbers, self._listeners = site, itertools.count(2), []
        self._spaces = [switch := Namespace("switch")]
        switch.ip("link add name switch up type bridge")
        switch.ip(f"address add {SWITCH}/24 dev switch")
        servers = site.servers
        for port in (servers.postgres_port, servers.redis_port, servers.s3_port) if servers else ():
            self._listeners.append(switch.within(lambda port=port: socket.create_server((SWITCH, port))))
            threading.Thread(target=_forward, args=[self._listeners[-1], port], daemon=True).start()
        self.environment = {
            name: value.replace("127.0.0.1", SWITCH)
            for name, value in site.environment.items()
            if name.startswith(("BATCHLINE_", "AWS_"))
        } | {"HF_HUB_OFFLINE": "1"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        for space in self._spaces:
            space.close()

    def add(self):
        number = next(self._numbers)
        self._spaces.append(host := Namespace(f"host{number}"))
        self._spaces[0].ip(f"link add {host.name} up master switch type veth peer name eth0 netns {host.pid}")
        host.ip(f"address add 10.77.0.{number}/24 dev eth0")
        host.ip("link set eth0 up")
        return host

    def worker(self, *arguments, host=None, env=None, **options):
        """A member of the group `big`, on a new host unless one is given."""
        host = host or self.add()
        flags = ("--group", "big", "--net-interface", "eth0", *arguments)
        process = self._site.worker(*flags, prefix=host.prefix, env=self.environment | (env or {}), **options)
        process.host = host
        return process

    def cut(self, host):
        """At the switch, so that the host's packets vanish with no error."""
        self._spaces[0].ip(f"link set {host.name} nomaster")

    def mend(self, host):
        self._spaces[0].ip(f"link set {host.name} master switch")

    def entry(self, process):
        """What `workers` says of it."""
        own = f"{process.host.name}-{process.pid}-"
        return next((one for one in self._site.client.workers() if one["id"].startswith(own)), {})

    def with_role(self, role, processes):
        return [one for one in processes if self.entry(one).get("role") == role]
