"""What it costs to observe denials, against the same sandbox without that."""

from collections.abc import Callable
from pathlib import Path

import stockade
from benchmarks import workloads
from benchmarks.harness import Bench, Contender, Row, compare, confined, measurement, require_ok


@measurement
async def observe_tests(bench: Bench) -> list[Row]:
    """A pytest run."""
    return await _observed(bench, workloads.tests, target=1.1)


@measurement
async def observe_cc(bench: Bench) -> list[Row]:
    """A compile."""
    return await _observed(bench, workloads.cc, target=1.1)


@measurement
async def observe_tar(bench: Bench) -> list[Row]:
    """Unpacking an archive."""
    return await _observed(bench, workloads.tar, target=1.8)


async def _observed(
    bench: Bench, prepare: Callable[[Path], list[str]], *, target: float
) -> list[Row]:
    workspace = bench.new_workspace()
    argv = prepare(workspace)

    async def attempt(session: "stockade.Session") -> float:
        require_ok(await session.run("rm -rf tree"))
        return await confined(session, argv)()

    async with (
        stockade.open_session(workspace, backend=bench.backend, observe=False) as blind,
        stockade.open_session(workspace, backend=bench.backend, observe=True) as observing,
    ):
        return await compare(
            Contender("observe=False", lambda: attempt(blind)),
            Contender("observe=True", lambda: attempt(observing), target),
            rounds=7,
        )
