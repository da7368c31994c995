"""The reviewer that asks the person at the terminal."""

import os
import shlex
from collections.abc import Iterator

import trio

from stockade.broker.events import Answer, Request
from stockade.broker.terminal import prompt
from stockade.policy.actions import Run


class TerminalReviewer:
    """Asks on /dev/tty, so that it works whatever stdin and stdout are. One request at a time."""

    def __init__(self) -> None:
        self.keyboard = trio.Lock()
        """Whoever else reads the terminal must hold this while it does."""
        self._turn, self._interruptions = trio.StrictFIFOLock(), 0

    @staticmethod
    def is_possible() -> bool:
        try:
            with open("/dev/tty", "r+b", buffering=0) as terminal:
                return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        except OSError:
            return False

    async def __call__(self, request: Request) -> Answer:
        """Ask. Ctrl-C declines this request, and also those that wait behind it."""
        interruptions = self._interruptions
        async with self._turn:
            if interruptions != self._interruptions:
                return prompt.INTERRUPTED
            with open("/dev/tty", "r+b", buffering=0) as terminal:
                answer = await self._ask(terminal.fileno(), request)
            self._interruptions += answer is prompt.INTERRUPTED
            return answer

    async def _ask(self, terminal: int, request: Request) -> Answer:
        async with self.keyboard:
            os.write(terminal, b"\x1b[0m\r\n")
            lines = question(request, "[s]")
            return await prompt.ask(terminal, lines, request.scopes, request.offers_download)


def question(request: Request, for_the_session: str) -> Iterator[str]:
    """Yield the lines that show a request to a person.

    Nothing is cut short, since the part left out could be the one that matters. What is to
    be allowed comes after its context, which so cannot push it off the screen.
    """
    yield f"stockade: {request.message}"
    if request.program:
        yield f"  asked by: {request.program}"
    if isinstance(action := request.action, Run):
        if request.capability != "run":
            line = action.command
            label = "running under" if request.program else "for"
            yield f"  {label}: {line if isinstance(line, str) else shlex.join(map(str, line))}"
        if action.cwd is not None:
            yield f"  in: {action.cwd}"
        for name, value in (action.env or {}).items():
            yield f"  setting: {name}={shlex.quote(value)}"
        if action.stdin:
            yield f"  input: {os.fsdecode(action.stdin)}"
    if request.capability == "http":
        yield "  an approval covers this method and path, with any query and any body"
    elif request.capability == "git" and request.resource.startswith("push "):
        yield "  an approval covers any push to this ref, even a forced one"
    yield f"  {request.capability}: {request.resource}"
    for prefix in request.prefixes:
        yield f"  {for_the_session} covers: {shlex.join(prefix)} ..."
