"""The host's `ssh` runs only as the broker says, only where the policy allows, and not for long."""

import os
import socket
import subprocess
import urllib.parse

import h11
import psutil
import pytest
import trio

from stockade.broker.network.git.ssh_command import SshRequest
from stockade.broker.network.http_error import HttpError
from support.backends import BACKENDS
from support.processes import HANG_LIMIT, eventually, living, started, through_cli
from support.reviewers import Scripted
from support.web import denials
from support.workload import assert_ok

APP = "git@forge.test:app.git"
RULES = [{"remote": APP, "push": ["agent/*"]}]


@pytest.fixture
def backend():
    """All of this happens in the broker. test_pushing.py runs the way there on each backend."""
    return BACKENDS[0]


def parsed(destination="git@a.test", command="git-upload-pack 'app'", port="", protocol=""):
    fields = {"destination": destination, "command": command, "port": port, "protocol": protocol}
    headers = [(f"git-{name}", urllib.parse.quote(value)) for name, value in fields.items()]
    return SshRequest.parse(
        h11.Request(method="GIT", target="/", headers=[("host", "s"), *headers])
    )


@pytest.mark.parametrize(
    ("fields", "remote", "end"),
    [
        ({}, "git@a.test:app", ["-l", "git", "--", "a.test", "git-upload-pack 'app'"]),
        (
            {"destination": "Work", "command": "git-receive-pack '~me/a b.git/'"},
            "work:~me/a b.git",
            ["--", "Work", "git-receive-pack '~me/a b.git'"],
        ),
        (
            {"destination": "::1", "port": "2222", "command": "git upload-pack '/srv/app'"},
            "ssh://[::1]:2222/srv/app",
            ["-p", "2222", "--", "::1", "git-upload-pack '/srv/app'"],
        ),
    ],
)
def test_the_arguments_name_the_remote_that_is_judged(fields, remote, end):
    request = parsed(**fields)
    assert str(request.remote) == remote
    assert [word for word in request.arguments() if not word.startswith("-o")] == end


def test_a_request_that_is_more_than_a_remote_and_a_service_is_refused():
    paths = ["a' 'b", "a;b", "$(b)", "`b`", "--help", "../a", "a\nb", "a\\", "", "//b.test/a"]
    destinations = ["-oX=y", "-l@a.test", "a b", "a@b@a.test", "@a.test", "b:c@a.test", "%h", ""]
    commands = ["sh", "git-upload-archive 'a'", "git-lfs-authenticate a", "git-upload-pack a"]
    for fields in (
        *({"command": f"git-upload-pack '{path}'"} for path in paths),
        *({"destination": destination} for destination in destinations),
        *({"command": command} for command in commands),
        *({"port": port} for port in ("0", "65536", "22 -A", "1:2")),
        {"destination": "https", "command": "git-upload-pack '//a.test/app'"},
    ):
        with pytest.raises(HttpError) as refusal:
            parsed(**fields)
        assert refusal.value.status == 400, fields
    assert parsed(protocol="version=2:x=y").protocol == ""


async def test_protocol_2_works_with_no_agent_forwarded_and_errors_reach_git(
    open_session, scratch, sshd
):
    scratch.host("ssh git@forge.test true")
    rules = [*RULES, {"remote": "git@forge.test:missing"}, {"remote": "stranger@forge.test:app"}]
    async with open_session(git=rules) as session:
        assert_ok(await session.run(f"git ls-remote {APP}"))
        missing = await session.run("git ls-remote git@forge.test:missing")
        stranger = await session.run("git ls-remote stranger@forge.test:app")
        archive = await session.run(f"git archive --remote {APP} main")
        garbage = await session.run(
            scratch.bash("""
                { await_file advertised; echo 0009junk; } |
                    $GIT_SSH_COMMAND git@forge.test "git-receive-pack 'app.git'" |
                    { read; touch advertised; cat; }
                exit ${PIPESTATUS[1]}
            """)
        )
        (scratch.home / ".ssh/known_hosts").write_text("")
        unknown = await session.run(f"git ls-remote {APP}")
    control, fetch, *_ = sshd.sessions
    assert control[2] and fetch == ["git-upload-pack 'app.git'", "version=2", ""]
    assert "does not appear to be a git repository" in missing.stderr
    assert "Permission denied" in stranger.stderr
    assert "Only git-upload-pack and git-receive-pack" in archive.stderr
    assert garbage.exit_code == 1 and "cannot be judged" in garbage.stderr
    assert "Host key verification failed" in unknown.stderr
    assert len(sshd.sessions) == 4 and b"junk" not in sshd.received


