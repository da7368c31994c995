"""Tells apart the processes of commands that share a sandbox, and ends those of one command.

A command's mark is its hard limit on file locks, which Linux has long stopped enforcing. Every
process inherits it, through `setsid` and double forks too. Each command gets a lower mark than the
last, and no process can raise its own, so none can pass for an earlier command's.
"""

import contextlib
import os
import resource
import signal
from collections.abc import Awaitable, Callable, Iterator

import trio

from stockade.backends.interface import MARK_LIMIT

HIGHEST = 1 << 62
GRACE = 0.3
"""The seconds from SIGTERM to SIGKILL, which are enough for git to remove its locks."""
_KILL_LIMIT, _PAUSE = 5.0, 0.005  # seconds

Selection = Callable[[int], bool]
"""Says whether the processes with a mark are meant."""


def descending() -> Iterator[int]:
    """Yield a mark for each command of a session."""
    limit = resource.getrlimit(MARK_LIMIT)[1]
    yield from range((limit if 0 <= limit < HIGHEST else HIGHEST) - 1, 0, -1)


def signal_selected(root: int, is_meant: Selection, number: int) -> set[int]:
    """Signal the selected processes beneath `root`, and return the living ones' marks. This blocks.

    SIGKILL goes to whole groups, which forking cannot outrun. No group spans two commands.
    """
    import psutil

    from stockade.broker.commands import process_tree

    found = set()
    for process in process_tree.members(root):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            mark, group = process_tree.mark_of(process.pid), os.getpgid(process.pid)
            is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            if is_meant(mark) and not is_dead and process.is_running():
                found.add(mark)
                if number == signal.SIGKILL and group not in (0, 1, root, os.getpgrp()):
                    os.killpg(group, number)
                with contextlib.suppress(psutil.AccessDenied):
                    process.send_signal(number)
    return found


async def end(
    root: int,
    is_meant: Selection,
    *signals: int,
    then: Callable[[int], Awaitable[None]] | None = None,
) -> bool | None:
    """Send each signal in turn until the selected processes are dead. This cannot be cancelled.

    `then` is awaited after each signal. Returns whether there were any such processes, or None if
    they could not be ended. The caller must then destroy the sandbox.
    """
    found: set[int] = set()
    with contextlib.suppress(OSError, RuntimeError):  # out of descriptors or threads
        for number in signals:
            is_last = number == signal.SIGKILL
            with trio.move_on_after(_KILL_LIMIT if is_last else GRACE, shield=True):
                found |= await trio.to_thread.run_sync(signal_selected, root, is_meant, number)
                if then:
                    await then(number)
                quiet_passes, again = 0, number if is_last else 0
                while quiet_passes < 2:  # one pass can miss a process that forks and exits
                    alive = await trio.to_thread.run_sync(signal_selected, root, is_meant, again)
                    quiet_passes = 0 if alive else quiet_passes + 1
                    await trio.sleep(_PAUSE if alive else 0)
                return bool(found)
    return None
