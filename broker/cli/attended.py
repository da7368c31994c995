"""What `run` and `agent` share: a session that a person may be attending, and its outcome."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import click
import trio

from stockade.backends.interface import Unavailable
from stockade.broker.cli.options import F, source_of
from stockade.broker.events import Event, EventKind, Reviewer
from stockade.broker.exception_groups import unwrapped
from stockade.broker.result import BACKGROUND_ENDED, HistoryError, Result, Status
from stockade.broker.rpc import remote_review
from stockade.broker.session import Session, open_from
from stockade.broker.terminal.console import Console
from stockade.broker.terminal.stdio import say


def options(function: F) -> F:
    """Add the flags that `session` reads, besides those of the policy."""
    function = click.option(
        "--no-prompt", is_flag=True, help="Leave requests to `stockade approve`."
    )(function)
    return click.option(
        "--expose",
        "ports",
        multiple=True,
        type=click.IntRange(1, 65535),
        metavar="PORT",
        help="Make the command's server reachable at 127.0.0.1:PORT.",
    )(function)


@contextlib.asynccontextmanager
async def session(
    flags: dict[str, Any], wrapped: Callable[[Reviewer], Reviewer] = lambda reviewer: reviewer
) -> AsyncIterator[tuple[Session, Console]]:
    """Open a session whose requests go to this terminal, and to `stockade approve`."""
    source, console = source_of(flags), Console()
    reviewer = wrapped(console) if console.is_possible() and not flags["no_prompt"] else None
    async with (
        open_from(source, flags["backend"], reviewer) as opened,
        remote_review.offered(opened, source.host) as console.other_reviewers,
    ):
        with unwrapped():
            async with trio.open_nursery() as nursery:
                # An agent runs for long enough that `stockade approve` may be started for it.
                if (reviewer or source.agent) and await _may_ask_about_hosts(opened):
                    nursery.start_soon(opened.offer_download_only)
                if opened.has_history:
                    await _take_checkpoint(opened)
        # This builds a sandbox, which can be kept only if it trusts the authority.
        for port in dict.fromkeys(flags["ports"]):
            await expose(opened, port)
        yield opened, console


async def _may_ask_about_hosts(session: Session) -> bool:
    """Return False if the network is open or closed as a whole, or if nothing is ever asked."""
    decision = await session.check("connect", "unlisted.invalid")
    return decision.reason not in ("in_scope", "profile_network", "approval_never")


async def _take_checkpoint(session: Session) -> None:
    """Record the workspace now, so that the person hears of any gaps before the command starts."""
    try:
        async with progress_of(session):
            notices = (await session.checkpoint()).notices
    except HistoryError as error:
        raise Unavailable(str(error), "or pass --no-history") from None
    for notice in notices:
        say(notice)


@contextlib.asynccontextmanager
async def progress_of(session: Session) -> AsyncIterator[None]:
    """Say how far a long checkpoint has come, during the block."""

    async def tell(events: trio.MemoryReceiveChannel[Event]) -> None:
        async for event in events:
            if event.kind is EventKind.PROGRESS and event.notice:
                say(event.notice)

    with session.events(review=False) as events, unwrapped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tell, events)
            yield
            nursery.cancel_scope.cancel()


async def expose(session: Session, port: int) -> None:
    """Forward the host's port to the same one in the sandbox, or raise Unavailable."""
    try:
        await session.expose(port, host_port=port)
    except OSError as error:
        cause = f"port {port} cannot be exposed ({error.strerror})"
        raise Unavailable(cause, "have the server use another") from None


def tell_outcome(result: Result) -> None:
    """Print the notices, and why the command ended unless its own output shows that."""
    for notice in result.notices:
        if not notice.startswith(BACKGROUND_ENDED):  # the session ends too, so nothing keeps them
            say(notice)
    if result.reason not in ("exited", "signalled") and result.status is not Status.BLOCKED:
        say(result.message)
