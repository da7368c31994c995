"""A portal runs Trio code for a caller in another thread."""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import trio

from stockade.backends import forks
from stockade.broker.terminal.reviewer import TerminalReviewer

T = TypeVar("T")
Opener = Callable[..., contextlib.AbstractAsyncContextManager[Any]]
Adapter = Callable[[Callable[..., Any]], Callable[..., Awaitable[Any]]]
"""An adapter turns one of the caller's callbacks into a function that Trio can await."""

current = trio.lowlevel.RunVar["Portal"]("portal")
"""In a portal's thread, this holds that portal."""


class Portal:
    """A portal is a thread with a Trio loop, which starts with the first call and ends when no
    call is left. Any thread but its own may use it."""

    def __init__(self, adapt: Adapter) -> None:
        self._adapt, self._owner = adapt, os.getpid()
        self._lock = threading.Lock()
        self._calls = 0
        self._thread: threading.Thread | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has the thread."""
        return os.getpid() != self._owner

    def adapted(self, callback: Any) -> Any:
        """Return one of the caller's callbacks as a function that Trio can await."""
        is_ready = not callback or isinstance(callback, TerminalReviewer)
        return callback if is_ready else self._adapt(callback)

    def submit(
        self, function: Callable[..., Awaitable[T]], /, *arguments: Any, **keywords: Any
    ) -> "Call[T]":
        """Start an async function in Trio, adapting the callbacks among its keywords."""
        forks.refuse_if_inherited(self._owner)
        for name in keywords.keys() & {"on_output", "reviewer", "resolver"}:
            keywords[name] = self.adapted(keywords[name])
        work = functools.partial(function, *arguments, **keywords)
        with self._lock:
            if not self._calls:
                self._start()
            self._calls += 1
            call = Call(work, self._token)
            self._token.run_sync_soon(self._nursery.start_soon, self._carry_out, call)
        return call

    def run_sync(self, function: Callable[[], T]) -> T:
        """Call a function in Trio's thread, and return its value. It must never wait."""

        async def work() -> T:
            return function()

        return self.submit(work).future.result()

    def _start(self) -> None:
        ready: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def serve() -> None:
            current.set(self)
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
    """A call is one piece of work in a portal. Any thread may wait for it or cancel it."""

    def __init__(self, work: Callable[[], Awaitable[T]], token: trio.lowlevel.TrioToken) -> None:
        self.work, self._token = work, token
        self.scope = trio.CancelScope()
        self.future: concurrent.futures.Future[T] = concurrent.futures.Future()
        """After `cancel`, it is done once all that the work started is dead."""
        self.future.set_running_or_notify_cancel()

    def cancel(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.scope.cancel)


class OpenContext:
    """A task in the portal stays inside `opener(**keywords)` until `call` is cancelled."""

    def __init__(self, portal: Portal, opener: Opener, keywords: dict[str, Any]) -> None:
        self._settled = trio.Event()
        self._values: list[Any] = []
        self.call = portal.submit(self._hold, opener, **keywords)

    async def _hold(self, opener: Opener, /, **keywords: Any) -> None:
        try:
            async with opener(**keywords) as value:
                self._values.append(value)
                self._settled.set()
                await trio.sleep_forever()
        finally:
            self._settled.set()

    async def entered(self, wrap: Callable[[Any], T]) -> list[T]:
        """Return the block's value, wrapped. If entering failed, `call` has the error instead."""
        if not self._settled.is_set():
            await self._settled.wait()
        return [wrap(value) for value in self._values]
