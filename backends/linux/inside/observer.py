"""Watches the calls that write or connect, to tell the broker what was stopped.

It enforces nothing: a command can change a path after it was read here, and the mounts and Landlock
still decide. It does refuse a protected name that has no mount on it, which spares an honest
command the quarantine.
"""

from __future__ import annotations

import _socket
import errno
import os

from stockade.backends.linux.inside import wire
from stockade.backends.linux.inside.kernel import AT_FDCWD
from stockade.backends.linux.inside.traps import Traps

# What a trapped call does to a path. Each is given as (effect, the argument that holds its folder
# or -1, the argument that holds the path). OPEN has its flags in the argument after the path.
OPEN, CREATE, MAKE_FOLDER, REPLACE, REMOVE, CHANGE, CHANGE_LINK, LINK, CONNECT, BIND = range(10)
Calls = dict[int, tuple[tuple[int, int, int], ...]]

# How a path may be written to.
FREE, OUTSIDE, PROTECTED, PINNED, SHADOW = range(5)
Places = tuple[dict[bytes, int], list[str]]

_MAX_REPORTS = 512


class Observer:
    def __init__(self, traps: Traps, calls: Calls, places: Places, broker: _socket.socket) -> None:
        self.listener = traps.listener
        self._traps, self._calls, self._broker = traps, calls, broker
        self._reported: set[bytes] = set()
        self.set_places(places)

    def set_places(self, places: Places) -> None:
        self._places, expressions = places
        self._matchers = []
        if expressions:
            import re  # loaded before the sandbox was entered

            self._matchers = [re.compile(expression).match for expression in expressions]

    def reset(self) -> None:
        self._reported.clear()

    def handle(self) -> None:
        notice = self._traps.receive()
        if notice is None:
            return
        identity, thread, number, *arguments = notice
        error = None
        for effect, folder_at, path_at in self._calls[number]:
            if effect == OPEN:
                effect = CREATE if arguments[path_at + 1] & os.O_CREAT else CHANGE
            # Decided from registers alone, which the command cannot change any more.
            if (
                effect in (CREATE, MAKE_FOLDER, REPLACE, BIND)
                and wire.CREATES not in self._reported
            ):
                self._reported.add(wire.CREATES)
                wire.send(self._broker, wire.CREATES)
            if effect in (CONNECT, BIND):
                address = self._traps.read(thread, arguments[path_at], arguments[path_at + 1])
                self._see_address(thread, effect, address)
            elif name := self._traps.read_text(thread, arguments[path_at]):
                folder = AT_FDCWD if folder_at < 0 else _as_int(arguments[folder_at])
                error = error or self._see_path(effect, *_locate(thread, folder, name, effect))
        if error is None:
            self._traps.proceed(identity)
        else:
            self._traps.finish(identity, -error)

    def _see_path(self, effect: int, path: bytes, has_parent: bool) -> int | None:
        """The errno to answer with, or None to let the kernel decide."""
        place = self._place_of(path)
        if effect == LINK and place != PROTECTED:
            return None
        if place == PINNED:
            place = OUTSIDE if effect in (REPLACE, REMOVE) else FREE
        if place == FREE or (place == SHADOW and has_parent):
            if effect == MAKE_FOLDER and path in self._places and _is_empty_folder(path):
                # A root that did not exist had to be made, to be mounted, before the command asks.
                self._report(wire.NAMED + path)
                return 0
            if b"/.env" in path and (
                effect in (CREATE, REPLACE) or (effect == CHANGE and os.access(path, os.F_OK))
            ):
                self._report(wire.NAMED + path)
            return None
        if effect == MAKE_FOLDER and os.access(path, os.F_OK):
            return None  # `mkdir -p` passing through
        kind = {CREATE: b"create", REPLACE: b"create", MAKE_FOLDER: b"make_folder"}.get(effect)
        self._report(wire.ATTEMPT + (kind or b"change") + b"\0" + path)
        return errno.EACCES if place == PROTECTED and (kind or os.path.lexists(path)) else None

    def _place_of(self, path: bytes) -> int:
        places = self._places
        place = places.get(path)
        while place is None or place == PINNED:
            if self._matchers and any(match(os.fsdecode(path)) for match in self._matchers):
                return PROTECTED
            if place == PINNED:
                return PINNED
            path = path.rpartition(b"/")[0]
            if not path:
                return places.get(b"/", OUTSIDE)
            place = places.get(path)
            if place == PINNED:
                place = None
        return place

    def _see_address(self, thread: int, effect: int, address: bytes) -> None:
        family = int.from_bytes(address[:2], "little")
        if family == _socket.AF_UNIX and effect == CONNECT:
            if name := address[2:].partition(b"\0")[0]:
                path, _ = _locate(thread, AT_FDCWD, name, CHANGE)
                self._report(wire.ATTEMPT + b"connect_path\0" + path)
        elif family == _socket.AF_INET and len(address) >= 8:
            self._see_endpoint(effect, _socket.inet_ntop(family, address[4:8]), address)
        elif family == _socket.AF_INET6 and len(address) >= 24:
            self._see_endpoint(effect, f"[{_socket.inet_ntop(family, address[8:24])}]", address)

    def _see_endpoint(self, effect: int, host: str, address: bytes) -> None:
        if port := int.from_bytes(address[2:4], "big"):
            kind = "connect" if effect == CONNECT else "bind"
            self._report(wire.ATTEMPT + f"{kind}\0{host}:{port}".encode())

    def _report(self, packet: bytes) -> None:
        if packet not in self._reported and len(self._reported) < _MAX_REPORTS:
            self._reported.add(packet)
            wire.send(self._broker, packet[: wire.MAX_BYTES])


def _is_empty_folder(path: bytes) -> bool:
    try:
        with os.scandir(path) as entries:
            return path not in (b"/tmp", b"/dev/shm") and next(entries, None) is None
    except OSError:
        return False


def _as_int(register: int) -> int:
    return (register & 0x7FFFFFFF) - (register & 0x80000000)


def _locate(thread: int, folder: int, name: bytes, effect: int) -> tuple[bytes, bool]:
    """The canonical path that a call names, and whether its parent exists."""
    if name.startswith((b"/dev/std", b"/dev/fd/")):
        return b"/dev/null", True
    for own in (b"/proc/self/", b"/proc/thread-self/"):
        if name.startswith(own):
            name = b"/proc/%d/%s" % (thread, name[len(own) :])
    if name[:1] != b"/":
        start = b"cwd" if folder == AT_FDCWD else b"fd/%d" % folder
        name = b"/proc/%d/%s/%s" % (thread, start, name)
    above, _, last = name.rstrip(b"/").rpartition(b"/")
    try:
        parent = os.open(above or b"/", os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return _resolve(name), False
    try:
        path = os.readlink(b"/proc/self/fd/%d" % parent).rstrip(b"/") + b"/" + last
    except OSError:
        return b"/dev/null", True
    finally:
        os.close(parent)
    follows = effect in (CREATE, CHANGE) and os.access(path, os.F_OK, follow_symlinks=False)
    if last in (b".", b"..") or (follows and os.path.islink(path)):
        path = _resolve(path)
    return (b"/dev/null" if path.startswith(b"/proc/") else path), True


def _resolve(path: bytes) -> bytes:
    try:
        path = os.path.realpath(path)
    except (OSError, RecursionError):
        return b"/dev/null"
    return b"/dev/null" if path.startswith(b"/proc/") else path
