"""The audit log, and the tools that read it."""

import contextlib
import fcntl
import json
import shutil
import subprocess
import sys

import pytest

import stockade
from stockade.broker.audit import log, reading
from stockade.broker.cli.group import stockade as cli
from support.processes import HANG_LIMIT, started
from support.reviewers import Scripted
from support.scratch import listing

WRITER = """
import sys
from stockade.broker.audit import log
log.SEGMENT_BYTES, log.KEPT_SEGMENTS = 20_000, 10_000
writer = log.AuditLog(sys.argv[1])
for number in range(int(sys.argv[2])):
    writer.append({"event": "test"})
    if number == 100:
        print(flush=True)
"""


@pytest.fixture
def state(scratch):
    return scratch.xdg / "state" / "stockade"


def append(state, count):
    with contextlib.closing(log.AuditLog(str(state))) as writer:
        for number in range(count):
            writer.append({"event": "test", "number": number})


def writer(state, count):
    return started([sys.executable, "-c", WRITER, str(state), str(count)], stdout=subprocess.PIPE)


def invoke(*arguments):
    return cli.main(list(map(str, arguments)), standalone_mode=False)


async def test_the_log_tells_what_happened_without_arguments_or_content(scratch, state):
    secret = scratch.secret
    async with stockade.open_session(scratch.workspace, reviewer=Scripted(True)) as session:
        line = f"cat - {scratch.outside}/canary # {secret}"
        await session.run(line, env={"A": secret}, stdin=secret, read=[scratch.outside])
        await session.run([secret])
        await session.perform(stockade.External("data_export", secret))
    records = list(reading.records(str(state)))
    assert {record["event"] for record in records} == {"decision", "approval", "grant", "outcome"}
    assert secret not in json.dumps(records)
    assert reading.verify(str(state)) == (len(records), [])


async def test_a_refused_cwd_is_logged(scratch, state):
    async with stockade.open_session(scratch.workspace) as session:
        await session.run("true", cwd=scratch.outside)
    assert [record["reason"] for record in reading.records(str(state))] == ["cwd_outside_roots"]


def test_concurrent_writers_lose_no_record(state):
    with writer(state, 400) as first, writer(state, 400) as second:
        assert (first.wait(HANG_LIMIT), second.wait(HANG_LIMIT)) == (0, 0)
    assert reading.verify(str(state)) == (800, [])


def test_the_log_is_sound_after_a_writer_is_killed(state):
    for _ in range(3):
        with writer(state, 100_000) as process:
            process.stdout.readline()
        append(state, 1)
        assert reading.verify(str(state))[1] == []


async def test_a_suspended_writer_blocks_neither_another_nor_verify(scratch, state):
    async with stockade.open_session(scratch.workspace) as session:
        assert (await session.perform(stockade.Write("first", ""))).ok
        with (state / log.HEAD).open() as held:  # as by a broker that was stopped just then
            fcntl.flock(held, fcntl.LOCK_EX)
            assert (await session.perform(stockade.Write("second", ""))).ok
            assert reading.verify(str(state)) == (4, [])
        assert (await session.perform(stockade.Write("third", ""))).ok
    decided = [r["resource"] for r in reading.records(str(state)) if r["event"] == "decision"]
    assert decided == [f"{scratch.workspace}/{name}" for name in ("first", "second", "third")]
    assert reading.verify(str(state)) == (6, [])
    side = state / "audit-side-1"
    subprocess.run(["sed", "-i", "1s/second/others/", side / "audit-000001.jsonl"], check=True)
    assert reading.verify(str(state))[1] == [f"{side}/audit-000001.jsonl:1 was altered."]
    shutil.rmtree(side)
    assert reading.verify(str(state))[1] == [f"{side} is missing or empty."]


def test_the_loss_of_a_side_log_below_the_highest_shows(state):
    side = state / "audit-side-1"
    append(state, 1)
    with contextlib.closing(log.AuditLog(str(state))) as writer:
        with open(state / log.HEAD) as main:
            fcntl.flock(main, fcntl.LOCK_EX)
            writer.append({"event": "first"})
            with open(side / log.HEAD) as first:
                fcntl.flock(first, fcntl.LOCK_EX)
                writer.append({"event": "second"})
        writer.append({"event": "third"})
    assert reading.verify(str(state)) == (4, [])
    shutil.rmtree(side)
    assert reading.verify(str(state))[1] == [f"{side} is missing or empty."]


def test_half_a_line_from_a_killed_writer_is_dropped(state):
    append(state, 2)
    with (state / "audit-000001.jsonl").open("ab") as segment:
        segment.write(b'{"v":1,"seq":3,')
    append(state, 1)
    assert reading.verify(str(state)) == (3, [])


def test_rotation_drops_the_oldest_segments_and_keeps_the_chain(state, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 500)
    monkeypatch.setattr(log, "KEPT_SEGMENTS", 3)
    append(state, 30)
    kept = sorted(state.glob("*.jsonl"))
    assert (len(kept), reading.verify(str(state))[1]) == (3, [])
    kept[0].unlink()
    assert reading.verify(str(state))[1]


@pytest.mark.parametrize(
    "edit", ["2s/test/best/", "1d", "2d", "$d", "$s/test/best/", "2{h;d};3G", "d"]
)
def test_verify_finds_a_changed_log_even_after_more_is_written(state, edit):
    append(state, 4)
    assert invoke("audit", "verify") == 0
    subprocess.run(["sed", "-i", edit, state / "audit-000001.jsonl"], check=True)
    assert invoke("audit", "verify") == 1
    append(state, 1)
    assert invoke("audit", "verify") == 1


async def test_nothing_runs_if_the_log_cannot_be_written(scratch, state):
    state.touch()  # unlike a mode, this stops root too
    async with stockade.open_session(scratch.workspace) as session:
        result = await session.run("touch marker")
    assert (result.status, result.reason) == ("unavailable", "audit_failed")
    assert listing(scratch.workspace) == []


async def test_policy_diff_replays_the_log_and_changes_nothing(scratch, state, capsys):
    async with stockade.open_session(scratch.workspace) as session:
        await session.run("true", write=[scratch.outside])
        await session.run("true", hosts=["api.example.test"])
    old, new = scratch.root / "old.toml", scratch.root / "new.toml"
    old.write_text("[profiles.dev]\n")
    new.write_text(
        f'[profiles.dev]\nwrite = ["{scratch.outside}"]\ndeny_hosts = ["api.example.test"]\n'
        'commands = [{ prefix = ["git", "push"], effect = "ask" }]\n'
    )
    before = list(reading.records(str(state)))
    invoke("policy", "diff", "--cwd", scratch.workspace, old, new)
    assert capsys.readouterr().out.splitlines() == [
        f"newly allowed: write {scratch.outside} (was ask)",
        "newly denied: connect api.example.test:443 (was ask)",
        "added commands: ask git push",
    ]
    assert list(reading.records(str(state))) == before
