"""What many commands at once cost."""

from collections.abc import Awaitable, Callable
from time import perf_counter

import trio

from benchmarks.harness import (
    TRUE,
    Attempt,
    Bench,
    Contender,
    Row,
    compare,
    measurement,
    require_ok,
)

_COMMANDS, _AT_ONCE = 2000, 16


@measurement
async def concurrency(bench: Bench) -> list[Row]:
    """/bin/true 2,000 times, 16 at a time. Each round opens and closes its own session."""
    workspace = bench.new_workspace()

    async def bare() -> None:
        await _in_parallel(lambda: trio.run_process(TRUE))  # which raises on a failure

    async def confined() -> None:
        async with bench.open_session(workspace) as session:

            async def one() -> None:
                require_ok(await session.run(TRUE))

            await _in_parallel(one)

    return await compare(
        Contender("trio.run_process", _timed(bare)),
        Contender("session.run", _timed(confined), target=1.5),
        rounds=3,
    )


async def _in_parallel(one: Callable[[], Awaitable[object]]) -> None:
    numbers = iter(range(_COMMANDS))

    async def work() -> None:
        for _ in numbers:
            await one()

    async with trio.open_nursery() as nursery:
        for _ in range(_AT_ONCE):
            nursery.start_soon(work)


def _timed(work: Callable[[], Awaitable[None]]) -> Attempt:
    async def attempt() -> float:
        started = perf_counter()
        await work()
        return perf_counter() - started

    return attempt
