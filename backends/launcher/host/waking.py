"""This module continues Stockade's own helpers when something has stopped one.

A stray SIGSTOP would otherwise hold up a result, and the death of a sandbox. So whoever waits for a
helper sends SIGCONT each time that the answer is overdue, which does nothing to one that is merely
slow. Commands are left as they are, since a person may have suspended them.
"""

import contextlib
import os
import signal
import socket
from collections.abc import Callable

import trio

OVERDUE = 0.5  # seconds

Wake = Callable[[], None]
"""Continues the helpers on which an answer depends. It neither waits nor raises."""


async def until_readable(source: socket.socket | int, wake: Wake | None) -> None:
    """Wait until a helper's channel or pidfd is readable, and wake it while that is overdue."""
    while True:
        with trio.move_on_after(OVERDUE):
            return await trio.lowlevel.wait_readable(source)
        if wake:
            wake()


def continue_family(pid: int, generations: int) -> None:
    """Send SIGCONT to a living process, and to that many generations of its descendants."""
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGCONT)
        if generations:
            with open(f"/proc/{pid}/task/{pid}/children", "rb") as file:
                children = file.read().split()
            for child in children:
                continue_family(int(child), generations - 1)
