"""This module puts a mask back as soon as the host has replaced the file under it.

Editors save by renaming a new file over the old one, and the kernel then detaches every mount on
the old one. Until it is masked again, a command can read the file. The broker notices the change
too, but only acts after a scan, so the supervisor watches the masks' folders itself. If the user
has run out of inotify instances or watches, the mask comes back with the broker's next plan.

A user has only 128 inotify instances, and every sandbox has masks in /etc. While it has no others,
dnotify serves instead. That has no such limit, but takes a descriptor for each folder and names no
file, which suits only a few folders that seldom change.
"""

import contextlib
import fcntl
import os
import select
import signal
import struct
from collections.abc import Collection, Iterator

from stockade.backends.launcher.syscalls import call, open_exactly
from stockade.backends.linux import mounts

_IN_MOVED_TO, _IN_CREATE, _IN_Q_OVERFLOW = 0x80, 0x100, 0x4000
_F_NOTIFY, _DN_CREATE, _DN_MULTISHOT = 1026, 4, -(1 << 31)  # the last is the top bit of a C int
_CLOSED = (FileNotFoundError, NotADirectoryError, PermissionError)  # as it would be to inotify
_EVENT = struct.Struct("iIII")


class MaskWatcher:
    """A MaskWatcher runs in the supervisor, once the sandbox's root has become its own."""

    def __init__(self, rack: int, *interruptions: int) -> None:
        """`serve` returns when one of the descriptors in `interruptions` can be read."""
        self._root, self._rack = os.open(b"/", os.O_PATH), rack
        self._inotify: int | None = None
        self._signals: int | None = None
        self._folders: list[int] = []
        """The folders that dnotify watches. It sends SIGIO, which is read from `_signals`."""
        self._masked: Collection[bytes] = ()
        self._paths: dict[tuple[int, bytes], list[bytes]] = {}
        """The masks, and the folders above them, by their parent's watch and their name."""
        self._poll = select.poll()
        for descriptor in interruptions:
            self._poll.register(descriptor, select.POLLIN)

    def watch(self, masked: Collection[bytes]) -> None:
        """Keep these paths masked from now on, and no others."""
        if self._inotify is None and not self._use_dnotify(masked):
            with contextlib.suppress(OSError):
                self._inotify = call("inotify_init1", os.O_CLOEXEC)
                self._poll.register(self._inotify, select.POLLIN)
        older = {watch for watch, _ in self._paths}
        self._masked, self._paths = masked, {}
        if self._inotify is not None:
            for path in sorted({step for each in masked for step in _lineage(each)}):
                folder, name = os.path.split(path)
                with contextlib.suppress(OSError):
                    key = self._add_watch(self._inotify, folder), name
                    self._paths.setdefault(key, []).append(path)
            for watch in older - {watch for watch, _ in self._paths}:
                with contextlib.suppress(OSError):  # its folder has been removed
                    call("inotify_rm_watch", self._inotify, watch)
        for path in masked:  # it may have been replaced before its folder was watched
            mounts.mask(self._root, self._rack, path)

    def serve(self) -> None:
        """Put masks back until something else needs the supervisor."""
        while (ready := dict(self._poll.poll())).keys() <= {self._inotify, self._signals}:
            source = next(iter(ready))
            data, has_lost_track = os.read(source, 1 << 16), source == self._signals
            for watch, flags, name in () if has_lost_track else _events(data):
                has_lost_track |= bool(flags & _IN_Q_OVERFLOW)
                for path in self._paths.get((watch, name), ()):
                    if path in self._masked:
                        mounts.mask(self._root, self._rack, path)
                    else:
                        has_lost_track = True  # a folder above a mask is a new one
            if has_lost_track:
                self.watch(self._masked)

    def _use_dnotify(self, masked: Collection[bytes]) -> bool:
        """Watch the masks' folders with dnotify if all are in /etc. Return whether that worked."""
        if not all(path.startswith(b"/etc/") for path in masked):
            return False
        while self._folders:  # `watch` masks every path afterwards, so nothing is missed
            os.close(self._folders.pop())
        try:
            if self._signals is None:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
                wanted = struct.pack("Q120x", 1 << (signal.SIGIO - 1))
                self._signals = call("signalfd", -1, wanted, os.O_CLOEXEC)
                self._poll.register(self._signals, select.POLLIN)
            for folder in sorted({os.path.dirname(up) for each in masked for up in _lineage(each)}):
                with contextlib.suppress(*_CLOSED), open_exactly(self._root, folder) as handle:
                    self._folders.append(os.open(b".", os.O_RDONLY, dir_fd=handle))
                    fcntl.fcntl(self._folders[-1], _F_NOTIFY, _DN_CREATE | _DN_MULTISHOT)
        except OSError:  # the kernel has no dnotify
            return False
        return True

    def _add_watch(self, inotify: int, folder: bytes) -> int:
        with open_exactly(self._root, folder) as handle:
            os.fchdir(handle)  # `inotify_add_watch` takes no descriptor
        try:
            return call("inotify_add_watch", inotify, b".", _IN_MOVED_TO | _IN_CREATE)
        finally:
            os.fchdir(self._root)


def _lineage(path: bytes) -> Iterator[bytes]:
    while path != b"/":
        yield path
        path = os.path.dirname(path)


def _events(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the watch, the flags and the file name of each inotify event."""
    end = 0
    while end < len(data):
        watch, flags, _, length = _EVENT.unpack_from(data, end)
        end += _EVENT.size + length
        yield watch, flags, data[end - length : end].rstrip(b"\0")
