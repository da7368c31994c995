"""Marks the layers that this process uses, so that no other removes them.

A hold is a shared lock on one byte of the layers' parent folder; the layer's name is the offset. So
one descriptor serves all the layers and sessions of a process, and the kernel drops the holds of
one that dies. Nobody takes an exclusive lock, so taking a hold never waits.
"""

import collections
import fcntl
import os
import struct
import threading

from stockade.broker.storage import folders

NAME = "[0-9a-f]{12}"
_FLOCK = struct.Struct("hhqqi4x")


class _Parent:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.counts: collections.Counter[str] = collections.Counter()


_lock = threading.Lock()
_parents: dict[tuple[int, int], _Parent] = {}


class Holds:
    """The holds of one user of the store. They last until `release`."""

    def __init__(self, parent: str) -> None:
        self._parent = parent
        self._taken: list[tuple[tuple[int, int], str]] = []
        self._pid = os.getpid()

    def take(self, name: str) -> None:
        """Hold the folder of this name, which need not exist yet."""
        with _lock, folders.closing(os.open(self._parent, os.O_DIRECTORY)) as folder:
            status = os.fstat(folder)
            if (key := (status.st_dev, status.st_ino)) not in _parents:
                _parents[key] = _Parent(os.dup(folder))
            _call(_parents[key].descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, name)
            _parents[key].counts[name] += 1
            self._taken.append((key, name))

    def release(self) -> None:
        """Drop every hold. It does nothing a second time, or in a forked child."""
        with _lock:
            while self._taken and self._pid == os.getpid():
                key, name = self._taken.pop()
                parent = _parents[key]
                parent.counts[name] -= 1
                if not parent.counts[name]:
                    del parent.counts[name]
                    _call(parent.descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, name)
                if not parent.counts:
                    os.close(_parents.pop(key).descriptor)


def new_name() -> str:
    return os.urandom(6).hex()


def is_held(parent: str, name: str) -> bool:
    """Return whether any process, this one included, holds the folder."""
    with folders.closing(os.open(parent, os.O_DIRECTORY)) as folder:
        return _call(folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, name) != fcntl.F_UNLCK


def _call(descriptor: int, command: int, kind: int, name: str) -> int:
    request = _FLOCK.pack(kind, os.SEEK_SET, int(name, 16), 1, 0)
    return int(_FLOCK.unpack(fcntl.fcntl(descriptor, command, request))[0])


def _forget() -> None:
    """Leave the holds to the parent: a forked child shares its locks, and must not undo them."""
    global _lock
    _lock = threading.Lock()
    while _parents:
        os.close(_parents.popitem()[1].descriptor)


os.register_at_fork(after_in_child=_forget)
