"""Keeps the processes that commands leave running, under `keep_processes`.

1. A Keeper owns one sandbox, from the start of a command until nothing is left in it. It lends the
   sandbox to later commands, one at a time, so that they can see and signal the survivors.
2. Survivors are never unguarded. Before the command that leaves them is let go by the guard, the
   watchdog, the proxy and the history, the Keeper has registered with each in its own name.
3. Survivors keep nothing that was approved for one command alone. They end with whatever their
   command rested on: a grant for the session, or the policy's permission.
4. Whenever the broker ends survivors, the next command's result says so.
"""

import contextlib
import math
import os
import re
import signal
from collections.abc import Callable, Iterator
from typing import cast

import trio
from msgspec.structs import replace

from stockade.backends.interface import KeepingSandbox, SandboxLost, Unavailable
from stockade.broker.authorization.authorizer import ActionRecord
from stockade.broker.commands import marks
from stockade.broker.commands.guarded import (
    GRANT_LAPSED,
    NARROWED,
    GuardedSandbox,
    Permit,
    SandboxServices,
)
from stockade.broker.commands.launch import Launch
from stockade.broker.commands.pipes import Pipes
from stockade.broker.commands.pool import PooledSandbox
from stockade.broker.commands.process_tree import cpu_of_the_reaped
from stockade.broker.commands.watchdog import Meter
from stockade.broker.events import Event, EventKind, new_id
from stockade.broker.lifecycle import Begin, Operation
from stockade.broker.network.connections import Connections, Observer
from stockade.broker.result import SESSION_CLOSED, Denial, Result, Status, Stop
from stockade.policy import paths
from stockade.policy.access import Widening
from stockade.policy.confinement import Confinement
from stockade.policy.grants import Grant, Scope
from stockade.policy.snapshot import Snapshot

_ENDED = "Processes that earlier commands left running were ended"
_CPU_PAUSE = 1.0  # seconds
_SPARE_PERMITS = 256  # of commands that may have no process left, before they are looked for


