"""Turns a command's path into a descriptor, as the kernel would for that command."""

import contextlib
import ctypes
import errno
import os
import stat
import struct

from stockade.backends.launcher import syscalls
from stockade.backends.launcher.mediator.caller import Tracee, failure, field
from stockade.backends.launcher.path_table import StandIns
from stockade.backends.launcher.syscalls import AT_FDCWD, libc

_OPENAT2, _MAX_LINKS = syscalls.NUMBERS["openat2"], 40
_RESOLVE = (syscalls.RESOLVE_NO_SYMLINKS, syscalls.RESOLVE_NO_XDEV | syscalls.RESOLVE_NO_MAGICLINKS)
_ANCHORING = syscalls.RESOLVE_BENEATH | syscalls.RESOLVE_IN_ROOT
_MAX_MISSING = 64
_SLASH = b"./"  # a final one
_HOW_SIZE = ctypes.c_long(24)
_HOW = {
    (follows, resolve): struct.pack(
        "QQQ", os.O_PATH | (0 if follows else os.O_NOFOLLOW), 0, resolve
    )
    for follows in (False, True)
    for resolve in _RESOLVE
}


class Lookup:
    """The kernel walks, unless a link may lead through /proc, where `self` is this process."""

    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins, self._redirected = stand_ins, stand_ins.of
        self._stand_in_paths = tuple(stand_ins.sources)
        self._root = os.open(b"/", os.O_PATH)
        self.own = os.open(b"/proc/self/fd", os.O_PATH)
        """The folder in which a handle's number is a name for its very file."""
        self._proc = os.fstat(self.own).st_dev

    def path_of(self, handle: int) -> bytes:
        """Canonical. It starts with no slash for a pipe or the like."""
        return os.readlink(b"%d" % handle, dir_fd=self.own)

    def path_in(self, folder: int, name: bytes) -> bytes:
        """Return the canonical path of a name in a folder."""
        path = os.readlink(b"%d" % folder, dir_fd=self.own)
        return b"%s/%s" % (path.rstrip(b"/"), name.rstrip(b"/"))

    def is_the_mediators(self, path: bytes) -> bool:
        number = path.split(b"/", 3)[2] if path.startswith(b"/proc/") else b""
        return number.isdigit() and os.access(b"/proc/self/task/" + number, os.F_OK)

    def find(self, caller: Tracee, folder: int, name: bytes, follows: bool = True) -> int:
        if not name:
            raise failure(errno.ENOENT)
        is_anchored = caller.resolve and caller.resolve & _ANCHORING
        return self._find(caller, folder, name if is_anchored else self._redirected(name), follows)

    def _find(self, caller: Tracee, folder: int, name: bytes, follows: bool = True) -> int:
        if caller.resolve:
            return self._find_within(caller, folder, name, follows, caller.resolve)
        is_absolute = name.startswith(b"/")
        start = AT_FDCWD if is_absolute else caller.handle(folder)
        for resolve in _RESOLVE[: 1 + is_absolute]:
            handle = libc.syscall(_OPENAT2, start, name, _HOW[follows, resolve], _HOW_SIZE)
            if handle >= 0:
                return caller.keep(handle)
            if (error := ctypes.get_errno()) not in (errno.ELOOP, errno.EXDEV, errno.EAGAIN):
                raise failure(error)
        found, missing = self.walk(caller, folder, name, follows)
        if missing:
            raise failure(errno.ENOENT)
        return found

    def _find_within(
        self, caller: Tracee, folder: int, name: bytes, follows: bool, resolve: int
    ) -> int:
        """Have the kernel walk under the limits that the command gave to `openat2`."""
        is_absolute = name.startswith(b"/") and not resolve & _ANCHORING
        flags = os.O_PATH | (0 if follows else os.O_NOFOLLOW)
        how = struct.pack("QQQ", flags, 0, resolve | syscalls.RESOLVE_NO_MAGICLINKS)
        start = AT_FDCWD if is_absolute else caller.handle(folder)
        handle = caller.keep(syscalls.call("openat2", start, name, how, len(how)))
        if self.is_the_mediators(self.path_of(handle)):
            raise failure(
                errno.ENOSYS
            )  # it meant its own /proc/self, and can fall back to `openat`
        return handle

    def behind_link(self, caller: Tracee, folder: int, name: bytes) -> bytes:
        """Return a name for what the link at `name` leads to."""
        target = os.readlink(b"", dir_fd=self.find(caller, folder, name, follows=False))
        return os.path.join(os.path.dirname(name), target)

    def seeming_path(self, caller: Tracee, folder: int, name: bytes) -> bytes:
        """Return the canonical path that a name means, or would if it existed. It is good only for
        a report.
        """
        rest = b""
        for _ in range(_MAX_MISSING):
            with contextlib.suppress(OSError):
                found = self.find(caller, folder, name or b".")
                return os.path.normpath(os.path.join(self.path_of(found), rest))
            with contextlib.suppress(OSError):  # a link to nothing
                name = self.behind_link(caller, folder, name)
                continue
            name, last = os.path.split(name.rstrip(b"/"))
            rest = os.path.join(last, rest)
        return b"/dev/null"

    def parent(self, caller: Tracee, folder: int, name: bytes) -> tuple[int, bytes]:
        """The folder, and the last component with any slashes after it."""
        if not name:
            raise failure(errno.ENOENT)
        if name.startswith(self._stand_in_paths) and not (caller.resolve or 0) & _ANCHORING:
            name = self._redirected(name)
        if cut := name.rstrip(b"/").rfind(b"/") + 1:
            return self._find(caller, folder, name[:cut]), name[cut:]
        return (self._root, b".") if name.startswith(b"/") else (caller.handle(folder), name)

    def walk(
        self, caller: Tracee, folder: int, name: bytes, follows: bool, creates: bool = False
    ) -> tuple[int, bytes]:
        """A handle on the file and no name, or on its folder if only the last name is missing."""
        here = os.dup(self._root if name.startswith(b"/") else caller.handle(folder))
        pending, links = _components(self._redirected(name)), 0
        try:
            while pending:
                part = pending.pop()
                if creates and pending == [_SLASH] and part not in (b".", b".."):
                    os.stat(b".", dir_fd=here)
                    raise failure(errno.EISDIR)
                try:
                    found = os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=here)
                except FileNotFoundError:
                    if pending:
                        raise
                    return here, part
                state = os.fstat(found)
                if stat.S_ISLNK(state.st_mode) and (pending or follows):
                    if (links := links + 1) > _MAX_LINKS:
                        os.close(found)
                        raise failure(errno.ELOOP)
                    found, target = self._follow(caller, here, part, caller.keep(found), state)
                    pending += _components(self._redirected(target))
                os.close(here)
                here = found
            return here, b""
        finally:
            caller.keep(here)

    def _follow(
        self, caller: Tracee, folder: int, name: bytes, link: int, state: os.stat_result
    ) -> tuple[int, bytes]:
        """Where the walk goes on, and with what."""
        if state.st_dev == self._proc and (place := self.path_of(folder)) != b"/proc":
            if self.is_the_mediators(place):
                raise failure(errno.EACCES)
            return os.open(name, os.O_PATH, dir_fd=folder), b""
        if state.st_dev == self._proc and name in (b"self", b"thread-self"):
            target = field(caller.status(), b"Tgid")
            target += b"" if name == b"self" else b"/task/%d" % caller.thread
        else:
            target = os.readlink(b"", dir_fd=link)
        return os.dup(self._root if target.startswith(b"/") else folder), target


def _components(name: bytes) -> list[bytes]:
    """Last first. A final slash asks for a folder, as a final dot does."""
    parts = [part for part in reversed(name.split(b"/")) if part]
    return [_SLASH, *parts] if name.endswith(b"/") else parts
