"""A shell that lasts from one line to the next.

It is an interactive bash, since that survives errors and interruptions. Its stdin is a socket, on
which it gets each line as the argument of an `eval`, and reports the status. A line runs with
/dev/null in the socket's place, so nothing that it prints can pass for a report.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct

from stockade.broker import census, launches, outcome, validation
from stockade.broker.authority import Authority, Errand, Work
from stockade.broker.capture import Output
from stockade.broker.events import Event, EventKind, Events
from stockade.broker.jobs import Background, Spawn
from stockade.broker.pipes import Stream
from stockade.broker.process import Sink, Stop, Wiring, timed_out
from stockade.broker.result import Result, Status
from stockade.broker.runner import Runner, Running
from stockade.policy import limits, shell
from stockade.policy.actions import Run
from stockade.policy.decision import Need
from stockade.policy.grants import Scope

# Prompts go to stderr, so lines find the real one at 9.
ARGV = (
    "/bin/sh",
    "-c",
    'exec "$0" --norc --noprofile --noediting +H +m -i 9>&2 2>/dev/null',
    launches.SHELL,
)
# A trap runs once the foreground command is dead, and this one then abandons the rest of the line.
_ABANDON = signal.SIGURG
_SETUP = "set +o history; unset HISTFILE MAILCHECK; trap '\\builtin kill -INT $$' URG\n"
_REPORT = '\n\\builtin printf %s\\\\0 {} $? "${{PWD-}}" >&0\n'
_START_SECONDS = 30
_INTERRUPTIONS, _BETWEEN_INTERRUPTIONS = 10, 0.1
_CLOSED = Stop(Status.CANCELLED, "shell_closed", "The shell was closed.")
_RESTARTED = "The last shell had ended, so this is a new one, without its variables and directory."


class Parts(Struct, frozen=True):
    """What a shell uses of its session."""

    authority: Authority
    runner: Runner
    events: Events
    spawn: Spawn
    carry_out: Callable[[Callable[[], Awaitable[Work]]], Awaitable[Result]]
    launch: Callable[[Wiring], Awaitable[Result]]


class Bash(Background):
    """One process, from its start to its end."""

    def __init__(self) -> None:
        super().__init__()
        self.cwd, self.pid, self.status = "", 0, 0
        self.rebindings = ""
        """A digest of the lines that may have changed what a name stands for."""
        self._received = b""

    async def open(self, parts: Parts, sink: Sink) -> None:
        ours, theirs = socket.socketpair()
        self._channel = trio.SocketStream(trio.socket.from_stdlib_socket(ours))

        async def carry_out() -> Result:
            with theirs, contextlib.closing(self._channel.socket):
                stdin = theirs.fileno()
                return await parts.launch(Wiring(sink, self.attend, stdin=stdin, is_lasting=True))

        await self.begin(parts.spawn, carry_out)
        try:
            with trio.move_on_after(_START_SECONDS):
                if await self.exchange(_SETUP) and (running := parts.runner.find(self.process)):
                    self.running: Running = running
                    self.pid = next(iter(await self.members()), 0)
        finally:
            if not self.pid:
                with trio.CancelScope(shield=True):
                    await self.end(Stop(Status.FAILED, "no_shell", "Bash did not start."))

    async def members(self) -> list[int]:
        return await trio.to_thread.run_sync(census.pids_beneath, self.running.ward.sandbox.pid)

    async def exchange(self, text: str) -> bool:
        """Have it run some text. False means that it ended instead."""
        token = os.urandom(8).hex()
        report = re.compile(token.encode() + rb"\0(\d{1,3})\0([^\0]*)\0")
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await self._channel.send_all(os.fsencode(text + _REPORT.format(token)))
            while data := await self._channel.receive_some():
                self._received = self._received[-8192:] + data
                if found := report.search(self._received):
                    self.status, self.cwd = int(found[1]) % 256, os.fsdecode(found[2])
                    return True
        await self.until(lambda: False)
        return False

    async def evaluate(self, line: str) -> bool:
        last_status = f"(\\builtin exit {self.status}) && \\builtin :; " if self.status else ""
        # In a sourced file, bash does not speak of jobs and terminals.
        script = shlex.quote(f"\\builtin eval -- {shlex.quote(line)} </dev/null 2>&9 9>&-")
        return await self.exchange(f"{last_status}\\builtin . /dev/stdin <<<{script}")

    async def kill_all_but(self, older: set[int]) -> None:
        root = self.running.ward.sandbox.pid
        await trio.to_thread.run_sync(census.kill_beneath, root, older - {self.pid}, self.pid)

    async def interrupt(self, older: set[int], why: Stop) -> None:
        """End the line and all that it started. A shell that will not stop is ended too."""
        for _ in range(_INTERRUPTIONS):
            if self.result or self.process is None:
                return
            self.process.signal(_ABANDON)
            await trio.sleep(0.01)  # for the signal to arrive before the command dies
            await self.kill_all_but(older)
            with trio.move_on_after(_BETWEEN_INTERRUPTIONS):
                await self.exchange("")
                await self.kill_all_but(older)
                return
        await self.end(why)


class Shell:
    """Made by `Session.shell`. Lines take turns, and keep directory, variables and functions."""

    def __init__(self, parts: Parts, overrides: object) -> None:
        self._overrides = parts.authority.digest(repr(overrides)) if overrides else ""
        self.id = os.urandom(6).hex()
        self._parts, self._bash = parts, Bash()
        self._turn = trio.Lock()
        self._output = Output(parts.authority.policy.limits.output)
        self._errand: Errand | None = None
        self._is_closed = False

    @property
    def result(self) -> Result | None:
        """Why it was refused or has ended. None while it is open."""
        return self._bash.result

    async def _open(self) -> None:
        self._bash.rebindings = self._overrides
        await self._bash.open(self._parts, self._keep)

    def _keep(self, stream: Stream, data: bytes) -> None:
        """What a background process prints between two lines goes to the later one."""
        self._output.add(stream, data)
        if self._errand and self._parts.events:
            identity = self._errand.ticket.id
            self._parts.events.emit(Event(EventKind.OUTPUT, identity, stream=stream, data=data))

    async def run(self, line: str, *, timeout: float | None = None) -> Result:
        """A timeout or a cancellation ends all that the line started, and keeps the shell.

        After `exit` or a limit, the next line gets a new shell. After the policy has ended the
        shell, or it was closed, every line gets the result that says so.
        """
        async with self._turn:
            notices = []
            if (ended := self.result) and ended.backend and ended.status is not Status.CANCELLED:
                self._bash, notices = Bash(), [_RESTARTED]
                if self._is_closed:
                    self._bash.result = Result(_CLOSED.status, _CLOSED.reason, _CLOSED.message)
                else:
                    await self._open()
            result = await self._parts.carry_out(lambda: self._prepare(line, timeout))
            result.notices[:0] = notices if result.backend else ()
            return result

    async def _prepare(self, line: str, timeout: float | None) -> Work:
        action = Run(validation.text("line", line), timeout=validation.seconds("timeout", timeout))
        errand = self._parts.authority.errand("run", action, (self.id, line))
        needs = [] if self.result else [launches.command_need(line, self._bash.rebindings)]
        return errand, needs, lambda: self._act(errand, needs, line, action.timeout)

    async def _act(
        self, errand: Errand, needs: list[Need], line: str, timeout: float | None
    ) -> Result:
        bash, authority, runner = self._bash, self._parts.authority, self._parts.runner
        older = set() if bash.result else set(await bash.members())
        if ended := bash.result:
            return Result(ended.status, ended.reason, ended.message, ended.denials)
        grants = authority.spend(errand.ticket, needs)
        if shell.rebinds(line):
            bash.rebindings = authority.digest((bash.rebindings, line))
        self._parts.events.emit(Event(EventKind.STARTED, errand.ticket.id, action=errand.action))
        timeout = authority.policy.limits.seconds(timeout) or limits.USUAL_TIMEOUT
        self._errand, cwd, stop = errand, bash.cwd, None
        runner.begin_line(bash.running, errand, needs, grants)
        try:
            with trio.move_on_after(timeout) as waiting:
                await bash.evaluate(line)
            if waiting.cancelled_caught:
                await bash.interrupt(older, stop := timed_out(timeout))
            elif any(grant.scope is Scope.ONCE for grant in grants) and not bash.result:
                await bash.kill_all_but(older)  # the approval was for the line, not for the shell
        except BaseException:
            with trio.CancelScope(shield=True):
                await bash.interrupt(older, Stop(Status.FAILED, "cancelled", _CLOSED.message))
            raise
        finally:
            result = self._conclude(stop)
            with trio.CancelScope(shield=True):
                await runner.end_line(bash.running, result, cwd)
        return result

    def _conclude(self, stop: Stop | None) -> Result:
        bash = self._bash
        if ended := bash.result:
            result = Result(ended.status, ended.reason, ended.message, notices=ended.notices)
            result.exit_code, result.signal = ended.exit_code, ended.signal
        else:
            assert bash.process is not None
            bash.process.drain()
            result = outcome.of_code(bash.status)
        if stop:
            result.exit_code = None
            stop.put_into(result)
        self._output.put_into(result)
        self._output, self._errand = Output(self._parts.authority.policy.limits.output), None
        return result

    async def aclose(self) -> None:
        """End the shell and all that it started."""
        self._is_closed = True
        with trio.CancelScope(shield=True):
            await self._bash.end(_CLOSED)

    async def __aenter__(self) -> "Shell":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
