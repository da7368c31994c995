"""Runs the host's own `ssh` and `git` for a command, which must have had no hand in them.

They run outside the sandbox, as the user. So they are not looked for where a command can write,
get no variable that names such a place, and have no terminal on which to prompt.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping, Set

import trio

from stockade.policy import paths
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem

_WORD = re.compile(r"[^\s\"'`=:;,&|<>()!]+")
_QUOTED = re.compile(r"""(?=["']([~/$][^"']*)["'])""")
_HOME = re.compile(r"\A(?:~|\$HOME|\$\{HOME\}|%d)(?=/)")
# The pipe closes when the broker ends, even by SIGKILL.
_WATCHER = ["/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"']


def lineage(policy: Policy | None) -> Iterator[Policy]:
    """Yield a policy and its ancestors."""
    while policy:
        yield policy
        policy = policy.parent


class HostPrograms:
    """Tells what on the host is beyond the reach of a policy's commands."""

    def __init__(self, policy: Policy, environ: Mapping[str, str], ever_writable: Set[str]) -> None:
        """`ever_writable` holds what grants and other policies have let the session write."""
        self._home = environ.get("HOME", "")
        self._writable = set(ever_writable).union(*(each.changeable for each in lineage(policy)))
        folders = environ.get("PATH", os.defpath).split(":")
        self._path = ":".join(f for f in folders if f[:1] == "/" and not self.is_writable(f))
        self.environ = {
            name: value
            for name, value in environ.items()
            if name == "HOME" or not any(map(self.is_writable, self._paths_in(value)))
        }
        """The user's variables, without those that lead to a writable place."""
        self.environ["PATH"] = self._path or "/nonexistent"

    def is_writable(self, path: str, *, protected: str | None = None) -> bool:
        """Return whether a command could change what an absolute path leads to.

        `protected` is a folder that no command can change, even inside a writable root, unless
        something in it was made writable by name.
        """
        trail = filesystem.resolve(path)
        # Another process may be a command, whose open files in /proc hold whatever it likes.
        processes = {step for step in trail.steps if re.fullmatch(r"/proc/\d+", step)}
        if processes - {f"/proc/{os.getpid()}"}:
            return True
        # A root cannot itself be replaced, nor can the folders on the way to a protected one.
        # Roots are canonical, so one that is now a link was replaced by a file action.
        steps = [step for step in trail.steps if step not in self._writable or os.path.islink(step)]
        if protected and any(paths.within(root, protected) for root in self._writable):
            protected = None
        if protected:
            steps = [step for step in steps if not paths.within(protected, step)]
        return any(
            paths.nearest(step, self._writable)
            and not (protected and paths.within(step, protected))
            for step in (*steps, trail.real)
        )

    def find(self, name: str) -> str | None:
        """Return the first program of this name on PATH that no command can change."""
        found = (shutil.which(name, path=folder) for folder in self._path.split(":") if folder)
        return next((path for path in found if path and not self._is_planted(path)), None)

    def writable_part(self, line: str) -> str | None:
        """Return a file or a program that a shell line names and a command could change, if any."""
        words = (word for word in _WORD.findall(line) if "/" not in word)
        programs = filter(None, (shutil.which(word, path=self._path) for word in words))
        return next(filter(self._is_planted, (*self._paths_in(line), *programs)), None)

    def _is_planted(self, program: str) -> bool:
        """Return whether a command could change a program, or the interpreter that it names."""
        start = b""
        if os.path.isfile(program):
            with contextlib.suppress(OSError), open(program, "rb") as file:
                start = file.readline(512)
        interpreters = self._paths_in(os.fsdecode(start)) if start.startswith(b"#!") else []
        return any(map(self.is_writable, (program, *interpreters)))

    def _paths_in(self, text: str) -> list[str]:
        words = (*text.split(":"), *_WORD.findall(text), *_QUOTED.findall(text))
        expanded = (_HOME.sub(lambda _: self._home, word) for word in words)
        return [word for word in expanded if word.startswith("/") and "\0" not in word]


@contextlib.asynccontextmanager
async def running(argv: list[str], environ: Mapping[str, str]) -> AsyncIterator[trio.Process]:
    """Run a program with three pipes. It and its children end with the block or the broker."""
    async with (
        _started(argv, environ, subprocess.PIPE) as process,
        _started([*_WATCHER, str(process.pid)], {}, subprocess.DEVNULL),
    ):
        yield process


@contextlib.asynccontextmanager
async def _started(
    argv: list[str], environ: Mapping[str, str], output: int
) -> AsyncIterator[trio.Process]:
    process = await trio.lowlevel.open_process(
        argv,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        cwd="/",
        env=environ,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with trio.CancelScope(shield=True):
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                await pipe.aclose()
            await process.wait()


async def output_of(
    argv: list[str], environ: Mapping[str, str], given: bytes = b""
) -> tuple[int, bytes, bytes]:
    """Run a program on a short input. Return its status, and the start of its output and errors."""
    output, errors = bytearray(), bytearray()

    async def collect(pipe: trio.abc.ReceiveStream, kept: bytearray) -> None:
        async for data in pipe:
            kept += data[: (1 << 20) - len(kept)]

    async with running(argv, environ) as process, trio.open_nursery() as nursery:
        assert process.stdin and process.stdout and process.stderr
        nursery.start_soon(collect, process.stderr, errors)
        with contextlib.suppress(trio.BrokenResourceError):
            await process.stdin.send_all(given)
        await process.stdin.aclose()
        await collect(process.stdout, output)
        status = await process.wait()
        nursery.cancel_scope.deadline = trio.current_time() + 0.5  # a child may keep the pipe
    return status, bytes(output), bytes(errors)
