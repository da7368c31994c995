"""Servers on the host that a command must not reach."""

import contextlib
import select
import socket
from collections.abc import Iterator


@contextlib.contextmanager
def listening(family: int, kind: int, address: object) -> Iterator[socket.socket]:
    with socket.socket(family, kind) as listener:
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        yield listener


def was_reached(listener: socket.socket) -> bool:
    """Whether a connection or some data is waiting."""
    return bool(select.select([listener], [], [], 0.05)[0])
