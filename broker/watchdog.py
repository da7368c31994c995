"""Samples what each command's tree uses, and stops the one that passes a limit."""

import math
import os
import signal
from collections.abc import Sequence

import trio
from msgspec import Struct

from stockade.backends.interface import Sandbox
from stockade.broker.capture import Output
from stockade.broker.process import Process, Stop
from stockade.broker.result import Status
from stockade.policy.limits import DEFAULTS, Limits

_SOONEST, _LATEST = 0.01, 1.0
_REST_FACTOR = 4  # sampling takes at most a fifth of one core

# Each limit's name in a sentence, and how much of it a command can use up in a second. The next
# sample is due before the nearest limit can have been reached at that pace.
_LIMITS = {
    "cpu": ("CPU time", os.cpu_count() or 1),
    "memory": ("memory", 4e9),
    "processes": ("processes", 5000),
    "temp": ("temporary space", 2e9),
    "file_size": ("the size of a file", 0),
}


def exceeded(name: str, limits: Limits) -> Stop:
    value = getattr(limits, name)
    amount = {"cpu": f"{value:g} s", "processes": str(value)}.get(name, f"{value / 2**20:g} MiB")
    message = (
        f"The command was stopped at its limit on {_LIMITS[name][0]}, {amount}; "
        f"use less, or raise limits.{name}."
    )
    return Stop(Status.LIMIT, f"limit_{name}", message)


class Ward(Struct, eq=False):
    """A command under watch."""

    sandbox: Sandbox
    process: Process
    limits: Limits
    folders: Sequence[str]
    """Its temporary space, which the session's other commands share."""
    cpu_before: float
    """What the sandbox's earlier commands used."""
    peak_memory: int = 0
    written: int = 0
    filled_temp: bool = False


class Watchdog:
    def __init__(self) -> None:
        self._wards: list[Ward] = []
        self._wanted = trio.Event()
        self._sampling = trio.Lock()
        self._temp = 0

    def add(self, ward: Ward) -> None:
        self._wards.append(ward)
        self._wanted.set()

    def remove(self, ward: Ward) -> None:
        if ward in self._wards:
            self._wards.remove(ward)

    async def keep_watch(self) -> None:
        while True:
            await self._wanted.wait()
            pause = min((_pause(w.limits, {"temp": self._temp}) for w in self._wards), default=0)
            await trio.sleep(max(pause, _SOONEST))
            while self._wards:
                await trio.sleep(await self._sample())
            self._wanted = trio.Event()

    async def _sample(self) -> float:
        """How long the next one can wait."""
        async with self._sampling:
            return await self._sample_each(list(self._wards)) if self._wards else 0

    async def _sample_each(self, wards: list[Ward]) -> float:
        from stockade.broker import census

        started, pause = trio.current_time(), _LATEST
        trees = [(ward.sandbox.pid, ward.limits.memory) for ward in wards]
        folders = {folder for ward in wards for folder in ward.folders}
        try:
            counts, temp = await trio.to_thread.run_sync(
                lambda: (census.of_trees(trees), census.disk_usage(folders))
            )
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            message = f"The command was ended, as its limits could not be checked ({error})."
            for ward in wards:
                ward.process.stop(Stop(Status.FAILED, "sandbox_lost", message))
            return _SOONEST
        # The space is shared. Its growth is laid to one that wrote enough, or else to the newest.
        growth, pairs = temp - self._temp, list(zip(wards, counts, strict=True))
        writer, _ = max(
            pairs[::-1], key=lambda p: (p[1].written - p[0].written) * 8 // max(growth, 1)
        )
        for ward, count in pairs:
            used = {
                "cpu": count.cpu - ward.cpu_before,
                "memory": count.memory,
                "processes": count.processes,
                "temp": temp if ward is writer and growth > 0 else 0,
            }
            ward.written = count.written
            if ward.process.exit is None:  # or its sandbox may be another command's by now
                ward.peak_memory = max(ward.peak_memory, count.memory)
            over = (name for name in used if used[name] > (getattr(ward.limits, name) or math.inf))
            ward.filled_temp |= used["temp"] > ward.limits.temp
            if ward.process.exit is None and (name := ward.sandbox.exceeded() or next(over, None)):
                ward.process.stop(exceeded(name, ward.limits))
            pause = min(pause, _pause(ward.limits, used | {"temp": temp}))
        self._temp = temp
        return max(pause, _SOONEST, _REST_FACTOR * (trio.current_time() - started))

    async def judge(self, ward: Ward, output: Output) -> Stop | None:
        """For a command that has ended: the limits that it met between two samples."""
        limits, name = ward.limits, ward.sandbox.exceeded()
        if ward.process.exit and ward.process.exit.status:
            code = os.waitstatus_to_exitcode(ward.process.exit.status)
            # A shell passes the signal on as a status, and a program that ignores it gets EFBIG.
            is_told = code == 128 + signal.SIGXFSZ or output.holds(b"file too large")
            if code == -signal.SIGXFSZ or (is_told and limits.file_size < DEFAULTS.file_size):
                name = "file_size"
        if limits.temp < DEFAULTS.temp:
            with trio.CancelScope(shield=True):
                await self._sample()
        if ward.filled_temp:
            name = "temp"
        return exceeded(name, limits) if name else None


def _pause(limits: Limits, used: dict[str, float]) -> float:
    pauses = (
        ((getattr(limits, name) or math.inf) - used.get(name, 0)) / pace
        for name, (_, pace) in _LIMITS.items()
        if pace
    )
    return min(_LATEST, *pauses)
