"""Takes one checkpoint: brings the store up to date, and records the difference as a step."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import trio

from stockade.broker.history import presence, pruning
from stockade.broker.history.blame import Claims, shared_out
from stockade.broker.history.nodes import Change, LeftOut
from stockade.broker.history.presence import Actor, Doing, Other, Presence, Rest
from stockade.broker.history.store import Store, encode
from stockade.broker.history.walk import Coverage, OutOfRoom, Walk
from stockade.broker.history.watcher import Dirty, Watcher

_FLOOR, _FLOOR_SHARE = 2 << 30, 20  # the disk keeps 2 GiB free, or a twentieth if that is less

Blame = Callable[[], Actor | None]
"""Names the session's action that made the changes, if any did. It is called after the walk."""


class Journal:
    """A session's use of a store. Unless it says not, a method blocks and needs `locked`."""

    def __init__(self, folder: str, workspace: str) -> None:
        self.store, self.watcher = Store(folder, workspace), Watcher(workspace)
        self.latest = 0
        """The latest step as of the last checkpoint."""
        self.left_out: dict[str, LeftOut] = {}
        """The files that the last checkpoint looked at and did not keep."""
        self.on_progress: Callable[[int], object] = lambda seen: None
        self._presence: Presence | None = None
        self._baseline: int | None = None
        self._running: dict[Actor, int] = {}
        self._resting: dict[str, Rest] = {}

    def close(self) -> None:
        self.watcher.close()
        if self._presence:
            self._presence.close(is_finished=not self._running)
        self.store.close()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self.store.locked(trio.from_thread.check_cancelled) as is_new:
            if is_new or not self._presence:
                if self._presence:
                    self._presence.close(is_finished=True)
                self._presence, self._baseline, self.watcher.needs_walk = None, None, True
                self._presence = Presence(self.store.folder)
            yield

    def begin(self, actor: Actor) -> None:
        """Note that an action starts from the latest step. This does not block."""
        self._running[actor] = self.latest
        self._tell()

    def end(self, actor: Actor) -> None:
        """Note that all of an action is on record. This does not block."""
        del self._running[actor]
        self._tell()

    def beat(self, resting: dict[str, Rest]) -> None:
        """Note that the session is alive, and which jobs are at rest. This does not block."""
        if resting != self._resting:
            self._resting = resting
            self._tell()
        if self._presence and self._running:
            self._presence.beat()

    def _doing(self) -> Doing:
        running = self._running.copy()  # the event loop may change it under a thread
        return Doing(list(running), [self._baseline or 0, *running.values()], self._resting)

    def _tell(self) -> None:
        if self._presence:
            self._presence.tell(self._doing())

    def checkpoint(
        self, coverage: Coverage, blame: Blame, claims: Claims = (), *, may_prune: bool = False
    ) -> None:
        """Record what has changed since the last checkpoint of any session."""
        dirty, is_whole = self.watcher.take()
        others = list(
            presence.others(self.store.folder, self._presence.path if self._presence else "")
        )
        try:
            try:
                may_prune = may_prune and self.store.latest_step() > 0
                self._record(coverage, dirty, is_whole, blame, claims, others, may_prune)
            except OutOfRoom as lack:
                pinned = [step for other in others if other.is_alive for step in other.doing.pinned]
                pinned += (
                    [self.store.latest_step()] if self._baseline is None else self._doing().pinned
                )
                pruning.prune(
                    self.store, pinned, self.store.size() + self._room(coverage), lack.size
                )
                self._record(coverage, dirty, is_whole, blame, claims, others, False)
        except BaseException:
            self.watcher.put_back(dirty)
            raise
        for other in others:
            if not other.is_alive:
                os.unlink(other.path)
        self.latest = self.store.latest_step()
        if self._baseline is None:
            self._baseline = self.latest
            self._tell()

    def _room(self, coverage: Coverage) -> int:
        """Return how many bytes the budget and the disk have left."""
        disk = os.statvfs(self.store.folder)
        floor = min(_FLOOR, disk.f_blocks * disk.f_frsize // _FLOOR_SHARE)
        return min(coverage.size - self.store.size(), disk.f_bavail * disk.f_frsize - floor)

    def _record(
        self,
        coverage: Coverage,
        dirty: Dirty,
        is_whole: bool,
        blame: Blame,
        claims: Claims,
        others: list[Other],
        may_prune: bool,
    ) -> None:
        with self.store.transaction():
            room = max(self._room(coverage), 0)
            walk = Walk(
                *(self.store, coverage, self.watcher, dirty, room, self._progress),
                gives_up_without_room=may_prune,
            )
            if not is_whole:
                walk.only_the_dirty()
            # A file's other names have had no event, and are not watched yet.
            if is_whole or walk.has_new_hard_link:
                walk.everything()
            walk.cover_what_was_moved()
            self.left_out = walk.left_out
            if walk.changes:
                makers = shared_out(self.store, walk.changes, walk.times, blame(), claims, others)
                for actor, changes in makers:
                    self._add_step(actor, changes)

    def _progress(self, seen: int) -> None:
        trio.from_thread.check_cancelled()
        self.on_progress(seen)

    def action_id(self, actor: Actor) -> int:
        """Return an action's id, and put it on record if it is not."""
        index = self.store.index
        if row := index.execute("SELECT id FROM actions WHERE key = ?", (actor.key,)).fetchone():
            return int(row[0])
        query = "INSERT INTO actions (key, session, kind, text, time) VALUES (?, ?, ?, ?, ?)"
        values = actor.key, actor.session, actor.kind, actor.text, actor.time
        return index.execute(query, values).lastrowid or 0

    def _add_step(self, actor: Actor, changes: dict[str, Change]) -> None:
        index, action = self.store.index, self.action_id(actor)
        step = index.execute(
            "INSERT INTO steps (action, number, time) "
            "SELECT ?1, coalesce(max(number), 0) + 1, ?2 FROM steps WHERE action = ?1",
            (action, time.time()),
        ).lastrowid
        rows = (
            (step, os.fsencode(p), encode(old), encode(new)) for p, (old, new) in changes.items()
        )
        index.executemany("INSERT INTO changes VALUES (?, ?, ?, ?)", rows)
