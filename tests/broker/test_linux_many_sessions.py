"""A process's sessions share helpers, stay apart all the same, and are closed to its forks."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import stockade
from stockade.backends import sharing
from stockade.broker.guard.subscriptions import Subscription
from stockade.policy.scan.tools import programs
from support.processes import HANG_LIMIT, eventually, living, started

# A user namespace has inotify limits of its own, and the programs that use it set them.
OWN_LIMITS = ["unshare", "-cm", "--keep-caps", sys.executable, "-c"]
INOTIFY = """
import glob, os

def inotify_of(pid):
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        if os.path.exists(link) and "inotify" in os.readlink(link):
            yield open(link.replace("/fd/", "/fdinfo/")).read().count("inotify wd")

def limit(name, value):
    with open(f"/proc/sys/user/max_inotify_{name}", "w") as file:
        file.write(str(value))
"""

FIVE_HUNDRED = """
import asyncio, collections, resource, inotify_simple, stockade.aio

limit("instances", 128)
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

async def episode(number, all_open):
    async with stockade.aio.open_session(temporary=True, backend="linux") as session:
        first = await session.run(f"echo {number} > number; ulimit -Sn")
        if await all_open.wait() == 0:
            print(len([inotify_simple.INotify() for _ in range(127)]), "instances are free")
        second = await session.run("cat number")
        return first.stdout or first.message, second.stdout == f"{number}\\n", *second.notices

async def main():
    all_open = asyncio.Barrier(500)
    outcomes = await asyncio.gather(*(episode(number, all_open) for number in range(500)))
    print(dict(collections.Counter(outcomes)))

asyncio.run(main())
"""

OUT_OF_WATCHES = """
import stockade.sync

limit("watches", 200)
with stockade.sync.open_session(".", backend="linux", history=True, hide=["**/*.pem"]) as session:
    results = [session.run("cat 150/late.pem")]
    open("150/late.pem", "w").write("secret")
    results.append(session.run("cat 150/late.pem"))
    print(sum(inotify_of(os.getpid())), "secret" in results[1].stdout)
    print([sum("max_user_watches" in notice for notice in each.notices) for each in results])
"""

SYSTEM_MASK = """
import signal, subprocess, time, psutil, stockade.sync

subprocess.run("mount -t tmpfs none /etc/security; echo > /etc/security/opasswd", shell=True)
with stockade.sync.open_session(".", backend="linux") as session:
    session.run("true")  # the broker tells a warm sandbox of no change
    server, _, supervisor, launcher = (
        p for p in psutil.Process().children(recursive=True) if "fork_server" in str(p.cmdline())
    )
    for _ in range(2):
        subprocess.run("cd /etc/security; echo secret > new; mv new opasswd", shell=True)
        while "/etc/security/opasswd " not in open(f"/proc/{launcher.pid}/mountinfo").read():
            time.sleep(0.01)
    print(list(inotify_of(supervisor.pid)))
"""

FORKS = """
import asyncio, concurrent.futures, os, sys, stockade.aio, stockade.sync, trio

def in_the_child(*uses):
    for use in uses:
        try:
            use()
        except RuntimeError as error:
            print("refused" if "fork" in str(error) else error)

    def own():
        with stockade.sync.open_session(".", backend="linux") as session:
            print(session.run("echo own").stdout, end="", flush=True)

    concurrent.futures.ThreadPoolExecutor().submit(own).result()

def fork(*uses):
    # The child stays until the returned function is called, and then leaves the `with` block.
    (ready, tell), (go, release) = os.pipe(), os.pipe()
    if pid := os.fork():
        os.read(ready, 1)
        return lambda: (os.write(release, b"."), print(os.waitpid(pid, 0)[1] >> 8))
    in_the_child(*uses)
    os.write(tell, b".")
    os.read(go, 1)
    sys.exit(7)

def with_sync():
    with stockade.sync.open_session(".", backend="linux") as session:
        job = session.start("cat; echo end")
        end_child = fork(lambda: session.run("true"), job.close_stdin)
        job.close_stdin()
        print(job.wait().stdout, end="")
        end_child()
        print(session.run("echo on").stdout, end="")

async def with_a_loop(module):
    async with module.open_session(".", backend="linux") as session:
        job = await session.start("cat; echo end")
        end_child = fork(lambda: session.run("true").send(None), job.close_stdin)
        job.close_stdin()
        print((await job.wait()).stdout, end="")
        end_child()
        print((await session.run("echo on")).stdout, end="")

{
    "sync": with_sync,
    "aio": lambda: asyncio.run(with_a_loop(stockade.aio)),
    "trio": lambda: trio.run(with_a_loop, stockade),
}[sys.argv[1]]()
"""

THREE_SESSIONS = """
import os, sys, stockade.sync

sessions = [stockade.sync.open_session(temporary=True, backend="linux").open() for _ in range(3)]
print(*(session.run("pwd").stdout.strip() for session in sessions))
for session in sessions if sys.argv[1] == "exit" else sessions[1:2]:
    session.close()
