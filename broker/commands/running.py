"""One command, from getting a sandbox to giving it back.

    async with RunningCommand(...) as command:    # takes a sandbox, and meters it
        result = await command.run(begin, attend)  # runs it under the guard, with proxy access

However the block is left, the command's processes are dead, its connections are closed, the guard
has checked the workspace after it, and its sandbox is back in the pool or destroyed.
"""

import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from stockade.backends.interface import Trace, Unavailable
from stockade.broker.authorization.authorizer import ActionRecord
from stockade.broker.commands import exit_status
from stockade.broker.commands.capture import Output
from stockade.broker.commands.git_arbiter import GitArbiter
from stockade.broker.commands.launch import Launch
from stockade.broker.commands.live_denials import Attempt, LiveDenials
from stockade.broker.commands.pool import Pool
from stockade.broker.commands.process import Process, Stdio, timed_out
from stockade.broker.commands.watchdog import Meter, Watchdog
from stockade.broker.events import Event, EventKind, Events, Stream
from stockade.broker.guard.guard import Guard
from stockade.broker.guard.writer import Writer
from stockade.broker.lifecycle import Begin
from stockade.broker.network.connections import Observer
from stockade.broker.result import Denial, Result, Status, Stop, Usage
from stockade.broker.storage.git_excludes import GitExcludes
from stockade.broker.storage.placeholders import Placeholders
from stockade.policy import limits
from stockade.policy.access import Widening
from stockade.policy.actions import Run
from stockade.policy.confinement import Confinement, compile_policy
from stockade.policy.grants import Grant, Scope
from stockade.policy.needs import Need
from stockade.policy.profiles import Effect
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.snapshot import Snapshot

if TYPE_CHECKING:
    from stockade.broker.commands.denials import Reporter

Attendant = Callable[["RunningCommand"], Awaitable[None]]
"""Runs beside a job or a shell from when it starts, and is cancelled when it ends."""

GRANT_LAPSED = Stop(
    Status.CANCELLED,
    "grant_lapsed",
    "The command was ended, as an approval that it used has lapsed.",
)
_NARROWED = Stop(
    Status.CANCELLED,
    "policy_narrowed",
    "The command was ended, as the policy no longer allows all that it had.",
)


class Permit(Struct, frozen=True):
    """The needs that were allowed for a command or a shell's line, and the grants that it took."""

    needs: Sequence[Need]
    grants: Sequence[Grant]


class CommandServices(Struct, frozen=True):
    """What all of a session's commands share."""

    guard: Guard
    pool: Pool
    watchdog: Watchdog
    events: Events
    placeholders: Placeholders
    host: HostEnvironment
    excludes: GitExcludes = field(default_factory=GitExcludes)
    new_repositories: set[tuple[str, int]] = set()
    """The git folders that commands have made, which may still be given a first remote."""
    running: list["RunningCommand"] = []
    """The commands that are inside their `async with`."""


