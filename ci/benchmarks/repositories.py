"""What the size of a repository, and the number of its submodules, add."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Attempt, Bench, Contender, Row, bare, compare, confined, measurement

_GIT = ["git", "-c", "user.name=Bench", "-c", "user.email=bench@example.test"]


@measurement
async def cli_large(bench: Bench) -> list[Row]:
    """`stockade run -- true` in a repository of 300,000 files, in 31,500 folders."""
    empty, large = _new_repository(bench), _new_repository(bench)
    blob, entries = _git(large, "hash-object", "-w", os.devnull).strip(), []
    for number in range(300_000):
        folder = f"package{number // 10_000}/part{number // 200}/module{number // 10}"
        if number % 10 == 0:
            os.makedirs(large / folder)
        os.mknod(large / folder / f"file{number}.py")
        entries.append(f"100644 {blob}\t{folder}/file{number}.py\n")
    _git(large, "update-index", "--index-info", given="".join(sorted(entries)))
    script = str(Path(sys.executable).with_name("stockade"))
    run_true = [script, "run", "--backend", bench.backend, "--", "true"]
    return await compare(
        Contender("an empty repository", bare(run_true, capture=True, cwd=empty)),
        Contender("300,000 files", bare(run_true, capture=True, cwd=large), target=2),
        rounds=10,
    )


@measurement
async def submodules(bench: Bench) -> list[Row]:
    """`git add` of one changed file, in a repository with 100 submodules."""
    workspace, library = _new_repository(bench), _new_repository(bench)
    _git(library, "commit", "-qm", "Begin", "--allow-empty")
    for number in range(100):
        url, name = str(library), f"module{number}"
        _git(workspace, "-c", "protocol.file.allow=always", "submodule", "add", url, name)
    add = ["git", "add", "note"]

    def after_a_change(attempt: Attempt) -> Attempt:
        async def change_and_add() -> float:
            (workspace / "note").write_text(os.urandom(8).hex())
            elapsed = await attempt()
            await session.check("read", "note")  # so that neither pays for the other's change
            return elapsed

        return change_and_add

    async with bench.open_session(workspace) as session:
        return await compare(
            Contender("subprocess.run", after_a_change(bare(add, capture=True, cwd=workspace))),
            Contender("session.run", after_a_change(confined(session, add)), target=3),
            rounds=50,
        )


def _new_repository(bench: Bench) -> Path:
    _git(workspace := bench.new_workspace(), "init", "-q")
    return workspace


def _git(folder: Path, *arguments: str, given: str = "") -> str:
    command = [*_GIT, *arguments]
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True, text=True)
    done.check_returncode()
    return done.stdout
