"""Gives a scan its access to the disk, and lets a subclass learn what the scan depended on.

The scanner announces each path before it looks at it. A subclass that starts watching at that
moment misses no change, and can tell when a survey has become stale.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from stockade.policy.scan import filesystem

T = TypeVar("T")
A = TypeVar("A")


class Listing(Struct):
    """The names of a folder's subfolders, and of the entries that a search wanted."""

    folders: list[str]
    names: list[str]
    """The entries, of any type, whose paths the search wanted."""


class Disk:
    """Lists folders afresh every time. A subclass that hears of changes can cache them instead."""

    def __init__(self) -> None:
        self._cache: dict[str, tuple[tuple[int, int, int], Any]] = {}
        self.generation = 0
        """Counts the folders that were replaced, which their inode numbers need not show."""

    def depend(self, path: str, *, content: bool = False) -> None:
        """Announce that the survey is stale once this path is created, removed or replaced.

        With `content`, writing to the file counts too. Call this before looking at the path.
        """

    def depend_on_entries(self, folder: str) -> None:
        """Announce that the survey depends on every entry directly in this folder."""

    def search(self, folder: str, wanted: Callable[[str], bool]) -> Listing:
        """List a folder without following links. Raise OSError if it cannot be listed."""
        listing = Listing([], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    listing.folders.append(entry.name)
                if wanted(entry.path):
                    listing.names.append(entry.name)
        return listing

    def folders(self, folder: str) -> list[str] | None:
        """Return the paths of the subfolders, following links, or None if listing is forbidden."""
        entries = self._entries(folder)
        return None if entries is None else [e.path for e in entries if os.path.isdir(e.path)]

    def links(self, folder: str) -> list[str]:
        """Return the paths of the symlinks in a folder, or none if it cannot be listed."""
        return [entry.path for entry in self._entries(folder) or () if entry.is_symlink()]

    def _entries(self, folder: str) -> list[os.DirEntry[str]] | None:
        self.depend(folder)
        self.depend_on_entries(filesystem.canonical(folder))
        try:
            with os.scandir(folder) as entries:
                return list(entries)
        except PermissionError:
            return None
        except OSError as error:
            if error.errno in filesystem.EXHAUSTED:
                raise
            return []

    def ask(self, path: str, read: Callable[[str], T], question: Callable[[T], A]) -> A:
        """Return `question(read(path))`. The survey is stale once that has another answer.

        This suits a file that changes often in ways that do not matter. `read` is called again only
        when the file has changed, and `question` must rest on nothing but its argument.
        """
        return question(self._cached(path, read))

    def _cached(self, path: str, read: Callable[[str], T]) -> T:
        try:
            status = os.stat(path)
        except OSError:
            return read(path)
        key = (status.st_ino, status.st_ctime_ns, status.st_size)
        if path not in self._cache or self._cache[path][0] != key:
            self._cache[path] = (key, read(path))
        value: T = self._cache[path][1]
        return value
