"""Commands in the background, with pipes or a terminal."""

import gc
import signal
import sys
import weakref

import psutil
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from stockade import Answer, Scope
from stockade.broker.jobs.job import OutputBuffer
from support.policies import allow, deny, seeded
from support.processes import HANG_LIMIT, eventually, living, python, started
from support.reviewers import Scripted
from support.scratch import listing

SERVER = python("""
    import socket
    server = socket.create_server(("127.0.0.1", 0))
    print("port", server.getsockname()[1], flush=True)
    for _ in range(10):
        server.accept()[0].sendall(b"served")
""")


def client(port):
    return python(f"import socket; print(socket.create_connection(('127.0.0.1', {port})).recv(9))")


async def sees(job, pattern, cursor=0):
    chunk = await job.wait_for(pattern, HANG_LIMIT, cursor)
    assert chunk, (job.read().text, job.result)
    return chunk


async def test_a_server_answers_its_own_session_and_ends_with_it(scratch, open_session):
    async with open_session() as session, open_session() as other:
        job = await session.start(SERVER)
        port = int((await sees(job, r"port \d+\n")).text.split()[1])
        assert (await session.run(client(port))).stdout == "b'served'\n"
        stranger = await other.run(client(port))
        assert not stranger.ok and "served" not in stranger.stdout
        assert (session.jobs, other.jobs, job.result) == ([job], [], None)
        servers = scratch.running("python3")
        assert servers
    assert living(servers) == []
    assert (job.result.status, job.result.reason) == ("cancelled", "session_closed")


async def test_a_job_takes_input_and_is_read_from_a_cursor(open_session):
    async with open_session() as session:
        job = await session.start("cat; echo end >&2; exit 3")
        assert await job.write("één\n")
        first = await sees(job, "n\n")
        assert await job.wait(0.01) is None
        assert await job.wait_for("één", 0.01, first.cursor) is None
        assert await job.write(b"two\n")
        await sees(job, "^two$", first.cursor)
        job.close_stdin()
        result = await job.wait(HANG_LIMIT)
        assert (result.exit_code, result.stdout, result.stderr) == (3, "één\ntwo\n", "end\n")
        assert job.read(first.cursor).text == "two\nend\n"
        assert job.read(1, limit=2).text == "én"
        assert not await job.write("late")
        assert await job.wait_for("never") is None
        assert await job.stop() is result


async def test_the_buffer_says_what_it_dropped(open_session):
    async with open_session(limits={"output": "1K"}) as session:
        job = await session.start("seq 5000")
        await job.wait(HANG_LIMIT)
    whole, chunk = "".join(f"{n}\n" for n in range(1, 5001)), job.read()
    assert (chunk.text, chunk.dropped) == (whole[-1024:], len(whole) - 1024)
    assert job.read(chunk.cursor).dropped == 0


@seeded(100)
@given(
    st.lists(st.sampled_from("aé€😀")).map("".join),
    st.integers(1, 7),
    st.integers(1, 20),
    st.integers(0, 30),
)
def test_a_backlog_is_the_tail_of_the_text_however_it_was_cut(text, step, limit, cursor):
    backlog, data = OutputBuffer(limit), text.encode()
    for at in range(0, len(data), step):
        backlog.add("stdout", data[at : at + step])
    chunk = backlog.read(cursor, None)
    assert chunk.text == text[cursor:][-limit:]
    assert (chunk.cursor, chunk.dropped) == (len(text), len(text[cursor:]) - len(chunk.text))


async def test_a_signal_reaches_a_job_and_stop_ends_its_whole_tree(scratch, open_session):
    async with open_session() as session:
        # The signal goes through the launcher, so it can come at any point. If it comes just as
        # bash enters `read`, the trap waits until that returns, and so each `read` is short.
        job = await session.start(
            "trap 'echo got' USR1; trap '' TERM; setsid sleep 60 & echo up;"
            " while true; do read -t 0.05; done"
        )
        assert await eventually(lambda: scratch.running("sleep"))
        await sees(job, "up")
        job.signal(signal.SIGUSR1)
        await sees(job, "got")
        result = await job.stop()
        assert (result.status, result.reason, scratch.running("sleep")) == (
            "cancelled",
            "stopped",
            [],
        )


async def test_another_command_cannot_stop_a_job(scratch, open_session):
    async with open_session() as session:
        job = await session.start("echo $$; exec cat")
        pid = int((await sees(job, "\n")).text)
        (cat,) = scratch.running("cat")
        await session.run(f"kill -KILL {cat.pid}; kill -KILL {pid}")
        await job.write("alive\n")
        await sees(job, "alive")


async def test_a_job_has_a_timeout_if_it_or_the_policy_gives_one(open_session):
    async with open_session() as session:
        assert (await (await session.start("sleep 60", timeout=0.05)).wait()).status == "timeout"
        await session.set_policy(limits={"timeout": 0.05})
        assert (await (await session.start("sleep 60", timeout=99)).wait()).status == "timeout"


