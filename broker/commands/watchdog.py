"""Samples what each command's tree uses, and stops the one that passes a limit."""

import contextlib
import math
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import trio

from stockade.backends.interface import Sandbox
from stockade.broker.commands.capture import Output
from stockade.broker.result import Status, Stop
from stockade.broker.storage.folders import disk_usage
from stockade.policy.confinement import Confinement
from stockade.policy.limits import DEFAULTS, Limits
from stockade.policy.messages import Reason

if TYPE_CHECKING:
    from stockade.broker.commands.process_tree import Count

_SOONEST, _LATEST = 0.01, 1.0
_REST_FACTOR = 4  # each kind of sampling takes at most a fifth of one core

_STOPS: dict[str, tuple[Reason, str]] = {
    "cpu": ("limit_cpu", "CPU time"),
    "memory": ("limit_memory", "memory"),
    "processes": ("limit_processes", "processes"),
    "temp": ("limit_temp", "temporary space"),
    "file_size": ("limit_file_size", "the size of a file"),
}
# How much a command can use up in a second. The next sample is due before the nearest limit can
# have been reached at that pace.
_PACES = {"cpu": os.cpu_count() or 1, "memory": 4e9, "processes": 5000}
_TEMP_PACE = 2e9


def exceeded(name: str, limits: Limits) -> Stop:
    value, (reason, words) = getattr(limits, name), _STOPS[name]
    amount = {"cpu": f"{value:g} s", "processes": str(value)}.get(name, f"{value / 2**20:g} MiB")
    message = (
        f"The command was stopped at its limit on {words}, {amount}; "
        f"use less, or raise limits.{name}."
    )
    return Stop(Status.LIMIT, reason, message)


class Stoppable(Protocol):
    """What a Meter can stop: a command, or the processes that commands have left running."""

    @property
    def is_over(self) -> bool: ...

    def stop(self, why: Stop) -> None: ...


class Meter:
    """What one command has used of its limits."""

    def __init__(
        self, sandbox: Sandbox, process: Stoppable, confinement: Confinement, cpu_before: float
    ) -> None:
        self.sandbox, self.process, self.limits = sandbox, process, confinement.limits
        private = confinement.private
        self.folders = (private.tmp, private.shm, private.home) if private else ()
        """Its temporary space, which the session's other commands share."""
        self.cpu_before = cpu_before
        """What the sandbox's earlier commands, or the shell's earlier lines, used."""
        self.marks: range | None = None
        """In a sandbox that a command shares with survivors, those of the processes that count."""
        self.cpu, self.peak_memory, self.written, self.filled_temp = 0.0, 0, 0, False
        self.left: dict[str, float] | None = None
        """How much of each limit was left at the last sample."""


