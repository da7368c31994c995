"""Counts what a sandbox's processes and folders use. Every function blocks."""

import contextlib
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

import psutil
from msgspec import Struct

_GONE = (psutil.NoSuchProcess, psutil.AccessDenied)
_NOT_RUNNING = ("stopped", "tracing-stop", "disk-sleep", "zombie", "dead")


class Count(Struct):
    pids: list[int]
    """Parents come before their children."""
    memory: int = 0
    cpu: float = 0
    """With that of the processes that have ended."""
    written: int = 0
    is_complete: bool = False
    """Whether the tree has processes and all could be read. One that has exited often cannot."""


def _parents() -> Iterator[tuple[int, int]]:
    """Yield the pid of each process, with that of its parent."""
    for pid in psutil.pids():
        with contextlib.suppress(*_GONE, FileNotFoundError, ProcessLookupError, PermissionError):
            if sys.platform != "linux":
                yield pid, psutil.Process(pid).ppid()
                continue
            with open(f"/proc/{pid}/stat", "rb", 0) as file:  # in a fifth of psutil's time
                if fields := file.read(1024).rpartition(b")")[2].split(None, 2):
                    yield pid, int(fields[1])


def _children() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid, parent in _parents():
        children[parent].append(pid)
    return children


class _Sampler:
    """Lists the machine's processes for the watchdogs of all sessions together.

    A list serves for four times as long as it took to make, so that listing takes at most a fifth
    of a core however many sessions there are. What each process uses is always read anew.
    """

    def __init__(self) -> None:
        self.start_anew()
        os.register_at_fork(after_in_child=self.start_anew)

    def start_anew(self) -> None:
        self._lock, self._expires = threading.Lock(), 0.0
        self._children: dict[int, list[int]] = {}

    def children(self) -> dict[int, list[int]]:
        with self._lock:
            if (started := time.monotonic()) >= self._expires:
                self._children = _children()
                self._expires = started + 5 * (time.monotonic() - started)
            return self._children


_sampler = _Sampler()


def _beneath(
    root: int, children: dict[int, list[int]], spared: Container[int] = ()
) -> list[psutil.Process]:
    found: list[psutil.Process] = []
    pending, seen = [root], {root}
    while pending:
        for child in children.get(pending.pop(), ()):
            if child not in spared and child not in seen:
                seen.add(child)
                pending.append(child)
                with contextlib.suppress(*_GONE):
                    found.append(psutil.Process(child))
    return found


def members(root: int) -> list[psutil.Process]:
    """Return the processes beneath `root`. Parents come before their children."""
    return _beneath(root, _children())


def of_trees(
    trees: Iterable[tuple[int, int, range | None]], *, is_sample: bool = False
) -> list[Count]:
    """Count each tree, which is given as the pid above it, its limit on memory and its marks.

    A periodic sample may miss the newest processes, which the next one finds.
    """
    children = _sampler.children() if is_sample else _children()
    return [_count(root, _beneath(root, children), limit, wanted) for root, limit, wanted in trees]


def mark_of(pid: int) -> int:
    """Return a process's mark, which is at least 1, or 0 if it has gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        with open(f"/proc/{pid}/limits", "rb") as limits:
            hard = [line.split()[4] for line in limits if line.startswith(b"Max file locks")]
        if hard and hard[0].isdigit():
            return max(int(hard[0]), 1)
    return 0


def cpu_of_the_reaped(root: int) -> float:
    """Return the CPU time of the processes that have ended directly beneath `root`."""
    with contextlib.suppress(*_GONE):
        times = psutil.Process(root).cpu_times()
        return float(times.children_user + times.children_system)
    return 0


def _count(
    root: int, members: list[psutil.Process], memory_limit: int, wanted: range | None
) -> Count:
    if wanted:
        members = [member for member in members if mark_of(member.pid) in wanted]
    count, readable = Count([member.pid for member in members]), 0
    if not wanted or 0 in wanted:  # a process that has gone has the mark 0
        count.cpu = cpu_of_the_reaped(root)
    for member in members:
        with contextlib.suppress(*_GONE), member.oneshot():
            count.cpu += sum(member.cpu_times()[:4])
            count.memory += member.memory_info().rss
            if sys.platform == "linux":
                count.written += member.io_counters().write_chars
            readable += 1
    count.is_complete = 0 < readable == len(members)
    if count.memory > memory_limit:  # pages that several of them share were counted for each
        count.memory = sum(map(_share_of_memory, members))
    return count


def _share_of_memory(process: psutil.Process) -> int:
    with contextlib.suppress(*_GONE):
        info = process.memory_full_info()
        return int(getattr(info, "pss", info.uss))
    with contextlib.suppress(*_GONE):
        return process.memory_info().rss
    return 0


def signal_beneath(root: int, number: int, spared: Container[int], shell: int, first: int) -> bool:
    """Signal all but the `spared` processes with their descendants, and say if any was alive.

    The `shell` gets only the signal `first`, before the others get theirs.
    """
    members, found = _beneath(root, _children(), spared), False
    for process in sorted(members, key=lambda member: member.pid != shell):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.pid != shell:
                found |= process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            with contextlib.suppress(psutil.AccessDenied):
                process.send_signal(first if process.pid == shell else number)
    return found


def is_stopped(root: int) -> bool:
    """Return whether every process beneath `root` is stopped, or dead.

    One in an uninterruptible wait, such as the parent of a `vfork`, counts as stopped. It takes a
    pending SIGSTOP before it runs again.
    """
    for process in _beneath(root, _children()):
        with contextlib.suppress(*_GONE):
            if process.status() not in _NOT_RUNNING:
                return False
    return True
