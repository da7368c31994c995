"""The backends that the suites run on, and the protections in which they may differ."""

import functools
import json
import os
import subprocess
import sys

from support.processes import HANG_LIMIT, STOCKADE
from support.scratch import make_scratch

# ci/test always provides an engine. STOCKADE_TEST_BACKENDS narrows a run by hand.
_HERE = ["linux", "linux-landlock", *(["docker"] if "DOCKER_HOST" in os.environ else [])]
if sys.platform == "darwin":
    _HERE = ["seatbelt"]
BACKENDS = os.environ.get("STOCKADE_TEST_BACKENDS", "").split() or _HERE
AS_ROOT = {"linux-root": "linux"} if "linux" in BACKENDS else {}
"""The names of the runs with `root = true`, each with its backend."""


def lacks(backend: str, protection: str) -> bool:
    """Whether a working backend does without an optional protection.

    A backend that cannot run lacks nothing, so that its tests stay selected and fail.
    """
    report = _probe().get(backend)
    return bool(report and report["available"] and not report["protections"][protection])


@functools.cache
def _probe() -> dict[str, dict]:
    with make_scratch() as scratch:
        probe = subprocess.run(
            [STOCKADE, "probe", "--json"],
            cwd=scratch.workspace,
            env=os.environ | scratch.environment(),
            stdout=subprocess.PIPE,
            timeout=HANG_LIMIT,
        )
    if not probe.stdout:
        # This runs during collection, where raising would stop unrelated tests too.
        return {}
    return {report["name"]: report for report in json.loads(probe.stdout)["backends"]}
