"""Keeps a forked child of the host program away from its parent's sessions.

A fork copies every descriptor, and close-on-exec does not help a child that never calls `exec`.
While it lived, a job would get no EOF and the janitor would not notice the broker's death. So in
the child each descriptor that is noted here becomes /dev/null. Its number stays taken, since the
objects that the child inherits may still close it. A backend's own forks are exempt, since it
hands these descriptors to its processes.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_lock = threading.RLock()
_noted: dict[int, tuple[int, int]] = {}
"""The device and inode that each number had. A number that has been reused no longer matches."""
_is_backend_call = ContextVar("is_backend_call", default=False)


@contextlib.contextmanager
def by_backend() -> Iterator[None]:
    """Let a fork that is made in the block keep every descriptor. `preexec_fn` makes one too."""
    token = _is_backend_call.set(True)
    try:
        yield
    finally:
        _is_backend_call.reset(token)


def withhold(descriptor: int) -> int:
    """Note a pipe, a socket or one of Stockade's own files, and return it. Close it as usual."""
    status = os.fstat(descriptor)
    with _lock:
        _noted[descriptor] = status.st_dev, status.st_ino
    return descriptor


def pipe() -> tuple[int, int]:
    with _lock:  # so that no other thread forks in between
        reader, writer = os.pipe()
        return withhold(reader), withhold(writer)


def socketpair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    with _lock:
        ends = socket.socketpair(socket.AF_UNIX, kind)
        for end in ends:
            withhold(end.fileno())
        return ends


def refuse_if_inherited(owner: int) -> None:
    """Raise RuntimeError unless this is the process `owner`, which opened the session."""
    if os.getpid() != owner:
        raise RuntimeError(
            f"This session belongs to process {owner}, of which this one is a fork. "
            "Open a session of its own in the child."
        )


def _let_go() -> None:
    global _lock
    _lock = threading.RLock()
    if _is_backend_call.get():
        return
    with contextlib.suppress(OSError), open(os.devnull, "r+b", 0) as nothing:
        for descriptor, identity in _noted.items():
            with contextlib.suppress(OSError):
                status = os.fstat(descriptor)
                if (status.st_dev, status.st_ino) == identity:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _noted.clear()


os.register_at_fork(
    before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_let_go
)
