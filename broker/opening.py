"""A session's life, which is either an `async with` block or the time from `open` to `aclose`."""

import contextlib
import errno
from collections.abc import Awaitable, Callable, Iterator
from types import TracebackType
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import trio

from stockade.backends import shortages
from stockade.backends.interface import Unavailable

T = TypeVar("T")
Spawn = Callable[[Callable[[], Awaitable[None]]], object]

_holders: "WeakKeyDictionary[object, _Holder]" = WeakKeyDictionary()


class Opening(Generic[T]):
    """A session that is not open yet. Use it once: with `async with`, or by awaiting `open()`."""

    def __init__(
        self,
        context: contextlib.AbstractAsyncContextManager[T],
        spawn: Spawn = trio.lowlevel.spawn_system_task,
    ) -> None:
        """`spawn` starts the task that keeps the session open after `open`."""
        self._context: contextlib.AbstractAsyncContextManager[T] = context
        self._spawn, self._is_used = spawn, False

    def _use(self) -> None:
        if self._is_used:
            raise RuntimeError("This has been opened before; ask for another session.")
        self._is_used = True

    async def __aenter__(self) -> T:
        self._use()
        return await self._context.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._context.__aexit__(kind, error, traceback)

    async def open(self) -> T:
        """Open the session outside a block. Any task may then use it, and end it with `aclose`.

        It also ends with the session that it came from, and with `trio.run`.
        """
        self._use()
        holder, entered = _Holder(), trio.Event()
        values: list[T] = []

        async def hold() -> None:
            try:
                with holder.scope:
                    async with self._context as value:
                        _holders[value] = holder
                        values.append(value)
                        entered.set()
                        await trio.sleep_forever()
            except Exception as error:
                holder.error = error
            finally:
                entered.set()
                holder.ended.set()

        self._spawn(hold)
        try:
            await entered.wait()
        except BaseException:
            await holder.end()
            raise
        if not values:
            await holder.end()
            raise trio.ClosedResourceError("The session that this would come from is closed.")
        return values.pop()


class _Holder:
    """Stands for a task that stays inside a session's block."""

    def __init__(self) -> None:
        self.scope, self.ended = trio.CancelScope(), trio.Event()
        self.error: Exception | None = None

    async def end(self) -> None:
        """Have the task leave the block, and raise its error if nobody has been given it yet."""
        self.scope.cancel()
        with trio.CancelScope(shield=True):
            await self.ended.wait()
        error, self.error = self.error, None
        if error:
            raise error


async def close(session: object) -> None:
    """End a session that `Opening.open` returned, and wait for that even if cancelled."""
    if session not in _holders:
        raise RuntimeError("This session belongs to a `with` block; leave the block to close it.")
    await _holders[session].end()


async def wait_until_closed(session: object) -> None:
    """Wait for the end of a session that `Opening.open` returned."""
    await _holders[session].ended.wait()


class CannotOpen(Unavailable, OSError):
    """The machine lacks something that a session needs. It has the `errno` of its cause."""


@contextlib.contextmanager
def explaining_failure() -> Iterator[None]:
    """Give a shortage or another OSError, while a session is being made, its remedy."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if isinstance(error, Unavailable) or not (
            isinstance(error, OSError) or shortages.is_of_threads(error)
        ):
            raise
        refusal = CannotOpen(f"the session could not be opened ({error})", shortages.remedy(error))
        refusal.errno = getattr(error, "errno", errno.EAGAIN)
        raise refusal from error
