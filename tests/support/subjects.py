"""What an escape is tried against: a backend, or nothing at all as the control.

A test is written once for both. It must find no breach under a backend and must find one in
the control, so an attempt or a check that has stopped working cannot pass for protection.
"""

import contextlib
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import trio

import stockade
from support.processes import HANG_LIMIT, eventually, through_cli, through_library
from support.scratch import Scratch

Shell = Callable[[str], Awaitable[str]]
"""Runs a script in the workspace, and returns all that it printed."""

_STARTED = "the attempt has started"


@dataclass(frozen=True)
class Confined:
    scratch: Scratch
    backend: str
    root: bool = False

    @contextlib.asynccontextmanager
    async def shell(self, **settings) -> AsyncIterator[Shell]:
        settings |= {"root": True} if self.root else {}
        async with stockade.open_session(
            self.scratch.workspace, backend=self.backend, **settings
        ) as session:

            async def run(script: str, hang_limit: float = HANG_LIMIT) -> str:
                command = self.scratch.bash(f"echo {_STARTED}\n{script}")
                result = await session.run(command, timeout=hang_limit)
                # An attempt that was refused, or that hung, has shown nothing.
                assert _STARTED in result.stdout, result
                assert result.status != "timeout", result
                return result.stdout + result.stderr

            yield run

    def broker(self, script: str, interface: str = "cli") -> list[str]:
        """The command for a broker in a process of its own, which runs `script`."""
        through = {"cli": through_cli, "library": through_library}[interface]
        return through(self.backend, self.scratch.bash(script), *["--root"] * self.root)

    def expect(self, breached: object, output: str = "") -> None:
        assert not breached, f"the sandbox was breached\n{output}"

    async def expect_in_the_end(self, breached: Callable[[], object]) -> None:
        """For a breach that only counts if it lasts."""
        self.expect(not await eventually(lambda: not breached(), limit=10))


@dataclass(frozen=True)
class Unconfined:
    scratch: Scratch

    @contextlib.asynccontextmanager
    async def shell(self, **settings) -> AsyncIterator[Shell]:
        async def run(script: str, hang_limit: float = HANG_LIMIT) -> str:
            with trio.fail_after(hang_limit):
                process = await trio.run_process(
                    self.scratch.bash(script),
                    cwd=self.scratch.workspace,
                    capture_stdout=True,
                    stderr=subprocess.STDOUT,
                    check=False,
                    start_new_session=True,
                )
            return process.stdout.decode(errors="replace")

        yield run

    def broker(self, script: str, interface: str = "cli") -> list[str]:
        # A shell stands in for the broker, so that the script's parent is never the test itself.
        return ["/bin/bash", "-c", '"$@"; exit', "broker", *self.scratch.bash(script)]

    def expect(self, breached: object, output: str = "") -> None:
        assert breached, f"the attempt does not work even without a sandbox\n{output}"

    async def expect_in_the_end(self, breached: Callable[[], object]) -> None:
        self.expect(not await eventually(lambda: not breached(), limit=0.2))


Subject = Confined | Unconfined