async def test_an_ended_job_keeps_its_output_but_not_its_command(open_session):
    async with open_session() as session:
        job = await session.start("echo kept; sleep 60")
        await job.wait_for("kept")
        command = weakref.ref(session._runner._services.running[0])
        await job.stop()
    gc.collect()
    assert command() is None
    assert job.read().text == "kept\n"
    assert not await job.write("more")


async def test_wrong_arguments_leave_the_job_and_the_session_working(open_session):
    async with open_session() as session:
        assert (await session.start([])).result.status == "invalid"
        assert (await (await session.start(["no-such-program"])).wait()).exit_code == 127
        with pytest.raises(ValueError, match="rows"):
            await session.start("cat", pty=True, size=(1.5, 80))
        job = await session.start("cat")
        for wrong in (lambda: job.read(-1), lambda: job.signal(999), lambda: job.resize(0, 1)):
            with pytest.raises(ValueError):
                wrong()
        with pytest.raises(ValueError, match="regular expression"):
            await job.wait_for("(")
        await job.write("fine")
        await sees(job, "fine")
    assert (await session.start("true")).result.reason == "session_closed"


async def test_a_job_takes_the_same_decision_as_a_command(scratch, open_session):
    reviewer = Scripted(False, True)
    async with open_session("workspace-edit", reviewer=reviewer, commands=[deny("rm")]) as session:
        assert (await session.start("rm x; touch ruled")).result.reason == "command_rule"
        assert (await session.start("touch declined")).result.reason == "declined"
        assert (await (await session.start("touch approved")).wait()).ok
    assert listing(scratch.workspace) == ["approved"]


@pytest.mark.parametrize("pty", [False, True])
async def test_a_jobs_cwd_is_no_new_root(scratch, open_session, pty):
    (scratch.workspace / "link").symlink_to(scratch.outside)
    async with open_session() as session:
        for cwd in (scratch.outside, "..", "link"):
            job = await session.start("touch marker", cwd=cwd, pty=pty)
            assert job.result.reason == "cwd_outside_roots"
        await session.set_policy(read=[str(scratch.outside)])
        assert not (await (await session.start("touch marker", cwd="link", pty=pty)).wait()).ok
        assert (await (await session.start("touch marker", cwd=".", pty=pty)).wait()).ok
    assert list(scratch.projects.glob("**/marker")) == [scratch.workspace / "marker"]


async def test_a_stand_in_does_not_inherit_an_allow_rule(scratch, open_session):
    scratch.host("put bin/ls '#!/bin/sh\n: >marker'; chmod +x bin/ls")
    async with open_session("workspace-edit", commands=[allow("ls")]) as session:
        assert (await (await session.start("ls")).wait()).ok
        for line, env in [
            ("export PATH=bin; ls", {}),
            ("PATH=bin ls", {}),
            ("ls", {"PATH": "bin"}),
        ]:
            assert (await session.start(line, env=env)).result.status == "denied"
    assert not (scratch.workspace / "marker").exists()


async def test_cancelling_the_start_leaves_no_job(scratch, open_session):
    ended = trio.Event()

    async def reviewer(request):
        scope.cancel()
        try:
            await trio.testing.wait_all_tasks_blocked()
            return True
        finally:
            ended.set()

    async with open_session("workspace-edit", reviewer=reviewer) as session:
        with session.events(review=False) as events, trio.fail_after(HANG_LIMIT):
            with trio.CancelScope() as scope:
                await session.start("touch marker")
            await ended.wait()
            async for event in events:
                assert event.kind != "started"
                if event.kind == "finished":
                    break
        assert event.result.status == "cancelled"
        assert scope.cancelled_caught and session.jobs == []
    assert listing(scratch.workspace) == []


@pytest.mark.parametrize("key", ["read_only", "deny", "hide"])
async def test_narrowing_ends_a_job_and_widening_does_not(scratch, open_session, key):
    (scratch.workspace / "data").mkdir()
    async with open_session() as session:
        job = await session.start("trap '' TERM; cd data; exec cat")
        await session.set_policy(write=[str(scratch.outside)])
        await job.write("alive")
        await sees(job, "alive")
        assert scratch.running("cat")
        await session.set_policy(**{key: ["data"]})
        assert scratch.running("cat") == []
        assert (await job.wait(HANG_LIMIT)).reason == "policy_narrowed"


