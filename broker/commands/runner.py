"""Runs a session's commands, each in a sandbox that is true to the present Snapshot."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence

import trio
from msgspec.structs import replace

from stockade.backends.interface import Backend, Protection, SandboxLost, Site, Unavailable, lacking
from stockade.broker.authorization.authorizer import Authorizer, Refused
from stockade.broker.commands.concurrency import ConcurrencyLimit
from stockade.broker.commands.denials import end_of_output
from stockade.broker.commands.guarded import GRANT_LAPSED
from stockade.broker.commands.launch import Launch, as_shell, plan
from stockade.broker.commands.pool import Pool
from stockade.broker.commands.process import Stdio
from stockade.broker.commands.running import Attendant, CommandServices, RunningCommand
from stockade.broker.commands.watchdog import Watchdog
from stockade.broker.events import Events
from stockade.broker.guard.guard import Guard
from stockade.broker.lifecycle import Begin, Operation, Recording
from stockade.broker.network.gateway import Gateway
from stockade.broker.result import SESSION_CLOSED, Result, unavailable
from stockade.broker.storage.home.private import Homes
from stockade.broker.storage.session_folders import SessionFolders
from stockade.policy import git_paths
from stockade.policy.access import Widening, judge
from stockade.policy.actions import Run
from stockade.policy.confinement import Confinement, Network, PrivateFolders, opened_hooks
from stockade.policy.grants import Grant
from stockade.policy.model import Policy
from stockade.policy.needs import Capability
from stockade.policy.profiles import Effect
from stockade.policy.snapshot import Snapshot
from stockade.policy.survey import Survey

_ATTEMPTS = 3  # to build a sandbox while the workspace changes, or warm ones turn out to be dead


class CommandOperation(Operation):
    """A command on its way through the lifecycle. One with an attendant is a job or a shell."""

    def __init__(
        self, runner: "Runner", launch: Launch, stdio: Stdio, attend: Attendant | None = None
    ) -> None:
        self.record, self.needs = launch.record, launch.needs
        self._runner, self._launch, self._stdio, self._attend = runner, launch, stdio, attend
        self.is_recorded, self.is_background = True, attend is not None
        self._command: RunningCommand | None = None

    def for_history(self) -> tuple[str, str]:
        launch = self._launch
        return "command", "(in the background of a shell)" if launch.is_shell else launch.needs[
            0
        ].resource

    def may_have_written_unwatched(self) -> bool:
        return self._command is not None and self._command.may_have_written_unwatched()

    def processes(self) -> tuple[int, bool] | None:
        return (self._command.sandbox.pid, self._launch.is_shell) if self._command else None

    def _follow(self, command: RunningCommand) -> None:
        self._command = command

    def turn(self) -> contextlib.AbstractAsyncContextManager[bool]:
        return self._runner.concurrency.turn(is_job_or_shell=self._attend is not None)

    async def run(self, begin: Begin) -> Result:
        return await self._runner.run(self._launch, self._stdio, self._attend, begin, self._follow)


class Runner:
    """Prepares a session's commands, and makes a RunningCommand of each that is allowed."""

    def __init__(
        self,
        authorizer: Authorizer,
        folders: SessionFolders,
        homes: Homes,
        guard: Guard,
        events: Events,
        gateway: Gateway,
        backend: str,
        nursery: trio.Nursery,
        history: Callable[[], Recording],
    ) -> None:
        self._authorizer, self._folders, self._guard = authorizer, folders, guard
        self.homes, self._under_way = homes, 0
        network = Network.OPEN if authorizer.policy.has_open_network else Network.PRIVATE
        site = Site(folders.folder, folders.janitor.lifeline, network)
        self.pool = pool = Pool(backend, site, folders.host, gateway, nursery)
        self._services = CommandServices(
            guard,
            pool,
            Watchdog(nursery, folders.made_at),
            events,
            folders.placeholders,
            folders.host,
            nursery,
            history,
        )
        self.concurrency = ConcurrencyLimit(authorizer.policy.limits.concurrent)
        self._compiled: tuple[Snapshot, Confinement] | None = None
        self._roots_made_for: Policy | None = None

    @property
    def has_processes(self) -> bool:
        """Whether any command, job or shell is running, or any process that a command left."""
        return bool(self._under_way or self._services.keepers)

    async def prepare(
        self, action: Run, stdio: Stdio, attend: Attendant | None, *, is_shell: bool = False
    ) -> Operation:
        """Return the Operation for a validated command."""
        self._services.pool.prepare()
        self.homes.mend()
        if action.cwd is not None:
            await self._guard.current()
        launch = plan(action, self._authorizer, self.homes, terminal=stdio.terminal is not None)
        if isinstance(action.stdin, bytes):
            stdio = replace(stdio, has_stdin=True, input=action.stdin)
        launch = as_shell(launch, action.env or {}) if is_shell else launch
        return CommandOperation(self, launch, stdio, attend)

    async def run(
        self,
        launch: Launch,
        stdio: Stdio,
        attend: Attendant | None,
        begin: Begin,
        on_start: Callable[[RunningCommand], object] = lambda command: None,
    ) -> Result:
        """Build or reuse a sandbox, and run the command in it.

        Raises Unavailable if there is no sandbox to be had. Nothing is tried again once the
        command may have started.
        """
        command = None
        self._under_way += 1
        try:
            async with self._widened(launch) as (widening, private):
                for attempt in range(1, _ATTEMPTS + 1):
                    snapshot = self._guard.snapshot
                    compiled = (
                        snapshot.compile(private, widening) if widening else self._without_grants()
                    )
                    try:
                        async with RunningCommand(
                            self._services,
                            launch,
                            stdio,
                            snapshot,
                            compiled,
                            widening,
                            is_lasting=attend is not None,
                        ) as command:
                            on_start(command)
                            result = await command.run(begin, attend)
                        return self._completed(result)
                    except SandboxLost:  # a warm one had died while it was idle
                        continue
                    except Unavailable:
                        # It may have failed over a path that changed while it was being built.
                        is_last = attempt == _ATTEMPTS or (command and command.process.has_started)
                        if is_last or await self._guard.current() is snapshot:
                            raise
        except OSError as error:
            if command and command.process.has_started:
                raise  # from the caller's own `on_output`
            raise Refused(unavailable(error)) from error
        finally:
            self._under_way -= 1
        raise Unavailable("each new sandbox died", "look for what kills them")

    def _completed(self, result: Result) -> Result:
        """Add the home's notices to a result, and store what later sessions should know."""
        result.notices += self._services.news
        self._services.news.clear()
        result.notices += self.homes.news("" if result.ok else end_of_output(result))
        if result.denials:
            for call, tried in self._folders.placeholders.tried.items():
                self.homes.remember(call, list(tried))
        return result

    def _without_grants(self) -> Confinement:
        """Return the Confinement of a command that has no grants, compiled once per Snapshot."""
        snapshot = self._guard.snapshot
        private, known = self.homes.private(snapshot.policy), self._compiled
        if not (known and known[0] is snapshot and known[1].private is private):
            known = self._compiled = snapshot, snapshot.compile(private, Widening())
        return known[1]

    @contextlib.asynccontextmanager
    async def _widened(
        self, launch: Launch
    ) -> AsyncIterator[tuple[Widening, PrivateFolders | None]]:
        """Make the command's missing roots, and give what it was granted beyond the policy."""
        policy, placeholders = self._authorizer.policy, self._folders.placeholders
        if self._roots_made_for is not policy:
            if self._roots_made_for is None:
                placeholders.learn(
                    (call, path)
                    for call in placeholders.tried
                    for path in self.homes.recall(policy, call)
                )
            self._roots_made_for = policy
            if placeholders.make(self._roots_to_make(policy.write, Widening())):
                await self._guard.current()
        if not (launch.extras or policy.lifted_to_write):
            yield Widening(), None
            return
        granted = [
            n for n in launch.extras if self._authorizer.decide(n).effect is not Effect.ALLOW
        ]
        read, write, hosts = (
            frozenset(need.resource for need in granted if need.capability is capability)
            for capability in (Capability.READ, Capability.WRITE, Capability.CONNECT)
        )
        roots = self._roots_to_make(sorted(write | policy.lifted_to_write), Widening(read, write))
        # An installer would take an empty placeholder for a hook of the user's, and try to move it.
        opened = opened_hooks(policy, self._guard.snapshot.survey, Widening(read, write))
        if opened and Protection.PREVENTS_CREATION not in lacking(*await self.choose_backend()):
            roots = [root for root in roots if os.path.dirname(root) not in opened]
        if not (granted or roots):
            yield Widening(), None
            return
        with placeholders.lent(roots, " ".join(launch.argv)):
            if not granted:
                await self._guard.current()
                yield Widening(), None
                return
            is_alone = self._under_way == 1 and not self._services.keepers
            with self.homes.widened(policy, Widening(read, write), is_alone=is_alone) as private:
                await self._guard.current()
                absent = frozenset(path for path in read | write if not os.path.lexists(path))
                yield Widening(read, write, hosts, absent), private

    def _roots_to_make(self, roots: Sequence[str], widening: Widening) -> list[str]:
        """Return the roots that must exist before a sandbox can be given them.

        That leaves out a key of git's configuration, which is no file, and a root in a writable
        folder, which the command can make for itself. Git's patterns close no folder.
        """
        policy, survey = self._guard.snapshot.policy, self._guard.snapshot.survey

        def may_write(path: str, survey: Survey) -> bool:
            return judge(policy, survey, path, True, widening).effect is Effect.ALLOW

        return [
            root
            for root in roots
            if may_write(root, survey)
            and not may_write(os.path.dirname(root), replace(survey, git=None))
            and not (survey.git and git_paths.is_key(survey.git, root))
        ]

    async def choose_backend(self) -> tuple[Backend, Confinement]:
        """Return the session's backend, choosing it now if need be, and the usual Confinement."""
        await self._guard.current()
        return await self._services.pool.choose(usual := self._without_grants()), usual

    def stop_dependants(self, grant: Grant) -> None:
        """Stop the commands that rest on a grant which has been revoked."""
        for command in self._services.running:
            if any(grant in permit.grants for permit in command.permits):
                command.process.stop(GRANT_LAPSED)
        for keeper in self._services.keepers:
            keeper.stop_dependants(grant)

    def stop_all(self) -> None:
        """Stop every command, and stop waiting for an `on_output` that has stalled."""
        for command in self._services.running:
            command.process.stop(SESSION_CLOSED)
            command.process.abandon_sink_at(trio.current_time())
        for keeper in self._services.keepers:
            keeper.stop(SESSION_CLOSED)

    async def wait_for_the_stopped(self) -> None:
        """Wait until each command that has been told to stop is dead."""
        for process in [command.process for command in self._services.running]:
            if process.has_started and process.is_ending:
                await process.wait_until_dead()
        for keeper in list(self._services.keepers):
            await keeper.wait_for_the_stopped()

    async def aclose(self) -> None:
        """Destroy the warm sandboxes and the backend. No command may be running."""
        for keeper in list(self._services.keepers):
            await keeper.wait_until_closed()
        await self._services.pool.aclose()
