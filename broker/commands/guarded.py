"""What running commands and kept processes have in common: a sandbox that follows the guard."""

import abc
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from stockade.backends.interface import Sandbox, Trace, Unavailable
from stockade.broker.commands.marks import descending
from stockade.broker.commands.pool import Pool, PooledSandbox
from stockade.broker.commands.watchdog import Watchdog
from stockade.broker.events import Events
from stockade.broker.guard.guard import Guard
from stockade.broker.guard.writer import Writer
from stockade.broker.lifecycle import Recording
from stockade.broker.result import Status, Stop
from stockade.broker.storage.git_excludes import GitExcludes
from stockade.broker.storage.placeholders import Placeholders
from stockade.policy.access import Widening
from stockade.policy.confinement import Confinement, compile_policy
from stockade.policy.grants import Grant
from stockade.policy.needs import Need
from stockade.policy.profiles import Effect
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.snapshot import Snapshot

GRANT_LAPSED = Stop(
    Status.CANCELLED,
    "grant_lapsed",
    "The command was ended, as an approval that it used has lapsed.",
)
NARROWED = Stop(
    Status.CANCELLED,
    "policy_narrowed",
    "The command was ended, as the policy no longer allows all that it had.",
)


class Permit(Struct, frozen=True):
    """The needs that were allowed for a command or a shell's line, and the grants that it took."""

    needs: Sequence[Need]
    grants: Sequence[Grant]

    def holds_under(self, latest: Snapshot) -> bool:
        """Return whether a newer policy allows all of the needs without asking."""
        return all(latest.decide(need).effect is Effect.ALLOW for need in self.needs)


class SandboxServices(Struct, frozen=True):
    """What all of a session's sandboxes share."""

    guard: Guard
    pool: Pool
    watchdog: Watchdog
    events: Events
    placeholders: Placeholders
    host: HostEnvironment
    nursery: trio.Nursery
    history: Callable[[], Recording]
    excludes: GitExcludes = field(default_factory=GitExcludes)
    marks: Iterator[int] = field(default_factory=descending)
    news: list[str] = []
    """The notices about survivors that the next command's result is to carry."""


class GuardedSandbox(Writer):
    """Keeps the processes in one sandbox under the latest protections and the latest policy."""

    action_id: str
    sandbox: Sandbox
    _pooled: PooledSandbox

    def __init__(
        self,
        services: SandboxServices,
        snapshot: Snapshot,
        confinement: Confinement,
        widening: Widening,
    ) -> None:
        """`confinement` is what `snapshot` compiles to, with `widening`."""
        super().__init__(widening.write)
        self._services = services
        self._snapshot, self._confinement, self._widening = snapshot, confinement, widening
        self._followed_policy = snapshot.policy
        self._exceeds_policy = False
        self._last_trace: Trace | None = None
        self.permits: list[Permit] = []
        """A command's own, and for a shell those of the lines whose processes may still run."""

    @abc.abstractmethod
    def stop(self, why: Stop) -> None:
        """Have the processes sent SIGTERM, and a moment later SIGKILL."""

    def may_have_written_unwatched(self) -> bool:
        """Return whether it may have made a hard link since the last call.

        A write by that name gives no event for the file's other names, and the link may be gone.
        """
        trace = self._last_trace or self.sandbox.trace()
        has_linked, trace.links = trace.links, False
        return has_linked or not trace.prevented

    async def _program_at(self, client_port: int) -> str:
        """Describe the program that is connected to the gateway from that port."""
        from stockade.broker.commands import asker

        gateway = self._services.pool.gateway
        ports = client_port, gateway.port_reached(self._pooled.proxy, client_port)
        return await trio.to_thread.run_sync(asker.program_behind, self.sandbox.pid, *ports)

    @property
    def suspect(self) -> "GuardedSandbox | None":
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
                self.stop(NARROWED)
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
        private = self._confinement.private
        return (
            not all(permit.holds_under(latest) for permit in self.permits)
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