@pytest.mark.parametrize("lapse", ["revoked", "expired"])
async def test_a_lapsed_grant_ends_only_the_job_that_rests_on_it(
    scratch, open_session, clock, lapse
):
    answer = Answer(True, Scope.SESSION, expires_in=100)
    async with open_session(reviewer=Scripted(answer)) as session:
        bystander = await session.start("cat")
        job = await session.start("cat", write=[scratch.outside])
        if lapse == "revoked":
            session.revoke(session.grants[0].id)
        else:
            clock.jump(100)
        result = await job.wait(HANG_LIMIT)
        assert (result.status, result.reason) == ("cancelled", "grant_lapsed")
        assert bystander.result is None


async def test_a_one_time_grant_serves_one_job_for_its_whole_life(scratch, open_session):
    command = scratch.bash('read name; touch "$OUT/$name"')
    async with open_session(reviewer=Scripted(True)) as session:
        job = await session.start(command, write=[scratch.outside])
        assert (await session.start(command, write=[scratch.outside])).result.reason == "declined"
        await job.write("first\n")
        assert (await job.wait(HANG_LIMIT)).ok
    assert listing(scratch.outside) == ["canary", "first"]


async def test_a_python_repl_works_with_resizing_and_ctrl_c(open_session):
    async with open_session() as session:
        job = await session.start(["python3", "-q"], pty=True, size=(30, 100))
        await sees(job, ">>> ")
        await job.write("import os, time; tuple(os.get_terminal_size())\n")
        # Before each prompt, readline reads the size and sets it again, which would undo a resize.
        await sees(job, r"\(100, 30\)\s+>>> ")
        job.resize(40, 120)
        await job.write("tuple(os.get_terminal_size())\n")
        await sees(job, r"\(120, 40\)")
        await job.write("print(6 * 7); [time.sleep(0.1) for _ in range(600)]\n")
        await sees(job, "42")
        await job.write("\x03")
        await sees(job, r"(?s)KeyboardInterrupt.*>>> ")
        await job.write("7 * 11\n")
        await sees(job, r"77\s+>>> ")
        job.close_stdin()
        assert (await job.wait(HANG_LIMIT)).ok


async def test_a_debugger_works_and_each_job_has_its_own_terminal(scratch, open_session):
    (scratch.workspace / "bug.py").write_text("x = 41\nbreakpoint()\nprint('x is', x)\n")
    async with open_session() as session:
        job = await session.start("python3 bug.py", pty=True)
        await sees(job, r"\(Pdb\) ")
        other = await session.start("echo mine $TERM >/dev/tty", pty=True)
        assert len((await other.wait(HANG_LIMIT)).stdout.split()) == 2
        assert not (await (await session.start("echo mine >/dev/tty")).wait(HANG_LIMIT)).ok
        await job.write("!x += 1\ncontinue\n")
        output = (await job.wait(HANG_LIMIT)).stdout
        assert "x is 42" in output and "mine" not in output


_QUIET_BROKER = """
import sys, threading, stockade, trio

trio._core._thread_cache.IDLE_TIMEOUT = 0.02

async def main(backend):
    async with stockade.open_session(".", backend=backend) as session:
        job = await session.start("cat")
        latest = await trio.to_thread.run_sync(threading.current_thread)  # it may be gone by now
        workers = {latest, *(t for t in threading.enumerate() if t.name != "stockade-inotify")}
        workers.discard(threading.main_thread())
        while any(worker.is_alive() for worker in workers):
            await trio.sleep(0.01)
        await trio.sleep(0.1)
        await job.write("alive")
        job.close_stdin()
        print((await job.wait()).stdout)

trio.run(main, sys.argv[1])
"""


async def test_a_quiet_job_outlives_the_idle_worker_threads(scratch, backend):
    """A parent-death signal comes when the thread that started a process ends."""
    assert trio._core._thread_cache.IDLE_TIMEOUT
    with trio.fail_after(HANG_LIMIT):
        broker = await trio.run_process(
            [sys.executable, "-I", "-c", _QUIET_BROKER, backend],
            cwd=scratch.workspace,
            capture_stdout=True,
        )
    assert broker.stdout == b"alive\n"


_BUSY_BROKER = """
import sys, stockade, trio

STUBBORN = "trap '' TERM HUP; setsid sleep 60 & sleep 60"

async def main(backend):
    async with stockade.open_session(".", backend=backend) as session:
        await session.start(STUBBORN)
        await session.start(STUBBORN, pty=True)
        await (await session.shell()).run(STUBBORN)

trio.run(main, sys.argv[1])
"""


async def test_nothing_survives_a_killed_broker(scratch, backend):
    command = [sys.executable, "-I", "-c", _BUSY_BROKER, backend]
    with started(command, cwd=scratch.workspace) as broker:
        assert await eventually(lambda: len(scratch.running("sleep")) == 6)
        processes = psutil.Process(broker.pid).children(recursive=True)
        processes += scratch.running("sleep") + scratch.running("bash")
        broker.kill()
        broker.wait(HANG_LIMIT)
    assert await eventually(lambda: not living(processes)), living(processes)
