"""What ordinary work costs in a warm session, against running it bare."""

from collections.abc import Callable
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import Bench, Contender, Row, bare, compare, confined, measurement
from benchmarks.workloads import afresh


@measurement
async def work_tests(bench: Bench) -> list[Row]:
    """A pytest run."""
    return await _beside_bare(bench, workloads.tests, target=1.1)


@measurement
async def work_cc(bench: Bench) -> list[Row]:
    """A compile."""
    return await _beside_bare(bench, workloads.cc, target=1.1)


@measurement
async def work_tar(bench: Bench) -> list[Row]:
    """Unpacking an archive."""
    return await _beside_bare(bench, workloads.tar, target=2.5)


@measurement
async def work_npm(bench: Bench) -> list[Row]:
    """`npm ci` from a local cache."""
    return await _beside_bare(bench, workloads.npm, target=1.3, rounds=5)


@measurement
async def work_pip(bench: Bench) -> list[Row]:
    """`pip install` from local wheels."""
    return await _beside_bare(bench, workloads.pip, target=1.3, rounds=5)


@measurement
async def work_git(bench: Bench) -> list[Row]:
    """`git checkout` of 5,000 files."""
    return await _beside_bare(bench, workloads.git, target=1.3)


async def _beside_bare(
    bench: Bench, prepare: Callable[[Path], list[str]], *, target: float, rounds: int = 7
) -> list[Row]:
    outside, inside = places = [bench.new_workspace() for _ in range(2)]
    argv, _ = [prepare(place) for place in places]
    async with bench.open_session(inside) as session:
        return await compare(
            Contender("subprocess.run", afresh(outside, bare(argv, capture=True, cwd=outside))),
            Contender("session.run", afresh(inside, confined(session, argv)), target),
            rounds=rounds,
        )
