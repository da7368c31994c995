"""What `linux-landlock` costs, with no hidden file in the workspace and with one."""

from collections.abc import Callable
from pathlib import Path

import stockade
from benchmarks import workloads
from benchmarks.harness import (
    TRUE,
    Bench,
    Contender,
    Row,
    bare,
    compare,
    confined,
    measurement,
)
from benchmarks.workloads import afresh


@measurement
async def mediated_warm(bench: Bench) -> list[Row]:
    """/bin/true."""
    return await _mediated(bench, lambda _: TRUE, target=3, rounds=1000)


@measurement
async def mediated_find(bench: Bench) -> list[Row]:
    """`find /usr`."""
    return await _mediated(bench, lambda _: workloads.FIND, target=1.2, rounds=15)


@measurement
async def mediated_tests(bench: Bench) -> list[Row]:
    """A pytest run."""
    return await _mediated(bench, workloads.tests, target=1.3)


@measurement
async def mediated_cc(bench: Bench) -> list[Row]:
    """A compile."""
    return await _mediated(bench, workloads.cc, target=1.3)


@measurement
async def mediated_tar(bench: Bench) -> list[Row]:
    """Unpacking an archive."""
    return await _mediated(bench, workloads.tar, target=4)


async def _mediated(
    bench: Bench, prepare: Callable[[Path], list[str]], *, target: float, rounds: int = 7
) -> list[Row]:
    outside, plain, secretive = places = [bench.new_workspace() for _ in range(3)]
    argv, *_ = [prepare(place) for place in places]
    (secretive / ".env").write_text("TOKEN=secret\n")

    async with (
        stockade.open_session(plain, backend="linux-landlock") as one,
        stockade.open_session(secretive, backend="linux-landlock") as other,
    ):
        return await compare(
            Contender(
                "subprocess.run", afresh(outside, bare(argv, capture=argv != TRUE, cwd=outside))
            ),
            Contender("no hidden file", afresh(plain, confined(one, argv)), target),
            Contender("a hidden file", afresh(secretive, confined(other, argv))),
            rounds=rounds,
        )
