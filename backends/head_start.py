"""Lets a program start a backend's fork server before it imports the rest of Stockade.

The server is a new Python that has its own modules to load, which it then does on another core.
"""

import contextlib
import sys
from collections.abc import Iterator

from stockade.backends.launcher.host import fork_servers

_ENTRY_POINTS = {
    "auto": "stockade.backends.linux.supervisor:main",
    "linux": "stockade.backends.linux.supervisor:main",
    "linux-landlock": "stockade.backends.landlock.supervisor:main",
}


@contextlib.contextmanager
def for_backend(name: str) -> Iterator[None]:
    """Keep the backend's fork server, if it has one, for the sessions opened in the block."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and name in _ENTRY_POINTS:
            stack.callback(fork_servers.shared.close_unused)
            with contextlib.suppress(OSError):  # the backend tries again, and reports it
                stack.callback(fork_servers.shared.release, fork_servers.take(_ENTRY_POINTS[name]))
        yield
