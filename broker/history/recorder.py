"""Takes a checkpoint before and after each action that can write, and says whose each change is.

1. What changed before an action started is the person's, unless a job can have done it. A job
   cannot if none of its processes has run since the workspace was last seen to be unchanged.
2. While only jobs run, a checkpoint is taken whenever the workspace goes quiet.
3. If inotify has heard nothing, a checkpoint takes no thread and touches no file of the workspace.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

import trio
from msgspec import Struct

from stockade.backends.interface import Unavailable
from stockade.broker.events import Event, EventKind, Events
from stockade.broker.guard.guard import Guard
from stockade.broker.guard.inotify import OUT_OF_WATCHES
from stockade.broker.history import timeline
from stockade.broker.history.journal import Journal
from stockade.broker.history.nodes import WHY, Change, LeftOut
from stockade.broker.history.presence import Actor, ActorKind, Rest
from stockade.broker.history.walk import Coverage
from stockade.broker.lifecycle import Operation
from stockade.broker.result import HistoryError
from stockade.policy import paths
from stockade.policy.needs import Capability, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.settings import parse_size
from stockade.policy.snapshot import Snapshot
from stockade.policy.survey import HIDING, Rule

T = TypeVar("T")

_TICK = 0.25
_QUIET, _NEVER_QUIET, _WITHOUT_INOTIFY = 1.0, 60.0, 10.0  # seconds until a job's checkpoint
_PROGRESS_EVERY = 1.0
_MAX_TEXT, _MAX_NAMED = 4000, 5
_HIDDEN = HIDING - {Rule.UNLISTABLE, Rule.SOCKET}  # a command can bring those two about
_WORTH_A_NOTICE = (LeftOut.TOO_LARGE, LeftOut.NO_ROOM, LeftOut.UNREADABLE, LeftOut.TOO_DEEP)


class _Running(Struct):
    actor: Actor
    start: int
    """The step that it started from."""
    rested: Rest | None = None
    """For a job, a sample of its activity from when the workspace was last seen unchanged."""


class Recorder:
    """Records one workspace, for a session and its children."""

    def __init__(self, folder: str, guard: Guard, events: Events, nursery: trio.Nursery) -> None:
        self._guard, self._events = guard, events
        self.workspace = guard.snapshot.policy.anchor
        self.journal = Journal(folder, self.workspace)
        self._lock = trio.Lock()
        self._running: dict[Operation, _Running] = {}
        self._unrecorded: list[Actor] = []
        """The actions that have ended, and whose checkpoint failed."""
        self._covered: tuple[Snapshot, Coverage] | None = None
        self._told: set[str] = set()
        self._notices: list[str] = []
        nursery.start_soon(self._follow_jobs)

    def close(self) -> None:
        self.journal.close()

    def news(self) -> list[str]:
        """Return the notices that nobody has been given yet."""
        notices, self._notices = self._notices, []
        return notices

    async def before(self, operation: Operation, session: str) -> bool:
        """Take the checkpoint that an action starts from, and return whether that took a wait."""
        if has_waited := self._is_due():
            await self.checkpoint(lambda coverage: None, may_prune=True)
        kind, text = operation.for_history()
        ticket, shown = operation.record.ticket, os.fsencode(text[:_MAX_TEXT])
        actor = Actor(ticket.id, session, ActorKind(kind), shown, time.time())
        self._running[operation] = _Running(actor, self.journal.latest)
        self.journal.begin(actor)
        self.journal.watcher.alarm.ring()
        return has_waited

    async def after(self, operation: Operation) -> tuple[int | None, dict[str, Change]]:
        """Record what an action did. Return its id, if it has one, and what changed meanwhile."""
        running, store = self._running[operation], self.journal.store

        def changed(_: Coverage) -> tuple[int | None, dict[str, Change]]:
            steps = timeline.steps(
                store, "steps.id > ? AND kind != ?", running.start, ActorKind.OUTSIDE
            )
            own = timeline.steps(store, "key = ?", running.actor.key)
            changes = timeline.changes_in(store, own if operation.is_background else steps)
            return own[0].action if own else None, timeline.net(changes)

        found: tuple[int | None, dict[str, Change]] = None, {}
        try:
            if self._is_due() or self.journal.latest != running.start:
                with trio.CancelScope(shield=True):
                    found = await self.checkpoint(changed, ending=running.actor, may_prune=True)
        except HistoryError as error:
            self._notices.append(f"Its changes are not on record yet, as {error}.")
            self._unrecorded.append(running.actor)
        else:
            self.journal.end(running.actor)
        finally:
            del self._running[operation]
        return found

    def _is_due(self) -> bool:
        if self._lock.locked():
            return True
        watcher = self.journal.watcher
        watcher.listen()
        self._note_unwatched_writes()
        self._coverage()
        return watcher.has_news

    def _note_unwatched_writes(self) -> None:
        for operation in self._running:
            self.journal.watcher.needs_walk |= operation.may_have_written_unwatched()

    def _coverage(self) -> Coverage:
        """Return what the Snapshot covers, and mark the paths for which that has changed."""
        snapshot, known = self._guard.snapshot, self._covered
        if known and known[0] is snapshot:
            return known[1]
        hidden = {
            os.path.relpath(path, self.workspace)
            for path, rules in snapshot.survey.protected.items()
            if paths.holder(path, {self.workspace})
            and not _HIDDEN.isdisjoint(rules)
            and snapshot.decide(PathNeed(Capability.READ, path)).effect is not Effect.ALLOW
        }
        for path in hidden ^ known[1].hidden if known else ():
            self.journal.watcher.mark(path)
        sizes = snapshot.policy.history_size, snapshot.policy.history_file_size
        self._covered = snapshot, Coverage(self.workspace, hidden, *map(parse_size, sizes))
        return self._covered[1]

    async def checkpoint(
        self,
        then: Callable[[Coverage], T],
        *,
        ending: Actor | None = None,
        may_prune: bool = False,
        is_thorough: bool = False,
    ) -> T:
        """Take a checkpoint, and call `then` in the same thread while the store is still locked.

        `is_thorough` looks at every path, for what inotify cannot hear. Raises HistoryError.
        """
        async with self._lock:
            with contextlib.suppress(Unavailable) if ending else contextlib.nullcontext():
                await self._guard.current()
            self._note_unwatched_writes()
            self.journal.watcher.needs_walk |= is_thorough
            coverage, running = self._coverage(), dict(self._running)
            claims = [
                (state.actor, os.path.relpath(need.resource, self.workspace))
                for operation, state in running.items()
                if state.actor.kind is ActorKind.FILE
                for need in operation.needs
                if isinstance(need, PathNeed) and need.capability is Capability.WRITE
            ]

            def blame() -> Actor | None:
                return ending or next(iter(self._unrecorded), None) or _suspect(running)

            def work() -> T:
                with self.journal.locked():
                    self.journal.checkpoint(coverage, blame, claims, may_prune=may_prune)
                    while self._unrecorded:
                        self.journal.end(self._unrecorded.pop())
                    self._note_left_out()
                    return then(coverage)

            self.journal.on_progress = self._reporter()
            return await trio.to_thread.run_sync(work)

    def note_unrecorded(self, actor: Actor) -> None:
        """Give what the next checkpoint finds to an action that was cut short."""
        self._unrecorded.append(actor)

    def _reporter(self) -> Callable[[int], None]:
        due = time.monotonic() + _PROGRESS_EVERY

        def report(seen: int) -> None:
            nonlocal due
            if time.monotonic() > due:
                due = time.monotonic() + _PROGRESS_EVERY
                notice = f"The history has looked at {seen:,} paths so far."
                trio.from_thread.run_sync(
                    self._events.emit, Event(EventKind.PROGRESS, "", notice=notice)
                )

        return report

    def _note_left_out(self) -> None:
        """Add a notice for the files that are left out unexpectedly, each once in a session."""
        if self.journal.watcher.has_run_out and OUT_OF_WATCHES not in self._told:
            self._told.add(OUT_OF_WATCHES)
            self._notices.append(OUT_OF_WATCHES)
        left_out = self.journal.left_out
        for reason in _WORTH_A_NOTICE:
            new = sorted(p for p, why in left_out.items() if why is reason and p not in self._told)
            if new:
                self._told.update(new)
                more = f" and {len(new) - _MAX_NAMED} more" if len(new) > _MAX_NAMED else ""
                names = ", ".join(new[:_MAX_NAMED])
                self._notices.append(f"Undo cannot bring back {names}{more}: {WHY[reason]}.")

    async def _follow_jobs(self) -> None:
        """Empty inotify's queue, and take a job's checkpoints, for as long as the session lasts."""
        watcher, first_event, last_event = self.journal.watcher, math.inf, -math.inf
        while True:
            if not (self._running or self._lock.locked()):
                watcher.listen()
                await watcher.alarm.wait()
            await trio.sleep(_TICK)
            jobs = {each: state for each, state in self._running.items() if each.is_background}
            samples = await trio.to_thread.run_sync(_rests, list(jobs)) if jobs else []
            self.journal.beat({s.actor.key: s.rested for s in jobs.values() if s.rested})
            if self._lock.locked():
                continue
            now = trio.current_time()
            last_event = now if watcher.listen() else last_event
            if not watcher.has_news or not jobs:
                first_event = math.inf
                for state, sample in zip(jobs.values(), samples, strict=True):
                    state.rested = sample
                continue
            first_event = min(first_event, now)
            is_due = now - last_event >= _QUIET or now - first_event >= _NEVER_QUIET
            if watcher.is_deaf:
                is_due = now - first_event >= _WITHOUT_INOTIFY
            if is_due and len(jobs) == len(self._running):
                first_event = math.inf
                with contextlib.suppress(HistoryError, Unavailable):  # the job's end reports it
                    await self.checkpoint(lambda coverage: None, may_prune=True)


def _rests(jobs: list[Operation]) -> list[Rest | None]:
    return [tree and Rest.of(*tree) for tree in (job.processes() for job in jobs)]


def _suspect(running: dict[Operation, _Running]) -> Actor | None:
    """Return the newest action that can have written, with those that are waited for first."""
    for operation in sorted(running, key=lambda o: (o.is_background, -running[o].actor.time)):
        tree = operation.processes() if operation.is_background else None
        rest = running[operation].rested or (tree and Rest(*tree, ""))
        if not (rest and rest.lasts()):
            return running[operation].actor
    return None
