"""The process behind a persistent shell.

It is an interactive bash, since that survives errors and interruptions. Its stdin is a socket, on
which it gets each line as the argument of an `eval`, and reports the status. A line runs with
/dev/null in the socket's place, so nothing that it prints can pass for a report.

That `eval` is in a sourced script, where bash does not speak of jobs and terminals. The line itself
travels in a variable, so it needs no temporary file, however long it is. The script is a short
here-string. Bash 5.1 and later pass that through a pipe, but Apple's would need to write it to
/var/tmp or the current folder. So a backend can name a file with the same text in
STOCKADE_LINE_SCRIPT.
"""

import contextlib
import math
import os
import re
import shlex
import signal

import trio

from stockade.backends import forks
from stockade.broker.commands import launch, process_tree
from stockade.broker.commands.guarded import GRANT_LAPSED, Permit
from stockade.broker.commands.process import Stdio
from stockade.broker.commands.running import RunningCommand
from stockade.broker.jobs.job import Background, Perform, Spawn
from stockade.broker.result import Result, Status, Stop, Usage
from stockade.policy.grants import Scope

# Prompts go to stderr, so lines find the real one at 9.
ARGV = (
    "/bin/sh",
    "-c",
    'exec "$0" --norc --noprofile --noediting +H +m -i 9>&2 2>/dev/null',
    launch.SHELL,
)
# To interrupt a line, the broker sends bash SIGURG and kills the line's processes. Bash runs the
# trap once its foreground command is dead, and the trap abandons the rest of the line with SIGINT.
# At the prompt, where BASH_SOURCE is empty, that would crash bash, so there the trap does nothing.
# An interactive bash ignores SIGTERM and would go on with the line, so the other trap exits.
_ABANDON = signal.SIGURG
_SETUP = r"""
set +o history; unset HISTFILE MAILCHECK
readonly __stockade_script="${STOCKADE_LINE_SCRIPT-}"; unset STOCKADE_LINE_SCRIPT
trap '[[ -z ${BASH_SOURCE-} ]] || \builtin kill -INT $$' URG
trap '\builtin exit 143' TERM
"""
_SOURCE = (
    r'if [[ -r $__stockade_script ]]; then \builtin . "$__stockade_script"; '
    r"""else \builtin . /dev/stdin <<<'\builtin eval -- "$__stockade_line"'; fi"""
)
_START_SECONDS, _READ_SECONDS = 30, 5
# Each signal for a line's processes, and how long bash then has to answer.
_INTERRUPTIONS = ((signal.SIGTERM, 0.3), *[(signal.SIGKILL, 0.1)] * 20)
_KILL_PASSES = 100


