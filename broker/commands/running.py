"""One command, from getting a sandbox to giving it back.

    async with RunningCommand(...) as command:    # takes a sandbox, and meters it
        result = await command.run(begin, attend)  # runs it under the guard, with proxy access

However the block is left, the command's processes are dead, its connections are closed, the guard
has checked the workspace after it, and its sandbox is back in the pool or destroyed.
Under `keep_processes`, a Keeper takes over the processes that outlive its first, and the sandbox.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

import trio

from stockade.backends.interface import Exit, SandboxLost
from stockade.broker.authorization.authorizer import ActionRecord
from stockade.broker.commands import exit_status
from stockade.broker.commands.capture import Output
from stockade.broker.commands.git_arbiter import GitArbiter
from stockade.broker.commands.guarded import (
    GRANT_LAPSED,
    NARROWED,
    GuardedSandbox,
    Permit,
    SandboxServices,
)
from stockade.broker.commands.launch import Launch
from stockade.broker.commands.live_denials import Attempt, LiveDenials
from stockade.broker.commands.pipes import Pipes
from stockade.broker.commands.pool import PooledSandbox
from stockade.broker.commands.process import Process, Stdio, timed_out
from stockade.broker.commands.watchdog import Meter
from stockade.broker.events import Event, EventKind, Stream
from stockade.broker.lifecycle import Begin
from stockade.broker.network.connections import Observer
from stockade.broker.result import BACKGROUND_ENDED, Denial, Result, Status, Stop, Usage
from stockade.policy import limits
from stockade.policy.access import Widening
from stockade.policy.actions import Run
from stockade.policy.confinement import Confinement
from stockade.policy.grants import Grant, Scope
from stockade.policy.snapshot import Snapshot

if TYPE_CHECKING:
    from stockade.broker.commands.denials import Reporter
    from stockade.broker.commands.keeper import Keeper

Attendant = Callable[["RunningCommand"], Awaitable[None]]
"""Runs beside a job or a shell from when it starts, and is cancelled when it ends."""

_LEFT_RUNNING = (
    f"{BACKGROUND_ENDED} when the command exited; to keep one, start it as a job, or set "
    "`keep_processes`."
)
_ENDED_WITH_APPROVALS = (
    f"{BACKGROUND_ENDED} when the command exited, as they would have kept what was "
    "approved for it alone; to keep one, start it as a job, or without `read`, `write` and `hosts`."
)
_ENDED_WITH_SHELL = f"{BACKGROUND_ENDED} with the shell."
_APART = (
    "Processes that earlier commands left are still running, but this command could not see or "
    "signal them, as the policy or a root has changed since they started."
)


class CommandServices(SandboxServices, frozen=True):
    """What all of a session's commands share."""

    new_repositories: set[tuple[str, int]] = set()
    """The git folders that commands have made, which may still be given a first remote."""
    running: list["RunningCommand"] = []
    """The commands that are inside their `async with`."""
    keepers: list["Keeper"] = []
    """The sandboxes in which processes may outlive their commands, oldest first."""


