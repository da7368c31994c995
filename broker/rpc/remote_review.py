"""Lets `stockade approve` answer the requests of a session in another process.

Each session listens on a socket that no sandboxed command can reach, and has a link to it in the
state folder. Both sides send one JSON object a line. The session sends `Greeting`, and then a
`Question` for each request that is or becomes open, and again without lines when it closes. The
reviewer sends `Reply`.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Sized
from typing import TypeVar

import msgspec
import trio
from msgspec import Struct

from stockade.broker.events import Answer, EventKind, Request
from stockade.broker.exception_groups import unwrapped
from stockade.broker.session import Session
from stockade.broker.terminal import prompt
from stockade.broker.terminal.reviewer import question
from stockade.broker.terminal.stdio import say
from stockade.policy.escaping import printable
from stockade.policy.grants import Scope
from stockade.policy.scan.environment import HostEnvironment

PROTOCOL = 1
_LOOK_AGAIN = 0.2  # for new sessions, in seconds
_GONE = (trio.BrokenResourceError, OSError, msgspec.DecodeError)

M = TypeVar("M", bound=Struct)


class Greeting(Struct, frozen=True):
    protocol: int
    workspace: str
    """As it is shown to a person."""


class Question(Struct, frozen=True):
    id: str
    lines: tuple[str, ...] = ()
    scopes: tuple[Scope, ...] = ()
    offers_download: bool = False


class Reply(Struct, frozen=True):
    id: str
    answer: Answer


def _folder(host: HostEnvironment) -> str:
    return f"{host.state}/sessions"


async def _send(stream: trio.SocketStream, message: Struct) -> None:
    await stream.send_all(msgspec.json.encode(message) + b"\n")


class _Reader:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream, self._unread = stream, bytearray()

    async def next(self, kind: type[M]) -> M:
        """Return the next message. Raises one of `_GONE` at the end of the stream."""
        while (end := self._unread.find(b"\n")) < 0:
            if not (data := await self._stream.receive_some()):
                raise ConnectionResetError
            self._unread += data
        line, self._unread = self._unread[:end], self._unread[end + 1 :]
        return msgspec.json.decode(line, type=kind)


@contextlib.asynccontextmanager
async def offered(session: Session, host: HostEnvironment) -> AsyncIterator[Sized]:
    """Let `stockade approve` find the session during the block, and yield those that have."""
    attending: set[trio.SocketStream] = set()
    try:
        os.makedirs(_folder(host), mode=0o700, exist_ok=True)
        bound = await session.listen(f"{_folder(host)}/{os.urandom(6).hex()}")
    except OSError:  # the audit log is in the same folder, and its failure names the cause
        bound = None
    if bound is None:
        yield attending
        return

    async def attend(stream: trio.SocketStream) -> None:
        attending.add(stream)
        with contextlib.suppress(*_GONE), unwrapped():
            await _attend(session, stream)
        attending.remove(stream)

    with trio.socket.from_stdlib_socket(bound) as listener, unwrapped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, attend, [trio.SocketListener(listener)])
            yield attending
            nursery.cancel_scope.cancel()


async def _attend(session: Session, stream: trio.SocketStream) -> None:
    """Serve one reviewer, who counts as such from its first message until it hangs up."""

    async def show(request: Request) -> None:
        lines = tuple(map(printable, question(request, "[s]")))
        await _send(stream, Question(request.id, lines, request.scopes, request.offers_download))

    async def take_replies() -> None:
        with contextlib.suppress(*_GONE):
            while True:
                reply = await reader.next(Reply)
                session.answer(reply.id, reply.answer)
        nursery.cancel_scope.cancel()

    reader = _Reader(stream)
    await _send(stream, Greeting(PROTOCOL, printable(session.workspace)))
    await reader.next(Greeting)
    with session.events() as events:
        waiting = session.requests  # with no checkpoint since, so that each comes exactly once
        async with trio.open_nursery() as nursery:
            nursery.start_soon(take_replies)
            for request in waiting:
                await show(request)
            async for event in events:
                if event.request and event.kind is EventKind.APPROVAL_REQUESTED:
                    await show(event.request)
                elif event.request:
                    await _send(stream, Question(event.request.id))
            nursery.cancel_scope.cancel()


class Reviewer:
    """Puts the requests of the user's sessions to the person at one terminal, one at a time."""

    def __init__(self, host: HostEnvironment, workspace: str | None, terminal: int) -> None:
        self._folder, self._terminal = _folder(host), terminal
        self._workspace = workspace and printable(workspace)
        self._turn, self._running = trio.StrictFIFOLock(), trio.CancelScope()

    async def run(self) -> None:
        """Follow each session that runs or starts, until the person presses Ctrl-C."""
        known: set[str] = set()
        with self._running:
            async with trio.open_nursery() as nursery:
                while True:
                    names = set(os.listdir(self._folder) if os.path.isdir(self._folder) else ())
                    for name in names - known:
                        nursery.start_soon(self._follow, f"{self._folder}/{name}")
                    known = names
                    await trio.sleep(_LOOK_AGAIN)

    async def _follow(self, link: str) -> None:
        with contextlib.suppress(*_GONE):
            async with await trio.open_unix_socket(os.path.realpath(link)) as stream:
                reader = _Reader(stream)
                greeting = await reader.next(Greeting)
                if greeting.protocol != PROTOCOL:
                    say(f"the session in {greeting.workspace} is of another release")
                elif self._workspace in (None, greeting.workspace):
                    await _send(stream, greeting)
                    await self._review(stream, reader, greeting.workspace)

    async def _review(self, stream: trio.SocketStream, reader: _Reader, workspace: str) -> None:
        open_questions: dict[str, trio.CancelScope] = {}

        async def ask(asked: Question, scope: trio.CancelScope) -> None:
            with scope, contextlib.suppress(*_GONE):
                async with self._turn:
                    lines = ("", f"In {workspace}:", *asked.lines)
                    answer = await prompt.ask(
                        self._terminal, lines, asked.scopes, asked.offers_download
                    )
                    await _send(stream, Reply(asked.id, answer))
                    if answer is prompt.INTERRUPTED:
                        self._running.cancel()

        async with trio.open_nursery() as nursery:
            if not self._turn.locked():
                say(f"answering for a session in {workspace}")
            with contextlib.suppress(*_GONE):
                while True:
                    asked = await reader.next(Question)
                    if asked.lines:
                        open_questions[asked.id] = trio.CancelScope()
                        nursery.start_soon(ask, asked, open_questions[asked.id])
                    elif scope := open_questions.pop(asked.id, None):
                        scope.cancel()
            nursery.cancel_scope.cancel()
