"""This module reads and writes the state of a thread that waits in a trapped call."""

import contextlib
import errno
import os

from stockade.backends.call import Call
from stockade.backends.launcher.seccomp_notify import Traps
from stockade.backends.launcher.syscalls import AT_FDCWD, PAGE_SIZE, Handle

_CWD = AT_FDCWD & 0xFFFFFFFF


def failure(number: int) -> OSError:
    return OSError(number, "")


def read_proc(path: bytes, size: int = PAGE_SIZE) -> bytes:
    with Handle(os.open(path, os.O_RDONLY)) as file:
        return os.read(file, size)


def field(text: bytes, name: bytes) -> bytes:
    """Of a file in /proc that has one to a line. A process's name there has no raw newline."""
    return text.partition(b"\n%s:\t" % name)[2].partition(b"\n")[0]


class Tracee:
    """A Tracee is the thread that made one trapped call.

    If its id were reused, Landlock would still keep the mediator from any process but a
    command's.
    """

    __slots__ = ("handles", "identity", "is_altered", "resolve", "thread", "traps", "wanted")

    def __init__(self, traps: Traps, identity: int, thread: int) -> None:
        self.traps, self.identity, self.thread = traps, identity, thread
        self.handles: list[int] = []
        """Closed once the call is over."""
        self.wanted: list[tuple[Call, int, bytes]] = []
        """What the call would do to which name in which folder, in case that is not found."""
        self.resolve: int | None = None
        """For `openat2`, its limits on the path. Its flags are in memory, so it never continues."""
        self.is_altered = False
        """Whether the call is to be made with another mode than it has, and so never continues."""

    def keep(self, descriptor: int) -> int:
        self.handles.append(descriptor)
        return descriptor

    def finish(self, result: int | None) -> None:
        """Close the handles and answer the call. None means that it is answered elsewhere."""
        while self.handles:
            os.close(self.handles.pop())
        if result is not None:
            self.traps.finish(self.identity, result)

    def proceed(self) -> int | None:
        """Let the kernel make the call. The result is None, which a handler can return as it is."""
        self.traps.proceed(self.identity)
        return None

    def give(self, descriptor: int, flags: int) -> int | None:
        """End the call with a copy of the descriptor. The result is None, as for `proceed`."""
        self.traps.give(self.identity, descriptor, flags, ends=True)
        return None

    def text(self, address: int) -> bytes:
        text = self.traps.read_text(self.thread, address)
        if text is None:
            is_long = len(self.traps.read(self.thread, address, PAGE_SIZE)) == PAGE_SIZE
            raise failure(errno.ENAMETOOLONG if is_long else errno.EFAULT)
        return text

    def read(self, address: int, size: int) -> bytes:
        read, thread = self.traps.read, self.thread
        if 0 < size <= PAGE_SIZE:
            data = read(thread, address, size)
        else:
            pages = range(0, size, PAGE_SIZE)
            data = b"".join(read(thread, address + at, size - at) for at in pages)
        if len(data) != size:
            raise failure(errno.EFAULT)
        return data

    def write(self, address: int, data: bytes, *, is_traced: bool = False) -> None:
        """Write to the thread's memory. It must still wait in its call, unless it is traced."""
        with contextlib.suppress(OSError, OverflowError):
            memory = self.keep(os.open(b"/proc/%d/mem" % self.thread, os.O_WRONLY))
            # If the thread had died before that, its id might be another's by now.
            is_callers = is_traced or self.traps.is_waiting(self.identity)
            if is_callers and os.pwrite(memory, data, address) == len(data):
                return
        raise failure(errno.EFAULT)

    def status(self, size: int = PAGE_SIZE) -> bytes:
        return read_proc(b"/proc/%d/status" % self.thread, size)

    def take_umask(self) -> int:
        """Give this process the thread's umask, and return it."""
        os.umask(umask := self.traps.umask(self.thread))
        return umask

    def handle(self, register: int) -> int:
        """Return an O_PATH handle on one of the thread's descriptors, or on its working folder."""
        number = register & 0xFFFFFFFF
        place = b"cwd" if number == _CWD else b"fd/%d" % number
        try:
            handle = os.open(b"/proc/%d/%s" % (self.thread, place), os.O_PATH)
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        self.handles.append(handle)
        return handle
