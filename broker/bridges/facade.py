"""A facade stands for one Trio object, and forwards each use of it to a portal's thread.

This module holds what `stockade.sync` and `stockade.aio` share, which is all that does not wait.
A forwarded method keeps the signature and the docstring of the Trio method.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import trio

from stockade.broker import opening, session
from stockade.broker.bridges import portal
from stockade.broker.events import Event
from stockade.broker.jobs import job, shell
from stockade.broker.network import gateway

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")
Method = Callable[Concatenate[Any, P], T]


class Facade(Generic[Inner]):
    """A facade is made in its portal's thread, and used from any other."""

    def __init__(self, inner: Inner) -> None:
        self._inner, self._portal = inner, portal.current.get()


def returning(
    kind: Callable[[Any], T], method: Method[P, Awaitable[Any]]
) -> Method[P, Awaitable[T]]:
    """Return a Trio method that puts the value of `method` behind a facade of this kind."""

    @functools.wraps(method)
    async def call(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return kind(await method(self, *arguments, **keywords))

    return call


def _at_once(method: Method[P, T]) -> Method[P, T]:
    """Forward a method that never waits."""

    @functools.wraps(method)
    def call(self: Facade[Any], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return self._portal.run_sync(lambda: method(self._inner, *arguments, **keywords))

    return call


def attribute(kind: type[Inner], getter: Callable[[Inner], T]) -> T:
    """Return a property that calls `getter` in Trio's thread. `kind` is for type checkers."""
    return cast(T, property(_at_once(getter)))


class BaseSession(Facade[session.Session]):
    workspace = attribute(session.Session, lambda each: each.workspace)
    workdir = attribute(session.Session, lambda each: each.workdir)
    profile = attribute(session.Session, lambda each: each.profile)
    policy_version = attribute(session.Session, lambda each: each.policy_version)
    has_history = attribute(session.Session, lambda each: each.has_history)
    has_root = attribute(session.Session, lambda each: each.has_root)
    is_closed = attribute(session.Session, lambda each: each.is_closed)
    requests = attribute(session.Session, lambda each: each.requests)
    grants = attribute(session.Session, lambda each: each.grants)
    tools = _at_once(session.Session.tools)
    describe = _at_once(session.Session.describe)
    answer = _at_once(session.Session.answer)
    revoke = _at_once(session.Session.revoke)


async def open_outside_a_block(
    kind: Callable[[session.Session], T], opener: Callable[..., Any], /, **keywords: Any
) -> T:
    """Open a session behind a facade, and keep the portal's thread until the session is closed."""
    inner = await opener(**keywords).open()
    portal.current.get().submit(opening.wait_until_closed, inner)
    return kind(inner)


class BaseJob(Facade[job.Job]):
    id = attribute(job.Job, lambda each: each.id)
    command = attribute(job.Job, lambda each: each.command)
    result = attribute(job.Job, lambda each: each.result)
    read = _at_once(job.Job.read)
    close_stdin = _at_once(job.Job.close_stdin)
    resize = _at_once(job.Job.resize)
    signal = _at_once(job.Job.signal)
    resume = _at_once(job.Job.resume)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseJob) and other._inner is self._inner

    def __hash__(self) -> int:
        return hash(self._inner)


class BaseShell(Facade[shell.Shell]):
    id = attribute(shell.Shell, lambda each: each.id)
    result = attribute(shell.Shell, lambda each: each.result)


class Exposure(Facade[gateway.Exposure]):
    """This is `stockade.Exposure`, for use outside Trio."""

    port = attribute(gateway.Exposure, lambda each: each.port)
    url = attribute(gateway.Exposure, lambda each: each.url)
    close = _at_once(gateway.Exposure.close)


class BaseEvents(Facade[trio.MemoryReceiveChannel[Event]]):
    close = _at_once(trio.MemoryReceiveChannel[Event].close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _next(self) -> Event | None:
        try:
            return await self._inner.receive()
        except (trio.EndOfChannel, trio.ClosedResourceError):
            return None
