"""Owns a session's Snapshot, and keeps the protections true while the workspace changes.

The rules:

1. Only the guard makes a Snapshot, and only while it holds its lock. Whoever is about to decide or
   act gets one from `current`, which waits for a scan that is under way.
2. Whatever writes for the agent does so inside `guarding`. Each new Snapshot is handed to those
   writers before `current` returns it to anyone else.
3. If a scan keeps failing, every writer is ended, and `current` raises until a scan succeeds.
4. The guard changes nothing on the disk: whatever appears is the user's. The exception is a command
   whose sandbox cannot keep it from creating a protected name, which is handed to `broker.repair`.
"""

import contextlib
import errno
import math
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from stockade.backends import shortages
from stockade.backends.interface import Unavailable
from stockade.broker.audit import approved_writes
from stockade.broker.events import Events
from stockade.broker.guard.inotify import WatchedDisk
from stockade.broker.guard.writer import Writer
from stockade.broker.storage.home import record
from stockade.broker.storage.janitor import Janitor
from stockade.policy.model import Policy
from stockade.policy.scan import scanner
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.snapshot import Snapshot
from stockade.policy.survey import FileState, Survey

if TYPE_CHECKING:
    from stockade.broker.repair.repairer import Repairer, Suspect

_MAX_SCANS = 3
_POLL_SECONDS = 0.2  # without inotify
_REST_FACTOR = 9  # surveys take at most a tenth of the time while commands run


