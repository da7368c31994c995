"""Ordinary work as rows of a table. The scripts are those of `Scratch.bash`."""

from dataclasses import dataclass

import pytest

import stockade
from support.scratch import Scratch

_TIMEOUT = 90


@dataclass(frozen=True)
class Workload:
    """Something that must just work in the default profile, with no reviewer to ask."""

    name: str
    work: str
    """Every line must succeed."""
    done: str = ""
    """The same, on the host afterwards."""
    setup: str = ""
    then: str = ""
    """More work, as the next command of the same session."""

    async def check(self, scratch: Scratch, backend: str) -> None:
        scratch.host(self.setup)
        async with stockade.open_session(scratch.workspace, backend=backend) as session:
            for script in filter(None, [self.work, self.then]):
                command = scratch.bash(f"set -ex -o pipefail\n{script}")
                assert_ok(await session.run(command, timeout=_TIMEOUT))
        scratch.host(f"set -x\n{self.done}")


def each(*workloads: Workload):
    """Parametrise a test's `workload` argument."""
    return pytest.mark.parametrize("workload", workloads, ids=lambda workload: workload.name)


def assert_ok(result) -> None:
    report = f"{result.message}\n{result.stdout}\n{result.stderr}"
    assert (result.status, result.exit_code) == ("ok", 0), report
