"""This is the session for asyncio. Its methods are those of `stockade.Session`.

A cancelled call raises CancelledError only once all that it started is dead.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from types import TracebackType
from typing import Any, Unpack

import trio

from stockade.broker import session, unwinding
from stockade.broker.bridges import facade
from stockade.broker.bridges.facade import Exposure, Facade, Method, P, T, attribute, returning
from stockade.broker.bridges.portal import Call, OpenContext, Opener, Portal
from stockade.broker.events import Answer, Event, Request
from stockade.broker.jobs import job, shell
from stockade.broker.options import SessionOptions
from stockade.policy.actions import Action, Path
from stockade.policy.settings import SettingKeywords

Reviewer = Callable[[Request], Awaitable[bool | Answer] | bool | Answer]
Resolver = Callable[[str, int], Awaitable[Sequence[str]] | Sequence[str]]


async def _wait(call: Call[T]) -> T:
    """Return the call's value. On cancellation, cancel it and wait for it to end first."""
    future, cancellation = asyncio.wrap_future(call.future), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
            call.cancel()
    if cancellation:
        raise cancellation from future.exception()
    return future.result()


def _on_the_loop(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., Any]
) -> Callable[..., Awaitable[Any]]:
    """Adapt a callback so that it runs on `loop`, and is cancelled when Trio stops waiting."""

    async def in_asyncio(arguments: tuple[Any, ...]) -> Any:
        value = callback(*arguments)
        return await value if inspect.isawaitable(value) else value

    async def in_trio(*arguments: Any) -> Any:
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        future = asyncio.run_coroutine_threadsafe(in_asyncio(arguments), loop)
        future.add_done_callback(lambda _: token.run_sync_soon(done.set))
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()

    return in_trio


def _awaiting(method: Method[P, Awaitable[T]]) -> Method[P, Coroutine[Any, Any, T]]:
    """Forward a Trio method as an asyncio one."""

    @functools.wraps(method)
    async def call(self: Facade[Any], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await _wait(self._portal.submit(method, self._inner, *arguments, **keywords))

    return call


class Job(facade.BaseJob):
    """This is `stockade.Job`, for asyncio."""

    wait = _awaiting(job.Job.wait)
    wait_for = _awaiting(job.Job.wait_for)
    write = _awaiting(job.Job.write)
    suspend = _awaiting(job.Job.suspend)
    stop = _awaiting(job.Job.stop)


class Shell(facade.BaseShell):
    """This is `stockade.Shell`, for asyncio."""

    run = _awaiting(shell.Shell.run)
    aclose = _awaiting(shell.Shell.aclose)

    async def __aenter__(self) -> "Shell":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Events(facade.BaseEvents):
    """This yields a session's events, until it or the session is closed."""

    def __aiter__(self) -> "Events":
        return self

    async def __anext__(self) -> Event:
        if event := await _wait(self._portal.submit(self._next)):
            return event
        raise StopAsyncIteration


class Session(facade.BaseSession):
    """This is `stockade.Session`, for asyncio. Many tasks may call it at once."""

    run = _awaiting(session.Session.run)
    perform = _awaiting(session.Session.perform)
    call_tool = _awaiting(session.Session.call_tool)
    check = _awaiting(session.Session.check)
    checkpoint = _awaiting(session.Session.checkpoint)
    history = _awaiting(session.Session.history)
    diff = _awaiting(session.Session.diff)
    undo = _awaiting(session.Session.undo)
    restore = _awaiting(session.Session.restore)
    set_policy = _awaiting(session.Session.set_policy)
    start = _awaiting(returning(Job, session.Session.start))
    shell = _awaiting(returning(Shell, session.Session.shell))
    expose = _awaiting(returning(Exposure, session.Session.expose))
    listen = _awaiting(session.Session.listen)
    backend = _awaiting(session.Session.backend)
    missing_protections = _awaiting(session.Session.missing_protections)
    offer_download_only = _awaiting(session.Session.offer_download_only)
    jobs = attribute(session.Session, lambda inner: [Job(each) for each in inner.jobs])

    def events(self, *, review: bool = True) -> Events:
        """Listen to what happens from now on. With `review`, the caller must `answer` requests."""
        return self._portal.run_sync(lambda: Events(self._inner.events(review=review)))

    def attach(
        self, action: Action | Mapping[str, Any], **streams: Any
    ) -> contextlib.AbstractAsyncContextManager[Job]:
        """Start a command whose streams the caller relays, as `stockade.Session.attach` does."""
        return _open(Job, self._portal, functools.partial(self._inner.attach, action), **streams)

    def child(
        self,
        workspace: Path | None = None,
        profile: str | None = None,
        reviewer: Reviewer | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> "Opening":
        """Open a session that can do no more than this one, as `stockade.Session.child` does."""
        opener = functools.partial(self._inner.child, workspace, profile)
        return Opening(self._portal, opener, reviewer=reviewer, **settings)

    def fork(self) -> "Opening":
        """Open a copy of this temporary session, as `stockade.Session.fork` does."""
        return Opening(self._portal, self._inner.fork)

    async def aclose(self) -> None:
        """End a session that `open()` returned, as `stockade.Session.aclose` does."""
        await _wait(self._portal.submit(self._inner.aclose))


class Opening:
    """This is `stockade.Opening`, for asyncio."""

    def __init__(self, portal: Portal | None, opener: Opener, /, **keywords: Any) -> None:
        self._portal, self._opener, self._keywords = portal, opener, keywords
        self._block = _open(Session, portal, opener, **keywords)

    async def __aenter__(self) -> Session:
        return await self._block.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._block.__aexit__(kind, error, traceback)

    async def open(self) -> Session:
        """Open the session outside a block. Any task, on any loop, may end it with `aclose`."""
        portal = self._portal or _new_portal()
        call: Call[Session] = portal.submit(
            facade.open_outside_a_block, Session, self._opener, **self._keywords
        )
        try:
            return await _wait(call)
        except asyncio.CancelledError:
            if not call.future.exception() and (too_late := call.future.result()):
                await too_late.aclose()
            raise


def _new_portal() -> Portal:
    return Portal(functools.partial(_on_the_loop, asyncio.get_running_loop()))


@contextlib.asynccontextmanager
async def _open(
    kind: Callable[[Any], T], portal: Portal | None, opener: Opener, /, **keywords: Any
) -> AsyncIterator[T]:
    portal = portal or _new_portal()
    context = OpenContext(portal, opener, keywords)
    try:
        for opened in await _wait(portal.submit(context.entered, kind)):
            with unwinding.exiting_if_forked():
                yield opened
    finally:
        context.call.cancel()
        await _wait(context.call)
        portal.settle()


def open_session(
    workspace: Path | SessionOptions | None = None,
    profile: str | None = None,
    policy: Path | None = None,
    backend: str = "auto",
    reviewer: Reviewer | None = None,
    *,
    temporary: bool = False,
    seed: Path | None = None,
    resolver: Resolver | None = None,
    **settings: Unpack[SettingKeywords],
) -> Opening:
    """Open a session as `stockade.open_session` does, with `async with` or `open()`.

    Callbacks may be plain functions or coroutine functions, and run on the loop that opened it.
    """
    opener = functools.partial(
        session.open_session, workspace, profile, policy, backend, temporary=temporary, seed=seed
    )
    return Opening(None, opener, reviewer=reviewer, resolver=resolver, **settings)
