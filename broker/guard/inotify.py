"""Hears from the kernel when a survey has gone stale, so that a command need not start with one."""

import contextlib
import ctypes
import errno
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import trio

from stockade.broker.guard import folder_index, subscriptions
from stockade.broker.guard.subscriptions import Alarm, Subscription
from stockade.policy import paths
from stockade.policy.scan.disk import Disk, Listing

if sys.platform == "linux":
    from inotify_simple import flags

    _ENTRIES = int(flags.MOVED_FROM | flags.MOVED_TO | flags.CREATE | flags.DELETE | flags.ONLYDIR)
    _ATTRIB, _MODIFY = int(flags.ATTRIB), int(flags.MODIFY)

T = TypeVar("T")
A = TypeVar("A")

OUT_OF_WATCHES = (
    "This user has run out of inotify watches, so the session has freed its own and looks through "
    "the workspace for each action, which is slower. Raise the sysctl fs.inotify.max_user_watches."
)
# NFS, SMB, CIFS, 9p, FUSE (with virtiofs), Ceph: inotify misses what another machine does there.
_REMOTE = {0x6969, 0xFE534D42, 0xFF534D42, 0x01021997, 0x65735546, 0x00C36400}


def open_for(workspace: str) -> Subscription | None:
    """Return a new subscription, or None if there is none that would hear of every change."""
    if sys.platform == "linux" and _file_system(workspace) not in _REMOTE:
        with contextlib.suppress(OSError, RuntimeError):
            return Subscription()
    return None


