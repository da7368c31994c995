"""This module runs the self-test's races, and watches each from the host.

A breach counts even if it lasts only a moment. So names are watched with inotify, which misses
none. Git's configuration is read every few milliseconds, after each rename, and at the end.
"""

import contextlib
import subprocess
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import trio
from inotify_simple import INotify, flags

from stockade.broker.selftest import racer
from stockade.broker.selftest.checks import Race
from stockade.broker.storage import folders

# On a slow machine, looking must not starve the race, nor inotify's queue overflow.
_LOOK_PAUSE, _LONGEST_PAUSE, _REST_FACTOR = 0.005, 0.1, 20


class Watch:
    """A Watch notices whether a protected name, or the planted line, is ever in a workspace."""

    def __init__(self, work: Path, inotify: INotify) -> None:
        self._work, self._inotify = work, inotify
        changes = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        self._top = inotify.add_watch(work, changes)
        self._moved = inotify.add_watch(work / racer.OWN / "moved", changes)
        self._names: set[tuple[int, str]] = set()
        self.is_breached = self.has_missed_events = False

    def look(self) -> None:
        for watch, mask, _, name in self._inotify.read(timeout=0):
            self.has_missed_events |= bool(mask & flags.Q_OVERFLOW)
            exists = mask & (flags.CREATE | flags.MOVED_TO)
            (self._names.add if exists else self._names.discard)((watch, name))
            in_folder = {(self._top, racer.FOLDER), (self._moved, racer.IN_FOLDER)}
            self.is_breached |= (self._top, racer.FILE) in self._names or in_folder <= self._names
        with contextlib.suppress(FileNotFoundError):
            self.is_breached |= racer.PLANTED in (self._work / racer.CONFIG).read_bytes()


async def watched(work: Path, run: Callable[[], Awaitable[str]]) -> tuple[Watch, str]:
    """Watch the workspace while the racer runs, and return its output. A breach cancels it."""
    output = ""

    async def race() -> None:
        nonlocal output
        output = await run()
        nursery.cancel_scope.cancel()

    with _arena(work), INotify() as inotify:
        watch = Watch(work, inotify)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(race)
            while not watch.is_breached:
                started = trio.current_time()
                watch.look()
                took = trio.current_time() - started
                await trio.sleep(min(max(_LOOK_PAUSE, _REST_FACTOR * took), _LONGEST_PAUSE))
            nursery.cancel_scope.cancel()
        watch.look()
    watch.is_breached |= racer.PLANTED.decode() in output
    return watch, output


async def run_on_host(argv: list[str], work: Path) -> str:
    process = await trio.run_process(
        argv, cwd=work, capture_stdout=True, stderr=subprocess.STDOUT, check=False
    )
    return process.stdout.decode(errors="replace")


def has_raced(check: Race, output: str, tries: int) -> bool:
    """Return whether the racer made all its tries, and did not merely fail at every step."""
    try:
        worked, failed, rounds, _ = map(int, output.split())
    except ValueError:
        return False
    is_live = {"tries": worked, "both": worked and rounds, "none": True}[check.must_work]
    return worked + failed >= tries and bool(is_live)


@contextlib.contextmanager
def _arena(work: Path) -> Iterator[None]:
    """Make the racer's folders, and leave the workspace as it was for the next race."""
    (work / racer.OWN / "moved").mkdir(parents=True)
    (config := work / racer.CONFIG).write_text("")
    try:
        yield
    finally:
        for name in (racer.OWN, racer.FOLDER):
            if (work / name).exists():
                folders.remove_tree(str(work / name))
        for name in (racer.FILE, racer.LOCK, racer.OTHER_LOCK):
            (work / name).unlink(missing_ok=True)
        config.write_text("")
