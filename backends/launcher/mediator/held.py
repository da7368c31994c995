"""The mediator's copies of a command's sockets.

Docker forbids taking a descriptor from a process, so the mediator makes each socket and keeps a
copy for as long as it may have to act on it.
"""

import _socket
import errno
import os
import stat

from stockade.backends.launcher.mediator import tree
from stockade.backends.launcher.mediator.caller import Tracee, failure
from stockade.backends.launcher.seccomp_notify import as_int

_FEW = 64


class SocketCopy:
    def __init__(self, socket: _socket.socket) -> None:
        self.socket = socket
        self.inode = os.fstat(socket.fileno()).st_ino
        self.seen_at = b""
        """A path in /proc at which the command had it."""
        self.is_bound = False
        self.chose_port = False
        """Whether the command bound it to a port of its own choice."""
        self.peer = b""
        self.twins: dict[bytes, _socket.socket] = {}

    def close(self) -> None:
        for each in (self.socket, *self.twins.values()):
            each.close()


class SocketCopies:
    def __init__(self, launcher: int) -> None:
        self._launcher = launcher
        self.held: dict[int, SocketCopy] = {}
        """By inode."""
        self._most = _FEW

    def add(self, held: SocketCopy) -> None:
        if len(self.held) > self._most:
            self.collect()
            self._most = 2 * len(self.held) + _FEW
        self.held[held.inode] = held

    def find(self, caller: Tracee, descriptor: int) -> SocketCopy | None:
        place = b"/proc/%d/fd/%d" % (caller.thread, as_int(descriptor))
        try:
            state = os.stat(place)
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        if not stat.S_ISSOCK(state.st_mode):
            raise failure(errno.ENOTSOCK)
        if held := self.held.get(state.st_ino):
            held.seen_at = place
        return held

    def release(self, held: SocketCopy) -> None:
        if self.held.pop(held.inode, None):
            held.close()

    def take_back(self, held: SocketCopy, copy: int) -> None:
        """One that was released for a call that has failed. Any thread may do this."""
        held.socket = _socket.socket(fileno=os.dup(copy))
        self.held[held.inode] = held

    def collect(self, *, only_if_bound: bool = False) -> None:
        """Let go of those that the command has closed, whose ports are then free again."""
        lost = {i: held for i, held in self.held.copy().items() if _inode_at(held.seen_at) != i}
        if not any(held.is_bound or not only_if_bound for held in lost.values()):
            return
        for pid in tree.groups_beneath(self._launcher):
            try:
                places = [b"/proc/%d/fd/%s" % (pid, n) for n in os.listdir(b"/proc/%d/fd" % pid)]
            except OSError:
                continue
            for place in places:
                if held := lost.pop(_inode_at(place), None):
                    held.seen_at = place
        for held in lost.values():
            self.release(held)

    def clear(self) -> None:
        for held in list(self.held.values()):
            self.release(held)


def _inode_at(place: bytes) -> int:
    try:
        target = os.readlink(place)
    except OSError:
        return 0
    return int(target[8:-1]) if target.startswith(b"socket:[") else 0
