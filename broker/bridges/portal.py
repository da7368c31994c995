"""Runs Trio code for a caller in another thread."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import trio

T = TypeVar("T")


class Portal:
    """A thread with a Trio loop, which lasts as long as it has work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], Awaitable[T]]) -> "Call[T]":
        with self._lock:
            if not self._calls:
                self._start()
            self._calls += 1
            call = Call(work, self._token)
            self._token.run_sync_soon(self._nursery.start_soon, self._carry_out, call)
        return call

    def run_sync(self, function: Callable[[], T]) -> T:
        """For a function that never waits."""

        async def work() -> T:
            return function()

        return self.submit(work).future.result()

    def _start(self) -> None:
        ready: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def serve() -> None:
            async with trio.open_nursery() as self._nursery:
                self._token, self._idle = trio.lowlevel.current_trio_token(), trio.Event()
                idle = self._idle
                ready.set_result(None)
                await idle.wait()

        def run() -> None:
            try:
                trio.run(serve)
            except OSError as error:  # such as a lack of descriptors for the loop
                ready.set_exception(error)

        # A daemon, so that a session left open does not keep the program from ending.
        self._thread = threading.Thread(target=run, name="stockade", daemon=True)
        self._thread.start()
        ready.result()

    async def _carry_out(self, call: "Call[Any]") -> None:
        value, failure = None, None
        try:
            with call.scope:
                value = await call.work()
        except BaseException as error:
            failure = error
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._idle.set()
        if failure:
            call.future.set_exception(failure)
        else:
            call.future.set_result(value)

    def settle(self) -> None:
        """Wait for the thread to end, if it has nothing more to do."""
        with self._lock:
            thread = None if self._calls else self._thread
        if thread:
            thread.join()


class Call(Generic[T]):
    def __init__(self, work: Callable[[], Awaitable[T]], token: trio.lowlevel.TrioToken) -> None:
        self.work, self._token = work, token
        self.scope = trio.CancelScope()
        self.future: concurrent.futures.Future[T] = concurrent.futures.Future()
        """After `cancel`, it is done once all that the work started is dead."""
        self.future.set_running_or_notify_cancel()

    def cancel(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.scope.cancel)


class Tenancy(Generic[T]):
    """An `async with` block that a task in the portal holds open until its call is cancelled."""

    def __init__(
        self, portal: Portal, manager: Callable[[], contextlib.AbstractAsyncContextManager[T]]
    ) -> None:
        self._manager, self._settled = manager, trio.Event()
        self._entered: list[T] = []
        self.call = portal.submit(self._hold)

    async def _hold(self) -> None:
        try:
            async with self._manager() as value:
                self._entered.append(value)
                self._settled.set()
                await trio.sleep_forever()
        finally:
            self._settled.set()

    async def entered(self) -> list[T]:
        """Empty if entering failed, and `call` then has the error."""
        if not self._settled.is_set():
            await self._settled.wait()
        return self._entered
