"""This module waits for calls to the Docker engine, so that a stalled engine holds nothing up.

A call may rightly take minutes, as a pull does, so its duration says nothing. While one is overdue
the engine is pinged on a new connection, and the wait ends if that gets no answer either. A call
that is cancelled or given up goes on in its thread, and `finish` waits for it.
"""

import contextlib
import functools
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import trio

from stockade.backends.interface import Unavailable

if TYPE_CHECKING:
    import outcome

T = TypeVar("T")

STEP = 0.5  # seconds
SILENT_STEPS = 10
"""A ping is waited for in steps, so that time in which the broker was suspended counts as one."""


class EngineCalls:
    """This runs one session's blocking calls to the engine at a Unix socket."""

    def __init__(self, path: str) -> None:
        self._path, self._is_stalled = path, False
        self._unfinished: list[trio.Event] = []

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Return what the function returns in a thread. Raises Unavailable if the engine stalls."""
        await trio.lowlevel.checkpoint_if_cancelled()
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        outcomes: list[outcome.Outcome[T]] = []

        def deliver(ending: "outcome.Outcome[T]") -> None:
            outcomes.append(ending)
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        trio.lowlevel.start_thread_soon(functools.partial(function, *arguments), deliver)
        self._unfinished = [*(each for each in self._unfinished if not each.is_set()), done]
        await self._wait(done)
        return outcomes.pop().unwrap()

    async def finish(self) -> None:
        """Wait for the calls that were abandoned, for as long as the engine answers."""
        with contextlib.suppress(Unavailable):
            for done in self._unfinished:
                await self._wait(done)

    async def _wait(self, done: trio.Event) -> None:
        async def watch() -> None:
            await trio.sleep(0 if self._is_stalled else STEP)
            while await self._answers():
                await trio.sleep(STEP)
            nursery.cancel_scope.cancel()

        with trio.CancelScope() as scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                await done.wait()
                scope.cancel()
        self._is_stalled = not done.is_set()
        if self._is_stalled:
            raise Unavailable(
                "the Docker engine has stopped answering",
                f"restart it, or whatever passes on the connections to {self._path}",
            )

    async def _answers(self) -> bool:
        """Return whether the engine answers a ping. One that has stalled before gets one step."""
        steps = 1 if self._is_stalled else SILENT_STEPS
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect(self._path)
                connection.send(b"GET /_ping HTTP/1.0\r\n\r\n", socket.MSG_NOSIGNAL)
                for _ in range(steps):
                    with trio.move_on_after(STEP):
                        await trio.lowlevel.wait_readable(connection)
                        self._is_stalled = False
                        return True
        except BlockingIOError:  # its queue of connections is full
            await trio.sleep(steps * STEP)
        except OSError:  # which says nothing of the call's own connection
            return True
        return False
