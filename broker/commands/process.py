"""One command in a sandbox: its streams, its deadline and its death.

Its exit, the end of its output and the death of its tree are separate events. The sandbox reports
the exit once the tree is dead, and what is then left in the pipes is all the output there is.
For a command with a mark, the exit is that of its first process, and the rest of its tree is ended
only if the command is stopped or cancelled.
"""

import contextlib
import fcntl
import math
import os
import signal
import struct
import termios
from collections.abc import Awaitable, Callable, Mapping, Sequence

import trio
from msgspec import Struct

from stockade.backends import forks
from stockade.backends.interface import Command, Exit, GitArbiter, Sandbox, SandboxLost
from stockade.broker.commands import marks
from stockade.broker.commands.pipes import CHUNK, Pipes
from stockade.broker.events import Sink, Stream
from stockade.broker.exception_groups import unwrapped
from stockade.broker.result import Status, Stop

_QUICK = 0.005  # a command that ends this soon never needs a task to read its output
_SINK_GRACE = 1.0  # for a sink to take the last output, once it is to be abandoned
_GATHER = 0.001  # a reader that is woken by every small write slows the writer down
_SMALL_READ, _MAX_LEFT_IN_PIPE = 1 << 15, 1 << 20
_NOT_SEEN_TO_DIE = (
    "The command's processes may still be running: its sandbox was told to end, and was not seen "
    "to. A debugger, a frozen cgroup or a hung file system can cause that."
)


class Stdio(Struct, frozen=True):
    """How a command's standard streams are connected."""

    sink: Sink | None = None
    """Gets output as it comes, and holds the command up while it waits."""
    has_stdin: bool = False
    """Whether stdin is a pipe, which takes `input` or `Process.write`."""
    input: bytes | None = None
    stdin: int | None = None
    """A descriptor to read from in place of a pipe. It stays its owner's."""
    merged: bool = False
    """Whether stderr goes to stdout, which keeps their order."""
    terminal: tuple[int, int] | None = None
    """The rows and columns of a terminal of its own, which takes the place of the pipes."""
    on_stop: Callable[[int], object] | None = None
    """It turns on job control on that terminal, and gets each signal that stops the command."""


def timed_out(seconds: float) -> Stop:
    message = f"The command was stopped after {seconds:g} s; allow it more time."
    return Stop(Status.TIMEOUT, "timeout", message)