class Guard:
    """Scans the disk when inotify says that something which matters has changed."""

    def __init__(
        self,
        policy: Policy,
        host: HostEnvironment,
        janitor: Janitor,
        events: Events,
        nursery: trio.Nursery,
    ) -> None:
        self._host, self._janitor, self._events = host, janitor, events
        self._disk = WatchedDisk(policy.anchor)
        self._lock = trio.Lock()
        self._writers: list[Writer] = []
        self._written: set[FileState] = set()
        """The dotenv files that the session wrote, which are no secret while they stay so."""
        self._repairer: Repairer | None = None
        """It exists only while a command runs whose sandbox lets it create protected names."""
        self.snapshot = Snapshot(policy, Survey())
        """The latest. Its policy is always the present one, but its survey may be out of date."""
        nursery.start_soon(self._watch)

    async def current(self) -> Snapshot:
        """Return a Snapshot of the disk as it is now, or raise Unavailable.

        If nothing has changed this is no Trio checkpoint.
        """
        if self._lock.locked() or self._disk.is_stale():
            async with self._lock:
                await self._refresh()
        return self.snapshot

    def forget_disk(self) -> None:
        """Have the next scan start afresh, as the workspace has been mounted anew."""
        self._disk.invalidate()

    async def set_policy(self, policy: Policy) -> None:
        """Make `policy` the present one, even if its scan fails, and hand it to the writers."""
        async with self._lock:
            with contextlib.suppress(Unavailable):  # what writers made is judged by the old one
                await self._refresh()
            self._disk.invalidate()
            with contextlib.suppress(Unavailable):  # the next action reports it
                await self._refresh(policy)

    @contextlib.asynccontextmanager
    async def guarding(self, writer: Writer, planned_on: Snapshot) -> AsyncIterator[None]:
        """Keep a writer under the latest protections, and check the workspace after it.

        It must start without a checkpoint once the block is entered, and all of it must be dead
        when the block is left. Raises Unavailable if it cannot catch up with a newer Snapshot.
        """
        if self._lock.locked() or planned_on is not self.snapshot:
            async with self._lock:
                await writer.follow(self.snapshot)
                if writer.failure:
                    raise writer.failure
        with contextlib.ExitStack() as stack:
            if approved := writer.granted | self.snapshot.policy.lifted_to_write:
                stack.enter_context(approved_writes.announced(self._host.state, approved))
            self._writers.append(writer)
            stack.callback(self._forget, writer)
            if suspect := writer.suspect:
                self._repairer = repairer = self._repairer or self._make_repairer()
                stack.callback(self._release, repairer, suspect)
                repairer.add(suspect, self.snapshot)
            if self._disk.needs_polling and len(self._writers) == 1:
                self._disk.alarm.ring()
            writer.hidden_dotenvs, writer.is_running = self.snapshot.survey.dotenvs, True
            try:
                yield
            finally:
                writer.is_running = False
                await self.check_after(writer)

    def _make_repairer(self) -> "Repairer":
        from stockade.broker.repair.repairer import Repairer

        self._disk.alarm.ring()
        return Repairer(self._host, self._events, self._janitor.record_sweep, self.snapshot)

    def _release(self, repairer: "Repairer", suspect: "Suspect") -> None:
        if len(repairer.commands) == 1:
            self._repairer = None
        repairer.remove(suspect)

    async def check_after(self, writer: Writer) -> None:
        """Deal with all that a writer has done so far. This cannot be cancelled."""
        is_due = self._lock.locked() or self._disk.is_stale()
        if is_due or self.snapshot.survey.is_provisional or self._repairer:
            with trio.CancelScope(shield=True), contextlib.suppress(Unavailable):  # see `failure`
                await self._check()
        writer.note_hidden(self.snapshot.survey.dotenvs)

    async def _check(self) -> None:
        """Scan if need be, while the repairer records which commands were idle throughout."""
        async with self._lock:
            if repairer := self._repairer:
                async with repairer.sampling():
                    if repairer.needs_scan():
                        self._disk.mark_stale()
                    await self._refresh()
            else:
                await self._refresh()

    def _forget(self, writer: Writer) -> None:
        self._writers.remove(writer)
        for path in filter(writer.may_have_written, writer.dotenvs):
            with contextlib.suppress(OSError):
                self._written.add(scanner.file_state(os.lstat(path)))

    async def _watch(self) -> None:
        """React to changes while writers run, for as long as the session lasts."""
        while True:
            must_poll = self._repairer or (self._disk.needs_polling and self._writers)
            with trio.move_on_after(_POLL_SECONDS if must_poll else math.inf):
                await self._disk.alarm.wait()
            if not must_poll and self._has_only_begun_to_poll():
                continue
            started = trio.current_time()
            if self._writers:
                with contextlib.suppress(Unavailable):  # `_refresh` has ended the commands
                    await (self._check() if self._repairer else self.current())
            elif not self._lock.locked():
                self._disk.is_stale()  # only empties the queue
            else:
                self._disk.alarm.ring()  # it does not ring again while the queue holds an event
            await trio.sleep(max(0.005, _REST_FACTOR * (trio.current_time() - started)))

    def _has_only_begun_to_poll(self) -> bool:
        """Return whether the alarm rang to start the polling, and not for an event."""
        if self._disk.needs_polling:
            return True
        return bool(self._repairer) and not (self._lock.locked() or self._disk.is_stale())

    async def _refresh(self, new_policy: Policy | None = None) -> None:
        """Bring the Snapshot and the writers up to date. The caller holds the lock."""
        is_stale = await self._disk.is_stale_on_inspection()
        final = not any(writer.is_running for writer in self._writers)
        if not (is_stale or (final and self.snapshot.survey.is_provisional)):
            return
        policy = new_policy or self.snapshot.policy
        with trio.CancelScope(shield=True):
            try:
                self._publish(Snapshot(policy, await self._rescan(policy, final)))
            except Exception as error:  # whatever it is, nothing may go on unguarded
                self._disk.invalidate()
                self.snapshot = replace(self.snapshot, policy=policy)
                failure = _why_not_scanned(error)
                await self._end_all(failure)
                raise failure from error
            for writer in list(self._writers):
                if writer.is_running:
                    await writer.follow(self.snapshot)

    async def _end_all(self, failure: Unavailable) -> None:
        repairer = self._repairer
        suspects = await repairer.suspects() if repairer else []
        for writer in list(self._writers):
            await writer.end(failure)
        if repairer:
            await repairer.repair_without_scan(suspects)

    def _publish(self, snapshot: Snapshot) -> None:
        if snapshot.policy is not self.snapshot.policy or snapshot.survey != self.snapshot.survey:
            self.snapshot = snapshot
        if self._repairer:
            self._repairer.follow(self.snapshot)

    async def _rescan(self, policy: Policy, final: bool) -> Survey:
        """Scan the disk. `final` says that no writer runs.

        Until then a new repository is left out of the Survey, since a writer may be making it.
        """

        async def scan(known: Survey | None) -> Survey:
            latest = await self._scan(policy, known)
            for _ in range(_MAX_SCANS):
                # The traces are read after the disk, so they hold every call that changed it.
                if not await self._claim_dotenvs(latest):
                    break
                latest = await self._scan(policy, known)
            return latest

        if self._repairer:
            return await self._repairer.scan_and_repair(scan, is_last=final)
        return await scan(None if final else self.snapshot.survey)

    async def _scan(self, policy: Policy, known: Survey | None) -> Survey:
        """Scan, and do so again if that fails, as it can when the host changes a path under it."""

        async def scan() -> Survey:
            self._disk.begin_survey()
            claimed = (p for w in self._writers for p in w.dotenvs if w.may_have_written(p))
            written: set[FileState | str] = {*self._written, *claimed}
            return await trio.to_thread.run_sync(scan_in_thread, written)

        def scan_in_thread(written: set[FileState | str]) -> Survey:
            with self._disk.with_index(policy.anchor, record.folder_for(self._host.cache, policy)):
                return scanner.scan(policy, self._host, self._disk, written=written, before=known)

        for _ in range(_MAX_SCANS - 1):
            with contextlib.suppress(OSError):
                return await scan()
            self._disk.invalidate()
        return await scan()

    async def _claim_dotenvs(self, latest: Survey) -> bool:
        """Attribute each new dotenv file to the writers that may have made it. Say if any was."""
        found, new = False, latest.dotenvs.keys() - self.snapshot.survey.dotenvs.keys()
        for writer in list(self._writers) if new else ():
            theirs = {path for path in new if writer.may_have_written(path)}
            repairer, suspect = self._repairer, writer.suspect
            if theirs and (not (repairer and suspect) or await repairer.has_run(suspect)):
                writer.dotenvs |= theirs
                found = True
        return found

    def news(self) -> list[str]:
        """Return the notices that nobody has been given yet."""
        notices, self._disk.notices = self._disk.notices, []
        return notices

    def close(self) -> None:
        self._disk.close()


def _why_not_scanned(error: Exception) -> Unavailable:
    """Return the refusal for a scan that failed, with the remedy for its cause."""
    if isinstance(error, scanner.Unsurveyable):
        return Unavailable(error.cause, error.remedy)
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG and error.filename:
        start = os.fsdecode(error.filename)[:200].rpartition("/")[0]
        return Unavailable(
            f"the folders beneath {start!r} are nested too deeply to search for protected paths",
            "remove them, or name the folder that holds them in `deny`",
        )
    cause = f"the protected paths could not be checked ({error})"
    return Unavailable(cause, shortages.remedy(error))
