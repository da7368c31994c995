"""The protections follow the workspace even where inotify is missing or has run out."""

import errno
import json
import subprocess
import sys
import threading

import pytest
import trio

import stockade
from stockade.broker.guard.guard import Guard
from stockade.policy.scan import scanner
from stockade.policy.scan.disk import Disk
from support.processes import HANG_LIMIT, eventually, started

# Runs one command for each line of input, in one session, with one system call failing.
BROKER = """
import json, sys, pyseccomp, stockade, trio

program = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
program.add_rule(pyseccomp.ERRNO(int(sys.argv[2])), sys.argv[1])
program.load()

async def main():
    async with stockade.open_session(".", backend="linux") as session:
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            result = await session.run(json.loads(line), timeout=int(sys.argv[3]))
            print(json.dumps(result.to_dict()), flush=True)

trio.run(main)
"""
FAULTS = {
    "no inotify": ("inotify_init1", errno.EMFILE),
    "no more watches": ("inotify_add_watch", errno.ENOSPC),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
async def test_changes_are_noticed_between_and_during_commands(scratch, fault):
    def start(script):
        print(json.dumps(scratch.bash(script)), file=broker.stdin, flush=True)

    def finish():
        return json.loads(broker.stdout.readline())

    command = [sys.executable, "-I", "-c", BROKER, *map(str, (*fault, HANG_LIMIT))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started(command, cwd=scratch.workspace, **pipes) as broker:
        start("true")
        assert finish()["status"] == "ok"

        scratch.host("put app/.env $SECRET; put app/plain visible; put .envrc old")
        start("cat app/.env app/plain; echo changed > .envrc")
        assert finish()["stdout"] == "visible\n"
        assert (scratch.workspace / ".envrc").read_text() == "old\n"

        start("""
            touch started; await_file .env
            for _ in {1..1000}; do cat .env > /dev/null || exit 0; sleep 0.02; done; false
        """)
        assert await eventually((scratch.workspace / "started").exists)
        scratch.host("put .env $SECRET")
        assert finish()["status"] == "ok", "the new file was never hidden"

        start("put staging/tasks.json planted; mv staging .vscode")
        result = finish()
        assert (result["status"], result["notices"]) == ("blocked", []), result
        assert not (scratch.workspace / ".vscode/tasks.json").exists()

        broker.stdin.close()
        assert broker.wait(HANG_LIMIT) == 0


async def test_a_new_index_brings_a_scan_only_if_it_changes_what_is_protected(scratch, monkeypatch):
    scans, scan = [], scanner.scan
    monkeypatch.setattr(scanner, "scan", lambda *a, **k: scans.append(1) or scan(*a, **k))
    scratch.host("""
        git init -q; put .env $SECRET; put a one; put b two; git add a; cp .git/index .git/saved
        git init -q inner
        git -C inner -c user.name=a -c user.email=a@a.test commit -qm a --allow-empty
    """)
    async with stockade.open_session(scratch.workspace) as session:

        async def is_allowed(capability, path):
            return (await session.check(capability, path)).effect == "allow"

        assert not await is_allowed("read", ".env")
        scans.clear()
        scratch.host("git add b")
        assert not await is_allowed("read", ".env")
        assert not scans

        scratch.host("git add .env")
        assert await is_allowed("read", ".env")
        scratch.host("git rm -q --cached b")
        assert await is_allowed("read", ".env")
        scratch.host("cat .git/saved > .git/index")  # in place, and to an inode that came later
        assert not await is_allowed("read", ".env")

        before = len(scans)
        scratch.host("git add inner 2> /dev/null")
        assert not await is_allowed("write", "inner/.git/config")
        assert len(scans) > before


async def test_a_command_that_ends_during_a_scan_loses_no_change(scratch, monkeypatch):
    listed, go_on, search = threading.Event(), threading.Event(), Disk.search

    def search_and_wait(disk, folder, wanted):
        listing = search(disk, folder, wanted)
        if "new" in listing.folders:
            listed.set()
            go_on.wait(HANG_LIMIT)
        return listing

    def check_after(guard, writer, real=Guard.check_after):
        # This runs only once the real one has reached its first checkpoint.
        trio.lowlevel.current_trio_token().run_sync_soon(go_on.set)
        return real(guard, writer)

    monkeypatch.setattr(Disk, "search", search_and_wait)
    monkeypatch.setattr(Guard, "check_after", check_after)
    scratch.host("put app/plain visible")
    async with stockade.open_session(scratch.workspace) as session:
        job = await session.start(scratch.bash("touch started; await_file end"))
        assert await eventually((scratch.workspace / "started").exists)
        scratch.host("mkdir app/new")
        assert await eventually(listed.is_set)
        scratch.host("put app/.env $SECRET; touch end")
        await job.wait()
        assert (await session.run("cat app/plain app/.env")).stdout == "visible\n"
