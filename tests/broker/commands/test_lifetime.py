"""However a command or a session ends, no process, folder or descriptor of it remains."""

import glob
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import trio

from stockade.backends import sharing
from support.processes import (
    HANG_LIMIT,
    eventually,
    living,
    run_into_timeout,
    started,
    through_cli,
    through_library,
)

# It ignores SIGTERM, and leaves a folder that an ordinary user cannot simply remove.
STUBBORN = """
    trap '' TERM
    mkdir -p $TMPDIR/closed/in; chmod 0 $TMPDIR/closed
    setsid sleep 60 &
    echo begun; basename $(mktemp) > mark.new; mv mark.new mark
    sleep 60
"""


def descendants() -> list[psutil.Process]:
    """Return them as they are once the helpers that only wait for a later session have gone."""
    sharing.close_unused()
    return living(psutil.Process().children(recursive=True))


def folder_holding(mark: str) -> Path:
    """Return the folder of the session that has a temporary file of this name."""
    sessions = f"/var/tmp/stockade-{os.getuid()}"
    [found] = glob.glob(f"{sessions}/*/tmp/{mark.strip()}")
    return Path(found).parent.parent


async def session_folder(scratch) -> Path:
    """Once STUBBORN is under way."""
    note = scratch.workspace / "mark"
    assert await eventually(lambda: note.exists() and len(scratch.running("sleep")) == 2)
    return folder_holding(note.read_text())


async def test_a_timeout_keeps_the_output_and_the_session(scratch, clock, open_session):
    async with open_session() as session:
        is_ready = (scratch.workspace / "mark").exists
        result = await run_into_timeout(clock, is_ready, session.run, STUBBORN)
        assert (result.status, result.stdout) == ("timeout", "begun\n")
        assert scratch.running("sleep") == []
        assert (await session.run(["true"])).status == "ok"


async def test_a_cancelled_command_is_dead_when_the_call_returns(scratch, open_session):
    async with open_session() as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.run, STUBBORN)
            await session_folder(scratch)
            nursery.cancel_scope.cancel()
        assert scratch.running("sleep") == []
        assert (await session.run(["true"])).status == "ok"


async def test_a_cancelled_session_leaves_nothing(scratch, open_session):
    async def work():
        async with open_session() as session:
            await session.run(STUBBORN)

    before, descriptors = descendants(), os.listdir("/dev/fd")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        folder = await session_folder(scratch)
        processes = [process for process in descendants() if process not in before]
        processes += scratch.running("sleep")
        nursery.cancel_scope.cancel()
    left = {" ".join(process.cmdline()) for process in living(processes)}
    assert all("stockade-janitor" in line or "fork_server" in line for line in left)
    assert all(process.ppid() == os.getpid() for process in living(processes))
    assert not folder.exists()
    sharing.close_unused()
    assert living(processes) == []
    assert set(os.listdir("/dev/fd")) <= set(descriptors)


@pytest.mark.parametrize("delay", [0, 0.005, 0.02, 0.05])
async def test_cancelling_during_the_set_up_leaves_no_process(open_session, delay):
    before = descendants()
    with trio.move_on_after(delay):
        async with open_session() as session:
            await session.run(["sleep", "60"])
    assert [process for process in descendants() if process not in before] == []


async def test_the_callers_exception_comes_out_as_itself_after_the_clean_up(open_session):
    with pytest.raises(KeyError):
        async with open_session() as session:
            folder = folder_holding((await session.run("basename $(mktemp)")).stdout)
            raise KeyError
    assert not folder.exists()


@pytest.mark.parametrize("through", [through_cli, through_library])
async def test_a_killed_broker_leaves_no_process_and_no_folder(scratch, backend, through):
    with started(through(backend, ["bash", "-c", STUBBORN]), cwd=scratch.workspace) as broker:
        folder = await session_folder(scratch)
        processes = psutil.Process(broker.pid).children(recursive=True) + scratch.running("sleep")
        broker.kill()
        broker.wait(HANG_LIMIT)
    assert await eventually(lambda: not living(processes)), living(processes)
    assert not folder.exists()
    assert os.listdir(scratch.workspace) == ["mark"]


async def test_a_broker_killed_as_it_makes_its_folder_leaves_none(scratch):
    program = """if True:
        import os, signal, sys, stockade

        def die_at_the_first_entry(event, arguments):
            if event == "os.mkdir" and os.fsdecode(arguments[0]).endswith("/canary"):
                print(os.path.dirname(arguments[0]), end="", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die_at_the_first_entry)
        with stockade.sync.open_session("."):
            pass
    """
    command = [sys.executable, "-I", "-c", program]
    ended = await trio.run_process(command, cwd=scratch.workspace, capture_stdout=True, check=False)
    assert ended.returncode == -signal.SIGKILL and ended.stdout
    assert await eventually(lambda: not os.path.exists(ended.stdout))
