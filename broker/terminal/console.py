"""Shares the person's terminal between a command's output and Stockade's questions."""

import contextlib
import math
import os
import termios
import tty
from collections import deque
from collections.abc import Callable, Sized

import trio

from stockade.broker.events import Answer, Request, Stream
from stockade.broker.terminal import prompt
from stockade.broker.terminal.reviewer import TerminalReviewer, question
from stockade.broker.terminal.screen import Screen
from stockade.broker.terminal.stdio import is_in_foreground, write_all

_MAX_HELD = 16 << 20  # bytes of output, after which the command has to wait for the answer
_PATIENCE = 2.0  # how long a question waits for the person to finish typing to the command
_STUCK = 5.0  # a write that takes this long has a reader that waits, such as a pager
_IN_USE = Answer(False, note="another program is using the terminal")


class Console(TerminalReviewer):
    """A reviewer that also writes a command's output, and holds it back while a question is open.

    The command goes on working meanwhile, so that an agent is not stopped while nobody answers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.screen = Screen()
        self.last_key = self.last_output = -math.inf
        """When the command was last sent a key, and when it last wrote: infinite during a write."""
        self.repaint: Callable[[], None] | None = None
        """Has the command draw its screen again. It is set while the command has the terminal."""
        self._on_screen = {descriptor for descriptor in (1, 2) if os.isatty(descriptor)}
        self._writing = {descriptor: trio.Lock() for descriptor in (1, 2)}
        self._held: deque[tuple[int, bytes]] = deque()
        self._held_bytes = 0
        self._is_asking = self._is_releasing = False
        self._released = trio.Event()
        self.other_reviewers: Sized = ()

    async def write(self, stream: Stream, data: bytes) -> None:
        """Pass on output. A slow reader holds up the command, but not its timeout."""
        descriptor = 1 if stream == "stdout" else 2
        while self._is_releasing or self._held_bytes > _MAX_HELD:
            await self._released.wait()
        if self._is_asking:
            self._held.append((descriptor, data))
            self._held_bytes += len(data)
        else:
            await self._write(descriptor, data)

    async def _write(self, descriptor: int, data: bytes) -> None:
        async with self._writing[descriptor]:
            self.last_output = math.inf
            if descriptor in self._on_screen:
                self.screen.note(data)
            try:
                await trio.to_thread.run_sync(write_all, descriptor, data, abandon_on_cancel=True)
            finally:
                self.last_output = trio.current_time()

    async def drain(self) -> None:
        """Wait until no question is open, and all that was held back has been written."""
        while self._is_asking or self._is_releasing:
            await self._released.wait()

    async def _ask(self, terminal: int, request: Request) -> Answer:
        while not is_in_foreground(terminal):
            await trio.sleep(0.1)
        # Two readers would each get some of the keys, and a sentence could shrink to an answer.
        while not (self.repaint or termios.tcgetattr(terminal)[tty.LFLAG] & termios.ICANON):
            if not self.other_reviewers:
                return _IN_USE
            await trio.sleep(0.1)
        with trio.move_on_after(_PATIENCE):
            while (quiet := self.last_key + prompt.QUIET_SECONDS) > trio.current_time():
                await trio.sleep_until(quiet)
        async with self.keyboard:
            self._is_asking = True
            try:
                with trio.move_on_after(_STUCK):
                    for lock in self._writing.values():
                        async with lock:
                            pass
                return await self._interrupt(terminal, request)
            finally:
                self._is_asking = False
                if not self._is_releasing:  # in a task, so that the answer waits for no reader
                    self._is_releasing = True
                    trio.lowlevel.spawn_system_task(self._release)

    async def _interrupt(self, terminal: int, request: Request) -> Answer:
        write_all(terminal, self.screen.interruption().before)
        try:
            lines = question(request, "[s]")
            return await prompt.ask(terminal, lines, request.scopes, request.offers_download)
        finally:
            ending = self.screen.interruption()  # the terminal may have been resized
            with contextlib.suppress(OSError):
                write_all(terminal, ending.after)
            if ending.needs_repaint and self.repaint:
                self.repaint()

    async def _release(self) -> None:
        """Write what was held back, until the next question opens.

        A reader that has gone shows at the command's next write.
        """
        while self._held and not self._is_asking:
            descriptor, data = self._held.popleft()
            self._held_bytes -= len(data)
            with contextlib.suppress(OSError):
                await self._write(descriptor, data)
        self._is_releasing = False
        self._released.set()
        self._released = trio.Event()
