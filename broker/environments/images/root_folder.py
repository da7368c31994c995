"""Reads a root folder, such as debootstrap makes, as one layer."""

import contextlib
import hashlib
import io
import os
import stat
from collections.abc import Callable, Iterator

from stockade.broker.environments.images import limits
from stockade.broker.environments.images.limits import quoted
from stockade.broker.environments.images.tree import Kind, Node
from stockade.broker.environments.images.unpacking import OPEN_FOLDER, Draft
from stockade.broker.storage import folders

_LEFT_EMPTY = (b"/proc", b"/sys", b"/dev")
# Files that only root may read, and that tools such as sudo need to agree with a public one. Each
# has that file, and the line for one of its accounts, whose password is locked.
_SHADOWS: dict[bytes, tuple[bytes, Callable[[list[bytes]], bytes]]] = {
    b"/etc/shadow": (b"passwd", lambda fields: fields[0] + b":*:::::::\n"),
    b"/etc/gshadow": (b"group", lambda fields: b"%s:*::%s\n" % (fields[0], fields[-1])),
}
_Entry = tuple[int, bytes, bytes, os.stat_result]  # its folder, its name, its path, its status


def fingerprint(root: str) -> tuple[str, int]:
    """Return a digest that changes with anything in the folder, and the time of the last change."""
    digest, latest = hashlib.sha256(), 0
    for count, (_, _, path, s) in enumerate(_walk(root, [])):
        limits.check(count, limits.ENTRIES, "entries in one layer")
        facts = (path, s.st_ino, s.st_mode, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
        digest.update(b"%s\0%d %d %d %d %d\0" % facts)
        latest = max(latest, s.st_ctime_ns)
    return digest.hexdigest(), latest


def copy(root: str, draft: Draft) -> tuple[str, ...]:
    """Add all of the folder to a draft, and return notices of what this user could not read."""
    draft.changes.reads_whiteouts = False
    unread: list[bytes] = []
    rebuilt: list[bytes] = []
    first_names: dict[tuple[int, int], bytes] = {}
    for folder, name, path, status in _walk(root, unread):
        mode, mtime_ns = stat.S_IMODE(status.st_mode), status.st_mtime_ns
        if stat.S_ISDIR(status.st_mode):
            draft.changes.add(path, Node(Kind.FOLDER, mode, mtime_ns))
        elif stat.S_ISLNK(status.st_mode):
            target = os.readlink(name, dir_fd=folder)
            draft.changes.add(path, Node(Kind.SYMLINK, mode, mtime_ns, target))
        elif stat.S_ISFIFO(status.st_mode):
            draft.changes.add(path, Node(Kind.FIFO, mode, mtime_ns))
        elif not stat.S_ISREG(status.st_mode):
            continue
        elif (first := first_names.setdefault((status.st_dev, status.st_ino), path)) != path:
            draft.changes.add_hard_link(path, first)
        elif file := _open(folder, name):
            with file:
                draft.add_file(path, file, status.st_size, mode, mtime_ns)
        else:
            content = _shadow(folder, path)
            draft.add_file(path, io.BytesIO(content), len(content), mode, mtime_ns)
            if status.st_size:
                (rebuilt if content else unread).append(path)
    outcomes = ((rebuilt, "rebuilt with every password locked"), (unread, "empty"))
    return tuple(
        f"This user cannot read these in {quoted(root)}, so in the image they are {outcome}: "
        + ", ".join(map(quoted, paths[:20]))
        + f" and {len(paths) - 20} more" * (len(paths) > 20)
        + ". To keep them, have their owner make an image archive of the folder."
        for paths, outcome in outcomes
        if paths
    )


def _open(folder: int, name: bytes) -> io.BufferedReader | None:
    flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    try:
        return open(os.open(name, flags, dir_fd=folder), "rb")
    except PermissionError:
        return None


def _shadow(folder: int, path: bytes) -> bytes:
    if path in _SHADOWS:
        public, line_for = _SHADOWS[path]
        with contextlib.suppress(OSError), _open(folder, public) or io.BytesIO() as file:
            lines = file.read(limits.JSON_BYTES).splitlines()
            return b"".join(line_for(line.split(b":")) for line in lines if b":" in line)
    return b""


def _walk(root: str, unread: list[bytes]) -> Iterator[_Entry]:
    """Yield all that is in the root, parents first. Add the closed folders to `unread`."""
    with folders.closing(os.open(root, OPEN_FOLDER)) as folder:
        status = os.fstat(folder)
        yield folder, b".", b"/", status
        yield from _beneath(folder, b"", status.st_dev, unread)


def _beneath(folder: int, above: bytes, device: int, unread: list[bytes]) -> Iterator[_Entry]:
    limits.check(above.count(b"/") + 1, limits.DEPTH, "names in one path")
    for name in sorted(map(os.fsencode, os.listdir(folder))):
        path, status = above + b"/" + name, os.lstat(name, dir_fd=folder)
        is_folder = stat.S_ISDIR(status.st_mode)
        if is_folder and (path in _LEFT_EMPTY or status.st_dev != device):
            # What is mounted there changes all the time, and must not change the fingerprint.
            times = {"st_mtime_ns": 0, "st_ctime_ns": 0}
            yield folder, name, path, os.stat_result((status.st_mode, *[0] * 9), times)
            continue
        yield folder, name, path, status
        if not is_folder:
            continue
        if not os.access(name, os.R_OK | os.X_OK, dir_fd=folder, effective_ids=True):
            unread.append(path + b"/")
            continue
        with folders.closing(os.open(name, OPEN_FOLDER, dir_fd=folder)) as inner:
            yield from _beneath(inner, path, device, unread)
