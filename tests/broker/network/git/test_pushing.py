"""Real git, through the broker to real servers: what a rule allows arrives, and nothing else."""

import base64
import os
import subprocess

import pytest

from support import git_servers
from support.backends import BACKENDS
from support.processes import HANG_LIMIT, STOCKADE, python, through_cli
from support.reviewers import Scripted
from support.web import denials
from support.workload import assert_ok

on_one_backend = pytest.mark.parametrize("backend", BACKENDS[:1])
COMMIT = "commit() { head -c ${2:-9} /dev/urandom > $1; git add .; git commit -qm $1; }\n"


class OverSsh:
    def __init__(self, request):
        self._sshd = request.getfixturevalue("sshd")
        self.url, self.other = "git@forge.test:app.git", "git@forge.test:other.git"
        self.hosts = [f"127.0.0.1:{self._sshd.port}"]
        home = request.getfixturevalue("scratch").home
        key = (home / ".ssh/key").read_text().splitlines()[3]
        self.secrets = [key, os.environ["SSH_AUTH_SOCK"]]

    def received(self):
        return self._sshd.received


class OverHttps:
    def __init__(self, request):
        self._server = server = request.getfixturevalue("serve")(tls=True)
        scratch = request.getfixturevalue("scratch")
        login = f"me:{scratch.secret}"
        git_servers.serve_over_http(server, request.getfixturevalue("repositories"), login)
        self.url, self.other = f"{server.url()}/app.git", f"{server.url()}/other.git"
        self.hosts = [server.address]
        scratch.host(f"""
            git config --global credential.helper store
            echo https://{login}@{server.at()} > ~/.git-credentials
        """)
        self.secrets = [scratch.secret, base64.b64encode(login.encode()).decode()]

    def received(self):
        return b"".join(seen.target.encode() + seen.body for seen in self._server.seen)


@pytest.fixture(params=[OverSsh, OverHttps], ids=["ssh", "https"])
def forge(request):
    forge = request.param(request)
    forge.policy = {"hosts": forge.hosts, "git": [{"remote": forge.url, "push": ["agent/*"]}]}
    return forge


def rejected(result):
    lines = (line.split() for line in result.stderr.splitlines() if "[remote rejected]" in line)
    return [words[5] if words[4] == "->" else words[3] for words in lines]


async def test_only_the_rules_branches_are_pushed_and_no_secret_is_seen(
    open_session, scratch, repositories, forge
):
    allowed = f"""set -e; {COMMIT}
        git clone -q {forge.url} app; cd app
        commit small; GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git push origin HEAD:agent/small
        commit large 1500000; git push -q origin HEAD:agent/deep/large
        git push -q origin HEAD:agent/small HEAD:agent/old; git push -q origin HEAD:agent/old
        env; cat $HOST_HOME/.ssh/key $HOST_HOME/.git-credentials ~/.git-credentials || true
    """
    refused = f"""{COMMIT} cd app; commit refused 1500000; git tag v1
        git push origin HEAD:main v1 HEAD:agent/along
        git push origin :agent/old
        git ls-remote {forge.other}
    """
    async with open_session(**forge.policy) as session:
        first = await session.run(scratch.bash(allowed))
        before = forge.received()
        second = await session.run(scratch.bash(refused))
    assert first.exit_code == 0, first
    assert repositories.subjects() == {
        "main": "second",
        **dict.fromkeys(["agent/small", "agent/old", "agent/deep/large"], "large"),
    }
    assert b"refs/heads/agent/small" in before and b"PACK" in before
    after = forge.received().removeprefix(before)
    assert not [word for word in (b"PACK", b"refs/", b"other.git") if word in after]
    assert second.status == "blocked"
    assert denials(second) == [
        (f"push refs/heads/main to {forge.url}", True),
        (f"push refs/tags/v1 to {forge.url}", True),
        (f"delete refs/heads/agent/old from {forge.url}", True),
        (f"fetch {forge.other}", True),
    ], second.stderr
    assert sorted(rejected(second)) == ["agent/along", "agent/old", "main", "v1"], second.stderr
    assert "stockade: " in second.stderr.partition("agent/old")[2].partition("\n")[2]
    files = [path for top in (scratch.xdg, scratch.workspace) for path in top.rglob("*")]
    stored = b"".join(path.read_bytes() for path in files if path.is_file())
    assert b"push refs/heads/main to" in stored  # the audit log is among them
    for secret in forge.secrets:
        assert secret not in f"{first} {second}" and secret.encode() not in stored


@on_one_backend
async def test_a_ref_is_asked_for_by_name_before_its_pack_is_sent(
    open_session, scratch, repositories, forge
):
    scratch.host(
        f"git clone -q {repositories.folder}/app.git .; git remote set-url origin {forge.url}"
    )
    asked = []

    async def reviewer(request):
        asked.append((request.resource, b"PACK" in forge.received()))
        return "release" in request.resource

    script = f"{COMMIT} commit new; git push origin main main:next; git push origin main:release"
    async with open_session(reviewer=reviewer, **forge.policy) as session:
        result = await session.run(scratch.bash(script))
    refs = ("main", "release")
    assert asked == [(f"push refs/heads/{ref} to {forge.url}", False) for ref in refs]
    assert rejected(result) == ["main", "next"]
    assert repositories.subjects() == {"main": "second", "agent/old": "second", "release": "new"}


