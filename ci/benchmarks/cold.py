"""What a command costs when its sandbox has yet to be built."""

import sys
from pathlib import Path
from time import perf_counter

from benchmarks.harness import TRUE, Bench, Contender, Row, bare, compare, measurement, require_ok


@measurement
async def first_command(bench: Bench) -> list[Row]:
    """Opening a session and running /bin/true in it; closing it is not counted."""
    workspace = bench.new_workspace()

    async def open_and_run() -> float:
        started = perf_counter()
        async with bench.open_session(workspace) as session:
            result = await session.run(TRUE)
            elapsed = perf_counter() - started
        require_ok(result)
        return elapsed

    return await compare(
        Contender("subprocess.run", bare(TRUE)),
        Contender("open_session and run", open_and_run, target=60),
        rounds=40,
    )


@measurement
async def cli(bench: Bench) -> list[Row]:
    """The whole `stockade run -- true` process."""
    workspace = bench.new_workspace()
    import_trio = [sys.executable, "-c", "import trio"]
    script = str(Path(sys.executable).with_name("stockade"))
    run_true = [script, "run", "--backend", bench.backend, "--", "true"]
    return await compare(
        Contender('python -c "import trio"', bare(import_trio, capture=True, cwd=workspace)),
        Contender("stockade run -- true", bare(run_true, capture=True, cwd=workspace), target=1.8),
        rounds=30,
    )
