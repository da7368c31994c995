"""What every measurement shares: the registry, contenders, and interleaved timing."""

import os
import random
import statistics
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import stockade

# Does the work once, checks that it succeeded, and returns the seconds that count.
Attempt = Callable[[], Awaitable[float]]

TRUE = ["/bin/true"]


class CommandFailed(Exception):
    """A measured command did not succeed, so its time would mean nothing."""


@dataclass(frozen=True)
class Contender:
    label: str
    attempt: Attempt
    target: float | None = None  # the highest acceptable ratio to the baseline


@dataclass(frozen=True)
class Row:
    """One line of the table. `target` bounds `ratio` if there is one, and otherwise `value`."""

    label: str
    value: float
    unit: str
    ratio: float | None = None
    target: float | None = None


@dataclass(frozen=True)
class Bench:
    """What a measurement is given."""

    backend: str
    scratch: Path

    def new_workspace(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="workspace-", dir=self.scratch))

    def open_session(self, workspace: Path) -> AbstractAsyncContextManager["stockade.Session"]:
        return stockade.open_session(workspace, backend=self.backend)


Measurement = Callable[[Bench], Awaitable[list[Row]]]
MEASUREMENTS: dict[str, Measurement] = {}


def measurement(function: Measurement) -> Measurement:
    MEASUREMENTS[function.__name__.replace("_", "-")] = function
    return function


def require_ok(result: "stockade.Result") -> None:
    if result.status != "ok":
        raise CommandFailed(f"{result.status}: {result.message} {result.stderr[-500:]}")


def bare(argv: Sequence[str], *, capture: bool = False, cwd: Path | None = None) -> Attempt:
    """Run a command with `subprocess.run`."""

    async def attempt() -> float:
        started = perf_counter()
        process = subprocess.run(argv, capture_output=capture, cwd=cwd)
        elapsed = perf_counter() - started
        if process.returncode:
            detail = process.stderr[-500:].decode(errors="replace") if capture else ""
            raise CommandFailed(f"{argv[0]} exited with {process.returncode}. {detail}")
        return elapsed

    return attempt


def confined(session: "stockade.Session", argv: Sequence[str]) -> Attempt:
    """Run a command in an open session."""

    async def attempt() -> float:
        started = perf_counter()
        result = await session.run(argv)
        elapsed = perf_counter() - started
        require_ok(result)
        return elapsed

    return attempt


async def compare(baseline: Contender, *others: Contender, rounds: int) -> list[Row]:
    """Time each contender once a round, and give the medians relative to the baseline's.

    Interleaving spreads changes in the machine's load over all of them, and the order is
    shuffled so that none always follows the same one. Warm-up rounds are not counted.
    """
    samples: dict[Contender, list[float]] = {contender: [] for contender in (baseline, *others)}
    order = list(samples)
    shuffle = random.Random(0).shuffle
    warm_up = max(1, rounds // 10)
    for _ in range(warm_up + rounds):
        shuffle(order)
        for contender in order:
            samples[contender].append(await contender.attempt())
    medians = {each: statistics.median(times[warm_up:]) for each, times in samples.items()}
    return [
        Row(each.label, median * 1000, "ms", median / medians[baseline], each.target)
        for each, median in medians.items()
    ]


def move_home(home: Path) -> None:
    """Keep the user's configuration out of the measurements, and their state out of the user's."""
    home.mkdir()
    os.environ["HOME"] = str(home)
    for kind in ("CONFIG_HOME", "DATA_HOME", "STATE_HOME", "CACHE_HOME", "RUNTIME_DIR"):
        folder = home / kind.lower()
        folder.mkdir(mode=0o700)
        os.environ[f"XDG_{kind}"] = str(folder)
