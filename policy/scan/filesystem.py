"""Resolves paths against the disk, and opens them without a TOCTOU race."""

import errno
import os
import stat
from collections.abc import Callable

from msgspec import Struct

from stockade.policy import paths

EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)
"""Errors that say nothing of the path, and so must not be read as "nothing there"."""
_MAX_LINKS = 40  # the kernel's own limit
_SEARCH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW

MOUNT_LINKS: set[str] = set()
"""The links that lead to this process's descriptors for sessions' overlays. Each lies where no
command can write, and counts as the folder that it leads to, so that paths through it are
canonical."""


class Trail(Struct, frozen=True):
    """How a path resolves. Whoever can replace one of `steps` can change `real`."""

    real: str
    steps: tuple[str, ...]
    links: tuple[tuple[str, str], ...]
    exists: bool
    closed: str | None = None
    """A folder on the way that could not be searched, so that the rest is unknown."""


def resolve(path: str, on_disk: Callable[[str], str] = str) -> Trail:
    """Follow an absolute path. What does not exist yet hangs off its nearest existing ancestor.

    `on_disk` says where each step is, for a path in a sandbox's view of the files.
    """
    pending = path.split("/")[::-1]
    here, exists, closed = "", True, None
    steps: list[str] = []
    links: list[tuple[str, str]] = []
    while pending:
        name = pending.pop()
        if name in ("", "."):
            continue
        if name == "..":
            here = here.rpartition("/")[0]
            continue
        step = f"{here}/{name}"
        try:
            if (place := on_disk(step)) in MOUNT_LINKS:
                steps.append(here := step)
                continue
            target = os.readlink(place)
        except OSError as error:
            if error.errno == errno.EINVAL:
                steps.append(step)
            else:
                exists = False
                if error.errno == errno.EACCES and closed is None:
                    closed = here or "/"
            here = step
            continue
        if len(links) == _MAX_LINKS:
            return Trail(step, tuple(steps), tuple(links), exists=False)
        steps.append(step)
        links.append((step, target))
        pending += target.split("/")[::-1]
        if target.startswith("/"):
            here = ""
    return Trail(here or "/", tuple(steps), tuple(links), exists, closed)


def canonical(path: str) -> str:
    return resolve(path).real


def exists_exactly(path: str) -> bool:
    """Return whether something is at a path that leads through no link."""
    return os.path.lexists(path) and canonical(above := os.path.dirname(path)) == above


def open_folder(path: str, *, create: bool = False, mode: int = 0o777) -> int:
    """Open a canonical folder one component at a time. A link swapped in on the way fails."""
    top = (paths.nearest(path, MOUNT_LINKS) if MOUNT_LINKS else None) or "/"
    folder = os.open(top, _SEARCH & ~os.O_NOFOLLOW)
    for name in filter(None, path.removeprefix(top).split("/")):
        try:
            folder_below = _enter(folder, name, create, mode)
        finally:
            os.close(folder)
        folder = folder_below
    return folder


def _enter(folder: int, name: str, create: bool, mode: int = 0o777) -> int:
    try:
        return os.open(name, _SEARCH, dir_fd=folder)
    except FileNotFoundError:
        if not create:
            raise
    try:
        os.mkdir(name, mode, dir_fd=folder)
    except FileExistsError:
        return _enter(folder, name, create=False)
    return _enter(folder, name, create=False)


def read_regular(path: str, limit: int, folder: int | None = None) -> bytes | None:
    """A regular file's content, or None if it is missing, unreadable, special or over `limit`.

    With the descriptor of a `folder`, the path is a name in it, which must not be a link.
    """
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if folder is None else os.O_NOFOLLOW)
    try:
        descriptor = os.open(path, flags, dir_fd=folder)
    except OSError as error:
        if error.errno in EXHAUSTED:
            raise
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            return None
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(descriptor)
