"""Sessions on the backend: with stand-ins on Linux, and as it is on a Mac."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import trio

from stockade.backends.interface import Call
from stockade.backends.seatbelt import denials, launch, sandbox
from stockade.broker.selftest.probe import probe
from support.listeners import listening, was_reached
from support.processes import eventually, python, started

BROKER = """
import json, sys, stockade, trio
from stockade.backends.seatbelt import macos
vars(macos).update(json.loads(sys.argv[1]))

async def main():
    async with stockade.open_session(".", backend="seatbelt") as session:
        await session.run(sys.argv[2])

trio.run(main)
"""


def daemon(work="time.sleep(100)"):
    """Leaves its parent, group and session, and writes its pid to `pid`."""
    return python(f"""
        import os, time
        if not os.fork():
            os.setsid()
            if os.fork(): os._exit(0)
            open("draft", "w").write(str(os.getpid())); os.rename("draft", "pid")
            {work}
        while not os.path.exists("pid"): time.sleep(0.01)
    """)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def pid_of_daemon(scratch):
    assert await eventually((scratch.workspace / "pid").exists)
    return int((scratch.workspace / "pid").read_text())


@pytest.fixture(autouse=True)
def injected(inject):
    return inject()


async def test_ordinary_work_and_its_streams(scratch, open_session):
    async with open_session() as session:
        result = await session.run(scratch.bash("repo; cat; echo e >&2; exit 3"), stdin="in")
        assert (result.stdout, result.stderr, result.exit_code) == ("in", "e\n", 3)
        assert (result.status, result.backend) == ("failed", "seatbelt")
        work = 'echo x > "$TMPDIR/f" && cp "$TMPDIR/f" f && git add f && git commit -qm second'
        assert (await session.run(work)).ok
        assert (await session.run(["no-such-program"])).reason == "not_found"
        assert (await session.run(["./f"])).reason == "not_executable"
        assert (await session.run("exit 127")).reason == "exited"
        assert (await session.run("kill -TERM $$")).signal == signal.SIGTERM
    assert scratch.host("git log -1 --format=%s") == "second\n"


async def test_arguments_and_variables_arrive_as_they_are(scratch, open_session, monkeypatch):
    monkeypatch.setenv("NOT_PASSED", "1")
    odd = {"A": "two words\n'${V0}' \\c #", "EMPTY": "", "B": "-i"}
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    scratch.host("printf '#!/bin/sh\\necho ran' > a=b; chmod +x a=b")
    async with open_session() as session:
        result = await session.run(["python3", "-c", show, "--", "-DX=1", "", "${V0}"], env=odd)
        assert (await session.run(["./a=b"])).stdout == "ran\n"
    words, env = json.loads(result.stdout)
    assert words == ["--", "-DX=1", "", "${V0}"]
    assert env.items() >= odd.items() and not {"NOT_PASSED", "V0"} & env.keys()


def test_no_variable_acts_outside_the_sandbox_or_shows_in_the_arguments():
    words, env = launch.arguments(["-p", ""], {}, ["ls"], {"DYLD_INSERT_LIBRARIES": "secret"})
    assert list(env) == [b"V0"] and b"secret" not in b" ".join(words)


async def test_denials_come_from_the_log_or_else_from_the_output(
    scratch, open_session, monkeypatch
):
    monkeypatch.setattr(sandbox, "_LOG_DELAY", 1)
    (kept := scratch.workspace / ".envrc").write_text("kept")
    async with open_session() as session:
        silent = await session.run("exec 2>&-; echo x > .envrc")
    async with open_session(observe=False) as session:
        told = await session.run("echo x > .envrc")
    for result, evidence in ((silent, "observed"), (told, "inferred")):
        found = [(d.kind, d.resource, d.evidence) for d in result.denials]
        assert (result.status, found) == ("blocked", [("write", str(kept), evidence)])
    assert kept.read_text() == "kept"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Sandbox: a b(1) deny(1) file-write-create /x y\nz\nT", (Call.CREATE, "/x y\nz")),
        (
            "3 duplicate reports for Sandbox: a(1) deny(1) file-write-data /x\nT",
            (Call.CHANGE, "/x"),
        ),
        ("Sandbox: a(1) deny(1) network-outbound 192.0.2.1:9\nT", (Call.CONNECT, "192.0.2.1:9")),
        ("Sandbox: a(1) deny(1) network-bind local:*:80\nT", (Call.REFUSED_BIND, "*:80")),
        ("Sandbox: a(1) deny(1) network-outbound /private/var/run/mDNSResponder\nT", None),
        ("Sandbox: a(1) deny(1) file-write-data /x\nT\nanother", None),
        ("Sandbox: a(1) deny(1) mach-lookup com.apple.FSEvents\nT", (Call.CHANGE, "/dev/fsevents")),
        ("Sandbox: a(1) deny(1) file-read-data /x\nT", None),
    ],
)
def test_entries_of_the_log(message, expected):
    assert denials.attempt(json.dumps({"eventMessage": message}).encode(), "T") == expected


@pytest.mark.parametrize("opted_in", [False, True])
async def test_local_servers_are_an_opt_in(open_session, monkeypatch, opted_in):
    monkeypatch.setattr(sandbox, "_LOG_DELAY", 0.5)
    with listening(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)) as host:
        call = f"import socket; socket.socket().connect_ex({host.getsockname()})"
        serve = "socket.create_server(('127.0.0.1', 0))"
        async with open_session(local_servers=opted_in) as session:
            result = await session.run(python(f"{call}; {serve}"))
        assert (result.ok, was_reached(host)) == (opted_in, opted_in)
    assert any("local_servers" in notice for notice in result.notices) is not opted_in


async def test_probe_says_that_local_servers_are_an_opt_in():
    report = await probe("seatbelt")
    assert report.available and not report.protections["private_loopback"]
    assert "local_servers = true" in report.remedies["private_loopback"]


async def test_a_daemon_ends_with_its_command_and_no_other(scratch, open_session):
    async with open_session() as session, trio.open_nursery() as nursery:
        results = []

        async def bystander():
            results.append(await session.run(scratch.bash("touch up; await_file done")))

        nursery.start_soon(bystander)
        assert await eventually((scratch.workspace / "up").exists)
        assert (await session.run(daemon())).ok
        assert not is_alive(await pid_of_daemon(scratch))
        (scratch.workspace / "pid").unlink()
        assert (await session.run(f"{daemon()}; sleep 100", timeout=3)).status == "timeout"
        assert not is_alive(await pid_of_daemon(scratch))
        (scratch.workspace / "done").touch()
    assert results[0].ok


async def test_a_daemon_counts_towards_the_limits(open_session):
    async with open_session(limits={"memory": "100M"}) as session:
        hog = daemon("held = b'x' * (200 << 20); time.sleep(100)")
        assert (await session.run(f"{hog}; sleep 30")).reason == "limit_memory"


@pytest.mark.parametrize("victim", ["broker", "supervisor"])
async def test_nothing_outlives_a_sigkill(scratch, injected, victim):
    argv = [sys.executable, "-c", BROKER, json.dumps(injected), f"{daemon()}; sleep 100"]
    with started(argv, cwd=scratch.workspace) as broker:
        pid = await pid_of_daemon(scratch)
        family = psutil.Process(broker.pid).children(recursive=True)
        children = psutil.Process(broker.pid).children()
        (supervisor,) = (p for p in children if "seatbelt.supervisor" in " ".join(p.cmdline()))
        folder = Path(psutil.Process(pid).environ()["TMPDIR"]).parent
        assert is_alive(pid) and folder.exists()
        os.kill(broker.pid if victim == "broker" else supervisor.pid, signal.SIGKILL)
        assert await eventually(lambda: not any(map(is_alive, [pid, *(p.pid for p in family)])))
        assert await eventually(lambda: not folder.exists())


async def test_a_command_is_ended_when_its_profile_falls_behind(scratch, open_session):
    async def add_secret():
        assert await eventually((scratch.workspace / "up").exists)
        scratch.host("put later/a.key secret")

    async with open_session(hide=["**/*.key"]) as session, trio.open_nursery() as nursery:
        nursery.start_soon(add_secret)
        result = await session.run("touch up; sleep 30")
    assert result.reason == "sandbox_lost" and "later" in result.message


async def test_shells_and_terminals(open_session):
    async with open_session() as session:
        shell = await session.shell()
        await shell.run("kept=1")
        assert (await shell.run("echo $kept")).stdout == "1\n"
        job = await session.start("test -t 0 && echo own > /dev/tty", pty=True)
        result = await job.wait()
        assert (result.status, result.stdout) == ("ok", "own\r\n")