async def test_an_unnamed_remote_asks_and_is_judged_by_where_it_leads(open_session, sshd, names):
    address, by_name = f"127.0.0.1:{sshd.port}", f"ssh://git@ok.test:{sshd.port}/~/app.git"
    async with open_session(reviewer=(reviewer := Scripted(False, True, True))) as session:
        declined = await session.run(f"git ls-remote {by_name}")
        assert names.asked == []
        results = [await session.run(f"git ls-remote {url}") for url in (by_name, APP)]
    assert denials(declined) == [(reviewer.requests[0].resource, True)]
    assert reviewer.requests[2].resource == f"fetch {APP}"
    assert [denials(result) for result in results] == [[(address, False)]] * 2
    assert sshd.connections == 0
    # Only the session's resolver knows this name, so `ssh` must have been given the address.
    async with open_session(hosts=[address], reviewer=Scripted(True)) as session:
        assert "refs/heads/main" in (await session.run(f"git ls-remote {by_name}")).stdout


@pytest.mark.parametrize("denied", ["ok.test", "127.0.0.0/8"])
async def test_deny_hosts_holds_behind_a_named_remotes_alias(open_session, scratch, sshd, denied):
    scratch.host("sed -i.old 's/HostName .*/HostName ok.test/' ~/.ssh/config")
    async with open_session(git=RULES, deny_hosts=[denied]) as session:
        result = await session.run(f"git ls-remote {APP}")
    assert (result.status, sshd.connections) == ("blocked", 0)
    assert f"deny_hosts: {denied}" in result.stderr


async def test_nothing_in_the_workspace_decides_what_runs_on_the_host(
    open_session, scratch, sshd, monkeypatch
):
    scratch.host("""
        put bin/ssh '#!/bin/sh'; echo "touch $OUT/ran" >> bin/ssh; chmod +x bin/ssh
        mkdir ../links; ln -s $WS/bin/ssh ../links/ssh; cp ~/.ssh/config ~/.ssh/good
    """)
    planted = f"{scratch.workspace}/bin:{scratch.projects}/links"
    monkeypatch.setenv("PATH", f"{planted}:{os.environ['PATH']}")
    async with open_session(git=RULES) as session:
        assert_ok(await session.run(f"git ls-remote {APP}"))
        for change in (
            'echo "Include $WS/*.conf" >> ~/.ssh/config',
            'echo "ProxyCommand $WS/bin/ssh %h" >> ~/.ssh/config',
            "mv ~/.ssh/config dotfile; ln -s $WS/dotfile ~/.ssh/config",
        ):
            scratch.host(f"cp ~/.ssh/good ~/.ssh/config; {change}")
            result = await session.run(f"git ls-remote {APP}")
            assert f"depends on {scratch.workspace}/" in result.stderr, change
    assert sshd.connections == 1 and not (scratch.outside / "ran").exists()


@pytest.fixture
def silent(sshd):
    """A server that never answers, so that `ssh` would wait for long, and a remote on it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(HANG_LIMIT)
        yield listener, f"ssh://git@127.0.0.1:{listener.getsockname()[1]}/app"


def ssh_below(pid):
    (process,) = (p for p in psutil.Process(pid).children() if p.name() == "ssh")
    return [process]


async def test_ssh_ends_with_the_command(open_session, scratch, silent):
    listener, url = silent
    script = scratch.bash(f"git ls-remote {url} & await_file connected")
    async with open_session(git=[{"remote": url}]) as session, trio.open_nursery() as nursery:
        nursery.start_soon(session.run, script)
        with (await trio.to_thread.run_sync(listener.accept))[0]:
            ssh = ssh_below(os.getpid())
            (scratch.workspace / "connected").touch()
            assert await eventually(lambda: not living(ssh), HANG_LIMIT / 2)


async def test_ssh_ends_with_a_broker_that_is_killed(scratch, silent, backend):
    listener, url = silent
    policy = scratch.root / "policy.toml"
    policy.write_text(f'version = 1\n[profiles.dev]\ngit = [{{ remote = "{url}" }}]\n')
    options = "--policy", str(policy), "--profile", "dev"
    command = through_cli(backend, ["git", "ls-remote", url], *options)
    with (
        started(command, cwd=scratch.workspace, stdout=subprocess.DEVNULL) as broker,
        listener.accept()[0],
    ):
        ssh, children = ssh_below(broker.pid), psutil.Process(broker.pid).children
        assert await eventually(lambda: any(str(ssh[0].pid) in p.cmdline() for p in children()))
        broker.kill()
        assert await eventually(lambda: not living(ssh), HANG_LIMIT / 2)
