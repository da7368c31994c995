"""Runs the load over eight sessions, and exits with 1 unless all is as it was."""

import collections
import gc
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import trio
from benchmarks.harness import move_home

import stockade
from endurance import holdings
from endurance.load import STOCKADE, Load

BACKENDS = [*["linux"] * 4, *["linux-landlock"] * 3, "docker"]
_GROWTH = 1.1  # the most that counts as flat, from the first quarter's end to the last's


async def approve(request: stockade.Request) -> bool:
    return True


async def soak(scratch: Path, total: int) -> tuple[list[Load], list[int]]:
    numbers, loads, memory = iter(range(total)), [], []

    async def work(load: Load) -> None:
        for number in numbers:
            await load.act(number)
            if (number + 1) % (total // 4) == 0:
                gc.collect()
                memory.append(psutil.Process().memory_info().rss >> 20)

    async def one_session(seed: int, backend: str) -> None:
        (workspace := scratch / f"workspace{seed}").mkdir()
        (workspace / ".env").write_text("secret")
        async with (
            stockade.open_session(workspace, backend=backend, reviewer=approve) as session,
            trio.open_nursery() as workers,
        ):
            loads.append(load := Load(session, backend, seed))
            for _ in range(2):
                workers.start_soon(work, load)

    async with trio.open_nursery() as sessions:
        for seed, backend in enumerate(BACKENDS):
            sessions.start_soon(one_session, seed, backend)
    return loads, memory


def main(total: int = 20_000) -> int:
    holdings.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="stockade-soak.", dir="/var/tmp") as folder:
        move_home(Path(folder, "home"))
        before = holdings.count()
        loads, memory = trio.run(soak, Path(folder), total)
        for _ in range(60):  # Trio keeps an idle thread for ten seconds
            if (after := holdings.count()) == before:
                break
            time.sleep(0.5)
        ledgers = Path(folder).glob("workspace*/ledger")
        ran = collections.Counter(int(n) for file in ledgers for n in file.read_text().split())
        is_verified = subprocess.run([STOCKADE, "audit", "verify"]).returncode == 0
    for outcome, count in sum(
        (load.outcomes for load in loads), collections.Counter()
    ).most_common():
        print(f"{count:>7} {outcome}")
    done = set().union(*(load.done for load in loads))
    verdicts = {
        **{
            f"{name}: {before[name]}, then {after[name]}": before[name] == after[name]
            for name in before
        },
        f"MiB of memory at each quarter: {memory}": memory[-1] <= _GROWTH * memory[0],
        f"none of {len(ran)} commands ran twice": max(ran.values()) == 1,
        f"all {len(done)} that succeeded had run": len(done) > total // 3 and done <= ran.keys(),
        "the audit log verifies": is_verified,
    }
    for claim, holds in verdicts.items():
        print("ok    " if holds else "FAILED", claim)
    return not all(verdicts.values())


sys.exit(main(*map(int, sys.argv[1:])))