class RunningCommand(GuardedSandbox):
    """Owns one command's sandbox, process, proxy access and limits."""

    _services: CommandServices

    def __init__(
        self,
        services: CommandServices,
        launch: Launch,
        stdio: Stdio,
        snapshot: Snapshot,
        confinement: Confinement,
        widening: Widening,
        *,
        is_lasting: bool,
    ) -> None:
        """A lasting command is a job or a shell, which must not occupy the survivors' sandbox."""
        super().__init__(services, snapshot, confinement, widening)
        self.action_id = launch.record.ticket.id
        self._launch, self._stdio, self._is_lasting = launch, stdio, is_lasting
        made = services.new_repositories
        self._git = GitArbiter(lambda: services.guard.snapshot, widening, made)
        self._output = Output(snapshot.policy.limits.output)
        is_own_action = isinstance(launch.record.action, Run) and not launch.is_shell
        self._announced = launch.record if is_own_action else None
        """The action whose OUTPUT events carry the output. A search and a shell have none."""
        self._live = LiveDenials(services.events, self.action_id, self._denials_among)
        self._keeper: Keeper | None = None
        """It lends the sandbox, if the command's processes may outlive it."""
        self._own_pipes: Pipes | None = None
        self._exit: Exit | None = None
        self._has_started = self._is_adopted = self._has_ended_freely = False

    async def __aenter__(self) -> "RunningCommand":
        """Raises Unavailable if no sandbox can be built."""
        services, confinement = self._services, self._confinement
        services.excludes.update(self._snapshot, confinement)
        async with contextlib.AsyncExitStack() as stack:
            pooled = self._pooled = await self._take_sandbox()
            self.sandbox, keeper = pooled.sandbox, self._keeper
            stack.push_async_callback(self._give_sandbox_back)
            if keeper:
                self._own_pipes = Pipes()
            pipes, mark = self._own_pipes or pooled.pipes, keeper.mark if keeper else None
            self.process = Process(self.sandbox, pipes, self._stdio, self._keep, mark)
            self.meter = Meter(self.sandbox, self.process, confinement, pooled.cpu_seconds)
            if mark and keeper and keeper.has_survivors:
                from stockade.broker.commands.process_tree import cpu_of_the_reaped

                self.meter.marks, keeper.command_meter = range(mark + 1), self.meter
                self.meter.cpu_before = cpu_of_the_reaped(self.sandbox.pid)
            stack.enter_context(services.watchdog.watching(self.meter))
            services.running.append(self)
            stack.callback(services.running.remove, self)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._last_trace = self.sandbox.trace()  # after this the sandbox may be another command's
        await self._stack.aclose()

    async def _take_sandbox(self) -> PooledSandbox:
        """Return the sandbox that holds the survivors, if it is free and will do, or another."""
        services, confinement = self._services, self._confinement
        if not confinement.keep_processes or self._widening or self._launch.is_shell:
            return await services.pool.take(confinement, may_be_warm=not self._widening)
        from stockade.broker.commands.keeper import Keeper

        await services.pool.gateway.prepare_for_command()
        free = [each for each in services.keepers if each.mark is None and not each.is_ending]
        for keeper in () if self._is_lasting else reversed(free):
            if keeper.suits(self._snapshot, confinement):
                self._keeper = keeper
                return await keeper.lend()
        if free and not self._is_lasting:
            self.notices.append(_APART)
        pooled = await services.pool.take(confinement, may_be_warm=True)
        self._keeper = Keeper(services, pooled, self._snapshot, self._launch, services.keepers)
        return pooled

    async def _give_sandbox_back(self) -> None:
        """Keep the sandbox warm only if it is still what the pool built, and is safe to share."""
        pooled, ending = self._pooled, self._exit
        if self._is_adopted and not self._has_ended_freely:  # its first process may have gone first
            await self.process.end_the_rest()
        has_strays = self._has_started and not (ending and ending.others == self._is_adopted)
        if self._keeper and not await self._keeper.take_back(
            self._own_pipes, ending.cpu_seconds if ending else 0, is_sound=not has_strays
        ):
            return
        has_failed = self.failure or (self._keeper and self._keeper.failure)
        is_unchanged = self._confinement is pooled.confinement and not has_failed
        # A signal that is meant for a shell's line must never find the next command.
        is_spent = self._widening or self._launch.is_shell or self.sandbox.exceeded()
        if ending and is_unchanged and not is_spent:
            pooled.cpu_seconds += ending.cpu_seconds
            self._services.pool.keep_warm(pooled)
        else:
            await pooled.aclose()

    async def run(self, begin: Begin, attend: Attendant | None) -> Result:
        """Start the command, wait until its whole tree is dead, and return its result.

        Raises SandboxLost if the sandbox had died before the command could start.
        """
        launch, process = self._launch, self.process
        async with self._services.guard.guarding(self, self._snapshot):
            self.permits.append(Permit(launch.needs, grants := begin()))
            self._set_deadlines(grants, is_job_or_shell=attend is not None)
            observer = Observer(self._live.announce, self._program_at)
            with (self._keeper or self._pooled.proxy).serving(
                launch.record, observer
            ) as self._connections:
                attendant = attend and functools.partial(attend, self)
                watch = functools.partial(self._live.follow, self.sandbox)
                try:
                    await process.run(
                        launch.argv, launch.cwd, launch.env, self._git, attendant, watch
                    )
                except SandboxLost:
                    if self._keeper:  # which finds out whether its survivors still live
                        self._keeper.takes_commands = False
                    raise
                finally:
                    denials = await self._leave_survivors()
        result = exit_status.of_exit(process.exit, launch.argv[0], launch.cwd)
        code = -result.signal if result.signal else result.exit_code
        watchdog = self._services.watchdog
        limit = await watchdog.judge(self.meter, None if launch.is_shell else code, self._output)
        if self.failure:
            message = f"The command was ended, as {self.failure}."
            result = Result(Status.FAILED, "sandbox_lost", message)
        limit = limit or (process.overdue if self._is_adopted else None)
        if stop := process.stopped or (
            NARROWED if self.failure and self._exceeds_policy else limit
        ):
            stop.put_into(result)
        self._has_ended_freely = not stop
        if self.meter.peak_memory > (result.usage.peak_memory if result.usage else 0):
            seconds = result.usage.cpu_seconds if result.usage else self.meter.cpu
            result.usage = Usage(seconds, self.meter.peak_memory)
        if process.exit and process.exit.others and not (self._keeper or process.stopped):
            widened = _ENDED_WITH_APPROVALS if self._confinement.keep_processes else _LEFT_RUNNING
            self.notices.append(_ENDED_WITH_SHELL if launch.is_shell else widened)
        result.denials = denials if self._keeper else self._connections.denials
        self.notices += process.notices
        if launch.is_shell:  # its lines have had its output, and are explained one by one
            result.backend, result.notices = self._pooled.backend, self.notices
        else:
            self._explain(result, self._output, launch.cwd)
        return result

    async def _leave_survivors(self) -> list[Denial]:
        """Hand what is still running to the Keeper, and return the denials that it held."""
        self._exit, self._has_started = self.process.exit, self.process.has_started
        if not self._keeper:
            return []
        denials = self._keeper.denials()
        if self._exit and self._exit.others:
            await self._keeper.adopt(self.permits[0], self.dotenvs)
            self._is_adopted = True
        return denials

    def stop(self, why: Stop) -> None:
        self.process.stop(why)

    def _set_deadlines(self, grants: Sequence[Grant], *, is_job_or_shell: bool) -> None:
        """Have the command stopped at its timeout, or when a grant for the session expires."""
        for grant in grants:
            if grant.scope is Scope.SESSION:
                self.process.stop_at(grant.expires, GRANT_LAPSED)
        timeout = self._confinement.limits.seconds(self._launch.timeout)
        if not is_job_or_shell:
            timeout = timeout or limits.USUAL_TIMEOUT
            self.process.abandon_sink_at(trio.current_time() + timeout)
        if timeout and not self._launch.is_shell:
            self.process.stop_at(trio.current_time() + timeout, timed_out(timeout))

    def begin_line(self, record: ActionRecord) -> None:
        """Attribute a shell's output, requests and denials to one line, until `end_line`."""
        self.sandbox.forget_attempts()
        self.meter.peak_memory, self._announced = 0, record
        self._connections.hand_over(record)
        self._live.hand_over(record.ticket.id)

    async def end_line(self, result: Result, cwd: str) -> None:
        """Complete the result of a shell's line, as `run` does that of a command.

        What a background process prints from here on goes to the next line.
        """
        output, self._output = self._output, Output(self._followed_policy.limits.output)
        self._announced = None
        if not self.process.is_over:
            result.denials += self._connections.hand_over(self._launch.record)
            await self._services.guard.check_after(self)
            if limit := await self._services.watchdog.judge(self.meter, result.exit_code, output):
                limit.put_into(result)
        self._explain(result, output, cwd)
        self._live.hand_over(self.action_id, self.sandbox.trace().attempts)

    def _keep(self, stream: Stream, data: bytes) -> None:
        self._output.add(stream, data)
        if record := self._announced:
            event = Event(EventKind.OUTPUT, record.ticket.id, stream=stream, data=data)
            self._services.events.emit(event)

    def _explain(self, result: Result, output: Output, cwd: str) -> None:
        """Put the output, the notices and what the sandbox stopped into the result."""
        services, trace = self._services, self.sandbox.trace()
        output.put_into(result)
        result.backend = self._pooled.backend
        result.notices += self.notices
        self.notices.clear()
        services.placeholders.keep(trace.named)
        refused, self._git.refused = self._git.refused, []
        if trace.attempts or refused or result.denials or result.status is Status.FAILED:
            for command in services.running:
                services.placeholders.learn(command.sandbox.trace().attempts)
            self._reporter().explain(result, trace, refused, cwd, self._launch.argv)
            for denial in result.denials:
                self._live.announce(denial)
            self._live.catch_up(self.sandbox)

    def _reporter(self) -> "Reporter":
        from stockade.broker.commands.denials import Reporter

        services, gateway = self._services, self._services.pool.gateway
        for command in services.running:
            gateway.learn(command.sandbox.trace().attempts)
        snapshot, ports = services.guard.snapshot, gateway.session_ports
        return Reporter(snapshot, self._confinement, self._widening, ports, services.host)

    def _denials_among(self, attempts: list[Attempt]) -> list[Denial]:
        return self._reporter().among(attempts, self._launch.cwd, self._launch.argv)