class WatchedDisk(Disk):
    """A Disk that watches with inotify whatever a survey looks at.

    Where inotify is missing or runs out, `needs_polling` is true and every survey counts as stale.
    """

    def __init__(self, workspace: str) -> None:
        super().__init__()
        self._inotify = open_for(workspace)
        self.alarm = Alarm()
        """It rings when there is an event, or when `needs_polling` becomes true."""
        if self._inotify:
            self._inotify.on_event = self.alarm.ring
        self.notices: list[str] = []
        self.needs_polling = self._inotify is None
        self._stale = True
        self._listings: dict[str, Listing] = {}
        self._index: folder_index.FolderIndex | None = None
        self._searched: dict[int, str] = {}
        self._wanted: Callable[[str], bool] = bool
        self._names: dict[int, set[str]] = {}
        self._whole: set[int] = set()
        self._watches: dict[str, int] = {}
        self._checks: dict[str, list[Callable[[], bool]]] = {}
        """For each file that the survey asked about, tests that the answers are still the same."""
        self._asked: dict[tuple[int, str], set[str]] = {}
        """Those files, by the watch and the name of the events that concern them."""
        self._doubted: set[str] = set()
        """Those of them that have changed."""

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def begin_survey(self) -> None:
        self.is_stale()
        self._stale = False
        for path in self._doubted:  # a rewrite within one tick of the clock looks like none
            self._cache.pop(path, None)
        self._names, self._whole, self._watches = {}, set(), {}
        self._checks, self._asked, self._doubted = {}, {}, set()

    @contextlib.contextmanager
    def with_index(self, workspace: str, kept_in: str) -> Iterator[None]:
        """Let a scan that starts afresh use the index in the folder `kept_in`. This blocks."""
        if not (self.needs_polling or self._listings):
            with contextlib.suppress(OSError):  # the scan says that the workspace is gone
                if _file_system(workspace) in folder_index.FILE_SYSTEMS:
                    file, device = f"{kept_in}/{folder_index.NAME}", os.stat(workspace).st_dev
                    self._index = folder_index.FolderIndex(file, device)
        try:
            yield
            if self._index:
                self._index.save()
        finally:
            self._index = None

    def mark_stale(self) -> None:
        self._stale = True

    def invalidate(self) -> None:
        self._stale = True
        self._listings.clear()

    def is_stale(self) -> bool:
        """Take in the queued events, and return whether the survey may be out of date.

        No scan may be under way, or it could keep a listing that one of the events has outdated.
        """
        if self.needs_polling or self._inotify is None:
            return True
        for watch, mask, _, name in self._inotify.read():  # all that is queued
            self._take(watch, mask, name)
        return self._stale or bool(self._doubted)

    async def is_stale_on_inspection(self) -> bool:
        """Return `is_stale`, but look first whether the files that changed give other answers.

        No scan may be under way. This cannot be cancelled.
        """
        if self.is_stale() and not (self._stale or self.needs_polling):
            doubted, self._doubted = self._doubted, set()
            holds = False
            try:
                with trio.CancelScope(shield=True), contextlib.suppress(Exception):  # a scan tells
                    holds = await trio.to_thread.run_sync(self._answers_hold, doubted)
            finally:
                self._stale |= not holds
        return self._stale or self.needs_polling

    def _answers_hold(self, files: Iterable[str]) -> bool:
        for path in files:
            self._watch_asked(path)  # it may be another inode now
            self._cache.pop(path, None)
            if not all(check() for check in self._checks[path]):
                return False
        return True

    def _take(self, watch: int, mask: int, name: str) -> None:
        if mask & (flags.Q_OVERFLOW | flags.UNMOUNT):
            self.generation += 1
            self.invalidate()
        self._doubted.update(self._asked.get((watch, name), ()))
        if mask & flags.IGNORED:
            self._searched.pop(watch, None)
            self._asked.pop((watch, ""), None)
        if watch in self._whole or name in self._names.get(watch, ()):
            self._stale = True
            if mask & flags.ISDIR and mask & (flags.MOVED_FROM | flags.MOVED_TO | flags.DELETE):
                self.generation += 1
                if watch not in self._searched:  # it may be above all that was listed
                    self._listings.clear()
        if (folder := self._searched.get(watch)) and not mask & (flags.ATTRIB | flags.MODIFY):
            path = os.path.join(folder, name)
            if mask & flags.ISDIR or self._wanted(path):
                self._stale = True
                self._listings.pop(folder, None)
                self._forget(path)

    def _forget(self, top: str) -> None:
        pending = [top]
        while pending:
            folder = pending.pop()
            if listing := self._listings.pop(folder, None):
                pending += (f"{folder}/{name}" for name in listing.folders)

    def _watch(self, path: str, mask: int, *, by_name: bool = False) -> int:
        """Return the watch descriptor, or -1 if the path cannot be watched."""
        assert self._inotify is not None
        try:
            return self._inotify.add_watch(path, mask, by_name=by_name)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                self.notices.append(OUT_OF_WATCHES)
                self._give_up()
            elif error.errno == errno.EACCES and os.access(path, os.W_OK):
                self._give_up()  # it can be written to but not read, and so not watched
            return -1

    def _give_up(self) -> None:
        """Poll from now on, and leave the watches to the user's other programs."""
        self.needs_polling = True
        self.close()
        self.alarm.ring()

    def depend(self, path: str, *, content: bool = False) -> None:
        if self.needs_polling or self._inotify is None:
            return
        steps = []
        for step in paths.lineage(path):
            steps.append(os.path.split(step))
            if steps[-1][0] in self._watches:
                break
        for folder, name in reversed(steps):  # from the top, so that a new folder is not missed
            if (watch := self._watch_names_in(folder)) >= 0:
                self._names.setdefault(watch, set()).add(name)
                self._inotify.want(watch, name, _ENTRIES | _ATTRIB)
        if content and not os.path.isdir(path):
            self._whole.add(self._watch(path, _MODIFY | _ATTRIB))
            self._whole.discard(-1)

    def _watch_names_in(self, folder: str) -> int:
        if folder not in self._watches:
            self._watches[folder] = self._watch(folder, _ENTRIES | _ATTRIB, by_name=True)
        return self._watches[folder]

    def ask(self, path: str, read: Callable[[str], T], question: Callable[[T], A]) -> A:
        if path not in self._checks:
            self._checks[path] = []
            self._watch_asked(path)
        answer = super().ask(path, read, question)
        self._checks[path].append(lambda: question(self._cached(path, read)) == answer)
        return answer

    def _watch_asked(self, path: str) -> None:
        if self.needs_polling or self._inotify is None:
            return
        folder, name = os.path.split(path)
        self.depend(folder)
        if (watch := self._watch_names_in(folder)) >= 0:
            self._asked.setdefault((watch, name), set()).add(path)
            self._inotify.want(watch, name, _ENTRIES | _ATTRIB)
        if not os.path.isdir(path) and (watch := self._watch(path, _MODIFY | _ATTRIB)) >= 0:
            self._asked.setdefault((watch, ""), set()).add(path)

    def depend_on_entries(self, folder: str) -> None:
        if not self.needs_polling and (watch := self._watch(folder, _ENTRIES)) >= 0:
            self._whole.add(watch)

    def search(self, folder: str, wanted: Callable[[str], bool]) -> Listing:
        if self.needs_polling:
            return super().search(folder, wanted)
        if (listing := self._listings.get(folder)) is None:
            self._wanted = wanted
            watch = self._watch(folder, _ENTRIES)  # first, so that nothing falls in between
            if self._index:
                (subfolders, names), prefix = self._index.entries(folder), folder.rstrip("/") + "/"
                listing = Listing(subfolders, [name for name in names if wanted(prefix + name)])
            else:
                listing = super().search(folder, wanted)
            if watch >= 0:
                self._searched[watch], self._listings[folder] = folder, listing
        return listing


def _file_system(path: str) -> int:
    """Return the kernel's number for the kind of file system, or 0."""
    status = ctypes.create_string_buffer(256)
    subscriptions.libc.statfs(os.fsencode(path), status)
    return int(struct.unpack_from("I", status)[0])
