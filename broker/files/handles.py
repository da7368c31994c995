"""Opens entries by a folder's descriptor and one name, and never follows a link."""

import errno
import heapq
import itertools
import os
import stat
from contextlib import AbstractContextManager
from typing import BinaryIO

from stockade.broker.files.failure import Failure
from stockade.broker.storage.folders import closing

_LISTING = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_RUN = 4096


def open_folder(folder: int, name: str) -> AbstractContextManager[int]:
    """Open an entry of `folder` for listing, following no link. Use the result in a `with`."""
    return closing(os.open(name, _LISTING, dir_fd=folder))


def status_of(folder: int, name: str) -> os.stat_result | None:
    """Return the entry's own status, or None if it does not exist."""
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def require_regular(status: os.stat_result) -> None:
    """Raise OSError or Failure unless the status is that of a regular file."""
    if stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ELOOP, "")
    if not stat.S_ISREG(status.st_mode):
        raise Failure("not_regular", "is a pipe, a socket or a device, and no regular file")


def require_own_mode(status: os.stat_result, bit: int) -> None:
    """Raise PermissionError if the file is this user's and its mode lacks `bit`.

    The kernel would let a broker that runs as root through. Its commands have no capabilities and
    are bound by the mode, and a file action must not be able to do more than they can.
    """
    if status.st_uid == os.geteuid() and not status.st_mode & bit:
        raise OSError(errno.EACCES, "")


def open_regular(folder: int, name: str) -> tuple[BinaryIO, os.stat_result]:
    """Open a regular file for reading, and return it with the status of what was opened."""
    require_regular(os.lstat(name, dir_fd=folder))  # merely opening a device can act on it
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    descriptor = os.open(name, flags, dir_fd=folder)
    try:
        require_regular(status := os.fstat(descriptor))
        require_own_mode(status, stat.S_IRUSR)
    except BaseException:
        os.close(descriptor)
        raise
    return open(descriptor, "rb"), status


def read_all(file: BinaryIO, status: os.stat_result, limit: int) -> bytes:
    """Read up to `limit` bytes, without allocating that many for a file that is smaller."""
    content = file.read(min(status.st_size + 1, limit))
    return content + file.read(limit - len(content)) if len(content) > status.st_size else content


def entries(folder: int) -> list[os.DirEntry[str]]:
    """Return a folder's entries, sorted by the bytes of their names."""
    with os.scandir(folder) as found:
        runs = []
        while run := list(itertools.islice(found, _RUN)):  # one sort of all would hold the GIL
            runs.append(sorted(run, key=_name_of))
    return runs[0] if len(runs) == 1 else list(heapq.merge(*runs, key=_name_of))


def _name_of(entry: os.DirEntry[str]) -> bytes:
    return os.fsencode(entry.name)