class Keeper(GuardedSandbox):
    """Owns a sandbox in which processes may outlive their commands."""

    sandbox: KeepingSandbox

    def __init__(
        self,
        services: SandboxServices,
        pooled: PooledSandbox,
        snapshot: Snapshot,
        launch: Launch,
        keepers: list["Keeper"],
    ) -> None:
        """The sandbox starts out lent to the command `launch`, for which it was built.

        The Keeper is in the list `keepers` for as long as it owns the sandbox.
        """
        super().__init__(services, snapshot, pooled.confinement, Widening())
        self._pooled, self.sandbox = pooled, cast(KeepingSandbox, pooled.sandbox)
        self.action_id = new_id()
        self._record = replace(
            launch.record, ticket=replace(launch.record.ticket, id=self.action_id)
        )
        """In whose name survivors connect between commands. No approval of a command has it."""
        self._stack, self._history = contextlib.AsyncExitStack(), _InHistory(self, self._record)
        self._is_in_history = False
        self._connections: Connections | None = None
        self._borrower: Observer | None = None
        self._meter = Meter(self.sandbox, self, pooled.confinement, 0)
        self._cpu_of_others = pooled.cpu_seconds
        """Of the CPU time of the processes that have ended here, what is not the survivors'."""
        self._roots: dict[str, tuple[int, int]] = {}
        self._permits: dict[int, Permit] = {}
        """By the mark of each command that may have survivors."""
        self._most_permits = _SPARE_PERMITS
        self._orders: list[tuple[marks.Selection, Stop]] = []
        """Which survivors are to be ended, and why. An order stays until they are dead."""
        self._waiting, self._listening = trio.CancelScope(), trio.Lock()
        self._progress, self._closed = trio.Event(), trio.Event()
        self._is_doomed = self.has_survivors = self.is_over = False
        self.takes_commands = True
        """False once the sandbox has refused to start one."""
        self.mark: int | None = next(services.marks)
        """That of the command to which the sandbox is lent, if any."""
        self.command_meter: Meter | None = None
        self._keepers = keepers
        keepers.append(self)

    def suits(self, snapshot: Snapshot, confinement: Confinement) -> bool:
        """Return whether the sandbox gives a new command all that a new sandbox would.

        It has followed each Snapshot, but a running sandbox cannot gain a root or a variable.
        """
        built = self._pooled.confinement
        if not self._services.pool.gateway.is_current(self._pooled.proxy):
            return False
        if not (snapshot.policy is self._snapshot.policy or confinement == self._confinement):
            return False
        return self.takes_commands and (
            confinement == built
            or (confinement.environment == built.environment and _roots(confinement) == self._roots)
        )

    async def lend(self) -> PooledSandbox:
        """Give the sandbox to a command, which must call `take_back`. This cannot be cancelled."""
        self.mark = next(self._services.marks)
        self._meter.marks = range(self.mark + 1, marks.HIGHEST)
        self._waiting.cancel()
        with trio.CancelScope(shield=True):
            async with self._listening:  # only one task can wait for the sandbox's replies
                pass
        return self._pooled

    @contextlib.contextmanager
    def serving(self, record: ActionRecord, observer: Observer) -> Iterator[Connections]:
        """Make the sandbox's connections on a command's behalf during the block."""
        if self._connections is None:
            own = Observer(self._announce, self._program_at)
            self._connections = self._stack.enter_context(self._pooled.proxy.serving(record, own))
        elif denials := self._connections.hand_over(record):
            refused = ", ".join(sorted({denial.resource for denial in denials})[:5])
            self.notices.append(f"A process that was left running could not reach {refused}.")
        self._borrower = observer
        try:
            yield self._connections
        finally:
            self._borrower = None

    def denials(self) -> list[Denial]:
        """Return the command's refused connections, and close those that it alone was allowed."""
        return self._connections.hand_over(self._record) if self._connections else []

    def _announce(self, denial: Denial) -> None:
        if self._borrower:
            self._borrower.on_denial(denial)
        else:
            self._services.events.emit(Event(EventKind.DENIED, self.action_id, denial=denial))

    async def adopt(self, permit: Permit, dotenvs: set[str]) -> None:
        """Take on what the command has left running. The guard must still be guarding it."""
        services, stack = self._services, self._stack
        assert self.mark
        self._permits[self.mark] = permit
        self.dotenvs |= dotenvs
        if self.is_over:
            return
        with trio.CancelScope(shield=True):
            try:
                if not self.has_survivors:
                    self._roots = _roots(self._confinement)
                    await stack.enter_async_context(services.guard.guarding(self, self._snapshot))
                    stack.enter_context(services.watchdog.watching(self._meter))
                    self._meter.marks = range(self.mark + 1, marks.HIGHEST)
                    self.has_survivors = True
                    services.nursery.start_soon(self._keep)
                if services.guard.snapshot.policy.history and not self._is_in_history:
                    await (history := services.history()).before(self._history)
                    stack.push_async_callback(history.after, self._history, None)
                    self._is_in_history = True
            except Unavailable as error:
                await self.end(error)

    async def take_back(self, pipes: Pipes | None, cpu_seconds: float, *, is_sound: bool) -> bool:
        """End a loan. Return True if there never were survivors, and the sandbox is the caller's.

        `pipes` are the command's, which survivors may still write to. A sandbox that is not sound
        may hold processes of the command that were not adopted, and is destroyed.
        """
        self.mark = self.command_meter = None
        self._meter.marks = range(1, marks.HIGHEST)
        self._cpu_of_others += cpu_seconds
        if pipes and self.has_survivors:
            self._services.nursery.start_soon(pipes.discard)
        elif pipes:
            pipes.close()
        if not self.has_survivors:
            await self._let_go()
            return True
        self.sandbox.forget_exceeded()
        self._waiting.cancel()
        if not is_sound:
            await self.end(Unavailable("their sandbox was lost", "start them again"))
        if self._is_doomed:
            await self.wait_until_closed()
        self._pass_on_notices()
        return False

    def stop(self, why: Stop) -> None:
        """End all survivors. A command that has the sandbox goes on."""
        if why.status is Status.LIMIT and self.mark and self.sandbox.exceeded():
            return  # the kernel counts for the whole sandbox, and that command is stopped for it
        lowest = self.mark or 0
        # With no command to spare, the sandbox goes too, and with it any that a search has missed.
        self._is_doomed |= not lowest or why in (NARROWED, SESSION_CLOSED)
        self._order(lambda mark: mark > lowest or not lowest, why)

    @property
    def is_ending(self) -> bool:
        return self._is_doomed or self.is_over

    def stop_dependants(self, grant: Grant) -> None:
        self._withdraw(lambda permit: grant in permit.grants, GRANT_LAPSED)

    async def follow(self, latest: Snapshot) -> None:
        if latest.policy is not self._followed_policy:
            self._withdraw(lambda permit: not permit.holds_under(latest), NARROWED)
        await super().follow(latest)

    def _withdraw(self, has_lapsed: Callable[[Permit], bool], why: Stop) -> None:
        """End the survivors of commands whose permits have lapsed, and any with a false mark."""
        kept = {mark: permit for mark, permit in self._permits.items() if not has_lapsed(permit)}
        if len(kept) < len(self._permits):
            self._permits = kept
            self._order(lambda mark: mark not in self._permits and mark != self.mark, why)

    def _order(self, selection: marks.Selection, why: Stop) -> None:
        if all(why != other for _, other in self._orders[1:]):
            self._orders.append((selection, why))
        self._waiting.cancel()

    async def end(self, why: Unavailable) -> None:
        if not self.failure:
            self.notices.append(f"{_ENDED}, as {why}.")
        self._is_doomed = True
        await super().end(why)
        self._waiting.cancel()

    async def _keep(self) -> None:
        """Serve the survivors and carry out orders, until the sandbox is empty and not lent."""
        try:
            while True:
                self._withdraw(lambda permit: _expiry(permit) <= trio.current_time(), GRANT_LAPSED)
                if self._orders:
                    await self._carry_out(*self._orders[0])
                    del self._orders[0]
                    self._progress.set()
                    self._progress = trio.Event()
                elif len(self._permits) > self._most_permits:
                    await self._forget_the_ended()
                elif (self._is_doomed and not self.mark) or await self._wait():
                    return
        finally:
            self.is_over = True
            with trio.CancelScope(shield=True):
                await self._pooled.aclose()
                await self._let_go()

    async def _wait(self) -> bool:
        """Wait until there is something to do. Return True if the last survivor has ended."""
        deadline = min(map(_expiry, self._permits.values()), default=math.inf)
        if self._meter.limits.cpu and not self.mark:  # the watchdog counts only the living
            self._meter.cpu_before = self._cpu_of_others - cpu_of_the_reaped(self.sandbox.pid)
            deadline = min(deadline, trio.current_time() + _CPU_PAUSE)
        with trio.CancelScope(deadline=deadline) as self._waiting:
            if self.mark:
                await trio.sleep_forever()
            try:
                async with self._listening:
                    await self.sandbox.wait_for_survivors()
            except SandboxLost:
                await self.end(Unavailable("their sandbox died", "start them again"))
            return not self.mark
        return False

    async def _carry_out(self, selection: marks.Selection, why: Stop) -> None:
        if self.failure:  # the sandbox is closed, and its pid may be another process's
            return
        # The CPU time of those that end now must be charged neither to a command nor to the rest.
        root, lent = self.sandbox.pid, self.command_meter
        meters = {lent: lent.cpu_before} if lent else {}
        before = cpu_of_the_reaped(root)
        for meter in meters:
            meter.cpu_before = math.inf
        found = await marks.end(root, selection, signal.SIGTERM, signal.SIGKILL)
        self._cpu_of_others += (used := max(cpu_of_the_reaped(root) - before, 0))
        for meter, cpu_before in meters.items():
            meter.cpu_before = cpu_before + used
        if found is None:
            await self.end(Unavailable("some of them could not be stopped", "start them again"))
        elif found and why != SESSION_CLOSED:
            self.notices.append(_notice(why))

    async def _forget_the_ended(self) -> None:
        """Drop the permits of commands that have nothing left, so that they do not pile up."""
        known, root = set(self._permits), self.sandbox.pid
        with contextlib.suppress(OSError, RuntimeError):
            for _ in range(2):  # one pass can miss a process that forks and exits
                known -= await trio.to_thread.run_sync(marks.signal_selected, root, bool, 0)
            self._permits = {m: permit for m, permit in self._permits.items() if m not in known}
        self._most_permits = len(self._permits) + _SPARE_PERMITS

    async def _let_go(self) -> None:
        try:
            with trio.CancelScope(shield=True):
                await self._stack.aclose()
        finally:
            self._keepers.remove(self)
            self._pass_on_notices()
            self._progress.set()
            self._closed.set()

    def _pass_on_notices(self) -> None:
        self._services.news.extend(self.notices)
        self.notices.clear()

    async def wait_for_the_stopped(self) -> None:
        """Wait until the survivors that were to be ended are dead."""
        while self._orders and self.has_survivors and not self._closed.is_set():
            await self._progress.wait()

    async def wait_until_closed(self) -> None:
        with trio.CancelScope(shield=True):
            await self._closed.wait()


