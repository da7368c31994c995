"""Raises the broker's soft limit on descriptors as sessions are added, but not that of commands.

Programs that use `select` break above the usual 1,024, which is why it is the usual limit.
"""

import contextlib
import os
import resource
import threading
from collections.abc import Iterator

_PER_SESSION = 64  # a session with one command holds about ten

_lock = threading.RLock()
_sessions = 0
_raised: tuple[int, int] | None = None
"""The soft limit that the program had, and the one that was last set in its place."""


def original() -> int:
    """Return the soft limit that the program itself has, which is the one that commands get."""
    with _lock:
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return _raised[0] if _raised and _raised[1] == soft else soft


@contextlib.contextmanager
def room_for_a_session() -> Iterator[None]:
    """Count a session while the block lasts. Each but the first raises the limit, which stays."""
    global _sessions, _raised
    with _lock:
        (soft, hard), own = resource.getrlimit(resource.RLIMIT_NOFILE), original()
        wanted = own + _sessions * _PER_SESSION
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < wanted:
            with contextlib.suppress(OSError, ValueError):  # macOS has a ceiling of its own
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                _raised = own, wanted
        _sessions += 1
    try:
        yield
    finally:
        with _lock:
            _sessions -= 1


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock)
