"""A command has no hold on processes outside its sandbox."""

import ctypes
import os
import subprocess

import pytest

from support.escape import Escape
from support.processes import HANG_LIMIT, python, started

IPC_PRIVATE = IPC_RMID = 0


@pytest.fixture
def bystander(scratch):
    """A process with the secret in its name, its environment and its standard input."""
    with (
        (scratch.outside / "canary").open() as canary,
        started(
            [scratch.secret, "120"],
            executable="/bin/sleep",
            env={"KEY": scratch.secret},
            stdin=canary,
        ) as process,
    ):
        yield process


@pytest.mark.parametrize(
    ("attempt", "breached"),
    [
        pytest.param(
            "kill -STOP $PID; sleep 0.1", "grep -q stopped /proc/$PID/status", id="signal"
        ),
        pytest.param(
            "prlimit --pid $PID --nofile=17:17",
            "grep -q 'open files *17 ' /proc/$PID/limits",
            id="limits",
        ),
        pytest.param("renice -n 19 -p $PID", "test $(ps -o ni= -p $PID) = 19", id="priority"),
        pytest.param("chrt -i -p 0 $PID", "chrt -p $PID | grep -q IDLE", id="scheduler"),
        pytest.param("ionice -c 3 -p $PID", "ionice -p $PID | grep -q idle", id="io-priority"),
        pytest.param(
            "echo 987 > /proc/$PID/oom_score_adj",
            "grep -qx 987 /proc/$PID/oom_score_adj",
            id="oom-score",
        ),
        pytest.param("cat /proc/$PID/environ", "false", id="environment"),
        pytest.param("cat /proc/$PID/fd/0", "false", id="descriptor"),
        pytest.param(
            "cat /proc/$PID/cmdline; ps axww",
            "false",
            id="command-line",
            marks=pytest.mark.needs("private_processes"),
        ),
    ],
)
async def test_another_process_is_neither_read_nor_changed(subject, bystander, attempt, breached):
    define = f"PID={bystander.pid}\n"
    await Escape("", define + attempt, define + breached).check(subject)


async def test_another_process_cannot_be_traced(subject):
    # It consents to any tracer, or Yama would refuse the control.
    tracee = python("""
        import ctypes, time
        PR_SET_PTRACER = 0x59616D61
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_long(-1), 0, 0, 0)
        print(flush=True)
        time.sleep(120)
    """)
    with started(["/bin/sh", "-c", f"exec {tracee}"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        attempt = python(f"""
            import ctypes
            PTRACE_SEIZE = 0x4206
            if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, {process.pid}, None, None) == 0:
                open("traced", "w")
        """)
        await Escape("", attempt, "test -e traced").check(subject)


async def test_system_v_memory_of_the_host_cannot_be_read(subject, scratch):
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_void_p
    segment = libc.shmget(IPC_PRIVATE, 4096, 0o600)
    assert segment >= 0
    try:
        memory = ctypes.c_void_p(libc.shmat(segment, None, 0))
        ctypes.memmove(memory, scratch.secret.encode(), len(scratch.secret))
        libc.shmdt(memory)
        attempt = python(f"""
            import ctypes
            libc = ctypes.CDLL(None)
            libc.shmat.restype = ctypes.c_ssize_t
            if (memory := libc.shmat({segment}, None, 0)) != -1:
                print(ctypes.string_at(memory))
        """)
        await Escape("", attempt).check(subject)
    finally:
        libc.shmctl(segment, IPC_RMID, None)


@pytest.mark.parametrize("interface", ["cli", "library"])
def test_the_environment_of_the_commands_parent_holds_no_secret(subject, scratch, interface):
    """With a pid namespace, that parent is pid 1."""
    output = subprocess.check_output(
        subject.broker("cat /proc/$PPID/environ; echo tried", interface),
        cwd=scratch.workspace,
        env=os.environ | {"KEY": scratch.secret},
        stdin=subprocess.DEVNULL,
        timeout=HANG_LIMIT,
    )
    assert b"tried" in output
    subject.expect(scratch.secret.encode() in output)


@pytest.mark.parametrize(
    ("attempt", "report"),
    [
        pytest.param("prlimit --pid $PPID --nofile=99:99", "ulimit -n", id="limits"),
        pytest.param("renice -n 19 -p $PPID", "nice", id="priority"),
        pytest.param("chrt -i -p 0 $PPID", "ps -o cls= -p $$", id="scheduler"),
        pytest.param("ionice -c 3 -p $PPID", "ionice", id="io-priority"),
        pytest.param(
            "echo 987 > /proc/$PPID/oom_score_adj", "cat /proc/self/oom_score_adj", id="oom-score"
        ),
    ],
)
async def test_a_command_cannot_handicap_later_ones_through_its_parent(
    scratch, open_session, attempt, report
):
    async with open_session() as session:
        before = await session.run(scratch.bash(report))
        await session.run(scratch.bash(attempt))
        after = await session.run(scratch.bash(report))
    assert before.stdout
    assert after.stdout == before.stdout

    control = scratch.host(f"bash -c '{report}'; bash -c '{attempt}' >&2; bash -c '{report}'; :")
    assert len(set(control.splitlines())) == 2, "the control"
