"""How long hostile input keeps the event loop from its other tasks."""

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from functools import partial

import trio

import stockade
from benchmarks.harness import Bench, Row, measurement, require_ok

TARGET = 20
SHAPES = (
    *("$(", "$a && ", "${a:-", "cat <<E\n$(", "a|", "$a|", ")a", "a=(", "a;", "a ", "b", "{,"),
    *("-exec find ", "-exec env find ", "eval ", "-u a "),
)
STARTS = ("", "find . ", "env ", "cat <<E\n")
SIZES = (450, 700, 1000, 2000, 4000, 12_000, 60_000, 120_000, 2_000_000)
FILES = {
    "refused policy files": [
        "a." * 30_000 + "a=1",
        "".join(f'[profiles.p{n + 1}]\nextends = "p{n}"\n' for n in range(5000)),
    ],
    "10,000 globs": [f"[profiles.a]\ndeny = {[f'**/*.e{n}' for n in range(10_000)]}"],
}
GIT_CONFIG = """git init -q; yes 'a = b' | head -c 900000 | cat .git/config - > .git/config.lock
mv .git/config.lock .git/config; rm -f .git/config.lock"""


async def longest_stall(work: Callable[[], Awaitable[object]]) -> float:
    """Return the most CPU time that the process used between two turns of a task that never sleeps.

    That includes the time of a thread which holds the GIL, and leaves out the machine's other load.
    """
    longest = 0.0

    async def tick(task_status: trio.TaskStatus[None]) -> None:
        nonlocal longest
        last = time.process_time()
        task_status.started()
        while True:
            try:
                await trio.lowlevel.checkpoint()
            finally:
                longest = max(longest, (now := time.process_time()) - last)
            last = now

    async with trio.open_nursery() as nursery:
        await nursery.start(tick)
        await work()
        nursery.cancel_scope.cancel()
    return longest * 1000


@measurement
async def parser_stalls(bench: Bench) -> list[Row]:
    """The longest stall of the event loop, in CPU time, over hostile inputs of each kind."""
    rows, workspace = [], bench.new_workspace()

    async def measure(label: str, *works: Callable[[], Awaitable[object]]) -> None:
        rows.append(Row(label, max([await longest_stall(w) for w in works]), "ms", target=TARGET))

    async def load(text: str) -> None:
        (workspace / ".stockade.toml").write_text(text)
        with contextlib.suppress(stockade.PolicyError):
            await session.set_policy()

    async with bench.open_session(workspace) as session:
        require_ok(await session.run("git --version"))
        await measure("git configuration", partial(session.run, GIT_CONFIG))
        await session.set_policy(
            commands=[{"prefix": ["rm"], "effect": "deny"}],
            deny=["**/a/" * 20 + "*a" * 20 + "b"],
            deny_hosts=[f"10.{n >> 8}.{n & 255}.0/24" for n in range(10_000)],
        )
        await session.check("run", "$(a)")  # which loads the grammar
        lines = (
            start + shape * (size // len(shape))
            for start, shape, size in itertools.product(STARTS, SHAPES, SIZES)
        )
        await measure("shell lines", *(partial(session.check, "run", line) for line in lines))
        await measure("a glob on a deep path", partial(session.check, "read", "a/" * 500 + "b"))
        await measure("10,000 ranges", partial(session.check, "connect", "10.1.2.3:443"))
    async with bench.open_session(workspace) as session:
        for label, texts in FILES.items():
            await measure(label, *(partial(load, text) for text in texts))
    return rows
