"""Compares canonical paths as text. `scan.filesystem` has the functions that touch the disk.

A canonical path is absolute, and has no symlink, `.`, `..` or trailing slash.
"""

import posixpath
import sys
from collections.abc import Container, Iterable, Iterator

SHADOWED: tuple[str, ...] = () if sys.platform == "darwin" else ("/tmp", "/dev/shm")
"""The folders of which a session has its own, so that a root above one does not reach into the
host's. macOS cannot make a path lead elsewhere, so there only TMPDIR names the session's."""


def absolute(path: str, base: str, home: str) -> str:
    """Make a path that a person wrote absolute, expanding `~`.

    The result is not canonical: `..` stays, since only the disk knows where it leads.
    """
    if path == "~" or path.startswith("~/"):
        return home + path[1:]
    return posixpath.join(base, path)


def within(path: str, root: str) -> bool:
    """Whether canonical `path` is `root` or lies beneath it, by whole components."""
    return path == root or root == "/" or path.startswith(root + "/")


def lineage(path: str) -> Iterator[str]:
    """Yield a canonical path, then each of its ancestors up to `/`."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]
    yield "/"


def nearest(path: str, roots: Container[str]) -> str | None:
    """Return the deepest of `roots` that is `path` or lies above it, or None."""
    while len(path) > 1:
        if path in roots:
            return path
        path = path.rpartition("/")[0]
    return "/" if "/" in roots else None


def holder(path: str, roots: Container[str]) -> str | None:
    """Return the deepest of `roots` strictly above `path`, or None.

    A root does not count if one of the SHADOWED folders lies between it and the path.
    """
    found = nearest(path.rpartition("/")[0], roots) if path != "/" else None
    if not path.startswith(SHADOWED):
        return found
    return found if found and nearest(found, SHADOWED) == nearest(path, SHADOWED) else None


def outermost(roots: Iterable[str]) -> tuple[str, ...]:
    """Return the roots in order, without those that another one already holds."""
    found = set(roots)
    return tuple(sorted(root for root in found if not holder(root, found)))


def common(first: Iterable[str], second: Iterable[str] | None) -> tuple[str, ...]:
    """Return the roots of all that lies in both sets of roots. None stands for everything."""
    ours = set(first)
    theirs = {"/"} if second is None else set(second)
    return outermost(
        [root for root in ours if nearest(root, theirs)]
        + [root for root in theirs if nearest(root, ours)]
    )
