"""Lets one thread at a time do a long job, so that 200 sessions do not all unpack one image.

It only saves work: the store is right even if two do the job. So a process that is suspended, and
has stopped touching its lock file, simply loses its turn.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator

from stockade.broker.storage import folders

PATIENCE = 10.0  # seconds without a sign of life
_POLL = 0.05


@contextlib.contextmanager
def turn(path: str) -> Iterator[None]:
    """Wait until no running process has the turn that `path` names, and keep it for the block."""
    with folders.closing(_wait(path)) as file:
        done = threading.Event()
        heartbeat = threading.Thread(target=_touch_until, args=(file, done), daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()
            _unlink(path, file)


def _wait(path: str) -> int:
    seen, since = None, time.monotonic()
    while True:
        with folders.closing(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as file:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file).st_nlink:
                    return os.dup(file)
                continue
            status = os.fstat(file)
            if (sign := (status.st_ino, status.st_mtime_ns)) != seen:
                seen, since = sign, time.monotonic()
            elif time.monotonic() > since + PATIENCE:
                _unlink(path, file)
        time.sleep(_POLL)


def _touch_until(file: int, done: threading.Event) -> None:
    while not done.wait(PATIENCE / 10):
        with contextlib.suppress(OSError):
            os.utime(file)


def _unlink(path: str, file: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.stat(path), os.fstat(file)):
            os.unlink(path)
