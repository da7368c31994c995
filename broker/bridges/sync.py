"""This is the session for blocking code. Its methods are those of `stockade.Session`.

An exception such as KeyboardInterrupt cancels a call, and is raised once all that the call started
is dead.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Unpack

import trio

from stockade.broker import session
from stockade.broker.bridges import facade
from stockade.broker.bridges.facade import Exposure, Facade, Method, P, T, attribute, returning
from stockade.broker.bridges.portal import Call, OpenContext, Opener, Portal
from stockade.broker.events import Answer, Event, Request
from stockade.broker.jobs import job, shell
from stockade.broker.options import SessionOptions
from stockade.broker.result import Result
from stockade.broker.terminal.reviewer import TerminalReviewer
from stockade.policy.actions import Action, Data, Path, Run
from stockade.policy.settings import SettingKeywords

Reviewer = Callable[[Request], bool | Answer] | TerminalReviewer
Resolver = Callable[[str, int], Sequence[str]]
Sink = Callable[[Literal["stdout", "stderr"], bytes], None]


def _wait(call: Call[T]) -> T:
    """Return the call's value. If interrupted, cancel it and wait for it to end first."""
    try:
        return call.future.result()
    except BaseException:
        call.cancel()
        concurrent.futures.wait([call.future])
        raise


def _in_a_thread(callback: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Adapt a callback so that it runs in a thread, which is abandoned on cancellation."""
    return functools.partial(trio.to_thread.run_sync, callback, abandon_on_cancel=True)


def _blocking(method: Method[P, Awaitable[T]]) -> Method[P, T]:
    """Forward a Trio method as a blocking one."""

    @functools.wraps(method)
    def call(self: Facade[Any], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return _wait(self._portal.submit(method, self._inner, *arguments, **keywords))

    return call


class Job(facade.BaseJob):
    """This is `stockade.Job`, for blocking code."""

    wait = _blocking(job.Job.wait)
    wait_for = _blocking(job.Job.wait_for)
    write = _blocking(job.Job.write)
    suspend = _blocking(job.Job.suspend)
    stop = _blocking(job.Job.stop)


class Shell(facade.BaseShell):
    """This is `stockade.Shell`, for blocking code."""

    run = _blocking(shell.Shell.run)
    close = _blocking(shell.Shell.aclose)

    def __enter__(self) -> "Shell":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Events(facade.BaseEvents):
    """This yields a session's events, until it or the session is closed."""

    def __iter__(self) -> "Events":
        return self

    def __next__(self) -> Event:
        if event := _wait(self._portal.submit(self._next)):
            return event
        raise StopIteration


class Session(facade.BaseSession):
    """This is `stockade.Session`, for blocking code. Many threads may call it at once."""

    call_tool = _blocking(session.Session.call_tool)
    check = _blocking(session.Session.check)
    checkpoint = _blocking(session.Session.checkpoint)
    history = _blocking(session.Session.history)
    diff = _blocking(session.Session.diff)
    undo = _blocking(session.Session.undo)
    restore = _blocking(session.Session.restore)
    set_policy = _blocking(session.Session.set_policy)
    start = _blocking(returning(Job, session.Session.start))
    shell = _blocking(returning(Shell, session.Session.shell))
    expose = _blocking(returning(Exposure, session.Session.expose))
    listen = _blocking(session.Session.listen)
    backend = _blocking(session.Session.backend)
    missing_protections = _blocking(session.Session.missing_protections)
    offer_download_only = _blocking(session.Session.offer_download_only)
    jobs = attribute(session.Session, lambda inner: [Job(each) for each in inner.jobs])

    # These two are written out because `on_output` has another type here: nothing would await it.
    def run(
        self,
        command: str | Sequence[Path],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float | None = None,
        read: Sequence[Path] = (),
        write: Sequence[Path] = (),
        hosts: Sequence[str] = (),
        on_output: Sink | None = None,
        merged: bool = False,
    ) -> Result:
        """Run a command and wait for it. This is short for `perform(Run(...))`."""
        action = Run(command, cwd, env, stdin, timeout, read, write, hosts)
        return self.perform(action, on_output=on_output, merged=merged)

    def perform(
        self,
        action: Action | Mapping[str, Any],
        *,
        on_output: Sink | None = None,
        merged: bool = False,
    ) -> Result:
        """Decide on an action, and carry it out if it is allowed, as `stockade.Session` does."""
        call = self._portal.submit(self._inner.perform, action, on_output=on_output, merged=merged)
        return _wait(call)

    def events(self, *, review: bool = True) -> Events:
        """Listen to what happens from now on. With `review`, the caller must `answer` requests."""
        return self._portal.run_sync(lambda: Events(self._inner.events(review=review)))

    def attach(
        self, action: Action | Mapping[str, Any], **streams: Any
    ) -> contextlib.AbstractContextManager[Job]:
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

    def close(self) -> None:
        """End a session that `open()` returned, as `stockade.Session.aclose` does."""
        _wait(self._portal.submit(self._inner.aclose))


class Opening:
    """This is `stockade.Opening`, for blocking code."""

    def __init__(self, portal: Portal, opener: Opener, /, **keywords: Any) -> None:
        self._portal, self._opener, self._keywords = portal, opener, keywords
        self._block = _open(Session, portal, opener, **keywords)

    def __enter__(self) -> Session:
        return self._block.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._block.__exit__(kind, error, traceback)

    def open(self) -> Session:
        """Open the session outside a block. Any thread may use it, and end it with `close`."""
        work = facade.open_outside_a_block
        call: Call[Session] = self._portal.submit(work, Session, self._opener, **self._keywords)
        try:
            return _wait(call)
        except BaseException:
            if not call.future.exception() and (too_late := call.future.result()):
                too_late.close()
            raise


@contextlib.contextmanager
def _open(
    kind: Callable[[Any], T], portal: Portal, opener: Opener, /, **keywords: Any
) -> Iterator[T]:
    context = OpenContext(portal, opener, keywords)
    try:
        yield from _wait(portal.submit(context.entered, kind))
    finally:
        if not portal.is_inherited:  # or the session goes on in the parent
            context.call.cancel()
            _wait(context.call)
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
    """Open a session as `stockade.open_session` does, with `with` or `open()`.

    Callbacks are plain functions. Each call runs in a thread of its own, and may use the session.
    """
    opener = functools.partial(
        session.open_session, workspace, profile, policy, backend, temporary=temporary, seed=seed
    )
    return Opening(Portal(_in_a_thread), opener, reviewer=reviewer, resolver=resolver, **settings)