class _InHistory(Operation):
    """The survivors as the history sees them, which is as a job."""

    is_recorded = is_background = True

    def __init__(self, keeper: Keeper, record: ActionRecord) -> None:
        self._keeper, self.record, self.needs = keeper, record, ()

    def for_history(self) -> tuple[str, str]:
        return "command", "(left running by a command)"

    def may_have_written_unwatched(self) -> bool:
        return self._keeper.may_have_written_unwatched()

    def processes(self) -> tuple[int, bool]:
        return self._keeper.sandbox.pid, False

    async def run(self, begin: Begin) -> Result:
        raise NotImplementedError("survivors are running already")


def _notice(why: Stop) -> str:
    """Say of survivors what `why` says of a command."""
    cause = re.sub(r"^The command was (ended|stopped)", "", why.message)
    return _ENDED + cause.replace(" its ", " their ").replace(" it ", " they ")


def _expiry(permit: Permit) -> float:
    lasting = (grant.expires for grant in permit.grants if grant.scope is Scope.SESSION)
    return min(lasting, default=math.inf)


def _roots(confinement: Confinement) -> dict[str, tuple[int, int]]:
    """Return the device and inode of each outermost root."""
    roots, found = {*confinement.readable, *confinement.writable}, {}
    for path in roots:
        if path == "/" or not paths.nearest(os.path.dirname(path), roots):
            with contextlib.suppress(OSError):
                found[path] = (state := os.stat(path)).st_dev, state.st_ino
    return found
