"""What the mediator remembers between calls changes none of its answers."""

import itertools

import pytest

from stockade.backends.launcher.host import plan
from stockade.backends.launcher.mediator.roots import Roots
from stockade.policy import git_paths
from stockade.policy.confinement import Confinement

NAMES = ["a", "kept", "pin", "bare", "config", "hooks", ".git", ".env", ".env (deleted)", "KEPT"]
PATHS = [
    "/".join(["", top, *names]).encode()
    for top in ("ws", "usr", "out")
    for depth in range(4)
    for names in itertools.product(NAMES, repeat=depth)
]


def rules(**changes):
    usual = {
        "readable": ("/usr",),
        "writable": ("/ws", "/ws/kept/a", "/usr/a"),
        "read_only": ("/ws/kept", "/ws/pin/kept"),
        "pinned": ("/ws/pin", "/ws/kept/pin"),
        "hidden": ("/ws/.env", "/ws/a/.env"),
        "reserved": ("/ws/a/config",),
        "git": git_paths.rules_for(["/ws"], ["/ws/bare"]),
        "private": None,
    }
    return plan.rules_with_mounts(Confinement(**usual | changes), judges_reads=False)


def verdicts(roots):
    return {p: (roots.may_write(p), roots.may_remove(p), roots.may_create(p)) for p in PATHS}


@pytest.mark.parametrize(
    "newer",
    [
        rules(),
        rules(read_only=("/ws/a",)),
        rules(reserved_patterns=(r"/ws/.*/hooks\Z",)),
        rules()._replace(ignores_case=True),
    ],
    ids=["same", "read-only", "glob", "case"],
)
def test_a_plain_path_is_judged_as_the_whole_of_the_newest_rules_would(newer):
    quick, slow = Roots(None, rules(), 0), Roots(None, newer, 0)
    slow.is_plain = lambda _: False
    assert 100 < sum(map(quick.is_plain, PATHS)) < len(PATHS) / 3
    assert quick.is_plain(b"/ws/a/a")
    quick.adopt(newer)
    assert quick.may_create(b"/ws/a/a") == slow.may_create(b"/ws/a/a")  # its folder is remembered
    assert verdicts(quick) == verdicts(slow)


async def test_each_of_many_processes_creates_files_with_its_present_umask(scratch, run):
    masks = range(0o40)
    lines = (f"(umask {m:o}; : > a{m}; umask 77; : > b{m}); : > c{m}" for m in masks)
    assert (await run("umask 2; " + "; ".join(lines))).ok
    for mask in masks:
        modes = [(scratch.workspace / f"{name}{mask}").stat().st_mode & 0o777 for name in "abc"]
        assert modes == [0o666 & ~mask, 0o600, 0o664]
