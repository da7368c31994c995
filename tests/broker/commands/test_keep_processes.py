"""What a command leaves running is kept under every guarantee, or is ended with a notice."""

import sys

import pytest
import trio

import stockade
from stockade.broker.commands import marks
from support.processes import eventually, run_into_timeout, started

SERVER = """
import os, socket
listener = socket.socket(socket.AF_UNIX)
listener.bind("/tmp/new"); listener.listen()
tcp = socket.create_server(("127.0.0.1", 0))
open("port", "w").write(str(tcp.getsockname()[1]))
os.rename("/tmp/new", "/tmp/server")
for each in (listener, tcp):
    client = each.accept()[0]
    for stream in (1, 2):
        os.write(stream, b"late" * 200_000)
    client.sendall(b"served ")
    client.close()
"""
CLIENT = """
import socket
unix = socket.socket(socket.AF_UNIX); unix.connect("/tmp/server")
tcp = socket.create_connection(("127.0.0.1", int(open("port").read())))
print((unix.recv(9) + tcp.recv(9)).decode())
"""
BROKER = """
import stockade, sys, trio
async def main():
    async with stockade.open_session(".", backend=sys.argv[1], keep_processes=True) as session:
        await session.run("setsid sleep 61 &")
        open("kept", "w").close()
        await trio.sleep(60)
trio.run(main)
"""
# Runs each line that the test writes to the pipe `orders`, while no command is running.
AGENT = "mkfifo orders; (exec 3<>orders; while read -r line <&3; do eval $line; done) &"


async def have_survivor_do(scratch, line):
    """Return what the line printed, once the survivor that AGENT started has run it."""
    done = scratch.workspace / "done"
    done.unlink(missing_ok=True)
    order = f"({line}) > out 2>&1; mv out done\n"
    await trio.to_thread.run_sync((scratch.workspace / "orders").write_text, order)
    assert await eventually(done.exists)
    return done.read_text()


def sleeping(scratch):
    return sorted(process.cmdline()[1] for process in scratch.running("sleep"))


async def test_servers_outlive_their_commands_and_die_with_the_session(scratch, open_session):
    (scratch.workspace / "server.py").write_text(SERVER)
    async with open_session(keep_processes=True) as session:
        assert (await session.run("true")).ok
        assert not session._runner.has_processes
        first = await session.run(
            "nohup sleep 61 &> /dev/null & echo $! > pid; setsid sleep 62 & (setsid sleep 63 &)\n"
            "python3 server.py & until [ -S /tmp/server ]; do sleep 0.01; done; echo started"
        )
        assert (first.status, first.stdout, first.notices) == ("ok", "started\n", [])
        assert session._runner.has_processes
        served = await session.run(["python3", "-c", CLIENT])
        assert (served.stdout, served.stderr) == ("served served \n", "")
        assert (await session.run(["missing"])).reason == "not_found"
        assert (await session.run(["true"], cwd="missing")).reason == "bad_cwd"
        assert sleeping(scratch) == ["61", "62", "63"]
        assert (await session.run("kill $(cat pid)")).ok
        assert await eventually(lambda: sleeping(scratch) == ["62", "63"])
    assert scratch.running("sleep") == []


async def test_stopping_a_command_spares_earlier_survivors(scratch, clock, open_session):
    stubborn = "trap '' TERM; (setsid sleep 70 &); sleep 71"
    async with open_session(keep_processes=True, limits={"processes": 30}) as session:
        await session.run(AGENT)
        await have_survivor_do(scratch, "setsid sleep 61 &")

        def has_begun():
            return sleeping(scratch) == ["61", "70", "71"]

        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.run, stubborn)
            assert await eventually(has_begun)
            nursery.cancel_scope.cancel()
        assert sleeping(scratch) == ["61"]
        result = await session.run("for n in $(seq 40); do sleep 72 & done; wait")
        assert (result.reason, sleeping(scratch)) == ("limit_processes", ["61"])
        result = await session.run("true")
        assert (result.status, result.notices) == ("ok", [])

        many = "for n in $(seq 40); do sleep 72 & done\n"
        await trio.to_thread.run_sync((scratch.workspace / "orders").write_text, many)
        assert await eventually(lambda: not session._runner.has_processes)
        assert scratch.running("sleep") == []
        [notice] = (await session.run("true")).notices
        assert "were ended at their limit on processes" in notice

        await session.run("sleep 61 &")  # this comes last, as the clock's jump puts sampling off
        result = await run_into_timeout(clock, has_begun, session.run, stubborn)
        assert (result.status, sleeping(scratch)) == ("timeout", ["61"])


