"""Cleans up after a broker that was killed.

One shell serves all of a process's sessions, which costs next to nothing. It keeps their folders in
its environment, as the broker names them on its standard input. When that closes, it waits for the
lifeline to close too, and only then starts Python, which removes the folders. If a command was
running that could create a protected name, it first sweeps the workspace.
"""

import contextlib
import marshal
import os
import subprocess
import threading
from typing import Any

import msgspec

from stockade.backends import forks, interpreter
from stockade.backends.sharing import Shared
from stockade.broker.storage import folders
from stockade.policy.git_paths import DRAFT_PREFIX
from stockade.policy.scan import filesystem

_PREFIX = "FOLDER_"
# The lifeline is its standard output, since a shell need not know descriptors above 9. It is not
# the pipe with the names, because backends hand it on to other processes.
_SCRIPT = """
while read -r name folder; do
    if [ "$folder" ]; then export "$name=$folder"; else unset "$name"; fi
done
read -r _ <&1
exec "$@" >/dev/null
"""


class _Shell:
    """This is the waiting shell. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folders: dict[str, str] = {}
        self._waiting, self.lifeline = forks.pipe()
        try:
            self._process, self._names = self._start()
        except BaseException:
            os.close(self._waiting)
            os.close(self.lifeline)
            raise

    def _start(self) -> tuple[subprocess.Popen[bytes], int]:
        cleaner = interpreter.command(f"{__name__}:clean_up_all", needs=(msgspec,))
        theirs, names = forks.pipe()
        try:
            os.set_blocking(names, False)
            return subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "stockade-janitor", *cleaner],
                stdin=theirs,
                stdout=self._waiting,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=self._folders,
                start_new_session=True,
            ), names
        except BaseException:
            os.close(names)
            raise
        finally:
            os.close(theirs)

    def tell(self, name: str, folder: str) -> None:
        """Add a folder, or drop it if it is empty. A shell that died or stalled is replaced."""
        with self._lock:
            if encoded := os.fsencode(folder).hex():
                self._folders[name] = encoded
            else:
                self._folders.pop(name, None)
            line = f"{name} {encoded}\n".encode()
            with contextlib.suppress(OSError):
                if self._process.poll() is None and os.write(self._names, line) == len(line):
                    return
            started = self._start()
            self._end()
            self._process, self._names = started

    def _end(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._names)

    def close(self) -> None:
        self._end()
        os.close(self._waiting)
        os.close(self.lifeline)


_shells = Shared[_Shell]()


class Janitor:
    """This has one session's folder cleaned up after a crash, until it is dismissed."""

    def __init__(self) -> None:
        self._folder, self._name = "", _PREFIX + os.urandom(8).hex()
        self._sweep: tuple[object, ...] | None = None
        self._made: dict[str, folders.FileIdentity] = {}
        self._shell = _shells.take(interpreter.inheritance(), _Shell)
        self.lifeline = self._shell.lifeline

    def expect(self, folder: str) -> None:
        """Name the folder before it is made, so that a crash cannot fall between the two."""
        self._folder = folder
        self._shell.tell(self._name, folder)

    def record_sweep(self, sweep: tuple[object, ...] | None) -> None:
        """Store the fields of the Sweep that a crash would call for, or None if there is none."""
        if sweep is None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/sweep")
        elif sweep != self._sweep:
            self._write("sweep", sweep)
        self._sweep = sweep

    def record_made(self, made: dict[str, folders.FileIdentity]) -> None:
        self._made = made
        self._write("made", made)

    def record_again(self) -> None:
        """Store the latest records once more, after something has removed them."""
        for name, value in (("sweep", self._sweep), ("made", self._made)):
            if value:
                self._write(name, value)

    def _write(self, name: str, value: Any) -> None:
        with open(f"{self._folder}/draft", "wb") as file:
            marshal.dump(value, file)
        os.replace(file.name, f"{self._folder}/{name}")

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self._shell.tell(self._name, "")
        _shells.release(self._shell)


def clean_up_all() -> None:
    """Clean up after each session that the shell was told of, whatever becomes of the others."""
    for name, folder in list(os.environ.items()):
        if name.startswith(_PREFIX):
            with contextlib.suppress(Exception):
                clean_up(os.fsdecode(bytes.fromhex(folder)))


def clean_up(folder: str) -> None:
    try:
        with contextlib.suppress(FileNotFoundError), open(f"{folder}/sweep", "rb") as file:
            from stockade.broker.repair import sweep

            sweep.after_crash(sweep.Sweep(*marshal.load(file)))
    finally:
        with contextlib.suppress(OSError), open(f"{folder}/made", "rb") as file:
            for path, state in marshal.load(file).items():
                folders.remove_if_untouched(path, state)
        for name in os.listdir(folder):
            if name.startswith(DRAFT_PREFIX):
                with contextlib.suppress(OSError):
                    folders.remove_entry(
                        filesystem.open_folder(os.readlink(f"{folder}/{name}")), name
                    )
        folders.remove_session(folder)
