"""The user's credential helper is asked on the host, with nothing that a command could change."""

import base64
import os

import pytest
import trio

from stockade.broker.network.git import logins
from stockade.broker.network.git.logins import Logins
from stockade.policy.rules.git import Remote
from support.policies import load
from support.processes import eventually

APP = Remote.parse("https://a.test/team/app.git")
CLEARTEXT, LOCAL = Remote.parse("http://a.test/app"), Remote.parse("http://127.0.0.1:1/app")
HELPER = r"""
    helper() {
        put $1 '#!/bin/sh'; chmod +x $1
        echo "cat >> $OUT/$2; echo username=me; echo password=$2-password" >> $1
    }
    helper ../bin/git-credential-own own; helper bin/git-credential-planted planted
"""


@pytest.fixture
def policy(scratch, monkeypatch):
    scratch.host(HELPER)
    folders = f"{scratch.workspace}/bin:{scratch.projects}/bin"
    monkeypatch.setenv("PATH", f"{folders}:{os.environ['PATH']}")
    monkeypatch.chdir(scratch.workspace)
    rules = [{"remote": str(remote)} for remote in (APP, CLEARTEXT, LOCAL)]
    return load(scratch, git=rules)


async def test_a_login_is_for_named_remotes_and_is_kept_for_a_short_time(scratch, policy, clock):
    scratch.host("git config --global credential.helper own")
    source, asked = Logins(os.environ), scratch.outside / "own"
    for remote in (Remote.parse("https://a.test/team/other.git"), CLEARTEXT):
        assert await source.authorization(remote, policy) is None
    assert not asked.exists()
    encoded, counts = base64.b64encode(b"me:own-password"), []
    for step in (int, int, lambda: source.forget(APP), lambda: clock.jump(logins.KEEP_SECONDS)):
        step()
        login = await source.authorization(APP, policy)
        assert login == (b"Basic " + encoded, [encoded, b"own-password"])
        counts.append(asked.read_text().count("protocol=https\nhost=a.test\n"))
    assert counts == [1, 1, 2, 3]
    assert await source.authorization(LOCAL, policy) == login


@pytest.mark.parametrize(
    "setup",
    [
        "git init -q; git config credential.helper own",
        "git config -f extra credential.helper own; git config --global include.path $WS/extra",
        "mv ~/.gitconfig .; ln -s $WS/.gitconfig ~; git config --global credential.helper own",
        "git config --global credential.helper planted",
        "git config --global credential.helper $WS/bin/git-credential-planted",
        'git config --global credential.https://a.test.helper "!sh $WS/bin/git-credential-planted"',
        "ln -s $WS/bin/*-planted ../bin; git config --global credential.helper planted",
        "git config --global core.askPass $WS/../bin/git-credential-own",
    ],
)
async def test_nothing_is_taken_from_the_workspace_and_nothing_prompts(scratch, policy, setup):
    fill = "echo url=https://a.test | GIT_TERMINAL_PROMPT=0 git credential fill"
    assert "password=" in scratch.host(f"{setup}; {fill}; rm -f $OUT/own $OUT/planted")
    environ = os.environ | {"GIT_DIR": f"{scratch.workspace}/.git"}
    assert await Logins(environ).authorization(APP, policy) is None
    assert os.listdir(scratch.outside) == ["canary"]


async def test_a_helper_that_hangs_is_killed(scratch, policy, clock):
    scratch.host('git config --global credential.helper "!cd $OUT; sleep 60; :"')

    async def jump():
        assert await eventually(lambda: scratch.running("sleep"))
        clock.jump(logins.HELPER_SECONDS)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(jump)
        assert await Logins(os.environ).authorization(APP, policy) is None
    assert await eventually(lambda: not scratch.running("sleep"))
