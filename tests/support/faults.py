"""Runs a program under a seccomp filter that fails calls, as a strict host or container would."""

import errno
import json
import subprocess
import sys
from pathlib import Path

from support.processes import HANG_LIMIT

_UNDER_A_FILTER = """
import json, os, sys, pyseccomp
program = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
for call, error, *tests in json.loads(sys.argv[1]):
    arguments = (pyseccomp.Arg(at, pyseccomp.MASKED_EQ, mask, value) for at, mask, value in tests)
    program.add_rule(pyseccomp.ERRNO(error), call, *arguments)
program.load()
os.execv(sys.argv[2], sys.argv[2:])
"""


def fail(call, *tests, error=errno.EPERM):
    return (call, error, *tests)


def equals(position, value):
    return (position, 0xFFFFFFFF, value)


def has_bit(position, bit):
    return (position, bit, bit)


def run_under(faults: list, command: list[str], cwd: Path) -> subprocess.CompletedProcess[str]:
    process = subprocess.run(
        [sys.executable, "-I", "-c", _UNDER_A_FILTER, json.dumps(faults), *command],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=HANG_LIMIT,
    )
    assert "Traceback" not in process.stdout + process.stderr, process.stderr
    return process