class Process:
    """Runs one command's process tree in a sandbox. `keep` gets all output, and never waits."""

    def __init__(
        self, sandbox: Sandbox, pipes: Pipes, stdio: Stdio, keep: Sink, mark: int | None = None
    ) -> None:
        self._mark = mark
        self._sandbox, self._stdio, self._keep = sandbox, stdio, keep
        self._pipes, self._outputs = pipes, pipes.readers
        self._stdin: trio.lowlevel.FdStream | None = None
        self._terminal: int | None = None
        self._stops: trio.lowlevel.FdStream | None = None
        self._running, self._delivering = trio.CancelScope(), trio.CancelScope()
        self._dead = trio.Event()
        self._why: Stop | None = None
        self.has_started = False
        self.notices: list[str] = []
        self.stopped: Stop | None = None
        """Why the broker ended it, if it had not exited by then."""
        self.exit: Exit | None = None
        """None at the end if the sandbox was lost."""

    async def run(
        self,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        git: GitArbiter,
        attend: Callable[[], Awaitable[None]] | None,
        watch: Callable[[], Awaitable[None]],
    ) -> None:
        """Start the command before any checkpoint, and pass on its output until it has ended.

        `attend` runs beside it, and so does `watch` unless it ends at once. This returns, or is
        cancelled, only once the whole tree is dead. Raises SandboxLost if the sandbox had died
        before the command could start.
        """
        try:
            self._start(argv, cwd, env, git)
            self.has_started = True
            with self._delivering, unwrapped():
                await self._supervise(attend, watch)
        finally:
            if self.has_started and not self.is_over:
                await self._end(signal.SIGKILL)
            if self._delivering.cancelled_caught:
                self.drain()
                self.notices.append("`on_output` did not return in time, and missed some output.")
            if getattr(self._sandbox, "may_have_outlived_closing", False):
                self.notices.append(_NOT_SEEN_TO_DIE)
            self._close()

    def _start(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], git: GitArbiter
    ) -> None:
        stdio, (stdout, stderr) = self._stdio, self._pipes.writers
        stdin, stderr = stdio.stdin, stdout if stdio.merged else stderr
        stops = None
        with contextlib.ExitStack() as stack:
            if stdio.terminal and stdio.on_stop:
                ours, stops = forks.pipe()
                stack.callback(os.close, stops)
                self._stops = trio.lowlevel.FdStream(ours)
            if stdio.terminal:
                controller, self._terminal = self._sandbox.open_terminal()
                self._outputs = {"stdout": controller}
                os.set_blocking(controller, False)
                self._stdin = trio.lowlevel.FdStream(os.dup(controller))
                self.resize(*stdio.terminal)
                stdin = stdout = stderr = self._terminal
            elif stdio.has_stdin:
                stdin, ours = forks.pipe()
                stack.callback(os.close, stdin)
                self._stdin = trio.lowlevel.FdStream(ours)
            stack.enter_context(forks.by_backend())
            self._sandbox.start(
                Command(
                    argv,
                    cwd,
                    env,
                    stdin,
                    stdout,
                    stderr,
                    bool(stdio.terminal),
                    git,
                    stops,
                    self._mark,
                )
            )

    async def _supervise(
        self, attend: Callable[[], Awaitable[None]] | None, watch: Callable[[], Awaitable[None]]
    ) -> None:
        if attend is None and self._stdio.input is None:
            with trio.move_on_at(min(trio.current_time() + _QUICK, self._running.deadline)):
                await self._wait()
                if self._pipes.are_empty():
                    return
        async with trio.open_nursery() as pumps:
            for stream in self._outputs:
                pumps.start_soon(self._pump, stream)
            async with trio.open_nursery() as attendants:
                for attendant in filter(None, (attend, watch, self._feed, self._report_stops)):
                    attendants.start_soon(attendant)
                with self._running:
                    await self._wait()
                if not self.is_over:
                    self.stopped = self._why
                    await self._end(signal.SIGTERM, signal.SIGKILL)
                attendants.cancel_scope.cancel()
            for descriptor in self._outputs.values():
                trio.lowlevel.notify_closing(descriptor)  # wakes its pump

    async def _feed(self) -> None:
        if self._stdio.input is not None:
            await self.write(self._stdio.input)
            self.close_stdin()

    async def _report_stops(self) -> None:
        if self._stops and self._stdio.on_stop:
            async for numbers in self._stops:
                self._stdio.on_stop(numbers[-1])

    async def _wait(self) -> None:
        try:
            if not self.is_over:
                self.exit = await self._sandbox.wait()
        except SandboxLost:
            await self._sandbox.aclose()
        self._dead.set()

    async def _end(self, *signals: int) -> None:
        """Send each signal in turn until the tree is dead, and at last destroy the sandbox."""
        if mark := self._mark:
            root, then = self._sandbox.pid, self._end_first
            if await marks.end(root, lambda other: other <= mark, *signals, then=then) is not None:
                self._dead.set()
                return
        for number in () if mark else signals:
            self._sandbox.signal(number, everyone=True)
            with trio.move_on_after(marks.GRACE, shield=True):
                await self._wait()
                return
        await self._sandbox.aclose()
        self._dead.set()

    async def _end_first(self, number: int) -> None:
        """Wait for the first process, which may have been started too late to get the signal."""
        if number == signal.SIGKILL:
            self._sandbox.signal(number)
        with contextlib.suppress(SandboxLost):
            self.exit = await self._sandbox.wait()

    async def _pump(self, stream: Stream) -> None:
        """Pass on one stream until the tree is dead and the pipe is empty."""
        descriptor, sink, left = self._outputs[stream], self._stdio.sink, _MAX_LEFT_IN_PIPE
        while left > 0:  # another of the session's commands may have been handed the pipe
            try:
                data = os.read(descriptor, CHUNK)
            except BlockingIOError:
                if self.is_over:
                    return
                with contextlib.suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_readable(descriptor)
                continue
            if not data:
                return
            self._keep(stream, data)
            try:
                if sink and isinstance(pending := sink(stream, data), Awaitable):
                    await pending
            except BrokenPipeError:
                os.close(self._outputs.pop(stream))
                return
            if self.is_over:
                left -= len(data)
            elif len(data) < _SMALL_READ and self._terminal is None:
                await trio.sleep(_GATHER)
            else:
                await trio.lowlevel.checkpoint()

    def drain(self) -> None:
        """Keep all that has been written so far, without passing it to the sink."""
        for stream, descriptor in self._outputs.items():
            with contextlib.suppress(BlockingIOError):
                for _ in range(_MAX_LEFT_IN_PIPE // CHUNK):
                    if data := os.read(descriptor, CHUNK):
                        self._keep(stream, data)
                    if len(data) < CHUNK:
                        break

    def _close(self) -> None:
        if self._stops:
            self._stops.close()
        if self._terminal is not None:
            while self._outputs:
                os.close(self._outputs.popitem()[1])
            os.close(self._terminal)
            self._terminal = None
        self.close_stdin()

    @property
    def is_over(self) -> bool:
        """Whether its whole tree is dead."""
        return self._dead.is_set()

    async def wait_until_dead(self) -> None:
        await self._dead.wait()

    def abandon_sink_at(self, deadline: float) -> None:
        """Shortly after the deadline, cancel a sink that is still waiting and kill the command."""
        self._delivering.deadline = min(self._delivering.deadline, deadline + _SINK_GRACE)

    @property
    def is_ending(self) -> bool:
        """Whether it is dead, or has been told to stop and may live for a moment more."""
        return self.is_over or self._running.cancel_called

    @property
    def overdue(self) -> Stop | None:
        """Why it was to be stopped, if its first process exited before that was done."""
        is_due = self._running.deadline <= trio.current_time()
        return self._why if is_due and self._why and self._why.reason != "timeout" else None

    async def end_the_rest(self) -> None:
        """End the processes that have outlived the first. This cannot be cancelled."""
        await self._end(signal.SIGTERM, signal.SIGKILL)

    def stop(self, why: Stop) -> None:
        self.stop_at(-math.inf, why)

    def stop_at(self, deadline: float, why: Stop) -> None:
        """Have the command sent SIGTERM and then SIGKILL at the deadline. The earliest stands."""
        if deadline < self._running.deadline and not self._running.cancel_called:
            self._running.deadline, self._why = deadline, why

    def signal(self, number: int, *, everyone: bool = False) -> None:
        if not self.is_over:
            self._sandbox.signal(number, everyone=everyone)

    async def is_suspended(self) -> bool:
        """Return whether none of its processes can run just now."""
        from stockade.broker.commands import process_tree

        found = await trio.to_thread.run_sync(process_tree.is_stopped, self._sandbox.pid)
        return found or self.is_over

    async def write(self, data: bytes) -> bool:
        """Send input. False means that the command reads no more."""
        try:
            if self._stdin:
                await self._stdin.send_all(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            return False
        return self._stdin is not None

    def close_stdin(self) -> None:
        """End the command's input. A terminal cannot be half closed, so it gets a Ctrl-D."""
        if self._terminal is not None and self._stdin:
            with contextlib.suppress(BlockingIOError):
                os.write(self._stdin.fileno(), b"\x04")
        elif self._stdin:
            self._stdin.close()
            self._stdin = None

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal is not None:
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))
