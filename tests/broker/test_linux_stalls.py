"""A helper or a Docker engine that has stalled holds up neither a result nor a cancellation."""

import contextlib
import os
import signal
import socket
import threading

import psutil
import pytest
import trio

from stockade.backends.docker import engine_calls
from stockade.backends.docker.engine import socket_path
from stockade.backends.launcher.host import client, waking
from support.backends import BACKENDS
from support.processes import HANG_LIMIT, eventually, living

PROMPTLY = HANG_LIMIT / 3  # less than any wait after which a step is given up


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(waking, "OVERDUE", 0.02)


@contextlib.contextmanager
def stopped(processes):
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        yield
    finally:
        for process in living(processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)


async def helpers_of(session):
    """The launcher of the session's warm sandbox, and the helpers above it."""
    assert (await session.run("true")).ok
    launcher = psutil.Process(session._runner.pool._idle[-1].sandbox.pid)
    above = launcher.parents()
    us = psutil.Process()
    return [launcher, *(above[: above.index(us)] if us in above else ())]


async def test_stopped_helpers_hold_up_nothing(scratch, open_session):
    async with open_session() as session:
        helpers = await helpers_of(session)
        job = await session.start("trap '' TERM; sleep 60")
        assert await eventually(lambda: scratch.running("sleep"))
        with stopped(helpers), trio.fail_after(PROMPTLY):
            await job.stop()
            await trio.lowlevel.checkpoint()
            assert not scratch.running("sleep")

        with stopped(await helpers_of(session)), trio.fail_after(PROMPTLY):
            result = await session.run("sleep 60", timeout=0.05)
            await trio.lowlevel.checkpoint()
            assert (result.status, result.notices) == ("timeout", [])

        helpers = await helpers_of(session)
        with stopped(helpers[-2:] if len(helpers) > 1 else []), trio.fail_after(PROMPTLY):
            async with open_session() as other:  # which needs the fork server
                assert (await other.run("true")).ok
            await session.set_policy(read=[str(scratch.outside)])
            assert (await session.run("true")).ok  # which needs the session process


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name == "linux"])
async def test_a_result_says_so_if_its_processes_were_not_seen_to_die(
    scratch, open_session, monkeypatch
):
    async with open_session() as session:
        helpers = await helpers_of(session)
        job = await session.start("sleep 60")
        assert await eventually(lambda: scratch.running("sleep"))
        with stopped(helpers[:2]), monkeypatch.context() as patch:
            patch.setattr(waking, "continue_family", lambda *_: None)  # as if a debugger held them
            patch.setattr(client, "TIMEOUT", 0.05)
            result = await job.stop()
            assert scratch.running("sleep") and "may still be running" in result.notices[0]
        assert await eventually(lambda: not scratch.running("sleep"))


@contextlib.contextmanager
def relay(path, onward):
    """Pass connections on to the engine, and hold all bytes back while the event is clear."""
    flowing = threading.Event()
    flowing.set()

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and flowing.wait(HANG_LIMIT):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            while near := stack.enter_context(listener.accept()[0]):
                far = stack.enter_context(socket.socket(socket.AF_UNIX))
                far.connect(onward)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    listener = socket.create_server(os.fspath(path), family=socket.AF_UNIX)
    with contextlib.ExitStack() as stack, listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield flowing
        finally:
            flowing.set()
            listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name == "docker"])
async def test_a_stalled_engine_holds_up_nothing(scratch, open_session, monkeypatch):
    with relay(scratch.root / "relay", socket_path()) as flowing:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{scratch.root}/relay")
        async with open_session() as session:
            assert (await session.run("true")).ok
            flowing.clear()
            with monkeypatch.context() as patch, trio.fail_after(PROMPTLY):
                assert (await session.run("sleep 60", timeout=0.05)).status == "timeout"
                await session.set_policy(read=[str(scratch.outside)])  # for a new container
                with trio.move_on_after(0.1) as waiting:
                    await session.run("touch marker")
                assert waiting.cancelled_caught
                patch.setattr(engine_calls, "STEP", 0.02)
                result = await session.run("touch marker")
                await trio.lowlevel.checkpoint()
            assert result.status == "unavailable" and "stopped answering" in result.message
            flowing.set()
            assert (await session.run("test ! -e marker")).ok
