"""Starting processes that a test owns, and waiting for them within bounds."""

import contextlib
import os
import select
import shlex
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import trio

HANG_LIMIT = 30
"""Seconds after which something is stuck, however busy the machine."""

STOCKADE = str(Path(sys.executable).with_name("stockade"))

_EMBEDDED_BROKER = """
import sys, stockade, trio

async def main(backend, mode, *command):
    settings = {"root": True} if mode == "--root" else {}
    async with stockade.open_session(".", backend=backend, **settings) as session:
        result = await session.run(list(command))
    print(result.stdout, result.stderr, result.message)

trio.run(main, *sys.argv[1:])
"""


def through_cli(backend: str, command: list[str], *options: str) -> list[str]:
    """`command` under `stockade run`, with the current folder as the workspace."""
    return [STOCKADE, "run", "--backend", backend, *options, "--", *command]


def through_library(backend: str, command: list[str], mode: str = "") -> list[str]:
    """`command` under a program that embeds the broker and prints the output at the end."""
    return [sys.executable, "-I", "-c", _EMBEDDED_BROKER, backend, mode, *command]


def python(source: str) -> str:
    """The shell line that runs some Python, given with any indentation."""
    return f"python3 -c {shlex.quote(textwrap.dedent(source))}"


@contextlib.contextmanager
def started(command: list[str], **options) -> Iterator[subprocess.Popen]:
    """A process, away from the user's terminal, that is killed at the end of the block."""
    options = {"stdin": subprocess.DEVNULL, "start_new_session": True} | options
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def terminal() -> Iterator[tuple[int, int]]:
    """A new pty: the end that an emulator holds, and the end that programs do."""
    emulator, device = os.openpty()
    try:
        yield emulator, device
    finally:
        os.close(emulator)
        os.close(device)


class Screen:
    def __init__(self, emulator: int) -> None:
        self._emulator, self._unread = emulator, b""

    def type(self, keys: str) -> None:
        os.write(self._emulator, keys.encode())

    def expect(self, text: str) -> None:
        deadline = time.monotonic() + HANG_LIMIT
        while text.encode() not in self._unread:
            assert time.monotonic() < deadline, f"no {text!r} in {self._unread!r}"
            if select.select([self._emulator], [], [], 0.1)[0]:
                self._unread += os.read(self._emulator, 4096)
        self._unread = self._unread.partition(text.encode())[2]


def living(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


async def eventually(condition: Callable[[], object], limit: float = HANG_LIMIT) -> bool:
    """Whether `condition` comes true within `limit` seconds."""
    with trio.move_on_after(limit):
        while not condition():
            await trio.sleep(0.01)
        return True
    return False


async def run_into_timeout(clock, is_ready: Callable[[], object], run, command):
    """Call `run(command, timeout=...)`, and make the timeout pass once the command `is_ready`.

    A real timeout that is short enough for a test could pass before a busy machine got that far.
    """
    timeout = HANG_LIMIT / 2

    async def jump():
        assert await eventually(is_ready)
        clock.jump(timeout)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(jump)
        return await run(command, timeout=timeout)
