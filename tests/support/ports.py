"""Ports on the loopback interface, for servers that bind them a moment later."""

import contextlib
import random
import socket

# Below those that Linux hands out, which another process could get meanwhile.
_PORTS = range(20_000, 29_000)


def free_port():
    for port in random.SystemRandom().sample(_PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")
