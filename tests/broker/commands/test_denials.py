"""What a result says of the things that the sandbox stopped."""

import shlex
import socket
import subprocess

import pytest

import stockade
from support.listeners import listening, was_reached
from support.processes import HANG_LIMIT, STOCKADE
from support.reviewers import Scripted

TWO_ENVRCS = """
repo; put .envrc 1; git add .; git commit -qm one
git checkout -qb other; put .envrc 2; git commit -qam two; git checkout -q main
"""


def reported(result):
    return [(d.kind, d.resource, d.evidence, d.grantable) for d in result.denials]


def cli(folder, *arguments):
    return subprocess.run(
        [STOCKADE, "run", *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=HANG_LIMIT,
        start_new_session=True,
    )


@pytest.mark.needs("observed_denials")
async def test_writes_and_connections_are_observed_with_stderr_hidden(open_session, scratch):
    with listening(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        async with open_session(deny=["private"]) as session:
            for target, denial in (
                (f"{scratch.outside}/new", ("write", f"{scratch.outside}/new", "observed", True)),
                ("private", ("write", f"{scratch.workspace}/private", "observed", False)),
                (f"/dev/tcp/127.0.0.1/{port}", ("network", f"127.0.0.1:{port}", "observed", False)),
            ):
                result = await session.run(f"exec 2>/dev/null; echo x > {target}")
                assert (result.status, reported(result)) == ("blocked", [denial])
            result = await session.run(f"touch {scratch.outside}/new; true")
            assert (result.status, len(result.denials)) == ("ok", 1)
        assert not was_reached(listener)


async def test_without_observation_denials_are_inferred_from_the_output(open_session, scratch):
    async with open_session(observe=False) as session:
        for kind, program, name in (("read", "cat", "canary"), ("write", "touch", "new")):
            path = str(scratch.outside / name)
            result = await session.run([program, path])
            assert (result.status, reported(result)) == (
                "blocked",
                [(kind, path, "inferred", True)],
            )
        assert (await session.run(f"touch {path} 2>/dev/null")).status == "failed"


@pytest.mark.needs("observed_denials")
async def test_a_client_that_ignores_no_proxy_is_not_sent_to_the_hosts_port(open_session, scratch):
    scratch.host("put page mine")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    serve, fetch = f"busybox httpd -p {address}", f"busybox wget -qO- http://{address}/page"
    async with open_session() as session:
        without_a_server = await session.run(fetch)
        misrouted = await session.run(f"{serve} && {fetch}")
        advised = await session.run(f"{serve} && {fetch} -Y off")
    assert [denial.resource for denial in without_a_server.denials] == [address]
    assert (misrouted.status, misrouted.denials) == ("failed", [])
    assert "`-Y off`" in misrouted.notices[-1] and advised.stdout == "mine\n"


@pytest.mark.needs("observed_denials")
async def test_a_sandbox_inside_the_sandbox_is_explained(open_session):
    async with open_session() as session:
        for line in ("bwrap --ro-bind / / true", "unshare --user true"):
            result = await session.run(line)
            assert result.status == "failed" and "own sandbox off" in result.notices[0], result


async def test_git_status_reports_nothing_where_its_data_is_read_only(open_session, scratch):
    scratch.host("repo; put a 1; git add a; touch -d yesterday a")
    async with open_session(read_only=[".git"]) as session:
        result = await session.run("git status --short")
    assert (result.status, result.stdout, result.denials) == ("ok", "A  a\n", [])


async def test_ordinary_failures_stay_failed(open_session, scratch):
    scratch.host("touch closed; chmod 000 closed; mkdir $OUT/library")
    async with open_session(read=[scratch.outside / "library"]) as session:
        for line in (
            "exit 1",
            "echo 'Permission denied' >&2; exit 1",
            "echo 'cat: /etc/passwd: Permission denied' >&2; exit 1",
            "cat closed",
            "echo x > closed",
            "cat missing $OUT/missing",
            "echo $OUT/canary; exit 1",
            "mkdir $OUT/library/__pycache__",
            "no-such-program",
        ):
            result = await session.run(scratch.bash(line))
            assert (result.status, result.denials) == ("failed", []), line


@pytest.mark.needs("observed_denials")
@pytest.mark.parametrize(
    ("folder", "line", "resource", "done"),
    [
        (".", "git config alias.s status", ".git/config/alias.s", "git s"),
        ("sub", "git commit --allow-empty -m new", ".git", "git log -1 | grep new"),
        (".", "git checkout -f other", ".envrc", "grep 2 .envrc"),
        (".", "git checkout other", ".envrc", "grep 2 .envrc"),
    ],
)
async def test_blocked_git_names_the_grant_it_needs(backend, scratch, folder, line, resource, done):
    scratch.host(f"{TWO_ENVRCS}mkdir sub")
    workspace, path = scratch.workspace / folder, str(scratch.workspace / resource)
    async with stockade.open_session(
        workspace, backend=backend, reviewer=Scripted(True)
    ) as session:
        result = await session.run(line)
        assert (result.status, reported(result)) == ("blocked", [("write", path, "observed", True)])
        scratch.host("git checkout -qf main")
        assert (await session.run(line, write=[path])).ok
    assert scratch.holds(done)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("echo x > ../out/new", []),
        ("cat .env", []),
        ("git remote add origin url", ["--approval", "never"]),
    ],
)
def test_the_flag_that_the_cli_names_works(scratch, line, options):
    scratch.host("repo; put .env A=1" if ".env" in line else "repo")
    blocked = cli(scratch.workspace, *options, "-c", line)
    assert blocked.returncode != 0
    flags = shlex.split(blocked.stderr.rpartition("allow it with ")[2])
    allowed = cli(scratch.workspace, *options, *flags, "-c", line)
    assert (allowed.returncode, allowed.stderr) == (0, "")


def test_a_flag_lifts_no_protection_through_a_link(scratch):
    scratch.host("repo; ln -s .git/hooks build")
    cli(scratch.workspace, "--write", "build", "-c", "touch build/planted ran")
    assert scratch.holds("test -e ran -a ! -e .git/hooks/planted")


@pytest.mark.needs("observed_denials")
async def test_a_folder_that_changes_between_two_writes_is_looked_up_again(open_session, scratch):
    async with open_session(read_only=["kept/*.key"]) as session:
        for line, path in (
            (
                f"mkdir a; : > a/x; rm -r a; ln -s {scratch.outside} a; : > a/x",
                scratch.outside / "x",
            ),
            (
                "mkdir b; cd b; : > x.key; rm x.key; mv ../b ../kept; set -C; : > x.key",
                scratch.workspace / "kept/x.key",
            ),
        ):
            result = await session.run(f"exec 2>/dev/null; {line}")
            assert (result.status, [d.resource for d in result.denials]) == ("blocked", [str(path)])
            assert not path.exists()
