"""What a command costs when its sandbox has yet to be built."""

import subprocess
import sys
from pathlib import Path
from time import perf_counter

import trio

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
        Contender("open_session and run", open_and_run, target=25),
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
        Contender("stockade run -- true", bare(run_true, capture=True, cwd=workspace), target=1.25),
        rounds=30,
    )


@measurement
async def connect(bench: Bench) -> list[Row]:
    """The whole `stockade run --connect SOCKET -- true` process."""
    workspace, path = bench.new_workspace(), bench.scratch / "socket"
    script = str(Path(sys.executable).with_name("stockade"))
    serve = [script, "serve", "--backend", bench.backend, "--socket", str(path)]
    client = [script, "run", "--connect", str(path), "--", "true"]
    with subprocess.Popen(serve, cwd=workspace) as server:
        try:
            with trio.fail_after(30):
                while not path.exists():
                    await trio.sleep(0.01)
            return await compare(
                Contender("python -c pass", bare([sys.executable, "-c", "pass"], capture=True)),
                Contender("stockade run --connect", bare(client, capture=True), target=3.5),
                rounds=100,
            )
        finally:
            server.terminate()
