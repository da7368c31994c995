"""What a file action costs."""

import itertools
from time import perf_counter

import trio

import stockade
from benchmarks.harness import (
    Attempt,
    Bench,
    Contender,
    Row,
    bare,
    compare,
    measurement,
    require_ok,
)

_SOURCE = "".join(f"def function{number}(value):\n    return value + 1\n" for number in range(50))


@measurement
async def read(bench: Bench) -> list[Row]:
    """A file of 2 KB."""
    workspace = bench.new_workspace()
    file = trio.Path(workspace, "module.py")
    await file.write_text(_SOURCE)

    async def unchecked() -> float:
        started = perf_counter()
        await file.read_text()
        return perf_counter() - started

    async with bench.open_session(workspace) as session:
        return await compare(
            Contender("trio.Path.read_text", unchecked),
            Contender("Read", _performed(session, stockade.Read("module.py")), target=3),
            rounds=2000,
        )


@measurement
async def search(bench: Bench) -> list[Row]:
    """20,000 files of 2 KB, of which 100 match."""
    workspace = bench.new_workspace()
    for package, module, file in itertools.product(range(20), range(50), range(20)):
        folder = workspace / f"package{package}" / f"module{module}"
        folder.mkdir(parents=True, exist_ok=True)
        mark = "# needle\n" if module % 10 == file == 0 else ""
        (folder / f"file{file}.py").write_text(_SOURCE + mark)
    async with bench.open_session(workspace) as session:
        return await compare(
            Contender("rg", bare(["rg", "-n", "needle", "."], capture=True, cwd=workspace)),
            Contender("Search", _performed(session, stockade.Search("needle")), target=1.3),
            rounds=20,
        )


@measurement
async def file_stalls(bench: Bench) -> list[Row]:
    """The longest that the Trio loop waits during an action on 15 MB or on 5,000 files."""
    workspace = bench.new_workspace()
    for folder, file in itertools.product(range(50), range(100)):
        (workspace / f"tree/{folder}").mkdir(parents=True, exist_ok=True)
        (workspace / f"tree/{folder}/{file}.py").write_text(_SOURCE)
    actions = [
        stockade.Write("large", _SOURCE * 7000 + "needle\n"),
        stockade.Read("large", offset=600_000),
        stockade.Edit("large", "needle", "thread"),
        stockade.List("tree", depth=2, limit=10_000),
        stockade.Search("function7", "tree", limit=10_000),
        stockade.Copy("tree", "copy"),
        stockade.Move("copy", "moved"),
        stockade.Delete("moved", recursive=True),
    ]

    async def tick(gaps: list[float]) -> None:
        while True:
            started = perf_counter()
            await trio.sleep(0.001)
            gaps.append(perf_counter() - started)

    rows = []
    async with stockade.open_session(
        workspace, backend=bench.backend, delete_folders="allow"
    ) as session:
        require_ok(await session.perform(stockade.Search("imports", glob="none")))
        for action in actions:
            gaps: list[float] = []
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tick, gaps)
                await trio.sleep(0.005)
                require_ok(await session.perform(action))
                await trio.sleep(0.005)
                nursery.cancel_scope.cancel()
            rows.append(Row(type(action).__name__, max(gaps) * 1000, "ms", target=20))
    return rows


def _performed(session: "stockade.Session", action: "stockade.Read | stockade.Search") -> Attempt:
    async def attempt() -> float:
        started = perf_counter()
        result = await session.perform(action)
        elapsed = perf_counter() - started
        require_ok(result)
        return elapsed

    return attempt
