"""Receives and answers the calls that a seccomp filter traps.

A command waits while this runs, for each file that it writes. So buffers and the arguments of C
calls are made once, and `ioctl` gets bytearrays, which it parses faster than bytes. Here and on the
mediator's usual paths, `try` stands for `contextlib.suppress`, which costs three Python calls.
"""

import contextlib
import ctypes
import fcntl
import os
import struct

from stockade.backends.launcher.syscalls import PAGE_SIZE, Handle, libc

_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_IS_WAITING, _ADD_DESCRIPTOR = 0x40082102, 0x40182103
_ADDITION = struct.Struct("QIIII")  # id, flags, our descriptor, its number there, its flags
_AT_THAT_NUMBER, _AS_THE_ANSWER = 1, 2
_NOTICE = struct.Struct("QI4xi12x6Q")  # id, thread, call, arguments
_ANSWER = struct.Struct("QqiI")
_VECTOR = struct.Struct("QQ")
_CONTINUE = 1
_SHORT = 256  # enough for most paths, and for a thread's status as far as its umask
_MAX_STATUS_FILES = 16


def as_int(register: int) -> int:
    """Return the signed 32-bit value in a register, as the kernel reads an `int`."""
    return (register & 0x7FFFFFFF) - (register & 0x80000000)


class Traps:
    def __init__(self, listener: int) -> None:
        self.listener = listener
        self._status_files: dict[int, int] = {}
        self._buffer = ctypes.create_string_buffer(PAGE_SIZE)
        self._copied = memoryview(self._buffer)
        self._remote = ctypes.create_string_buffer(_VECTOR.size)
        local = _VECTOR.pack(ctypes.addressof(self._buffer), PAGE_SIZE)
        one, no_flags = ctypes.c_long.from_param(1), ctypes.c_long.from_param(0)
        self._vectors = (local, one, ctypes.byref(self._remote), one, no_flags)
        self._copy = libc.process_vm_readv
        # Docker's profile may refuse that call, and then allows the slower way through /proc.
        if self._copy(os.getpid(), *self._vectors) < 0:
            self.read = self._read_through_proc  # type: ignore[method-assign]
        with contextlib.suppress(OSError):
            fcntl.ioctl(listener, _SET_FLAGS, 1)  # hand the CPU straight over, since Linux 6.6

    def receive(self) -> tuple[int, ...] | None:
        """Return the next seccomp notification, or None if its thread has been interrupted.

        It is the call's identity, its thread, its number, and then its six arguments.
        """
        notice = bytearray(_NOTICE.size)
        try:
            fcntl.ioctl(self.listener, _RECEIVE, notice)
        except OSError:
            return None
        return _NOTICE.unpack(notice)

    def proceed(self, identity: int) -> None:
        """Let the kernel make the call. It reads the arguments again, so beware of TOCTOU races."""
        self.finish(identity, 0, _CONTINUE)

    def finish(self, identity: int, result: int, flags: int = 0) -> None:
        """Answer in the kernel's place. A negative result is an errno."""
        value, error = (0, result) if result < 0 else (result, 0)
        answer = bytearray(_ANSWER.pack(identity, value, error, flags))
        try:
            fcntl.ioctl(self.listener, _SEND, answer)
        except OSError:  # the caller has been killed
            return

    def give(
        self, identity: int, descriptor: int, flags: int, *, at: int | None = None, ends: bool
    ) -> int:
        """Copy a descriptor to the caller and return its number there. With `ends`, that answers
        the call.
        """
        how = (0 if at is None else _AT_THAT_NUMBER) | (_AS_THE_ANSWER if ends else 0)
        addition = _ADDITION.pack(identity, how, descriptor, at or 0, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(addition)))

    def is_waiting(self, identity: int) -> bool:
        try:
            fcntl.ioctl(self.listener, _IS_WAITING, struct.pack("Q", identity))
        except OSError:
            return False
        return True

    def read(self, thread: int, address: int, size: int) -> bytes:
        """Return up to a page of the caller's memory, cut short where that is not mapped."""
        _VECTOR.pack_into(self._remote, 0, address, size if size < PAGE_SIZE else PAGE_SIZE)
        count = self._copy(thread, *self._vectors)
        return self._copied[:count].tobytes() if count > 0 else b""

    def _read_through_proc(self, thread: int, address: int, size: int) -> bytes:
        try:
            with Handle(os.open(b"/proc/%d/mem" % thread, os.O_RDONLY)) as memory:
                return os.pread(memory, min(size, PAGE_SIZE), address)
        except (OSError, OverflowError):
            return b""

    def read_text(self, thread: int, address: int) -> bytes | None:
        """Return a string of the caller's, or None if it is not mapped or longer than a page."""
        _VECTOR.pack_into(self._remote, 0, address, _SHORT)
        count = self._copy(thread, *self._vectors)
        if len(text := self._buffer.value) < count:
            return text
        text, end, _ = self.read(thread, address, PAGE_SIZE).partition(b"\0")
        return text if end else None

    def umask(self, thread: int) -> int:
        """Return the thread's umask as it is now.

        Its status file is kept open. That stays bound to the thread and not to its id, so it
        cannot be read once the id has gone to another.
        """
        files = self._status_files
        try:
            status = os.pread(files[thread], _SHORT, 0)
        except (KeyError, ProcessLookupError):
            if thread in files or len(files) >= _MAX_STATUS_FILES:
                os.close(files.pop(thread if thread in files else next(iter(files))))
            files[thread] = os.open(b"/proc/%d/status" % thread, os.O_RDONLY)
            status = os.pread(files[thread], _SHORT, 0)
        return int(status.partition(b"\nUmask:\t")[2][:4], 8)
