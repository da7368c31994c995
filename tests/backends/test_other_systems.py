"""The package on macOS, as far as Linux can imitate it, and on systems that it does not serve."""

import subprocess
import sys

import pytest

from support.processes import HANG_LIMIT

# Libraries choose their own parts by `sys.platform`, so they are loaded before it changes.
AS_ON_A_MAC = """
import importlib, os, pkgutil, select, sys
import click, ctypes, msgspec, platformdirs.unix, psutil, subprocess, trio, urllib.request, uuid
import mcp.server.lowlevel, mcp.server.stdio
sys.modules.update(landlock=None, pyseccomp=None)
sys.platform = "darwin"
for name in '''O_PATH O_TMPFILE O_NOATIME pidfd_open memfd_create eventfd pipe2 splice waitid
    copy_file_range sched_getaffinity getxattr setxattr listxattr fdatasync getrandom'''.split():
    vars(os).pop(name, None)
import stockade
"""
IMPORT_ALL = """
# The docker backend runs Linux's launcher, so only the module that refuses has to load.
import stockade.backends.docker.backend
LEFT_OUT = ("stockade.backends.linux", "stockade.backends.landlock", "stockade.backends.launcher")
LEFT_OUT += ("stockade.backends.docker", "stockade.__main__")
# Their frameworks are not here.
LEFT_OUT += ("stockade.deepagents", "stockade.inspect_ai", "stockade.mini_swe_agent")
LEFT_OUT += ("stockade.openai_agents", "stockade.pydantic_ai", "stockade.broker.adapters")
LEFT_OUT += ("stockade.fleet", "stockade.broker.fleet")

def load(package):
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not found.name.startswith(LEFT_OUT):
            print((module := importlib.import_module(found.name)).__name__)
            if found.ispkg:
                load(module)

load(stockade)
"""
WORK = """
async def main():
    async with stockade.open_session(".", backend="linux") as session:
        for action in (stockade.Write("a/f", "one"), stockade.Edit("a/f", "one", "two")):
            assert (await session.perform(action)).ok
        print((await session.perform(stockade.Read("a/f"))).content)
        print((await session.run(["true"])).message)

trio.run(main)
"""


def run(scratch, source):
    return subprocess.run(
        [sys.executable, "-c", source],
        cwd=scratch.workspace,
        capture_output=True,
        text=True,
        timeout=HANG_LIMIT,
    )


def test_every_module_but_linuxs_imports_without_what_only_linux_has(scratch):
    process = run(scratch, AS_ON_A_MAC + IMPORT_ALL)
    assert process.returncode == 0, process.stderr
    assert {"stockade.backends.seatbelt.supervisor", "stockade.broker.session"} < {
        *process.stdout.split()
    }
    control = run(scratch, AS_ON_A_MAC + "import stockade.backends.launcher.host.ruleset")
    assert "landlock" in control.stderr


def test_file_actions_work_without_it_and_the_linux_backend_refuses(scratch):
    process = run(scratch, AS_ON_A_MAC + WORK)
    assert "two" in process.stdout and "this is not Linux" in process.stdout, process.stderr


@pytest.mark.parametrize(
    ("use", "status"),
    [("from stockade import open_session", 1), ("import stockade.__main__", 125)],
)
def test_any_other_system_gets_a_clear_refusal(scratch, use, status):
    windows = "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, termios=None)"
    process = run(scratch, f"{windows}; {use}")
    assert process.returncode == status
    assert "no sandbox for this system (win32)" in process.stderr.splitlines()[-1]
