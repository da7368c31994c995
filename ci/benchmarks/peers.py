"""One table of Stockade and other sandboxes, each as a ratio to no sandbox. See ci/peers."""

import argparse
import contextlib
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter

import trio

from benchmarks import rivals, workloads
from benchmarks.harness import (
    TRUE,
    Attempt,
    Bench,
    CommandFailed,
    Contender,
    Row,
    compare,
    move_home,
)

_PEERS = ("nono-py", "sandlock", "bwrap", "codex sandbox", "srt")
_SLOW_TO_START = ("stockade run", "codex sandbox", "srt")


@dataclass(frozen=True)
class Work:
    prepare: Callable[[Path], list[str]]
    rounds: int
    is_first: bool = False
    """Whether setting the sandbox up counts."""
    at_once: int = 1
    in_a_row: int = 1
    """For a short command, which would otherwise find the caches as a far larger one left them."""


WORK = {
    "warm": Work(lambda _: TRUE, 21, in_a_row=50),
    "first": Work(lambda _: TRUE, 15, is_first=True),
    "16 at once": Work(lambda _: TRUE, 3, at_once=16, in_a_row=20),
    "pytest": Work(workloads.tests, 5),
    "cc": Work(workloads.cc, 5),
    "find": Work(lambda _: workloads.FIND, 7),
    "tar": Work(workloads.tar, 7),
    "npm ci": Work(workloads.npm, 3),
    "pip": Work(workloads.pip, 3),
    "checkout": Work(workloads.git, 5),
    "64 MB out": Work(lambda _: ["head", "-c", "64M", "/dev/zero"], 5),
}


async def _contender(
    name: str, way: rivals.Way, work: Work, bench: Bench, stack: contextlib.AsyncExitStack
) -> Attempt:
    workspace = bench.new_workspace()
    argv, in_a_row = work.prepare(workspace), 1 if name in _SLOW_TO_START else work.in_a_row

    async def first() -> float:
        started = perf_counter()
        async with way(workspace, False) as run:
            await run(argv)
            return perf_counter() - started

    if work.is_first:
        return first
    run = await stack.enter_async_context(way(workspace, work.at_once > 1))

    async def repeat() -> None:
        for _ in range(in_a_row):
            await run(argv)

    async def later() -> float:
        workloads.reset(workspace)
        started = perf_counter()
        async with trio.open_nursery() as nursery:
            for _ in range(work.at_once):
                nursery.start_soon(repeat)
        return (perf_counter() - started) / (in_a_row * work.at_once)

    return later


async def _measure(work: Work, bench: Bench) -> list[Row]:
    """A peer whose command fails gets no figure. Any other failure ends the run."""
    failed: set[str] = set()

    async def unless_failed(name: str, attempt: Attempt) -> float:
        try:
            if name not in failed:
                return await attempt()
        except* CommandFailed as group:
            failed.add(name)
            print(f"{name} failed: {group.exceptions[0]}", file=sys.stderr)
        return math.inf

    async with contextlib.AsyncExitStack() as stack:
        contenders = []
        for name, way in rivals.ways().items():
            attempt = await _contender(name, way, work, bench, stack)
            if name in _PEERS:
                attempt = partial(unless_failed, name, attempt)
            contenders.append(Contender(name, attempt))
        rows = await compare(*contenders, rounds=work.rounds)
    return [replace(row, ratio=math.inf) if row.label in failed else row for row in rows]


def _figure(number: float) -> str:
    return f"{number:.{2 if number < 10 else 0}f}" if math.isfinite(number) else "fails"


def _table(columns: dict[str, list[Row]]) -> str:
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for place, rows in enumerate(zip(*columns.values(), strict=True)):
        cells = (_figure(row.ratio) if place else f"{_figure(row.value)} ms" for row in rows)
        lines.append([rows[0].label, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _chart(rows: list[Row]) -> str:
    """An SVG, with a point for each on a logarithmic axis."""
    rows = sorted((row for row in rows if math.isfinite(row.ratio)), key=lambda row: row.ratio)
    bottom = 50 + 24 * len(rows)

    def x(ratio: float) -> int:
        return round(210 + 140 * math.log10(ratio))

    parts = ['<text x="10" y="22">A warm /bin/true, as a ratio to subprocess.run</text>']
    for tick in (1, 10, 100, 1000):
        parts.append(f'<path d="M{x(tick)} 38V{bottom - 8}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 8}" text-anchor="middle">{tick}</text>')
    for place, row in enumerate(rows):
        y, colour = 52 + 24 * place, "#1565c0" if "tockade" in row.label else "#777"
        parts.append(f'<text x="180" y="{y + 5}" text-anchor="end">{row.label}</text>')
        parts.append(f'<circle cx="{x(row.ratio)}" cy="{y}" r="6" fill="{colour}"/>')
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 20}" '
            'font-family="sans-serif" font-size="14">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/peers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORK", help=f"of {', '.join(WORK)}")
    parser.add_argument("--chart", type=Path, help="an absolute path for a chart of `warm`")
    arguments = parser.parse_args()
    if not {*arguments.names} <= {*WORK}:
        parser.error(f"choose from {', '.join(WORK)}")
    with tempfile.TemporaryDirectory(prefix="stockade-bench.", dir="/var/tmp") as scratch:
        move_home(Path(scratch, "home"))
        bench = Bench("auto", Path(scratch))
        columns = {name: trio.run(_measure, WORK[name], bench) for name in arguments.names or WORK}
    print(_table(columns))
    if arguments.chart and "warm" in columns:
        arguments.chart.write_text(_chart(columns["warm"]))


if __name__ == "__main__":
    main()