class RunningCommand(Writer):
    """Owns one command's sandbox, process, proxy access and limits."""

    def __init__(
        self,
        services: CommandServices,
        launch: Launch,
        stdio: Stdio,
        snapshot: Snapshot,
        confinement: Confinement,
        widening: Widening,
    ) -> None:
        """`confinement` is what `snapshot` compiles to, with `widening`."""
        super().__init__(widening.write)
        self.action_id = launch.record.ticket.id
        self._services, self._launch, self._stdio = services, launch, stdio
        self._snapshot, self._confinement, self._widening = snapshot, confinement, widening
        self._followed_policy = snapshot.policy
        self._exceeds_policy = False
        made = services.new_repositories
        self._git = GitArbiter(lambda: services.guard.snapshot, widening, made)
        self._output = Output(snapshot.policy.limits.output)
        is_own_action = isinstance(launch.record.action, Run) and not launch.is_shell
        self._announced = launch.record if is_own_action else None
        """The action whose OUTPUT events carry the output. A search and a shell have none."""
        self._live = LiveDenials(services.events, self.action_id, self._denials_among)
        self._last_trace: Trace | None = None
        self.permits: list[Permit] = []
        """Its own, and for a shell those of the lines whose processes may still run."""

    async def __aenter__(self) -> "RunningCommand":
        """Raises Unavailable if no sandbox can be built."""
        services, confinement = self._services, self._confinement
        services.excludes.update(self._snapshot, confinement)
        async with contextlib.AsyncExitStack() as stack:
            self._pooled = await services.pool.take(confinement, may_be_warm=not self._widening)
            stack.push_async_callback(self._give_sandbox_back)
            self.sandbox = self._pooled.sandbox
            self.process = Process(self.sandbox, self._pooled.pipes, self._stdio, self._keep)
            self.meter = Meter(self.sandbox, self.process, confinement, self._pooled.cpu_seconds)
            stack.enter_context(services.watchdog.watching(self.meter))
            services.running.append(self)
            stack.callback(services.running.remove, self)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._last_trace = self.sandbox.trace()  # after this the sandbox may be another command's
        await self._stack.aclose()

    def may_have_written_unwatched(self) -> bool:
        """Return whether it may have made a hard link since the last call.

        A write by that name gives no event for the file's other names, and the link may be gone.
        """
        trace = self._last_trace or self.sandbox.trace()
        has_linked, trace.links = trace.links, False
        return has_linked or not trace.prevented

    async def _give_sandbox_back(self) -> None:
        """Keep the sandbox warm only if it is still what the pool built, and is safe to share."""
        pooled, ending = self._pooled, self.process.exit
        is_unchanged = self._confinement is pooled.confinement and not self.failure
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
            with self._pooled.proxy.serving(launch.record, observer) as self._connections:
                attendant = attend and functools.partial(attend, self)
                watch = functools.partial(self._live.follow, self.sandbox)
                await process.run(launch.argv, launch.cwd, launch.env, self._git, attendant, watch)
        result = exit_status.of_exit(process.exit, launch.argv[0], launch.cwd)
        code = -result.signal if result.signal else result.exit_code
        watchdog = self._services.watchdog
        limit = await watchdog.judge(self.meter, None if launch.is_shell else code, self._output)
        if self.failure:
            message = f"The command was ended, as {self.failure}."
            result = Result(Status.FAILED, "sandbox_lost", message)
        if stop := process.stopped or (
            _NARROWED if self.failure and self._exceeds_policy else limit
        ):
            stop.put_into(result)
        if self.meter.peak_memory > (result.usage.peak_memory if result.usage else 0):
            seconds = result.usage.cpu_seconds if result.usage else self.meter.cpu
            result.usage = Usage(seconds, self.meter.peak_memory)
        result.denials, self.notices = self._connections.denials, self.notices + process.notices
        if launch.is_shell:  # its lines have had its output, and are explained one by one
            result.backend, result.notices = self._pooled.backend, self.notices
        else:
            self._explain(result, self._output, launch.cwd)
        return result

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

    async def _program_at(self, client_port: int) -> str:
        """Describe the program that is connected to the gateway from that port."""
        from stockade.broker.commands import asker

        gateway = self._services.pool.gateway
        ports = client_port, gateway.port_reached(self._pooled.proxy, client_port)
        return await trio.to_thread.run_sync(asker.program_behind, self.sandbox.pid, *ports)

    @property
    def suspect(self) -> "RunningCommand | None":
        return None if self.sandbox.trace().prevented else self

    @property
    def confinement(self) -> Confinement:
        return self._confinement

    def may_have_written(self, dotenv: str) -> bool:
        trace = self.sandbox.trace()
        with contextlib.suppress(OSError):
            if (left := trace.inodes.get(dotenv)) is not None and os.lstat(dotenv).st_ino != left:
                return self.sandbox.trace().inodes.get(dotenv) != left  # it may just have moved on
        return dotenv in trace.named or not (trace.observed or trace.prevented)

    async def follow(self, latest: Snapshot) -> None:
        """Apply the new protections to the running sandbox, or kill the command if that fails.

        A new policy is compared with the Confinement from before, because a protection that is
        added now does not reach a file that the command has open already.
        """
        if latest.policy is not self._followed_policy:
            self._followed_policy = latest.policy
            if self._exceeds(latest):
                self._exceeds_policy = True
                self.process.stop(_NARROWED)
        private = self._confinement.private
        confinement = compile_policy(self._snapshot.policy, latest.survey, private, self._widening)
        if confinement.local_services and latest.policy is not self._snapshot.policy:
            allowed = latest.compile(private, Widening()).local_services
            kept = tuple(each for each in confinement.local_services if each in allowed)
            confinement = replace(confinement, local_services=kept)
        if confinement != self._confinement:
            self._confinement = confinement
            self._services.excludes.update(latest, confinement)
            try:
                await self._pooled.tighten(confinement)
            except Unavailable as error:
                await self.end(error)

    def _exceeds(self, latest: Snapshot) -> bool:
        """Return whether the newer policy would not have started the command as it is."""
        needs = (need for permit in self.permits for need in permit.needs)
        private = self._confinement.private
        return (
            any(latest.decide(need).effect is not Effect.ALLOW for need in needs)
            or (latest.policy.has_defaults and private is None)
            or self._snapshot.policy.lifts_more_than(latest.policy)
            or self._confinement.exceeds(latest.compile(private, Widening()))
            or (self._pooled.has_fixed_services and self._reaches_a_service_with_rules(latest))
        )

    def _reaches_a_service_with_rules(self, latest: Snapshot) -> bool:
        """Return whether the sandbox was built to reach a local service that now has rules."""
        policy = latest.policy
        return any(
            policy.inspects(address, port) or policy.names_with_rules(port)
            for address, port in self._pooled.confinement.local_services
        )

    async def end(self, why: Unavailable) -> None:
        await super().end(why)
        await self.sandbox.aclose()
