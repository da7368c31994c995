"""Hears from inotify which paths have changed, so that a checkpoint need not look at the rest."""

import errno
import sys
from collections import defaultdict

from stockade.broker.guard import inotify
from stockade.broker.guard.subscriptions import Alarm

if sys.platform == "linux":
    from inotify_simple import flags

    # A write through `mmap` shows only when the file is closed.
    _WRITES = int(flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB)
    _ENTRIES = int(flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO)
    _LOST, _ENDED = int(flags.Q_OVERFLOW | flags.UNMOUNT), int(flags.IGNORED)

_MAX_EVENTS = 200_000  # past which a walk is as quick, and takes less memory

Dirty = dict[str, set[str]]
"""The names that have had an event, by folder."""


class Watcher:
    """Watches each covered folder, and each file that could be written under another name."""

    def __init__(self, workspace: str) -> None:
        self._inotify = inotify.open_for(workspace)
        self._folders: dict[int, str] = {}
        self._files: defaultdict[int, set[tuple[str, str]]] = defaultdict(set)
        self._dirty: defaultdict[str, set[str]] = defaultdict(set)
        self.alarm = Alarm()
        """It rings when there is something for `listen`."""
        if self._inotify:
            self._inotify.on_event = self.alarm.ring
        self._count, self.has_run_out = 0, False
        self.needs_walk = True
        """Whether something may have changed that `take` would not name."""

    @property
    def is_deaf(self) -> bool:
        """Whether there is no inotify, or too little, so that every checkpoint takes a walk."""
        return self._inotify is None

    @property
    def has_news(self) -> bool:
        return self.needs_walk or bool(self._dirty)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify, self.needs_walk = None, True

    def watch(self, descriptor: int, folder: str, name: str | None = None) -> None:
        """Watch an open folder, or a file in it. Do this before looking at it."""
        if not self._inotify:
            return
        try:
            if name is None:
                path, mask = f"/proc/self/fd/{descriptor}", _WRITES | _ENTRIES
                self._folders[self._inotify.add_watch(path, mask)] = folder
            else:
                path, mask = f"/proc/self/fd/{descriptor}/{name}", _WRITES | flags.DONT_FOLLOW
                self._files[self._inotify.add_watch(path, mask)].add((folder, name))
        except OSError as error:
            self.has_run_out = error.errno in (errno.ENOSPC, errno.ENOMEM)
            if name is None or self.has_run_out:
                self.close()  # which frees the watches for the user's editor

    def listen(self) -> bool:
        """Take in the events that have come, and return whether there were any."""
        events = self._inotify.read() if self._inotify else ()
        self._count += len(events)
        for watch, mask, _, name in events:
            if mask & _LOST or self._count > _MAX_EVENTS:
                self.needs_walk = True
            elif mask & _ENDED:
                self.needs_walk |= self._folders.pop(watch, None) == ""
                self._files.pop(watch, None)
            elif watch in self._folders:
                if name:
                    self._dirty[self._folders[watch]].add(name)
                elif not self._folders[watch]:  # the workspace's own mode may have been opened
                    self.needs_walk = True
            else:
                for folder, linked in self._files.get(watch, ()):
                    self._dirty[folder].add(linked)
        return bool(events)

    def mark(self, path: str) -> None:
        """Have the next checkpoint look at a path."""
        folder, _, name = path.rpartition("/")
        self._dirty[folder].add(name)

    def take(self) -> tuple[Dirty, bool]:
        """Return the names to read again and whether to walk the rest, and start anew."""
        self.listen()
        taken = dict(self._dirty), self.needs_walk
        self._dirty.clear()
        self._count, self.needs_walk = 0, self.is_deaf
        return taken

    def put_back(self, dirty: Dirty) -> None:
        """Take back what `take` gave, after a checkpoint has failed."""
        self.needs_walk = True
        for folder, names in dirty.items():
            self._dirty[folder] |= names
