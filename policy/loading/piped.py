"""Reads a policy from a pipe that the broker inherited, as `--policy <(...)` gives it.

A pipe can be read only once, and a policy is loaded again whenever it is changed, so the content is
kept. A FIFO with a name of its own is still refused, since a command could be its writer.
"""

import contextlib
import functools
import os
import re
import stat

_DESCRIPTOR = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")


def identity(path: str) -> tuple[int, int] | None:
    """Return the device and inode of the inherited pipe at a path, or None if it is no such."""
    with contextlib.suppress(OSError):
        if _DESCRIPTOR.fullmatch(path) and stat.S_ISFIFO((status := os.stat(path)).st_mode):
            return status.st_dev, status.st_ino
    return None


@functools.cache
def read_start(path: str, pipe: tuple[int, int], size: int) -> bytes:
    """Return at most `size` bytes of the pipe with that identity, or raise OSError."""
    with open(path, "rb") as file:
        return file.read(size)
