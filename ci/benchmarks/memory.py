"""What captured output costs the broker in memory."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trio

from benchmarks.harness import TRUE, Bench, CommandFailed, Row, measurement, require_ok

OUTPUT_BYTES = 10**9


@measurement
async def capture(bench: Bench) -> list[Row]:
    """The growth of the broker's peak resident memory while it captures 1 GB."""
    # In a new process, since memory freed by earlier measurements would absorb the growth.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(trio.run, _growth_in_bytes, bench).result()
    return [Row("peak memory growth", growth / 1e6, "MB", target=50)]


async def _growth_in_bytes(bench: Bench) -> int:
    async with bench.open_session(bench.new_workspace()) as session:
        require_ok(await session.run(TRUE))
        before = memory("VmRSS")
        result = await session.run(["head", "-c", str(OUTPUT_BYTES), "/dev/zero"])
        peak = memory("VmHWM")
    require_ok(result)
    if not (result.stdout and result.truncated):
        raise CommandFailed("The output was not captured and truncated.")
    return peak - before


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
