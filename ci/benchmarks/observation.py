"""What it costs to observe denials, against the same sandbox without that."""

import io
import tarfile
from collections.abc import Sequence
from pathlib import Path

import stockade
from benchmarks.harness import Bench, Contender, Row, compare, confined, measurement, require_ok

_TEST = """\
import pytest

@pytest.mark.parametrize("number", range(20))
def test_sum(number):
    assert sum(range(number * 1000)) >= 0

def test_file(tmp_path):
    (tmp_path / "file").write_text("text")
"""


@measurement
async def observe_tests(bench: Bench) -> list[Row]:
    """A pytest run of 420 tests, with the pytest on PATH."""
    workspace = bench.new_workspace()
    for number in range(20):
        (workspace / f"test_{number}.py").write_text(_TEST)
    return await _observed(bench, workspace, ["pytest", "-q"], target=1.1)


@measurement
async def observe_cc(bench: Bench) -> list[Row]:
    """Compiling and linking ten C files."""
    workspace = bench.new_workspace()
    sources = [f"part{number}.c" for number in range(10)]
    for number, name in enumerate(sources):
        functions = (
            f'int f{number}_{n}(int x) {{ return printf("%d", x * {n}); }}' for n in range(40)
        )
        (workspace / name).write_text("\n".join(["#include <stdio.h>", *functions]))
    return await _observed(
        bench, workspace, ["cc", "-O2", "-fPIC", "-shared", *sources], target=1.1
    )


@measurement
async def observe_tar(bench: Bench) -> list[Row]:
    """Unpacking a compressed archive of 3,000 files."""
    workspace = bench.new_workspace()
    with tarfile.open(workspace / "tree.tar.gz", "w:gz") as archive:
        for number in range(3000):
            content = b"".join(b"value = %d\n" % (number * line) for line in range(300))
            entry = tarfile.TarInfo(f"tree/folder{number // 20}/file{number}.py")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    argv = ["tar", "-xzf", "tree.tar.gz"]
    return await _observed(bench, workspace, argv, target=1.8, reset="rm -rf tree")


async def _observed(
    bench: Bench, workspace: Path, argv: Sequence[str], *, target: float, reset: str = "true"
) -> list[Row]:
    async def attempt(session: "stockade.Session") -> float:
        require_ok(await session.run(reset))
        return await confined(session, argv)()

    async with (
        stockade.open_session(workspace, backend=bench.backend, observe=False) as blind,
        stockade.open_session(workspace, backend=bench.backend, observe=True) as observing,
    ):
        return await compare(
            Contender("observe=False", lambda: attempt(blind)),
            Contender("observe=True", lambda: attempt(observing), target),
            rounds=7,
        )