class Watchdog:
    """Samples the running commands, more often as one nears a limit.

    Process trees and folders are sampled apart, or a large /tmp would delay the check on memory.
    """

    def __init__(self, nursery: trio.Nursery, since: int) -> None:
        """`since` is when the session began. What earlier ones left in the home is not counted."""
        self._since = since
        self._meters: list[Meter] = []
        self._wanted = trio.Event()
        self._measuring = trio.Lock()
        self._temp = 0
        nursery.start_soon(self._repeat, self._sample_trees, _pause)
        nursery.start_soon(self._repeat, self._sample_temp, self._pause_for_temp)

    @contextlib.contextmanager
    def watching(self, meter: Meter) -> Iterator[None]:
        """Sample a command for as long as the block lasts."""
        self._meters.append(meter)
        self._wanted.set()
        try:
            yield
        finally:
            self._meters.remove(meter)

    def _pause_for_temp(self, meter: Meter) -> float:
        return (meter.limits.temp - self._temp) / _TEMP_PACE

    async def _repeat(
        self, sample: Callable[[], Awaitable[None]], pause: Callable[[Meter], float]
    ) -> None:
        rest = _SOONEST
        while True:
            while not self._meters:
                if self._wanted.is_set():
                    self._wanted = trio.Event()
                await self._wanted.wait()
            since, due = trio.current_time(), math.inf
            while trio.current_time() < due:  # a new policy may bring one that cannot wait as long
                due = min([due, *(since + max(pause(meter), rest) for meter in self._meters)])
                await trio.sleep_until(min(due, trio.current_time() + _LATEST))
            started = trio.current_time()
            await self._or_end_all(sample())
            rest = max(_SOONEST, _REST_FACTOR * (trio.current_time() - started))

    async def _or_end_all(self, sampling: Awaitable[None]) -> None:
        try:
            await sampling
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            message = f"The command was ended, as its limits could not be checked ({error})."
            for meter in self._meters:
                meter.process.stop(Stop(Status.FAILED, "sandbox_lost", message))

    async def _sample_trees(self) -> None:
        if not (meters := list(self._meters)):
            return
        counts = await trio.to_thread.run_sync(_count, _trees(meters), True)
        for meter, count in zip(meters, counts, strict=True):
            if meter.process.is_over:  # its sandbox may be another command's by now
                continue
            meter.cpu = count.cpu - meter.cpu_before
            meter.peak_memory = max(meter.peak_memory, count.memory)
            used = {"cpu": meter.cpu, "memory": count.memory, "processes": len(count.pids)}
            meter.left = {n: (getattr(meter.limits, n) or math.inf) - used[n] for n in used}
            over = (name for name, left in meter.left.items() if left < 0)
            if name := meter.sandbox.exceeded() or next(over, None):
                meter.process.stop(exceeded(name, meter.limits))

    async def _sample_temp(self, suspect: Meter | None = None) -> None:
        """Measure the temporary space, and stop one command if it has grown past the limit.

        Commands share the space, so the one that is stopped is the one that wrote most of the
        growth. If none wrote much, it is the `suspect`, or else one whose writes could not all be
        counted because it is exiting, or else the newest.
        """
        async with self._measuring:
            if not (meters := self._meters[::-1]):
                return
            folders, trees = (
                {folder for meter in meters for folder in meter.folders},
                _trees(meters),
            )
            is_alone = len(meters) == 1  # and so it is the one to blame, whatever it wrote
            temp, counts = await trio.to_thread.run_sync(
                lambda: (disk_usage(folders, self._since), _count(trees, is_alone))
            )
            growth, self._temp, blame = temp - self._temp, temp, {}
            for meter, count in zip(meters, counts, strict=True):
                share = max(count.written - meter.written, 0) * 8 // max(growth, 1)
                blame[meter] = (share, meter is suspect, not count.is_complete)
                meter.written = count.written
            writer = max(meters, key=blame.__getitem__)
            if growth > 0 and temp > writer.limits.temp:
                writer.filled_temp = True
                writer.process.stop(exceeded("temp", writer.limits))

    async def judge(self, meter: Meter, code: int | None, output: Output) -> Stop | None:
        """Return a limit that a command or a line met after the last sample, now that it has ended.

        `code` is its exit code, negative for a signal, or None if it says nothing.
        """
        limits = meter.limits
        if limits.temp < DEFAULTS.temp:
            with trio.CancelScope(shield=True):
                await self._or_end_all(self._sample_temp(meter))
        if name := "temp" if meter.filled_temp else meter.sandbox.exceeded():
            meter.process.stop(hit := exceeded(name, limits))  # a shell is still there
            return hit
        # A shell passes the signal on as a status, and a program that ignores it gets EFBIG.
        if code == -signal.SIGXFSZ or (
            code
            and limits.file_size < DEFAULTS.file_size
            and (code == 128 + signal.SIGXFSZ or output.holds(b"file too large"))
        ):
            return exceeded("file_size", limits)
        return None


def _count(trees: list[tuple[int, int, range | None]], is_sample: bool) -> "list[Count]":
    from stockade.broker.commands import process_tree  # in the thread, since psutil loads slowly

    return process_tree.of_trees(trees, is_sample=is_sample)


def _trees(meters: list[Meter]) -> list[tuple[int, int, range | None]]:
    return [(meter.sandbox.pid, meter.limits.memory, meter.marks) for meter in meters]


def _pause(meter: Meter) -> float:
    left = meter.left or {name: getattr(meter.limits, name) or math.inf for name in _PACES}
    return min(_LATEST, *(left[name] / pace for name, pace in _PACES.items()))