print(flush=True)
input()
"""


def output_of(scratch, command, limit=HANG_LIMIT):
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
    done = subprocess.run(command, cwd=scratch.workspace, timeout=limit, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def helpers(word):
    return [p for p in living(psutil.Process().children()) if word in " ".join(p.cmdline())]


def temporary():
    return stockade.open_session(temporary=True, backend="linux")


@pytest.mark.timeout(12 * HANG_LIMIT)
def test_five_hundred_sessions_run_at_once_under_the_usual_limits(scratch):
    lines = output_of(scratch, [*OWN_LIMITS, INOTIFY + FIVE_HUNDRED], 10 * HANG_LIMIT)
    assert lines == ["127 instances are free", str({("1024\n", True): 500})]


def test_running_out_of_watches_gives_one_notice_and_frees_them(scratch):
    scratch.host("mkdir {1..300}")
    assert output_of(scratch, [*OWN_LIMITS, INOTIFY + OUT_OF_WATCHES]) == ["0 False", "[1, 0]"]


def test_a_mask_in_etc_comes_back_without_an_inotify_instance(scratch):
    assert output_of(scratch, [*OWN_LIMITS, INOTIFY + SYSTEM_MASK]) == ["[]"]


@pytest.mark.parametrize("kind", ["sync", "aio", "trio"])
def test_a_forked_child_is_refused_holds_no_pipe_and_can_open_its_own(scratch, kind):
    lines = output_of(scratch, [sys.executable, "-u", "-c", FORKS, kind])
    assert lines == ["refused", "refused", "own", "end", "7", "on"]


@pytest.mark.parametrize("ending", ["exit", "kill"])
async def test_nothing_of_several_sessions_outlives_the_program(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started([sys.executable, "-c", THREE_SESSIONS, ending], **pipes) as broker:
        folders = [Path(path).parent for path in broker.stdout.readline().split()]
        broker.stdout.readline()
        processes = psutil.Process(broker.pid).children(recursive=True)
        assert len(psutil.Process(broker.pid).children()) == 2  # the janitor and the fork server
        assert [folder.exists() for folder in folders] == [
            ending == "kill",
            False,
            ending == "kill",
        ]
        if ending == "exit":
            broker.communicate("\n", HANG_LIMIT)
            assert living(processes) == []
    assert await eventually(lambda: not living(processes))
    assert not any(folder.exists() for folder in folders)


async def test_a_new_session_follows_the_programs_present_umask_and_limits():
    line, limits = "umask; ulimit -Sl", resource.getrlimit(resource.RLIMIT_MEMLOCK)
    async with temporary() as first:
        usual = (await first.run(line)).stdout
        with contextlib.ExitStack() as undo:
            undo.callback(os.umask, os.umask(0o057))
            undo.callback(resource.setrlimit, resource.RLIMIT_MEMLOCK, limits)
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (12 << 10, limits[1]))
            async with temporary() as second:
                assert (await second.run(line)).stdout == "0057\n12\n" != usual
        async with temporary() as third:
            assert (await third.run(line)).stdout == usual


async def test_helpers_that_die_are_started_again_and_idle_ones_go(monkeypatch):
    sharing.close_unused()
    monkeypatch.setattr(sharing, "LINGER_SECONDS", 0.05)
    async with temporary() as first:
        assert (await first.run("true")).ok
        (server,), (janitor,) = helpers("fork_server"), helpers("stockade-janitor")
        orphans = set(server.children())  # which this process adopts if it is pid 1
        for helper in (server, janitor):
            helper.send_signal(signal.SIGKILL)
        assert await eventually(lambda: not living([server, janitor]))
        async with temporary() as second:
            assert (await second.run("true")).ok and (await first.run("true")).ok
            assert len({*helpers("fork_server")} - orphans) == 1
            assert len(helpers("stockade-janitor")) == 1
    assert await eventually(lambda: not living(psutil.Process().children()))


def test_subscriptions_to_one_folder_get_their_own_events_and_outlast_each_other(tmp_path):
    create, delete = 0x100, 0x200
    with contextlib.ExitStack() as stack:
        made, gone, named = (stack.enter_context(contextlib.closing(Subscription())) for _ in "abc")
        watch = made.add_watch(str(tmp_path), create)
        assert gone.add_watch(str(tmp_path), delete) == watch
        named.want(named.add_watch(str(tmp_path), create, by_name=True), "b", create)
        for name in "ab":
            (tmp_path / name).touch()
        (tmp_path / "a").unlink()
        heard = [[event[3] for event in each.read()] for each in (made, gone, named)]
        assert heard == [["a", "b"], ["a"], ["b"]]
        made.close()
        (tmp_path / "b").unlink()
        assert [event[3] for event in gone.read()] == ["b"]


async def test_a_later_session_sees_a_program_that_was_linked_since(scratch, monkeypatch):
    monkeypatch.setattr(programs, "_TICK_NS", 0)  # a whole session passes before the change
    scratch.host(
        "cd $OUT; mkdir path; touch path/other; put app/tool 'echo ran'; chmod +x app/tool"
    )
    monkeypatch.setenv("PATH", f"{scratch.outside}/path:{os.environ['PATH']}")
    for expected in ("", "ran\n"):
        async with temporary() as session:
            assert (await session.run(f"sh {scratch.outside}/app/tool")).stdout == expected
        scratch.host("ln -sf $OUT/app/tool $OUT/path/tool")
