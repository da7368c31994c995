"""Runs the mediator as a thread of the launcher, in a sandbox that has namespaces and mounts.

Seccomp filters and Landlock domains belong to a thread. This one starts before the launcher's main
thread takes on the filters and a narrower domain, so its own calls are not trapped, and commands
inherit neither its rights nor any way to reach it: the process is pid 1, and cannot be traced.

The namespaces decide about sockets and other processes, so calls on those are only reported.
"""

import _socket
import _thread
import contextlib
import errno
import os
import select
import signal
import time

from stockade.backends.call import Call
from stockade.backends.launcher import protocol
from stockade.backends.launcher.mediator.caller import Tracee, failure, field, read_proc
from stockade.backends.launcher.mediator.files import TICK, FileMediator
from stockade.backends.launcher.mediator.unix import SOCKADDR_UN, bind_to, name_in
from stockade.backends.launcher.plans import FilePlan
from stockade.backends.launcher.seccomp_notify import Traps, as_int
from stockade.backends.launcher.syscalls import AT_FDCWD

_OF_A_THREAD = "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr"


class ThreadedMediator(FileMediator):
    def __init__(self, plan: FilePlan, broker: _socket.socket, proc: int | None) -> None:
        """Start the thread, which waits for `serve`. Raises OSError if there can be none."""
        super().__init__(plan, broker)
        self._broker, self._is_direct = broker, self._opener.is_direct
        self._opener.proc = proc
        self._handlers |= {
            "connect": lambda c, a: self._connect(c, a[1], a[2]),
            "sendto": lambda c, a: self._connect(c, a[4], a[5]),
            "bind": lambda c, a: self._bind(c, *a[:3]),
            **dict.fromkeys(_OF_A_THREAD.split(), lambda c, a: _spare_threads(c, a[0])),
            **dict.fromkeys(("setpriority", "ioprio_set"), lambda c, a: _spare_threads(c, a[1])),
        }
        self._has_listener = _thread.allocate_lock()
        self._has_listener.acquire()
        # The thread inherits this mask. If it took a SIGCHLD, the launcher would never hear of it.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:
            raise failure(errno.EAGAIN) from None

    def serve(self, listener: int) -> None:
        """Have the thread answer the calls that arrive on the listener, from now on."""
        self.traps = Traps(listener)
        self._has_listener.release()

    def _run(self) -> None:
        try:
            self._has_listener.acquire()
            poll, tick = select.poll(), 0.0
            poll.register(self.traps.listener, select.POLLIN)
            blocked = self._blocking.threads
            while True:
                if not blocked or poll.poll(TICK * 1000):
                    self.answer()
                if blocked and (now := time.monotonic()) > tick:
                    self._blocking.interrupt()
                    tick = now + TICK
        except BaseException as error:
            protocol.report_failure(self._broker, error)
        finally:
            os._exit(1)  # which ends the sandbox

    def _connect(self, caller: Tracee, at: int, size: int) -> None:
        address = caller.traps.read(caller.thread, at, size)
        if not address.startswith(SOCKADDR_UN):
            self.reports.endpoint(Call.CONNECT, address)
        elif name := address[2:].partition(b"\0")[0]:
            path = self._lookup.seeming_path(caller, AT_FDCWD, name)
            self.reports.attempt(Call.CONNECT_PATH, path)
        caller.proceed()

    def _bind(self, caller: Tracee, descriptor: int, at: int, size: int) -> int | None:
        """Bind a Unix socket to a path for the command. Landlock lets it make none there itself.

        Docker forbids taking a descriptor from a process, so a new socket of the same type takes
        the place of the command's.
        """
        address = caller.traps.read(caller.thread, at, size)
        self.reports.endpoint(Call.BIND, address)
        name = name_in(address) if address.startswith(SOCKADDR_UN) else b""
        if name[:1] in (b"", b"\0"):
            return caller.proceed()
        entry = self._namer.entry(caller, AT_FDCWD, name, Call.CREATE)
        if self._is_direct(entry.path):
            return caller.proceed()
        if entry.exists():
            raise failure(errno.EADDRINUSE)
        self._namer.check_new(entry)
        number = as_int(descriptor)
        details = read_proc(b"/proc/%d/fdinfo/%d" % (caller.thread, number))
        flags = int(field(details, b"flags"), 8)
        kind = _type_of(os.stat(b"/proc/%d/fd/%d" % (caller.thread, number)).st_ino)
        with contextlib.closing(_socket.socket(_socket.AF_UNIX, kind)) as socket:
            os.set_blocking(socket.fileno(), not flags & os.O_NONBLOCK)
            caller.take_umask()
            bind_to(self.roots, caller, socket.fileno(), name, entry)
            caller.traps.give(caller.identity, socket.fileno(), flags, at=number, ends=False)
        return 0


def _type_of(inode: int) -> int:
    """Return the type of the Unix socket with that inode, which must not have a name yet."""
    with open(b"/proc/self/net/unix", "rb") as table:
        for row in map(bytes.split, table):
            if row[6:] == [b"%d" % inode]:
                return int(row[4], 16)
    raise failure(errno.EINVAL)


def _spare_threads(caller: Tracee, pid: int) -> None:
    """Keep a command from changing this process through one of its threads' ids."""
    if as_int(pid) > 0 and os.access(b"/proc/self/task/%d" % as_int(pid), os.F_OK):
        raise failure(errno.EPERM)
    caller.proceed()
