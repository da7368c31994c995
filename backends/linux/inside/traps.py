"""Receives and answers the calls that a seccomp filter traps."""

import ctypes
import fcntl
import struct

from stockade.backends.linux.inside.kernel import libc

_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTICE = struct.Struct("QI4xi12x6Q")  # id, thread, call, arguments
_ANSWER = struct.Struct("QqiI")
_CONTINUE = 1
_PAGE = 4096


class Traps:
    def __init__(self, listener: int) -> None:
        self.listener = listener
        self._buffer = ctypes.create_string_buffer(_PAGE)
        self._local = struct.pack("QQ", ctypes.addressof(self._buffer), _PAGE)
        self._copy = libc.process_vm_readv
        vectors, count = ctypes.c_char_p, ctypes.c_long
        self._copy.argtypes = [ctypes.c_int, vectors, count, vectors, count, count]
        try:  # noqa: SIM105
            fcntl.ioctl(listener, _SET_FLAGS, 1)  # hand the CPU straight over, since Linux 6.6
        except OSError:
            pass

    def receive(self) -> tuple[int, ...] | None:
        """The id, the thread, the call's number and its six arguments; None if it was withdrawn."""
        notice = bytearray(_NOTICE.size)
        try:
            fcntl.ioctl(self.listener, _RECEIVE, notice)
        except OSError:
            return None
        return _NOTICE.unpack(notice)

    def proceed(self, identity: int) -> None:
        self._answer(_ANSWER.pack(identity, 0, 0, _CONTINUE))

    def finish(self, identity: int, result: int) -> None:
        """Answer in the kernel's place. A negative result is an errno."""
        self._answer(_ANSWER.pack(identity, max(result, 0), min(result, 0), 0))

    def _answer(self, answer: bytes) -> None:
        try:  # noqa: SIM105
            fcntl.ioctl(self.listener, _SEND, answer)
        except OSError:
            pass  # the caller has been killed

    def read(self, thread: int, address: int, size: int) -> bytes:
        """A copy of the caller's memory, cut short where that is not mapped."""
        remote = struct.pack("QQ", address, min(size, _PAGE))
        count = self._copy(thread, self._local, 1, remote, 1, 0)
        return ctypes.string_at(self._buffer, count) if count > 0 else b""

    def read_text(self, thread: int, address: int) -> bytes | None:
        for size in (256, _PAGE):
            text, end, _ = self.read(thread, address, size).partition(b"\0")
            if end:
                return text
        return None