@on_one_backend
async def test_a_tag_and_a_deletion_arrive_once_they_are_approved(
    open_session, scratch, repositories, forge
):
    scratch.host(f"git clone -q {repositories.folder}/app.git .; git tag agent/v1")
    async with open_session(reviewer=(reviewer := Scripted(True, True)), **forge.policy) as session:
        assert_ok(await session.run(f"git push --atomic {forge.url} agent/v1 :agent/old"))
    assert sorted(request.resource for request in reviewer.requests) == [
        f"delete refs/heads/agent/old from {forge.url}",
        f"push refs/tags/agent/v1 to {forge.url}",
    ]
    assert repositories.subjects() == {"main": "second", "agent/v1": "second"}


async def test_the_users_ssh_agent_is_out_of_reach_even_by_its_path(open_session, scratch, sshd):
    path = os.environ["SSH_AUTH_SOCK"]
    connect = python(f"from socket import *; print(socket(AF_UNIX).connect_ex({path!r}))")
    assert scratch.host(connect) == "0\n"
    async with open_session(git=[{"remote": "git@forge.test:app.git"}]) as session:
        result = await session.run(connect)
    assert_ok(result)
    assert int(result.stdout) != 0


@on_one_backend
def test_the_command_line_advises_a_rule_only_where_one_would_help(
    scratch, repositories, sshd, backend
):
    url = "git@forge.test:app.git"
    scratch.host(f"""
        git clone -q {repositories.folder}/app.git .; {STOCKADE} allow git {url} --push 'agent/*'
    """)
    script = f"git push -o repo.private=false {url} main:agent/a; git push {url} main:next"
    command = through_cli(backend, ["sh", "-c", f"{script}; git push {url} main:agent/b"])
    options = {"stdin": subprocess.DEVNULL, "timeout": HANG_LIMIT, "start_new_session": True}
    done = subprocess.run(command, cwd=scratch.workspace, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    option, branch = (line for line in done.stderr.splitlines() if "stockade: blocked" in line)
    assert "refs/heads/agent/a" in option and "no rule allows it" in option
    assert branch.endswith(f"stockade allow git {url} --push next")
    assert sorted(repositories.subjects()) == ["agent/b", "agent/old", "main"]


@on_one_backend
async def test_shallow_signed_and_optioned_pushes_are_judged_like_any_other(
    open_session, scratch, repositories, forge
):
    script = f"""set -e; {COMMIT}
        git clone -q --depth 1 {forge.url} app; cd app; commit new
        ssh-keygen -q -t ed25519 -N '' -f ../signer
        signed() {{ git -c gpg.format=ssh -c user.signingKey=$WS/signer push --signed "$@"; }}
        git push -o ci.skip origin HEAD:agent/shallow
        signed -o ci.skip origin HEAD:agent/signed
        signed origin HEAD:main || git push -o repo.private=false origin HEAD:agent/public || true
    """
    async with open_session(**forge.policy) as session:
        result = await session.run(scratch.bash(script))
    assert rejected(result) == ["main", "agent/public"], result.stderr
    assert repositories.subjects() == {
        **dict.fromkeys(["main", "agent/old"], "second"),
        **dict.fromkeys(["agent/shallow", "agent/signed"], "new"),
    }
    assert denials(result) == [
        (f"push refs/heads/main to {forge.url}", True),
        (f"push refs/heads/agent/public to {forge.url}", False),
    ]
    received = forge.received()
    assert all(word in received for word in (b"shallow ", b"push-cert-end", b"ci.skip"))
    assert b"repo.private" not in received and b"refs/heads/main\n" not in received


@on_one_backend
async def test_a_sha_256_repository_is_judged_too(open_session, scratch, repositories, forge):
    scratch.host(f"""
        git init -q --object-format=sha256; git commit -q --allow-empty -m long
        cd {repositories.folder}; rm -rf app.git; git clone -q --bare $WS app.git
        git -C app.git config http.receivepack true
    """)
    script = f"git push {forge.url} main:agent/a && ! git push {forge.url} :agent/a"
    async with open_session(**forge.policy) as session:
        result = await session.run(script)
    assert (result.exit_code, rejected(result)) == (0, ["agent/a"]), result
    assert repositories.subjects() == {"main": "long", "agent/a": "long"}


@on_one_backend
async def test_the_users_login_is_not_lent_to_a_remote_that_was_only_approved(
    open_session, request
):
    forge = OverHttps(request)
    policy = {"hosts": forge.hosts, "git": [{"remote": forge.url}]}
    async with open_session(reviewer=Scripted(True), **policy) as session:
        assert_ok(await session.run(f"git ls-remote {forge.url}"))
        result = await session.run(f"git ls-remote {forge.other}")
    assert result.exit_code == 128 and b"other.git" in forge.received()
    assert all(("authorization" in s.headers) == ("/app" in s.target) for s in forge._server.seen)
