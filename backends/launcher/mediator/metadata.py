"""Changes modes, owners, times, sizes and attributes, which Landlock does not cover."""

import ctypes
import errno
import os
import stat
import struct

from stockade.backends.call import Call
from stockade.backends.launcher.mediator.caller import Tracee, failure
from stockade.backends.launcher.mediator.lookup import Lookup
from stockade.backends.launcher.mediator.roots import GitKind, Roots
from stockade.backends.launcher.mediator.terminals import MAJORS, Terminals
from stockade.backends.launcher.syscalls import AT_EMPTY_PATH, call, libc

NO_FOLLOW, BY_DESCRIPTOR = 0x100, 1 << 32
SET_ID = stat.S_ISUID | stat.S_ISGID
_MAX_VALUE, _NEGATIVE, _NO_ID = 1 << 16, 1 << 31, 0xFFFFFFFF
_OWN = b"/proc/self/fd/"

Target = tuple[int, int, int]
"""A folder or descriptor, the address of a path, and flags."""


class Metadata:
    def __init__(self, lookup: Lookup, roots: Roots, terminals: Terminals, is_root: bool) -> None:
        self._is_root = is_root
        self._lookup, self._roots, self._terminals = lookup, roots, terminals

    def _find(self, caller: Tracee, folder: int, address: int, flags: int) -> int:
        if flags == BY_DESCRIPTOR:
            if folder & _NEGATIVE:  # which could mean the working folder
                raise failure(errno.EBADF)
            return caller.handle(folder)
        if flags & ~(NO_FOLLOW | AT_EMPTY_PATH):
            raise failure(errno.EINVAL)
        name = caller.text(address)
        if flags & AT_EMPTY_PATH and not name:
            return caller.handle(folder)
        caller.wanted.append((Call.CHANGE, folder, name))
        return self._lookup.find(caller, folder, name, not flags & NO_FOLLOW)

    def _allowed(
        self, caller: Tracee, target: Target, never: int = -1, *, content: bool = False
    ) -> bytes:
        """Return a name in `Lookup.own` that leads to no other file, even if this is a link."""
        folder, address, flags = target
        handle = self._find(caller, folder, address, flags)
        path, state = self._lookup.path_of(handle), os.fstat(handle)
        kind = stat.S_IFMT(state.st_mode)
        if not (kind == stat.S_IFREG and self._roots.is_plain(path)):
            handle = self._judged(handle, path, state, content)
        if kind == never:
            raise failure(errno.EOPNOTSUPP)
        return b"%d" % handle

    def _judged(self, handle: int, path: bytes, state: os.stat_result, content: bool) -> int:
        """Return the handle on which to make the change, or raise the refusal."""
        # Git tries a chmod on a new repository's `config`, to learn whether modes work there.
        is_judged = not content and self._roots.git.kind(path) is GitKind.JUDGED
        is_allowed = self._roots.is_unprotected(path) if is_judged else self._roots.may_write(path)
        is_device = stat.S_IFMT(state.st_mode) in (stat.S_IFCHR, stat.S_IFBLK)
        is_terminal = stat.S_ISCHR(state.st_mode) and os.major(state.st_rdev) in MAJORS
        if is_terminal and (own := self._terminals.own(state.st_rdev)):
            return own
        if not is_allowed or is_device or path.startswith(b"anon_inode:"):
            raise self._roots.refusal(Call.CHANGE, path)
        return handle

    def chmod(self, caller: Tracee, target: Target, mode: int) -> int:
        name = self._allowed(caller, target, never=stat.S_IFLNK)
        if self._is_root and mode & SET_ID:  # a folder's setgid bit gives nobody a right
            mode &= ~(stat.S_ISUID if os.path.isdir(_OWN + name) else SET_ID)
        if mode & stat.S_ISUID:  # it would hand this user's rights to the others
            self._roots.reports.attempt(Call.REFUSED_SETUID, b"")
            raise failure(errno.EPERM)
        os.chmod(name, mode & 0o7777, dir_fd=self._lookup.own)
        return 0

    def chown(self, caller: Tracee, target: Target, user: int, group: int) -> int:
        if self._is_root:  # no other owner exists, so only the call's errors are real
            user = group = -1
        os.chown(self._allowed(caller, target), _id(user), _id(group), dir_fd=self._lookup.own)
        return 0

    def truncate(self, caller: Tracee, target: Target, size: int) -> int:
        return call("truncate", _OWN + self._allowed(caller, target, content=True), size)

    def set_times(self, caller: Tracee, target: Target, address: int, per_unit: int) -> int:
        """Fractions are in units of `per_unit` nanoseconds. With 0 there are only seconds."""
        times = None
        if address and per_unit == 1:
            times = caller.read(address, 32)
        elif address and per_unit:
            a, b, c, d = struct.unpack("4q", caller.read(address, 32))
            times = struct.pack("4q", a, b * per_unit, c, d * per_unit)
        elif address:
            times = struct.pack("q8xq8x", *struct.unpack("2q", caller.read(address, 16)))
        # A socket's time is part of how the session knows its own.
        name = self._allowed(caller, target, never=stat.S_IFSOCK)
        if libc.utimensat(self._lookup.own, name, times, 0) < 0:
            raise failure(ctypes.get_errno())
        return 0

    def set_attribute(
        self, caller: Tracee, target: Target, name: int, value: int, size: int, flags: int
    ) -> int:
        if size > _MAX_VALUE:
            raise failure(errno.E2BIG)
        arguments = caller.text(name), caller.read(value, size), size, flags
        return call("setxattr", _OWN + self._allowed(caller, target), *arguments)

    def remove_attribute(self, caller: Tracee, target: Target, name: int) -> int:
        return call("removexattr", _OWN + self._allowed(caller, target), caller.text(name))

    def get_attribute(
        self, caller: Tracee, target: Target, name: int, value: int, size: int
    ) -> int:
        handle, size = self._find(caller, *target), min(size, _MAX_VALUE)
        if not self._roots.may_read(self._lookup.path_of(handle)):
            raise failure(errno.ENODATA)  # `ls -l` would complain of any other
        room = ctypes.create_string_buffer(size)
        path = _OWN + b"%d" % handle
        length: int = libc.getxattr(path, caller.text(name), room, ctypes.c_size_t(size))
        if length < 0:
            raise failure(ctypes.get_errno())
        if size and length:
            caller.write(value, room.raw[:length])
        return length


def _id(register: int) -> int:
    """Return a user or a group as `os.chown` takes it."""
    return -1 if register & _NO_ID == _NO_ID else register & _NO_ID
