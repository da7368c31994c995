"""A shell that lasts from one line to the next. Each line is decided like a command."""

import trio

from stockade.broker import validation
from stockade.broker.authorization.authorizer import Authorizer
from stockade.broker.commands import exit_status
from stockade.broker.commands.guarded import Permit
from stockade.broker.commands.process import Stdio, timed_out
from stockade.broker.commands.runner import Runner
from stockade.broker.commands.running import Attendant
from stockade.broker.events import new_id
from stockade.broker.jobs.bash_driver import Bash
from stockade.broker.jobs.job import Spawn
from stockade.broker.lifecycle import Begin, Lifecycle, Operation
from stockade.broker.result import Result, Status, Stop
from stockade.policy import limits
from stockade.policy.actions import Run
from stockade.policy.grants import Scope
from stockade.policy.needs import CommandNeed
from stockade.policy.rules import shell_parser

_CLOSED = Stop(Status.CANCELLED, "shell_closed", "The shell was closed.")
_LOST = Stop(Status.FAILED, "no_shell", "The shell was ended, as a line could not be stopped.")
_RESTARTED = "This is a new shell, without the variables and directory of the last, which ended:"


class Shell:
    """A persistent shell, made by `Session.shell`.

    Its lines take turns, and keep their directory, variables and functions for the next.
    """

    def __init__(
        self,
        action: Run,
        lifecycle: Lifecycle,
        authorizer: Authorizer,
        runner: Runner,
        spawn: Spawn,
    ) -> None:
        """`action` is the command that starts bash, and is run again whenever bash has exited."""
        self.id = new_id()
        self._action, self._lifecycle, self._authorizer = action, lifecycle, authorizer
        self._runner, self._spawn, self._bash = runner, spawn, Bash()
        self._turn = trio.StrictFIFOLock()
        self._is_closed = False

    @property
    def result(self) -> Result | None:
        """Why the shell was refused or has ended, or None while it is open."""
        return self._bash.result

    async def _open(self) -> None:
        async def perform(stdio: Stdio, attend: Attendant) -> Result:
            return await self._lifecycle.perform(
                lambda: self._runner.prepare(
                    validation.checked_run(self._action), stdio, attend, is_shell=True
                )
            )

        bash, env = Bash(), self._action.env
        bash.overrides = self._authorizer.digest(repr(env)) if env else ""
        await bash.open(self._spawn, perform)
        self._bash = bash  # not sooner, so that after a cancellation the next line tries again
        if self._is_closed:
            await self.aclose()

    async def run(self, line: str, *, timeout: float | None = None) -> Result:
        """Run one line. A timeout or a cancellation ends all that it started, and keeps the shell.

        After `exit` or a limit, the next line gets a new shell. After the policy has ended the
        shell, or it was closed, every line gets the result that says so.
        """

        async def validate() -> Operation:
            return _Line(self._bash, self._authorizer, self.id, line, timeout)

        async with self._turn:
            await self._bash.settle()
            if (ended := self.result) and ended.backend and ended.status is not Status.CANCELLED:
                if self._is_closed:
                    return _CLOSED.result()
                await self._open()
                self._bash.notices.append(f"{_RESTARTED} {ended.message}")
            return await self._lifecycle.perform(validate)

    async def aclose(self) -> None:
        """End the shell and all that it started."""
        self._is_closed = True
        with trio.CancelScope(shield=True):
            await self._bash.end(_CLOSED)

    async def __aenter__(self) -> "Shell":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class _Line(Operation):
    """One line on its way through the lifecycle. It runs in the shell's RunningCommand."""

    def __init__(
        self, bash: Bash, authorizer: Authorizer, shell_id: str, line: str, timeout: float | None
    ) -> None:
        self._bash, self._authorizer = bash, authorizer
        self._line = validation.text("line", line)
        self._timeout = validation.seconds("timeout", timeout)
        action = Run(self._line, timeout=self._timeout)
        self.record = authorizer.record("run", action, (shell_id, self._line))
        self.needs = [] if bash.result else [CommandNeed(self._line, bash.overrides)]
        self.is_recorded = True

    def for_history(self) -> tuple[str, str]:
        return "command", self._line

    async def run(self, begin: Begin) -> Result:
        bash, line = self._bash, self._line
        await bash.settle()  # a reviewer may have taken minutes
        if ended := bash.result:
            if ended.reason in ("exited", "signalled"):  # which would pass for the line's status
                return Result(Status.FAILED, "no_shell", "The shell ended before the line ran.")
            return Result(ended.status, ended.reason, ended.message, list(ended.denials))
        bash.hold(Permit(self.needs, grants := begin()))
        if shell_parser.rebinds(line):
            bash.overrides = self._authorizer.digest((bash.overrides, line))
        timeout = self._authorizer.policy.limits.seconds(self._timeout) or limits.USUAL_TIMEOUT
        cwd, stop, is_done = bash.cwd, None, False
        bash.running.begin_line(self.record)
        try:
            with trio.move_on_after(timeout):
                await bash.evaluate(line)
                is_done = True
        finally:
            with trio.CancelScope(shield=True):
                if not is_done:
                    await bash.interrupt(stop := timed_out(timeout))
                elif any(grant.scope is Scope.ONCE for grant in grants):
                    await bash.clear_line(_LOST)  # the approval was for the line, not the shell
                result = await self._conclude(stop)
                await bash.running.end_line(result, cwd)
        result.notices[:0], bash.notices = bash.notices, []
        return result

    async def _conclude(self, stop: Stop | None) -> Result:
        """Return the line's status, or the shell's if that has ended under the line."""
        bash, process = self._bash, self._bash.running.process
        usage = None if bash.result else await bash.take_stock()
        if process.is_ending:
            await bash.wait()
        if ended := bash.result:
            result = Result(ended.status, ended.reason, ended.message, usage=usage)
            result.denials, result.notices = list(ended.denials), list(ended.notices)
            result.exit_code, result.signal = ended.exit_code, ended.signal
        else:
            process.drain()
            result = exit_status.of_code(bash.status, usage)
        if stop and not (ended and process.stopped):
            result.exit_code = None
            stop.put_into(result)
        return result
