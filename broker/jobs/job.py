"""Runs commands in the background, and keeps their latest output to be read from a cursor."""

import codecs
import math
import os
import signal
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import trio
from msgspec import Struct
from msgspec.structs import replace

from stockade.backends import forks
from stockade.broker import validation
from stockade.broker.commands.process import Process, Stdio
from stockade.broker.commands.running import Attendant, RunningCommand
from stockade.broker.events import Stream, new_id
from stockade.broker.result import CANCELLED, Result, Status, Stop
from stockade.policy.actions import Path

Spawn = Callable[[Callable[[], Awaitable[None]]], None]
"""Starts a task in a nursery that outlasts the call."""
Perform = Callable[[Stdio, Attendant], Awaitable[Result]]
"""Takes one command through the lifecycle."""

_ENDED_JOBS = 64  # how many stay listed
_SUSPEND_PAUSE, _SUSPEND_LIMIT = 0.005, 5  # seconds
_STOPPED = Stop(Status.CANCELLED, "stopped", "The job was stopped.")


class Chunk(Struct, frozen=True):
    text: str
    cursor: int
    """Where the next read goes on. It counts characters since the job began."""
    dropped: int
    """How many characters before `text` were no longer kept."""


class OutputBuffer:
    """Keeps the last `limit` characters of both streams, in the order in which they arrived."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: deque[str] = deque()
        self._start = self.end = 0
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}

    def add(self, stream: Stream, data: bytes, *, is_last: bool = False) -> None:
        if text := self._decoders[stream].decode(data, is_last):
            self._pieces.append(text)
            self.end += len(text)
        while (excess := self.end - self._start - self._limit) > 0:
            first = self._pieces.popleft()
            if len(first) > excess:
                self._pieces.appendleft(first[excess:])
            self._start += min(excess, len(first))

    def read(self, cursor: int, limit: int | None) -> Chunk:
        start = min(max(cursor, self._start), self.end)
        pieces, reached = [], self.end
        for piece in reversed(self._pieces):
            if reached <= start:
                break
            pieces.append(piece)
            reached -= len(piece)
        text = "".join(reversed(pieces))[start - reached :][:limit]
        return Chunk(text, start + len(text), max(start - cursor, 0))


class Background:
    """A command that a task of its own takes through the lifecycle, while the caller goes on."""

    def __init__(self) -> None:
        self.process: Process | None = None
        """It is None again once there is a result, so that an ended job keeps no sandbox."""
        self.result: Result | None = None
        self._changed = trio.Event()
        self._scope = trio.CancelScope()

    async def begin(self, spawn: Spawn, perform: Callable[[], Awaitable[Result]]) -> None:
        """Return once the command runs or was refused. If this is cancelled, nothing is left."""

        async def carry_out() -> None:
            result = CANCELLED.result()
            try:
                with self._scope:
                    result = await perform()
            finally:
                self.process, self.result = None, result
                self.announce()

        spawn(carry_out)
        try:
            await self.wait(lambda: self.process)
        except BaseException:
            self._scope.cancel()
            with trio.CancelScope(shield=True):
                await self.wait()
            raise

    async def attend(self, command: RunningCommand) -> None:
        self.process = command.process
        self.announce()

    def announce(self) -> None:
        """Have each `wait` test its condition again."""
        self._changed.set()
        self._changed = trio.Event()

    async def wait(
        self, holds: Callable[[], object] = lambda: False, timeout: float | None = None
    ) -> None:
        """Wait until the command has its result, the condition holds, or the time has passed."""
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await trio.lowlevel.checkpoint()
            while not (self.result or holds()):
                await self._changed.wait()

    async def end(self, why: Stop) -> Result:
        """Stop the command, unless it has ended, and return its result."""
        if self.process:
            self.process.stop(why)
        await self.wait()
        assert self.result is not None
        return self.result


class Job:
    """A command in the background, made by `Session.start` or `Session.attach`.

    A job that was refused has its `result` from the start.
    """

    def __init__(self, command: str | Sequence[Path], limit: int) -> None:
        self.id = new_id()
        self.command = command
        self._buffer = OutputBuffer(limit)
        self._owner, self._own_background = os.getpid(), Background()
        self._writing = trio.Lock()

    @property
    def _background(self) -> Background:
        forks.refuse_if_inherited(self._owner)
        return self._own_background

    async def _start(self, spawn: Spawn, perform: Perform, stdio: Stdio) -> None:
        def keep(stream: Stream, data: bytes) -> None:
            self._buffer.add(stream, data)
            self._background.announce()

        async def carry_out() -> Result:
            result = await perform(replace(stdio, sink=stdio.sink or keep), self._background.attend)
            self._buffer.add("stdout", b"", is_last=True)
            self._buffer.add("stderr", b"", is_last=True)
            return result

        await self._background.begin(spawn, carry_out)

    @property
    def result(self) -> Result | None:
        """How the job ended, or None while it runs."""
        return self._background.result

    def read(self, cursor: int = 0, limit: int | None = None) -> Chunk:
        """Return the output of both streams from `cursor` on, as far as it has come."""
        if cursor < 0 or (limit is not None and limit < 1):
            raise ValueError("A cursor is 0 or more, and a limit 1 or more.")
        return self._buffer.read(cursor, limit)

    async def wait(self, timeout: float | None = None) -> Result | None:
        """Wait for the job's result. Return None if it still runs after `timeout` seconds."""
        await self._background.wait(timeout=timeout)
        return self.result

    async def wait_for(
        self, pattern: str, timeout: float | None = None, cursor: int = 0
    ) -> Chunk | None:
        """Return the output from `cursor` to the end of the first match of an RE2 expression.

        Returns None if the job ends or the time passes first. Raises ValueError for a bad pattern.
        """
        import re2

        options = re2.Options()
        options.log_errors = False
        try:
            expression = re2.compile(f"(?m){pattern}", options)
        except re2.error as error:
            raise ValueError(f"{pattern!r} is no regular expression: {error}.") from None

        def match() -> Chunk | None:
            chunk = self.read(cursor)
            if found := expression.search(chunk.text):
                end = chunk.cursor - len(chunk.text) + found.end()
                return Chunk(chunk.text[: found.end()], end, chunk.dropped)
            return None

        first = None

        def has_matched() -> bool:
            nonlocal first
            first = match()
            return first is not None

        await self._background.wait(has_matched, timeout)
        return first or match()

    async def write(self, data: str | bytes) -> bool:
        """Send input, waiting while the job is slow to read. False means that it reads no more.

        On a terminal "\\x03" is Ctrl-C, and "\\x04" the end of input.
        """
        async with self._writing:
            process = self._background.process
            encoded = data.encode() if isinstance(data, str) else data
            return process is not None and await process.write(encoded)

    def close_stdin(self) -> None:
        """End the job's input. On a terminal, this types Ctrl-D."""
        if self._background.process:
            self._background.process.close_stdin()

    def resize(self, rows: int, columns: int) -> None:
        """Set the size of the job's terminal, if it has one."""
        size = checked_size(rows, columns)
        if self._background.process:
            self._background.process.resize(*size)

    def signal(self, number: int) -> None:
        """Send a signal to the job's process group."""
        validation.signal_number(number)
        if self._background.process:
            self._background.process.signal(number)

    async def suspend(self) -> bool:
        """Stop every process of the job until `resume`, and return once none of them runs.

        Its timeout goes on counting. If its processes keep continuing each other, this resumes them
        all and returns False.
        """
        if not (process := self._background.process):
            return True
        with trio.move_on_after(_SUSPEND_LIMIT):
            quiet_passes = 0
            while quiet_passes < 2:  # processes are looked at one by one, so one pass can mislead
                process.signal(signal.SIGSTOP, everyone=True)
                await trio.sleep(_SUSPEND_PAUSE)
                quiet_passes = quiet_passes + 1 if await process.is_suspended() else 0
            return True
        self.resume()
        return False

    def resume(self) -> None:
        """Continue every process of the job that is stopped."""
        if self._background.process:
            self._background.process.signal(signal.SIGCONT, everyone=True)

    async def stop(self) -> Result:
        """End its whole tree, with SIGTERM and a moment later SIGKILL."""
        return await self._background.end(_STOPPED)


def drop_oldest_ended(jobs: dict[str, Job]) -> None:
    """Keep a table of jobs from growing without bound. Those that still run all stay."""
    for identity in [key for key, job in jobs.items() if job.result][:-_ENDED_JOBS]:
        del jobs[identity]


def checked_size(rows: int, columns: int) -> tuple[int, int]:
    if not all(isinstance(size, int) and 0 < size < 1 << 16 for size in (rows, columns)):
        raise ValueError("A terminal has from 1 to 65535 rows and columns.")
    return rows, columns
