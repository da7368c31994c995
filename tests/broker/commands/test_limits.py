"""Each limit stops a bounded runaway, names itself, and spares the command beside it."""

import json
import subprocess

import pytest

from stockade.broker.commands.watchdog import Watchdog
from stockade.broker.selftest.probe import probe
from support.processes import HANG_LIMIT, python, through_cli

MIB = 1 << 20
SPAWNER = "for _ in {1..100}; do (setsid sleep 20 &); done; sleep 20"


def holds(mib, seconds=20):
    return python(f"import time; x = b'x' * ({mib} << 20); time.sleep({seconds})")


def spins(seconds):
    return python(f"import time\nwhile time.process_time() < {seconds}: pass")


def fills(*files, mib=3):
    return "; ".join(f"head -c {mib}M /dev/zero >{file}" for file in files)


# No one process or file of these passes the limit, but for that on a file's size.
RUNAWAYS = {
    "processes": (30, SPAWNER),
    "memory": ("150M", f"for _ in 1 2 3; do {holds(80)} & done; wait"),
    "cpu": (0.25, f"for _ in 1 2 3 4; do {spins(0.1)}; done; sleep 20"),
    "temp": ("8M", fills("$TMPDIR/a", "~/b", "~/c") + "; sleep 20"),
    "file_size": ("1M", fills("big")),
}


@pytest.mark.parametrize("name", RUNAWAYS)
async def test_a_runaway_is_stopped_while_its_neighbour_finishes(scratch, open_session, name):
    value, runaway = RUNAWAYS[name]
    async with open_session(limits={name: value}) as session:
        neighbour = await session.start("cat")
        result = await session.run(runaway)
        assert (result.status, result.reason) == ("limit", f"limit_{name}")
        assert f"limits.{name}" in result.message
        assert scratch.running("sleep") == []
        await neighbour.write("done")
        neighbour.close_stdin()
        assert (await neighbour.wait(HANG_LIMIT)).ok and neighbour.result.stdout == "done"
        assert (await session.run("rm -f $TMPDIR/a; sleep 0.05")).ok
    assert all(file.stat().st_size <= MIB for file in scratch.workspace.iterdir())


@pytest.mark.parametrize("name", RUNAWAYS)
async def test_a_shells_line_is_held_to_the_same_limits(scratch, open_session, name):
    value, runaway = RUNAWAYS[name]
    async with open_session(limits={name: value}) as session:
        shell = await session.shell()
        assert (await shell.run(runaway)).reason == f"limit_{name}"
        assert scratch.running("sleep") == []
        result = await shell.run("true")
        assert result.ok
        assert name == "file_size" or f"limits.{name}" in result.notices[0]


async def test_a_job_on_a_terminal_is_held_to_them_too(open_session):
    async with open_session(limits={"memory": "100M"}) as session:
        job = await session.start(holds(200), pty=True)
        assert (await job.wait(HANG_LIMIT)).reason == "limit_memory"


async def test_the_defaults_let_the_same_work_finish(run):
    result = await run(
        f"for _ in {{1..100}}; do sleep 20 & done; {fills('big', '~/b')}; {spins(0.2)}; "
        + holds(200, 0)
    )
    assert result.ok
    assert result.usage.cpu_seconds >= 0.2
    assert 200 * MIB <= result.usage.peak_memory < 600 * MIB


async def test_reserved_address_space_and_shared_pages_are_no_runaway(open_session):
    program = python("""
        import mmap, os, time
        reserved = mmap.mmap(-1, 64 << 30, flags=mmap.MAP_PRIVATE, prot=0)
        shared = b"x" * (60 << 20)
        os.fork(), os.fork()
        time.sleep(0.4)
    """)
    async with open_session(limits={"memory": "150M"}) as session:
        assert (await session.run(program)).ok


async def test_cpu_time_is_counted_afresh_for_each_command_and_line(open_session):
    async with open_session(limits={"cpu": 0.25}) as session:
        shell = await session.shell()
        for run in (session.run, session.run, shell.run, shell.run):
            assert (await run(f"{spins(0.13)}; sleep 0.1")).ok


@pytest.mark.parametrize("is_sampled_just_after_exit", [False, True])
async def test_a_quick_command_that_fills_the_temporary_space_takes_the_blame(
    open_session, monkeypatch, is_sampled_just_after_exit
):
    judge = Watchdog.judge

    async def sample_and_judge(watchdog, *arguments):
        await watchdog._sample_temp()
        return await judge(watchdog, *arguments)

    if is_sampled_just_after_exit:
        monkeypatch.setattr(Watchdog, "judge", sample_and_judge)
    async with open_session(limits={"temp": "2M"}) as session:
        job = await session.start(f"read; {fills('$TMPDIR/a')}")
        newer = await session.start("cat")
        await job.write("\n")
        assert (await job.wait(HANG_LIMIT)).reason == "limit_temp"
        assert newer.result is None


async def test_a_program_that_ignores_the_signal_still_reports_the_file_size(open_session):
    async with open_session(limits={"file_size": "1M"}) as session:
        result = await session.run(python("open('big', 'wb').write(bytes(2 << 20))"))
        assert (result.reason, result.exit_code) == ("limit_file_size", 1)
        assert (await session.run("ulimit -f unlimited")).status == "failed"


async def test_a_lower_limit_ends_a_job_and_holds_for_the_next_command(open_session):
    async with open_session() as session:
        job = await session.start("cat")
        await session.set_policy(limits={"processes": 30})
        assert (await job.wait(HANG_LIMIT)).reason == "policy_narrowed"
        assert (await session.run(SPAWNER)).reason == "limit_processes"


async def test_a_command_whose_limits_cannot_be_checked_is_ended(open_session, monkeypatch):
    def fail(trees, is_sample):
        raise OSError("no descriptors")

    monkeypatch.setattr("stockade.broker.commands.process_tree.of_trees", fail)
    async with open_session(limits={"processes": 30}) as session:
        result = await session.run("sleep 20")
    assert result.reason == "sandbox_lost" and "no descriptors" in result.message


def test_the_command_line_exits_with_137_at_a_limit(scratch, backend):
    command = through_cli(backend, ["bash", "-c", holds(200)], "--memory", "100M", "--json")
    process = subprocess.run(
        command,
        cwd=scratch.workspace,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=HANG_LIMIT,
    )
    assert (process.returncode, json.loads(process.stdout)["reason"]) == (137, "limit_memory")


async def test_probe_says_how_each_limit_is_enforced_and_require_holds_it_to_that(
    open_session, backend
):
    report = await probe(backend)
    is_hard = report.protections["hard_limits"]
    assert report.limits.keys() == {"timeout", *RUNAWAYS}
    assert report.limits["memory"] == ("hard" if is_hard else "sampled")
    assert ("hard_limits" in report.remedies) != is_hard
    async with open_session(require=["hard_limits"]) as session:
        assert (await session.run("true")).status == ("ok" if is_hard else "unavailable")
