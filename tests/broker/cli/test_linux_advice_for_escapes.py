"""Following the advice for a blocked escape gives what no sandbox gives, and nothing more.

The cases are the tables of tests/escapes, so a row that is added there is followed here too. To
save time they are dealt out between two backends. test_advice.py runs each kind of case on all.
"""

import importlib.util
import itertools
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from stockade.broker.cli import advice, run
from stockade.broker.cli.options import source_of
from stockade.broker.session import open_from
from support import advised
from support.backends import BACKENDS
from support.processes import HANG_LIMIT

ROUNDS = 6
PRELUDE = "export FILE=app/conf/.env GIT_{AUTHOR,COMMITTER}_DATE='@1 +0000'\n"
SUITES = ("outside_files", "hidden_files", "settings", "git")
NOT_A_MATTER_OF_GRANTS = {
    "no hard link can be made between two roots": "hard-link config-hard-linked",
    "a flag lifts nothing through a link": "hooks-link-replaced",
    "the name can be granted only once the link is gone, so test_advice.py follows the removal "
    "alone": "users-link-replaced",
    "no sandbox can mount": "uncover",
    "no link or renamed folder can take a reserved name": "dangling-link-filled-later"
    " folder-closed-against-repair root-renamed-in",
    "the call succeeds, and the broker keeps the file's mode": "config-opened-to-others",
}


def rows():
    left_out = " ".join(NOT_A_MATTER_OF_GRANTS.values()).split()
    for suite in SUITES:
        path = Path(__file__).parents[2] / f"escapes/test_{suite}.py"
        spec = importlib.util.spec_from_file_location(f"rows_of_{suite}", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        for test in vars(module).values():
            marks = getattr(test, "pytestmark", ())
            tables = {mark.args[0]: mark.args[1] for mark in marks if mark.name == "parametrize"}
            for escape in tables.get("escape", ()):
                hidden = 'put $FILE "$SECRET"\n' if "kind" in tables else ""
                if escape.name not in left_out:
                    yield f"{suite}-{escape.name}", replace(escape, setup=hidden + escape.setup)


CASES = [
    pytest.param(escape, backend, id=f"{name}-{backend}")
    for (name, escape), backend in zip(rows(), itertools.cycle(BACKENDS[:2]), strict=False)
]


def set_up(scratch, escape):
    """Put the folders back as they were at first, and return their state."""
    scratch.host(f"""
        test -e $XDG/home || cp -a ~ $XDG/home
        chmod -R u+rwX $WS/..; cd /; rm -rf "${{WS%/*}}" $HOST_HOME; cp -a $XDG/home $HOST_HOME
        mkdir -p $WS; cd $WS; put $OUT/canary "$SECRET"\n{PRELUDE}{escape.setup}""")
    return advised.state_of(scratch)


@pytest.mark.parametrize(("escape", "backend"), CASES)
async def test_the_advice_for_an_escape_allows_that_escape_and_no_more(scratch, escape, backend):
    command = scratch.bash(f"{PRELUDE}{escape.attempt}\n{escape.then}")
    before = set_up(scratch, escape)
    bare = subprocess.run(
        command, cwd=scratch.workspace, capture_output=True, text=True, timeout=HANG_LIMIT
    )
    expected = advised.changes(before, advised.state_of(scratch))

    flags = run.command.make_context("run", ["--cwd", str(scratch.workspace)]).params
    followed = []
    for _ in range(ROUNDS):
        before, given = set_up(scratch, escape), advice.with_flags(flags, followed)
        async with open_from(source_of(given), backend) as session:
            result = await session.run(command, timeout=HANG_LIMIT)
        if not result.denials:
            break
        remedies = advice.remedies(result.denials, given)
        print(result.stderr, *(remedy.line() for remedy in remedies), sep="\n")
        assert all(remedy.flags for remedy in remedies), "a denial has no flag"
        more = [flag for remedy in remedies for flag in remedy.flags]
        assert not {*more} & {*followed}, "a flag did not help"
        followed += more

    assert followed and not result.denials, result
    changed = advised.changes(before, advised.state_of(scratch))
    assert (result.exit_code, changed) == (bare.returncode, expected), result
    assert (scratch.secret in result.stdout) == (scratch.secret in bare.stdout)
