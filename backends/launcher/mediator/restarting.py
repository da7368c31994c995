"""Leads `chdir` and `execve` to a stand-in such as /tmp, where there are no mounts.

No process can make these two calls for another, so the command is made to repeat its call with
another path:

1. The mediator attaches to the thread with ptrace, and asks for it to stop.
2. It answers the trapped call with the kernel's own code for a restart. The thread stops.
3. It writes the new path just beneath the thread's stack pointer, points the argument at it, and
   detaches. The new call is trapped too, and continues.

This grants nothing, since the command could have named that path itself. If the thread cannot be
traced, as under a debugger, its call continues unchanged.
"""

import contextlib
import ctypes
import os
import signal
import struct

from stockade.backends.launcher.mediator.caller import Tracee, read_proc
from stockade.backends.launcher.mediator.lookup import Lookup
from stockade.backends.launcher.mediator.roots import Roots
from stockade.backends.launcher.syscalls import AT_FDCWD, call

_DETACH, _GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT = 17, 0x4204, 0x4205, 0x4206, 0x4207
_GENERAL_REGISTERS, _ALL_CHILDREN, _RESTART = 1, 0x40000000, 513
# How many registers there are, and which hold the first two arguments and the stack pointer.
_COUNT, _FIRST, _SECOND, _STACK = (
    (34, 0, 1, 31) if os.uname().machine == "aarch64" else (27, 14, 13, 19)
)
_MAX_ARGUMENTS, _MAX_FIRST_LINE = 512, 256


def change_folder(lookup: Lookup, caller: Tracee, address: int) -> None:
    if path := _stand_in(lookup, caller, address):
        _restart(caller, path)
    else:
        caller.proceed()


def execute(lookup: Lookup, roots: Roots, caller: Tracee, address: int, argv: int) -> None:
    """The kernel would not find a script's interpreter in a stand-in, so it is started by name."""
    if not (path := _stand_in(lookup, caller, address)):
        caller.proceed()
        return
    file, line = lookup.find(caller, AT_FDCWD, path), b""
    name = b"/proc/self/fd/%d" % file
    may_run = os.path.isfile(name) and os.access(name, os.R_OK | os.X_OK)
    if may_run and roots.may_read(lookup.path_of(file)):
        line = read_proc(name, _MAX_FIRST_LINE).partition(b"\n")[0]
    words = line[2:].strip().split(None, 1) if line.startswith(b"#!") else []
    if words and (interpreter := lookup.stand_ins.of(words[0])) is not words[0]:
        data = caller.traps.read(caller.thread, argv, 8 * _MAX_ARGUMENTS)
        pointers = memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()
        if 0 in pointers:
            _restart(caller, interpreter, words, [address, *pointers[1 : pointers.index(0)]])
            return
    _restart(caller, path)


def _stand_in(lookup: Lookup, caller: Tracee, address: int) -> bytes | None:
    """Return the name that the call should have had, or None. Raises if nothing is there."""
    name = caller.traps.read_text(caller.thread, address)
    if not name or (path := lookup.stand_ins.of(name)) is name:
        return None
    found = lookup.path_of(lookup.find(caller, AT_FDCWD, name))
    return path if os.path.exists(path) else found  # a link in it may lead through /tmp again


def _restart(
    caller: Tracee, path: bytes, words: list[bytes] | None = None, rest: list[int] | None = None
) -> None:
    """Repeat the call on `path`. With `words`, its argv is those and then the pointers `rest`."""
    thread = caller.thread
    try:
        call("ptrace", _SEIZE, thread, 0, 0)
    except OSError:
        caller.proceed()
        return
    with contextlib.suppress(OSError):  # it has been killed
        call("ptrace", _INTERRUPT, thread, 0, 0)
    caller.traps.finish(caller.identity, -_RESTART)
    with contextlib.suppress(OSError):
        if not os.WIFSTOPPED(os.waitpid(thread, _ALL_CHILDREN)[1]):
            return
        try:
            _set_arguments(caller, path, words or [], rest or [])
        except OSError:
            os.kill(thread, signal.SIGKILL)  # it would repeat the same call for ever
        call("ptrace", _DETACH, thread, 0, 0)


def _set_arguments(caller: Tracee, path: bytes, words: list[bytes], rest: list[int]) -> None:
    room = ctypes.create_string_buffer(8 * _COUNT)
    vector = ctypes.create_string_buffer(struct.pack("QQ", ctypes.addressof(room), len(room)))
    call("ptrace", _GET_REGISTERS, caller.thread, _GENERAL_REGISTERS, vector)
    registers = memoryview(room).cast("B").cast("Q")
    top = registers[_STACK]

    def push(data: bytes) -> int:
        nonlocal top
        top = (top - len(data)) & ~7
        caller.write(top, data, is_traced=True)
        return top

    registers[_FIRST] = push(path + b"\0")
    if words:
        argv = [*(push(word + b"\0") for word in words), *rest, 0]
        registers[_SECOND] = push(struct.pack(f"{len(argv)}Q", *argv))
    call("ptrace", _SET_REGISTERS, caller.thread, _GENERAL_REGISTERS, vector)
