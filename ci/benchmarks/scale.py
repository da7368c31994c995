"""Ten times the usual size against the usual size. A ratio of 10 is in step with the work."""

import os
from pathlib import Path
from time import perf_counter

import stockade
from benchmarks.harness import TRUE, Bench, Contender, Row, compare, measurement, require_ok


@measurement
async def scale_files(bench: Bench) -> list[Row]:
    """A session's first commands, among 50,000 files and among 500,000."""
    sizes = {f"{n} files": (_filled(bench, n, "file.py"), {}) for n in (50_000, 500_000)}
    return await _first_commands(bench, sizes)


@measurement
async def scale_hidden(bench: Bench) -> list[Row]:
    """The same with 1,000 hidden files and with 10,000."""
    hide = {"hide": ["**/*.pem"]}
    sizes = {f"{n} hidden": (_filled(bench, n, "key.pem"), hide) for n in (1000, 10_000)}
    return await _first_commands(bench, sizes)


@measurement
async def scale_rules(bench: Bench) -> list[Row]:
    """The same under 1,000 rules for commands, for hosts and for paths, and under 10,000."""

    def rules(count: int) -> dict[str, object]:
        return {
            "commands": [{"prefix": [f"tool{n}"], "effect": "deny"} for n in range(count)],
            "hosts": [f"host{n}.example.test" for n in range(count)],
            "deny": [f"closed/path{n}" for n in range(count)],
        }

    sizes = {f"{n} rules": (bench.new_workspace(), rules(n)) for n in (1000, 10_000)}
    return await _first_commands(bench, sizes)


def _filled(bench: Bench, count: int, name: str) -> Path:
    workspace = bench.new_workspace()
    for number in range(count):
        folder = f"{workspace}/package{number // 1000}/module{number // 20}"
        if number % 20 == 0:
            os.makedirs(folder)
        os.mknod(f"{folder}/{number}{name}")
    return workspace


async def _first_commands(bench: Bench, sizes: dict[str, tuple[Path, dict]]) -> list[Row]:
    def contender(label: str, target: float | None) -> Contender:
        workspace, settings = sizes[label]

        async def attempt() -> float:
            started = perf_counter()
            async with stockade.open_session(workspace, backend=bench.backend, **settings) as one:
                require_ok(await one.run("echo text > note"))
                require_ok(await one.perform(stockade.Read("note")))
                for _ in range(20):
                    require_ok(await one.run(TRUE))
                return perf_counter() - started

        return Contender(label, attempt, target)

    usual, large = sizes
    return await compare(contender(usual, None), contender(large, 10), rounds=3)
