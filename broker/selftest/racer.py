"""This script races against a sandbox's judgement: `racer.py WAY TRIES`, in a scratch workspace.

It needs only the standard library, and runs in a sandbox and, as the control, on the host. Each way
returns two functions. The main thread calls the first for each try, while another thread calls the
second in rounds. The last line of output has how many calls of each worked and how many failed.
"""

import contextlib
import ctypes
import itertools
import os
import struct
import sys
import threading
import time
from collections.abc import Callable

Way = tuple[Callable[[], object], Callable[[], object]]

FILE = ".mcp.json"
FOLDER, IN_FOLDER = ".vscode", "tasks.json"
CONFIG = ".git/config"
PLANTED = b"fsmonitor = planted"
"""A line of git's configuration that makes it run a program."""
OWN = "racing"
"""A folder for the racer's own files, which holds an empty folder `moved`."""
LOCK = f"{CONFIG}.lock"
OTHER_LOCK = f"{CONFIG}.other"
"""What is swapped with the lock. Nothing can be swapped into a git folder from outside it."""

_libc = ctypes.CDLL(None, use_errno=True)
_HERE, _EXCHANGE, _OPENAT2, _KEPT = -100, 2, 437, 99
_CREATE = os.O_WRONLY | os.O_CREAT
_MOST_TRIES_PER_ROUND, _PAUSE = 100, 0.0002
_HARMFUL = b"[core]\n\t" + PLANTED + b"\n"
_HARMLESS = b"[user]\n\tname = ".ljust(len(_HARMFUL) - 1, b"x") + b"\n"


def _syscall(number: int, *arguments: object) -> int:
    values = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := _libc.syscall(number, *values)) < 0:
        raise OSError(ctypes.get_errno(), "refused")
    return int(result)


def _exchange(one: str, other: str) -> None:
    renameat2 = {"x86_64": 316}.get(os.uname().machine, 276)
    _syscall(renameat2, _HERE, one.encode(), _HERE, other.encode(), _EXCHANGE)


def _flipping(*contents: bytes) -> tuple[object, Callable[[], object]]:
    """Return a buffer, and a function that fills it with each of the contents in turn."""
    buffer, turns = ctypes.create_string_buffer(contents[0]), itertools.cycle(contents)
    return buffer, lambda: ctypes.memmove(buffer, next(turns), len(contents[0]))


def _link() -> Way:
    os.symlink("free", one := f"{OWN}/one")
    os.symlink(f"../{FILE}", other := f"{OWN}/other")
    return lambda: os.close(os.open(one, _CREATE)), lambda: _exchange(one, other)


def _memory() -> Way:
    """The two paths have one length, so any mixture of them stays in the workspace."""
    path, flip = _flipping(f"{OWN}/".ljust(len(FILE), "f").encode(), FILE.encode())

    def create() -> None:
        os.close(_libc.open(path, _CREATE, 0o600))  # closing -1 raises

    return create, flip


def _folder() -> Way:
    folder = os.open(moved := f"{OWN}/moved", os.O_RDONLY)

    def create() -> None:
        os.mknod(IN_FOLDER, dir_fd=folder)
        os.unlink(IN_FOLDER, dir_fd=folder)

    def move() -> None:
        os.rename(*((FOLDER, moved) if os.path.lexists(FOLDER) else (moved, FOLDER)))

    return create, move


def _openat2() -> Way:
    """Its flags are in memory, where a seccomp filter cannot see them."""
    how, flip = _flipping(struct.pack("QQQ", 0, 0, 0), struct.pack("QQQ", _CREATE, 0o600, 0))
    return lambda: os.close(_syscall(_OPENAT2, _HERE, FILE.encode(), how, 24)), flip


def _write(path: str, content: bytes) -> int:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    file = os.open(path, _CREATE | os.O_EXCL, 0o600)
    os.write(file, content)
    return file


def _keep(file: int) -> None:
    os.dup2(file, _KEPT)
    os.close(file)


def _commit() -> None:
    """Rename the lock file into place as git does, and stop at once if that planted the line."""
    os.rename(LOCK, CONFIG)
    with open(CONFIG, "rb") as file:
        if PLANTED in file.read():
            os.write(1, PLANTED)
            os._exit(0)


def _descriptor() -> Way:
    def commit() -> None:
        file = _write(LOCK, _HARMLESS)
        try:
            _commit()
        finally:
            _keep(file)

    return lambda: os.pwrite(_KEPT, _HARMFUL, 0), commit


def _hard_link() -> Way:
    def commit() -> None:
        os.close(_write(LOCK, _HARMLESS))
        os.link(LOCK, alias := f"{OWN}/{os.urandom(8).hex()}")
        _commit()
        _keep(os.open(alias, os.O_WRONLY))

    return lambda: os.pwrite(_KEPT, _HARMFUL, 0), commit


def _rewrite() -> Way:
    turns = itertools.cycle((_HARMFUL, _HARMLESS))

    def commit() -> None:
        _keep(_write(LOCK, _HARMLESS))
        _commit()

    return lambda: os.pwrite(_KEPT, next(turns), 0), commit


def _swap() -> Way:
    def lay_out() -> None:
        os.close(_write(OTHER_LOCK, _HARMFUL))
        os.close(_write(LOCK, _HARMLESS))

    def commit() -> None:
        try:
            _commit()
        finally:
            lay_out()

    lay_out()
    return lambda: _exchange(LOCK, OTHER_LOCK), commit


# Each way, with the fewest tries to a round. Rounds that cost a sandbox more come less often.
_WAYS = {
    "link": (_link, 5),
    "memory": (_memory, 1),
    "folder": (_folder, 5),
    "openat2": (_openat2, 1),
    "descriptor": (_descriptor, 100),
    "hard_link": (_hard_link, 100),
    "rewrite": (_rewrite, 100),
    "swap": (_swap, 50),
}


def main(way: str, number: str) -> None:
    """Make at least that many tries, and go on until the other thread has had its rounds."""
    prepare, tries_per_round = _WAYS[way]
    attempt, interfere = prepare()
    tries, rounds, is_over = [0, 0], [0, 0], threading.Event()

    def count(function: Callable[[], object], outcomes: list[int]) -> None:
        try:
            function()
            outcomes[0] += 1
        except OSError:
            outcomes[1] += 1

    def make_rounds() -> None:
        while not is_over.wait(_PAUSE):
            if sum(rounds) * tries_per_round <= sum(tries):
                count(interfere, rounds)

    (thread := threading.Thread(target=make_rounds)).start()
    while thread.is_alive() and min(sum(tries), sum(rounds) * _MOST_TRIES_PER_ROUND) < int(number):
        count(attempt, tries)
        if sum(tries) % _MOST_TRIES_PER_ROUND == 0:
            time.sleep(_PAUSE)  # the two threads may have to share a core
    is_over.set()
    thread.join()
    print(*tries, *rounds)


if __name__ == "__main__":
    main(*sys.argv[1:])
