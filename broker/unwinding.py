"""How a session's block is left: without blocking the event loop, and never in a forked child."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Iterator

import trio

from stockade.backends import descriptor_limit, forks


@contextlib.asynccontextmanager
async def holdings() -> AsyncIterator[contextlib.ExitStack]:
    """Give the stack for what a session holds. It is unwound in a thread, even if cancelled."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(descriptor_limit.room_for_a_session())
        has_begun = False

        def unwind() -> None:
            nonlocal has_begun
            has_begun = True
            stack.close()

        try:
            yield stack
        finally:
            try:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(unwind)
            except RuntimeError:  # with no thread to be had, the `with` unwinds it
                if has_begun:
                    raise


@contextlib.contextmanager
def exiting_if_forked() -> Iterator[None]:
    """End the process at once if it leaves the block as a fork of the one that entered it.

    The child has a copy of the event loop, which shares its epoll instance with the parent's. If it
    ran, it would take the parent's events, stop the parent's commands and remove their folders.
    """
    owner = os.getpid()
    try:
        yield
        forks.refuse_if_inherited(owner)
    except BaseException as error:
        if os.getpid() != owner:
            os._exit(_report(error))
        raise


def _report(error: BaseException) -> int:
    """Print what Python would if the error ended the program, and return the exit code."""
    code = error.code if isinstance(error, SystemExit) else 1
    with contextlib.suppress(Exception):
        if not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        elif not isinstance(code, int | None):
            sys.stderr.write(f"{code}\n")
        sys.stdout.flush()
        sys.stderr.flush()
    return code & 0xFF if isinstance(code, int) else int(code is not None)