class Bash(Background):
    """Drives one bash process. A Shell makes a new one whenever the last has exited."""

    running: RunningCommand

    def __init__(self) -> None:
        super().__init__()
        self.cwd, self.status = "", 0
        self.overrides = ""
        """A digest of the lines that may have changed what a name stands for."""
        self.notices: list[str] = []
        """What the next line's result is to say."""
        self._pid = 0
        self._older: set[int] = set()
        """What earlier lines left running."""
        self._lease = trio.CancelScope()
        self._received = b""

    async def open(self, spawn: Spawn, perform: Perform) -> None:
        """Return once bash is ready for a line, or has its result."""
        ours, theirs = forks.socketpair()
        self._channel = trio.SocketStream(trio.socket.from_stdlib_socket(ours))

        async def carry_out() -> Result:
            with theirs, contextlib.closing(self._channel.socket):
                return await perform(Stdio(stdin=theirs.fileno()), self.attend)

        await self.begin(spawn, carry_out)
        try:
            with trio.move_on_after(_START_SECONDS):
                if await self._exchange(_SETUP):
                    self._pid = next(iter((await self._count()).pids), 0)
        finally:
            if not self._pid:
                with trio.CancelScope(shield=True):
                    await self.end(Stop(Status.FAILED, "no_shell", "Bash did not start."))

    async def attend(self, command: RunningCommand) -> None:
        """Stop the shell when a grant expires that a process of an earlier line may still use."""
        self.running = command
        await super().attend(command)
        with self._lease:
            await trio.sleep_forever()
        command.process.stop(GRANT_LAPSED)

    async def settle(self) -> None:
        """Return once bash either has its result, or can be given a line at once."""
        if self._older and not self.result:
            self._note_survivors(await self._count())
        if self.process and (self.process.is_ending or self._lease.cancel_called):
            await self.wait()

    def hold(self, permit: Permit) -> None:
        """Have the shell stopped if a line's permit lapses while its processes may still run."""
        self.running.permits.append(permit)
        self._renew_lease()

    def _renew_lease(self) -> None:
        grants = (grant for permit in self.running.permits[1:] for grant in permit.grants)
        ends = (grant.expires for grant in grants if grant.scope is Scope.SESSION)
        self._lease.deadline = min(ends, default=math.inf)

    def _note_survivors(self, count: process_tree.Count) -> None:
        self._older = set(count.pids) - {self._pid}
        if not self._older:
            del self.running.permits[1:]
        self._renew_lease()

    async def take_stock(self) -> Usage:
        """Return what the line used, and count the next one's CPU time from here."""
        count, meter = await self._count(), self.running.meter
        used, meter.cpu_before = max(count.cpu - meter.cpu_before, 0), count.cpu
        if set(count.pids) <= {self._pid, *self._older}:
            self.running.permits.pop()
        self._note_survivors(count)
        return Usage(used, max(meter.peak_memory, count.memory))

    async def _count(self) -> process_tree.Count:
        meter = self.running.meter
        trees = [(meter.sandbox.pid, meter.limits.memory, meter.marks)]
        return (await trio.to_thread.run_sync(process_tree.of_trees, trees))[0]

    async def _exchange(self, text: str) -> bool:
        """Have bash run some text and report back. False means that it ended instead."""
        token = _token()
        return await self._send(f"{text}\n{_report(token)}\n") and await self._hear(token)

    async def _send(self, text: str) -> bool:
        try:
            await self._channel.send_all(text.encode())
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            await self.wait()
        return not self.result

    async def _hear(self, token: str) -> bool:
        report = re.compile(token.encode() + rb"\0(\d{1,3})\0([^\0]*)\0")
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while not (found := report.search(self._received)):
                if not (data := await self._channel.receive_some()):
                    break
                self._received = self._received[-8192:] + data
            else:
                self.status, self.cwd = int(found[1]) % 256, os.fsdecode(found[2])
                return True
        await self.wait()
        return False

    async def evaluate(self, line: str) -> None:
        """Run a line, and return once bash has reported its status or has ended."""
        begun, done, quoted = _token(), _token(), shlex.quote(line)
        script = f"\\builtin eval -- {quoted} </dev/null 2>&9 9>&-"
        if self.status:
            script = f"(\\builtin exit {self.status}) && \\builtin :; {script}"
        if re.search(r"[$<>]\(", line):  # if that is unclosed, `eval` corrupts bash 5.2's memory
            check = f"\\builtin printf '%s\\n' {quoted} | {launch.SHELL} -O extglob -n 2>&9"
            script = f"{check} || \\builtin return 2; {script}"
        word = _one_word(f"\\builtin unset __stockade_line; {script}")  # `set -a` would export it
        text = f"{_report(begun)}; __stockade_line={word}; {_SOURCE}\n{_report(done)}\n"
        with trio.move_on_after(_READ_SECONDS, shield=True):  # not to be interrupted as it reads
            _ = await self._send(text) and await self._hear(begun)
        await self._hear(done)

    async def _signal_line(self, number: int, to_bash: int = 0) -> bool:
        """Signal the line's processes, and return whether any of them was alive."""
        arguments = self.running.meter.sandbox.pid, number, self._older, self._pid, to_bash
        return await trio.to_thread.run_sync(process_tree.signal_beneath, *arguments)

    async def clear_line(self, why: Stop) -> None:
        """Return once all that the line started is dead, even if that takes ending the shell."""
        for _ in range(_KILL_PASSES):
            if self.result or not await self._signal_line(signal.SIGKILL):
                return
            await trio.sleep(0.005)
        await self.end(why)

    async def interrupt(self, why: Stop) -> None:
        """End the line and all that it started. A shell that will not stop is ended too."""
        for number, patience in _INTERRUPTIONS:
            if self.result:
                return
            await self._signal_line(number, _ABANDON)
            with trio.move_on_after(patience) as waiting:
                await self._exchange("")
            if not waiting.cancelled_caught:
                await self.clear_line(why)
                return
        await self.end(why)


def _token() -> str:
    return os.urandom(8).hex()


def _report(token: str) -> str:
    return f'\\builtin printf %s\\\\0 {token} $? "${{PWD-}}" >&0'


def _one_word(text: str) -> str:
    """Quote text so that no tail of it is a command.

    When bash is interrupted it drops what it has read so far, and would run the rest.
    """
    escaped = re.sub(rb"[^A-Za-z0-9]", lambda match: b"\\%03o" % match[0][0], os.fsencode(text))
    return f"$'{escaped.decode()}'"
