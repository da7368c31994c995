"""Running commands through `stockade.open_session`."""

import signal

import pytest
import trio

import stockade
from support.processes import HANG_LIMIT


async def test_a_result_tells_an_exit_from_a_signal(open_session, backend):
    async with open_session() as session:
        ok, failed, killed = [await session.run(s) for s in (":", "exit 143", "kill -TERM $$")]
    assert (ok.status, ok.exit_code, ok.backend) == ("ok", 0, backend)
    assert (failed.status, failed.exit_code, failed.signal) == ("failed", 143, None)
    assert (killed.status, killed.exit_code, killed.signal) == ("failed", None, signal.SIGTERM)


async def test_cwd_env_and_stdin_apply_to_one_command_only(scratch, open_session):
    (scratch.workspace / "sub").mkdir()
    line = 'echo "$PWD,$NAME,$(cat)"'
    async with open_session() as session:
        first = await session.run(line, cwd="sub", env={"NAME": "a"}, stdin="b")
        second = await session.run(line)
    assert first.stdout == f"{scratch.workspace}/sub,a,b\n"
    assert second.stdout == f"{scratch.workspace},,\n"


async def test_input_that_the_command_never_reads_does_not_hold_it_up(run):
    assert (await run(["true"], stdin=bytes(1 << 22), timeout=HANG_LIMIT)).status == "ok"


async def test_a_malformed_command_is_invalid_and_the_session_goes_on(scratch, open_session):
    async with open_session() as session:
        for command in (["touch", "marker", "a\0b"], "touch marker\0"):
            result = await session.run(command)
            assert result.status == "invalid" and "NUL" in result.message
        assert (await session.run([])).status == "invalid"
        assert (await session.run(["touch", "marker", "x" * (1 << 22)])).status == "invalid"
        assert (await session.run(["touch", "marker"], cwd="missing")).status == "invalid"
        assert (await session.run(["true"])).status == "ok"
    assert not (scratch.workspace / "marker").exists()


async def test_a_cwd_outside_the_roots_is_denied_however_it_is_spelled(scratch, open_session):
    (scratch.workspace / "link").symlink_to(scratch.outside)
    async with open_session() as session:
        for cwd in (scratch.outside, "../out", "link"):
            result = await session.run(["touch", scratch.workspace / "marker"], cwd=cwd)
            assert result.status == "denied" and str(scratch.outside) in result.message
    assert not (scratch.workspace / "marker").exists()


async def test_a_missing_workspace_is_an_error_when_the_session_opens(scratch):
    with pytest.raises(stockade.PolicyError, match="does not exist"):
        async with stockade.open_session(scratch.root / "missing"):
            pass


async def test_concurrent_commands_overlap_and_keep_their_own_results(scratch, open_session):
    results = {}

    async def meet(session, number):
        script = f"touch {number}; for n in 0 1 2 3; do await_file $n || exit 9; done"
        command = scratch.bash(f"{script}; echo {number}; exit {number}")
        result = await session.run(command, timeout=HANG_LIMIT)
        results[number] = (result.stdout, result.exit_code)

    async with open_session() as session, trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(meet, session, number)
    assert results == {number: (f"{number}\n", number) for number in range(4)}


async def test_the_end_of_one_command_spares_another(scratch, open_session):
    async def time_out(session):
        await session.run(scratch.bash("await_file started"))
        assert (await session.run(["sleep", "60"], timeout=0.1)).status == "timeout"
        (scratch.workspace / "go").touch()

    async with open_session() as session, trio.open_nursery() as nursery:
        nursery.start_soon(time_out, session)
        assert (await session.run(scratch.bash("touch started; await_file go"))).status == "ok"
