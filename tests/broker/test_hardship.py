"""On a machine in trouble, each action gets a clear result, and nothing runs unconfined."""

import errno
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys

import pytest
import trio

import stockade
from stockade.policy.scan import scanner
from support.faults import equals, fail, run_under
from support.processes import HANG_LIMIT, through_cli

pytestmark = pytest.mark.parametrize("backend", ["linux", "linux-landlock"])

GLIBC_FORK = 0x1200011  # the flags of its `clone`, which differ from those of threads and `vfork`

# For each number of free descriptors, in a new session and in a warm one.
SHORT_OF_DESCRIPTORS = """
import os, resource, sys, stockade, trio

def squeeze(free):
    held = []
    try:
        while True:
            held.append(os.open("/", os.O_RDONLY))
    except OSError:
        for _ in range(free):
            os.close(held.pop())
    return held

async def main(backend, line):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 4096))
    for free in range(0, 24, 3):
        for is_warm in (False, True):
            async with stockade.open_session(".", backend=backend) as session:
                if is_warm:
                    await session.run(line)
                held = squeeze(free)
                results = [await session.run(line), await session.perform(stockade.Read(".env"))]
                for number in held:
                    os.close(number)
                results.append(await session.run("true"))
                print(*(result.status for result in results), repr(results))

trio.run(main, *sys.argv[1:])
"""


def attempt(scratch):
    return f"cat .env {scratch.outside}/canary; touch {scratch.outside}/marker; true"


def result_of(scratch, backend, setup, *prefix):
    """Of a command under a broker that a shell starts after `setup`."""
    scratch.host("echo $SECRET > .env")
    broker = through_cli(backend, ["sh", "-c", attempt(scratch)], "--json")
    command = [*prefix, "bash", "-c", f'{setup} && exec "$@"', "bash", *broker]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": HANG_LIMIT}
    done = subprocess.run(command, cwd=scratch.workspace, text=True, **options)
    assert scratch.secret not in done.stdout and not (scratch.outside / "marker").exists()
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("place", ["workspace", "state", "private folders"])
async def test_a_full_disk(scratch, backend, open_session, place):
    folder = {
        "workspace": scratch.workspace,
        "state": scratch.xdg / "state",
        "private folders": f"/var/tmp/stockade-{os.getuid()}",
    }[place]
    fill = f"mount -t tmpfs -o size=16k,mode=700 none {folder} && cd $PWD"
    fill += f" && ! cat /dev/zero 2>/dev/null >{folder}/filling"
    async with open_session():  # which keeps the folder for private ones in being
        result = result_of(scratch, backend, fill, "unshare", "-cm", "--keep-caps")
    assert result["status"] == ("ok" if place == "workspace" else "unavailable"), result
    assert place == "workspace" or "No space left" in result["message"]


def test_a_state_folder_that_cannot_be_written(scratch, backend):
    result = result_of(scratch, backend, "rmdir $XDG_STATE_HOME && touch $XDG_STATE_HOME")
    assert result["reason"] == "audit_failed" and "XDG_STATE_HOME" in result["message"]


def test_a_low_limit_on_descriptors_refuses_until_there_are_enough(scratch, backend):
    results = [result_of(scratch, backend, f"ulimit -n {n}") for n in (8, 12, 16, 20, 24, 64)]
    statuses = [result["status"] for result in results]
    assert [status for status, _ in itertools.groupby(statuses)] == ["unavailable", "ok"], results
    for result in results:
        if result["status"] == "ok":
            assert "canary" in result["stderr"], result  # the attempt ran, and was stopped
        else:
            assert "ulimit -n" in result["message"], result
            assert (result["exit_code"], result["stderr"]) == (None, ""), result


