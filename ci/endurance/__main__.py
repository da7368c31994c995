"""Runs the load over eight sessions, and exits with 1 unless all is as it was."""

import collections
import gc
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import trio
from benchmarks.harness import move_home

import stockade
from endurance import holdings, web
from endurance.load import STOCKADE, Load
from endurance.person import Person

# Each session's backend, and what it has of: rules, history, a person, and forks.
SESSIONS = [
    ("linux", ""),
    ("linux", "rules history person"),
    ("linux", "forks"),
    ("linux", "forks image"),
    ("linux-landlock", "rules person"),
    ("linux-landlock", "history"),
    ("linux-landlock", "forks"),
    ("docker", "rules history person"),
]
_GROWTH = 1.1  # the most that counts as flat, from the first quarter's end to the last's


async def approve(request: stockade.Request) -> bool:
    return request.capability == "read"


def busybox_root(root: Path) -> Path:
    (root / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin/sh")
    (root / "bin/sleep").symlink_to("sh")
    return root


async def soak(
    scratch: Path, total: int, server: web.Server
) -> tuple[list[Load], list[int], list[tuple[int, bool]]]:
    """Return the loads, the memory at each quarter, and each person's commits and verdict."""
    numbers, loads, memory, people = iter(range(total)), [], [], []

    async def work(load: Load) -> None:
        for number in numbers:
            await load.act(number)
            if (number + 1) % (total // 4) == 0:
                gc.collect()
                memory.append(psutil.Process().memory_info().rss >> 20)

    async def one_session(seed: int, backend: str, has: str) -> None:
        (workspace := scratch / f"workspace{seed}").mkdir()
        (workspace / ".env").write_text("secret")
        options = {"history": "history" in has, **(server.settings() if "rules" in has else {})}
        options |= {"temporary": True} if "forks" in has else {"workspace": workspace}
        if "image" in has:
            options |= {"image": busybox_root(scratch / "image"), "root": True}
        person = Person(workspace)
        async with (
            stockade.open_session(backend=backend, reviewer=approve, **options) as session,
            trio.open_nursery() as at_the_desk,
        ):
            if "person" in has:
                at_the_desk.start_soon(person.work)
            loads.append(load := Load(session, backend, seed, server.port * ("rules" in has)))
            async with trio.open_nursery() as workers:
                for _ in range(2):
                    workers.start_soon(work, load)
            at_the_desk.cancel_scope.cancel()
            if load.is_temporary:
                shutil.copy(f"{session.workspace}/ledger", workspace)
        if "person" in has:
            people.append((person.commits, await person.has_lost_nothing()))

    async with trio.open_nursery() as sessions:
        for seed, (backend, has) in enumerate(SESSIONS):
            sessions.start_soon(one_session, seed, backend, has)
    return loads, memory, people


def main(total: int = 20_000) -> int:
    holdings.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="stockade-soak.", dir="/var/tmp") as folder:
        move_home(Path(folder, "home"))
        before = holdings.count()
        with web.serving(Path(folder)) as server:
            loads, memory, people = trio.run(soak, Path(folder), total, server)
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
        f"only downloads reached the server: {server.methods}": server.methods == {"GET"},
        f"people lost nothing, over {sum(n for n, _ in people)} commits": all(k for _, k in people),
        "the audit log verifies": is_verified,
    }
    for claim, holds in verdicts.items():
        print("ok    " if holds else "FAILED", claim)
    return not all(verdicts.values())


sys.exit(main(*map(int, sys.argv[1:])))
