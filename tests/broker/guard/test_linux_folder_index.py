"""A later session takes a folder's listing from the index only while that is current."""

import os
import time
from pathlib import Path

import pytest

import stockade
from stockade.broker.guard import folder_index
from stockade.policy.scan.environment import HostEnvironment


@pytest.fixture
def listed(monkeypatch):
    """Make a small, new tree count as large and settled, and note the inode of each listing."""
    inodes, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda at: inodes.append(os.stat(at).st_ino) or scandir(at))
    monkeypatch.setattr(folder_index, "_WORTH_SAVING", 1)
    monkeypatch.setattr(folder_index, "_SETTLED_NS", 0)
    return inodes


def let_the_clock_tick(probe):
    """Return once a change would get a later time than all that has been changed so far."""
    probe.touch()
    last, deadline = probe.stat().st_ctime_ns, time.monotonic() + 5
    while probe.stat().st_ctime_ns == last and time.monotonic() < deadline:
        probe.touch()


async def test_a_later_session_lists_only_what_has_changed(scratch, listed):
    async def hidden(*paths):
        listed.clear()
        async with stockade.open_session(scratch.workspace) as session:
            return [(await session.check("read", path)).effect != "allow" for path in paths]

    scratch.host("put same/.env $SECRET; put same/key.pem $SECRET; mkdir grown replaced")
    same = (scratch.workspace / "same").stat().st_ino
    async with stockade.open_session(scratch.workspace) as session:
        assert (await session.run("true")).ok
    assert await hidden("same/.env", "same/key.pem") == [True, False]
    (index,) = Path(HostEnvironment.current().cache).glob(f"workspaces/*/{folder_index.NAME}")

    let_the_clock_tick(scratch.root / "probe")
    scratch.host("""
        touch -r grown ../before; put grown/.env $SECRET; touch -r ../before grown
        rmdir replaced; put replaced/deep/.env $SECRET
    """)
    secrets = "same/.env", "grown/.env", "replaced/deep/.env"
    assert all(await hidden(*secrets))
    assert same not in listed

    index.write_bytes(index.read_bytes().replace(b".env", b".enw"))
    assert all(await hidden(*secrets))
    assert same in listed

    async with stockade.open_session(scratch.workspace, hide=["**/*.pem"]) as session:
        assert not (await session.run("cat same/key.pem")).stdout
        await session.run(f"echo > {index}")
    assert b"key.pem" in index.read_bytes()


def test_a_folder_that_has_just_changed_is_not_stored(tmp_path, listed, monkeypatch):
    monkeypatch.setattr(folder_index, "_SETTLED_NS", 3600 * 10**9)
    index = folder_index.FolderIndex(str(file := tmp_path / "index"), tmp_path.stat().st_dev)
    assert index.entries(str(tmp_path)) == ([], [])
    index.save()
    assert not file.exists()
