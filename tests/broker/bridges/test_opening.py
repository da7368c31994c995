"""Options as one value, and sessions that are opened and closed outside a block."""

import asyncio
import concurrent.futures
import json
import os
import pickle
import threading

import pytest
import trio

import stockade
from stockade import PolicyError, SessionOptions

RICH = {
    "profile": stockade.Profile.WORKSPACE_WRITE,
    "temporary": True,
    "env": ["WORD=trée"],
    "limits": stockade.LimitSettings(timeout=50),
    "commands": [{"prefix": ["git", "push"], "effect": "deny"}],
    "credentials": [{"name": "api", "upstream": "https://api.example.test", "secret_env": "MINE"}],
}
SECRET = "made-up-0123456789"


@pytest.fixture(autouse=True)
def _secret(scratch, monkeypatch):
    monkeypatch.setenv("MINE", SECRET)
    monkeypatch.setenv("FORGE_TOKEN", SECRET[::-1])


def test_options_come_back_equal_from_pickle_and_json_and_hold_no_secret(scratch):
    options = SessionOptions(**RICH, read=[scratch.outside])
    copies = pickle.loads(pickle.dumps(options)), SessionOptions.from_json(options.to_json())
    assert {options, *copies, options.replace(), eval(repr(options))} == {options}
    assert options != options.replace(read=None) == SessionOptions(**RICH)
    assert json.loads(options.to_json())["version"] == 1
    assert SECRET.encode() not in pickle.dumps(options)
    options.settings.clear()
    assert options.settings["read"] == (str(scratch.outside),)
    with pytest.raises(AttributeError):
        options.backend = "docker"


def test_stored_options_of_version_1_open_however_they_were_saved():
    text = '{\r\n "settings": {"hosts": ["a.test"]},\r\n "workspace": "w", "version": 1\r\n}\r\n'
    for saved in (text, f"\ufeff{text}", text.encode("utf-8-sig")):
        assert SessionOptions.from_json(saved) == SessionOptions("w", hosts=["a.test"])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: SessionOptions(), "either a workspace"),
        (lambda: SessionOptions(3), "workspace"),
        (lambda: SessionOptions(".", reviewer=None), "reviewer"),
        (lambda: SessionOptions(".", hosts="a.test"), "hosts"),
        (lambda: SessionOptions(".", env=[f"A=Bearer {SECRET[::-1]}"]), "value of FORGE_TOKEN"),
        (lambda: SessionOptions(**RICH | {"env": [f"A={SECRET}"]}), "value of MINE"),
        (lambda: SessionOptions.from_json('{"version": 2, "new": 1}'), "version 2"),
        (lambda: SessionOptions.from_json('{"temporary": true}'), "version"),
        (lambda: SessionOptions.from_json('{"version": 1, "hosts": []}'), "hosts"),
        (lambda: SessionOptions.from_json('{"version": 1, "temp'), "truncated"),
        (lambda: SessionOptions.from_json(b"\xff"), "wrong"),
    ],
)
def test_wrong_options_name_the_cause(make, cause):
    with pytest.raises(PolicyError, match=cause) as caught:
        make()
    assert SECRET not in str(caught.value) and SECRET[::-1] not in str(caught.value)


async def test_trio_tasks_open_use_and_close_a_session_in_turn():
    held = []

    async def open_it():
        held.append(await stockade.open_session(SessionOptions(**RICH)).open())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(open_it)
    (session,) = held
    result = await session.run("echo $WORD; echo two >&2; echo three", merged=True)
    assert (result.stdout, result.stderr) == ("trée\ntwo\nthree\n", "")
    assert await session.backend() == result.backend
    child = await session.child().open()
    job = await child.start("sleep 100")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(session.aclose)
        nursery.start_soon(session.aclose)
        nursery.cancel_scope.cancel()
    assert job.result and not os.path.exists(session.workspace)
    assert (await session.run("true")).reason == "session_closed"
    await child.aclose()


async def test_misuse_of_an_opening_is_named(scratch):
    with pytest.raises(PolicyError, match="absent"):
        await stockade.open_session(scratch.root / "absent").open()
    async with (opening := stockade.open_session(scratch.workspace)) as session:
        with pytest.raises(RuntimeError, match="leave the block"):
            await session.aclose()
        with pytest.raises(RuntimeError, match="opened before"):
            await opening.open()


def test_the_end_of_trio_run_closes_what_was_left_open():
    session = trio.run(stockade.open_session(temporary=True).open)
    assert not os.path.exists(session.workspace)


def portal_threads():
    return {thread for thread in threading.enumerate() if thread.name == "stockade"}


def test_one_thread_opens_a_blocking_session_and_another_closes_it():
    before = portal_threads()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        opening = stockade.sync.open_session(SessionOptions(**RICH), env=["WORD=bush"])
        session = pool.submit(opening.open).result()
    assert session.run("echo $WORD >&2", merged=True).stdout == "bush\n"
    session.child().open()
    (thread,) = portal_threads() - before
    session.close()
    assert not os.path.exists(session.workspace)
    thread.join(30)
    assert not thread.is_alive()
    session.close()


def test_one_loop_opens_an_asyncio_session_and_another_closes_it():
    session = asyncio.run(stockade.aio.open_session(SessionOptions(**RICH)).open())
    assert asyncio.run(session.run("echo $WORD")).stdout == "trée\n"
    asyncio.run(session.aclose())
    assert not os.path.exists(session.workspace)


@pytest.mark.parametrize("is_open_already", [False, True])
def test_a_cancelled_opening_leaves_nothing(is_open_already, scratch):
    before = portal_threads()

    async def cancel():
        task = asyncio.create_task(stockade.aio.open_session(temporary=True).open())
        await asyncio.sleep(0)
        threads = portal_threads() - before
        if is_open_already:  # the loop is held up, so the task cannot have been told
            next(iter(threads)).join(1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return threads

    (thread,) = asyncio.run(cancel())
    thread.join(30)
    assert not thread.is_alive()


def test_blocking_and_asyncio_forks_outlive_their_origin(scratch):
    (scratch.workspace / "a").write_text("seeded\n")
    with stockade.sync.open_session(temporary=True, seed=scratch.workspace) as session:
        fork = session.fork().open()
    assert fork.run("cat a; pwd").stdout == f"seeded\n{fork.workdir}\n"
    fork.close()

    async def use():
        async with stockade.aio.open_session(temporary=True, seed=scratch.workspace) as session:
            async with session.fork() as fork:
                await fork.run("echo more >> a")
            return (await session.run("cat a")).stdout, fork.is_closed

    assert asyncio.run(use()) == ("seeded\n", True)