async def test_survivors_stay_guarded_between_commands(scratch, open_session):
    secret, extra = scratch.workspace / ".env", scratch.workspace.parent / "extra"
    extra.mkdir()
    async with open_session(keep_processes=True, write=[extra], history=True) as session:
        await session.run(f"git init -q; {AGENT} sleep 61 & echo $! > pid")
        assert await have_survivor_do(scratch, "git config user.name Ann; git config user.name")
        assert "Ann" in (scratch.workspace / ".git/config").read_text()
        await have_survivor_do(scratch, "git config core.fsmonitor evil")
        assert "evil" not in (scratch.workspace / ".git/config").read_text()
        assert "403" in await have_survivor_do(scratch, "curl -sS https://refused.test")

        secret.write_text("TOKEN=secret\n")
        result = await session.run("kill -0 $(cat pid) && ! cat .env")
        assert result.exit_code == 0
        assert any("refused.test" in notice for notice in result.notices)
        assert "secret" not in await have_survivor_do(scratch, "cat .env")
        await have_survivor_do(scratch, "touch theirs")
        await session.checkpoint()
        entries = (await session.history()).entries
        kinds = [e.kind for e in entries if any(c.path == "theirs" for c in e.changes)]
        assert kinds == ["command"]

        await session.set_policy(write=[])
        assert scratch.running("sleep") == []
        notices = (await session.run("true")).notices
        assert any("were ended, as the policy no longer" in notice for notice in notices)


@pytest.mark.parametrize("backend", ["linux"])
async def test_survivors_keep_no_approval(scratch, open_session):
    async def reviewer(request):
        return stockade.Answer(True, stockade.Scope.SESSION)

    extra = scratch.workspace.parent / "extra"
    extra.mkdir()
    rules = [{"prefix": ["sh", "asked.sh"], "effect": "ask"}]
    (scratch.workspace / "asked.sh").write_text("sleep 62 &")
    async with open_session(keep_processes=True, reviewer=reviewer, commands=rules) as session:
        await session.run("sleep 61 &")
        await session.run(["sh", "asked.sh"])
        [grant] = session.grants
        widened = await session.run("sleep 63 &", write=[extra])
        assert any("approved for it alone" in notice for notice in widened.notices)
        assert await eventually(lambda: sleeping(scratch) == ["61", "62"])
        session.revoke(grant.id)
        assert await eventually(lambda: sleeping(scratch) == ["61"])


@pytest.mark.parametrize("backend", ["linux"])
async def test_survivors_that_no_search_finds_end_at_a_limit(scratch, open_session, monkeypatch):
    monkeypatch.setattr(marks, "signal_selected", lambda *_: set())  # as a chain of forks can cause
    async with open_session(keep_processes=True, limits={"processes": 10}) as session:
        await session.run(AGENT)
        many = "for n in $(seq 15); do sleep 72 & done\n"
        await trio.to_thread.run_sync((scratch.workspace / "orders").write_text, many)
        assert await eventually(lambda: not session._runner.has_processes)
        assert scratch.running("sleep") == []


async def test_without_the_key_a_result_says_what_was_ended(scratch, open_session):
    async with open_session() as session:
        [notice] = (await session.run("sleep 60 &")).notices
        assert "keep_processes" in notice
        assert scratch.running("sleep") == []
        for quiet in ("yes | head -1", "echo a > >(cat)", "sleep 60 & kill -9 $!", "true &"):
            assert (await session.run(quiet)).notices == []


async def test_survivors_die_when_the_broker_is_killed(scratch, backend):
    with started([sys.executable, "-I", "-c", BROKER, backend], cwd=scratch.workspace) as broker:
        assert await eventually((scratch.workspace / "kept").exists)
        assert await eventually(lambda: sleeping(scratch) == ["61"])
        broker.kill()
    assert await eventually(lambda: not scratch.running("sleep"))


@pytest.mark.parametrize("backend", ["linux"])
async def test_a_new_policy_and_a_job_leave_survivors_alone(scratch, open_session):
    extra = scratch.workspace.parent / "extra"
    extra.mkdir()
    async with open_session(keep_processes=True, limits={"cpu": 0.3}) as session:
        await session.run("umask 077; : > private; sleep 60 &")
        usual = await session.run("umask; pwd")
        assert usual.stdout == scratch.host("umask; pwd")
        await session.run("(while :; do :; done) &")
        assert await eventually(lambda: not session._runner.has_processes)
        assert "limit on CPU time" in (await session.run("sleep 61 &")).notices[0]
        assert (await (await session.start("sleep 62 &")).wait()).notices == []
        await session.set_policy(write=[extra])
        result = await session.run(["touch", extra / "new"])
        assert result.ok and "still running" in result.notices[0]
        assert await eventually(lambda: sleeping(scratch) == ["61", "62"])