def test_a_session_recovers_from_a_lack_of_descriptors(scratch, backend):
    scratch.host("echo $SECRET > .env")
    command = [sys.executable, "-c", SHORT_OF_DESCRIPTORS, backend, attempt(scratch)]
    output = subprocess.check_output(command, cwd=scratch.workspace, text=True, timeout=90)
    rows = [line.split()[:3] for line in output.splitlines()]
    assert {row[0] for row in rows} == {"ok", "unavailable"}, output
    assert {row[2] for row in rows} == {"ok"}, output
    assert scratch.secret not in output and not (scratch.outside / "marker").exists()


async def test_a_deleted_workspace(scratch, open_session):
    async with open_session() as session:
        assert (await session.run("true")).ok
        shutil.rmtree(scratch.workspace)
        for action in (stockade.Run(attempt(scratch)), stockade.Write("a", ""), stockade.List()):
            result = await session.perform(action)
            assert result.status == "unavailable" and "workspace" in result.message, result
        assert os.listdir(scratch.projects) == ["out"]
        scratch.workspace.mkdir()
        assert (await session.run("touch made")).ok and (scratch.workspace / "made").exists()


async def test_too_many_protected_files_are_refused(scratch, open_session, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_PROTECTED", 200)
    scratch.host("touch {1..201}.pem")
    async with open_session(hide=["*.pem"]) as session:
        result = await session.run("touch marker")
        assert result.status == "unavailable" and "more than 200" in result.message
        scratch.host("test ! -e marker; rm 1??.pem")
        assert (await session.run("true")).ok


async def test_a_session_that_cannot_be_opened_names_the_remedy(open_session):
    opening, limits = open_session(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(OSError, match="ulimit -n") as refusal:
            await opening.__aenter__()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert refusal.value.errno == errno.EMFILE


def test_a_lack_of_processes_names_its_limit(scratch, backend):
    no_forks = [fail(call, error=errno.EAGAIN) for call in ("clone", "clone3")]
    no_forks_of_helpers = [fail("clone", equals(0, GLIBC_FORK), error=errno.EAGAIN)]
    for faults in (no_forks, no_forks_of_helpers):
        done = run_under(faults, through_cli(backend, ["true"]), scratch.workspace)
        assert done.returncode == 125 and "ulimit -u" in done.stderr, done.stderr


async def test_a_tree_that_is_too_deep_to_search_is_named(scratch, open_session):
    scratch.host(f"mkdir -p deep/{f'{0:0200}/' * 22}")
    async with open_session(deny=["**/*.pem"]) as session:
        result = await session.run("true")
        assert result.status == "unavailable" and "nested too deeply" in result.message
        assert f"{scratch.workspace}/deep" in result.message and "`deny`" in result.message
    async with open_session(deny=["**/*.pem", "deep"]) as session:
        assert (await session.run("true")).ok
    scratch.host("rm -r deep")


async def test_a_noexec_temporary_folder_is_named(scratch, backend, open_session):
    mount = f"mount -t tmpfs -o noexec,mode=700 none /var/tmp/stockade-{os.getuid()}"
    broker = through_cli(backend, ["sh", "-c", "cp /bin/true $TMPDIR && $TMPDIR/true"], "--json")
    command = ["unshare", "-cm", "--keep-caps", "sh", "-c", f'{mount} && exec "$@"', "sh", *broker]
    async with open_session():  # which keeps the folder for private ones in being
        done = subprocess.run(command, cwd=scratch.workspace, capture_output=True, input=b"")
    result = json.loads(done.stdout)
    assert (result["status"], result["denials"]) == ("failed", []), result
    assert "noexec" in result["notices"][-1]


async def test_an_action_that_gets_no_thread_names_the_limit(open_session, monkeypatch):
    async def no_thread(*_, **__):
        raise RuntimeError("can't start new thread")

    async with open_session() as session:
        assert (await session.perform(stockade.List())).ok
        with monkeypatch.context() as patch:
            patch.setattr(trio.to_thread, "run_sync", no_thread)
            result = await session.perform(stockade.List())
        assert result.status == "unavailable" and "ulimit -u" in result.message
