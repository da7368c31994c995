"""What a session costs when a process has many."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import psutil
import trio

import stockade
from benchmarks.harness import TRUE, Bench, Row, measurement, require_ok


@measurement
async def many_sessions(bench: Bench) -> list[Row]:
    """The time per session, with 50 and with 500 open at once, each running two commands."""
    (few, memory), (many, _) = (_in_a_new_process(bench, count) for count in (50, 500))
    return [
        Row("50 at once", few * 1000, "ms", 1),
        Row("500 at once", many * 1000, "ms", many / few, target=1.5),
        Row("an idle one of 50", memory / 2**20, "MiB", target=8),
    ]


def _in_a_new_process(bench: Bench, count: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(trio.run, _per_session, bench, count).result()


async def _per_session(bench: Bench, count: int) -> tuple[float, float]:
    """Return the seconds from opening to closing, and the bytes while each has a warm sandbox."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    opened, idle = trio.Semaphore(0), trio.Event()

    async def episode(go_on: trio.Event | None) -> None:
        async with stockade.open_session(temporary=True, backend=bench.backend) as session:
            require_ok(await session.run(TRUE))
            if go_on is not None:
                opened.release()
                await go_on.wait()
            require_ok(await session.run(TRUE))

    await episode(None)  # which loads the modules
    before, started = _proportional_memory(), perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(episode, idle)
        for _ in range(count):
            await opened.acquire()
        paused = perf_counter()
        growth = _proportional_memory() - before
        started += perf_counter() - paused
        idle.set()
    return (perf_counter() - started) / count, growth / count


def _proportional_memory() -> int:
    """Return the PSS of this process and all beneath it."""
    total, me = 0, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        total += process.memory_full_info().pss
    return total
