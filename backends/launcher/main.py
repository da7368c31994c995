"""The launcher is a sandbox's first process. It runs one command at a time.

It is as confined as its commands, which inherit its restrictions. It adopts every orphan. When a
command's first process exits, the launcher kills and reaps all the others, and only then replies
`Exited`. So no process of one command ever sees the next.

After a command that has a mark, it replies at once and kills nothing. The broker tells the
survivors from a later command's processes by their marks, and ends either kind itself.
"""

import _socket
import contextlib
import ctypes
import errno
import os
import select
import signal
import struct
import time
from collections.abc import Callable

from stockade.backends.launcher import protocol
from stockade.backends.launcher.mediator.files import FileMediator
from stockade.backends.launcher.mediator.waiting import INTERRUPTION
from stockade.backends.launcher.protocol import Exited, Run
from stockade.backends.launcher.spawn import BadFolder, spawn
from stockade.backends.launcher.syscalls import call

_ALL_CHILDREN = 0x40000000  # __WALL: also those made with another exit signal
_SIGNAL_INFO_SIZE = 128
_MARK_LIMIT = 10  # as in `interface`, which is too heavy to load here
_LINGER = 0.05  # seconds, for children that are exiting anyway, such as that of `>(tee log)`


class Launcher:
    """A Launcher serves the broker's requests. This class must be pid 1 of its namespace; a
    subclass for another setting overrides `_signal_everyone`.
    """

    def __init__(
        self, broker: _socket.socket, environment: dict[bytes, bytes], mediator: FileMediator | None
    ) -> None:
        """`mediator` is the one that runs in a thread of this process, if any."""
        self._broker, self._environment, self._mediator = broker, environment, mediator
        os.umask(umask := os.umask(0))
        self._umask, self._has_survivors = umask, False
        # With no handler installed, nothing inside can signal pid 1. Commands inherit the defaults.
        # The mediator's own does nothing but interrupt a call, which is then made again.
        kept = {signal.SIGKILL, signal.SIGSTOP, *([INTERRUPTION] if mediator else [])}
        for number in signal.valid_signals() - kept:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGCHLD, INTERRUPTION])
        mask = struct.pack("Q120x", 1 << (signal.SIGCHLD - 1))
        self._deaths = call("signalfd", -1, mask, os.O_CLOEXEC)
        self._poll = select.poll()
        for descriptor in (broker.fileno(), self._deaths):
            self._poll.register(descriptor, select.POLLIN)

    def serve(self) -> None:
        """Serve requests until the broker goes. The caller must then exit, which ends the
        sandbox.
        """
        while (request := self._next_request()) is not None:
            if isinstance(request, protocol.SetPathRules):
                self._adopt(request)
            elif isinstance(request, Run):  # any other was meant for a command that has ended
                if (exited := self._run(request)) is None:
                    return
                self._conclude()
                protocol.send_reply(self._broker, exited)

    def _next_request(self) -> protocol.Request | None:
        """Wait for a request, and meanwhile reap the survivors that end."""
        while self._has_survivors and self._broker.fileno() not in dict(self._poll.poll()):
            os.read(self._deaths, _SIGNAL_INFO_SIZE)
            if not _Reaper().reap():
                self._has_survivors = False
                self._conclude()
                protocol.send_reply(self._broker, protocol.Emptied())
        return protocol.receive_request(self._broker)

    def _conclude(self) -> None:
        """Drop what was kept for a command that has ended, unless survivors need it."""
        if self._mediator:
            self._mediator.conclude()
            if not self._has_survivors:
                os.umask(self._umask)  # the mediator takes on that of each process it acts for

    def _forget(self) -> None:
        if self._mediator:
            self._mediator.reports.reset()

    def _adopt(self, request: protocol.SetPathRules) -> None:
        assert self._mediator
        self._mediator.adopt(request.rules)
        with contextlib.closing(_socket.socket(fileno=request.reply_to)) as broker:
            protocol.send_reply(broker, protocol.Ready())

    def _signal_everyone(self, number: int) -> None:
        signal_namespace(number)

    def _run(self, run: Run) -> Exited | None:
        """Run a command to its end, and close its descriptors. Return None if the broker has
        gone.
        """
        try:
            if run.mark is not None:
                call("prlimit64", 0, _MARK_LIMIT, struct.pack("QQ", run.mark, run.mark), None)
            if self._has_survivors:
                self._forget()  # what they tried must not hide the same attempt by this command
            is_shared = self._has_survivors and self._mediator
            leader = spawn(run, self._environment, self._umask if is_shared else None)
        except OSError as error:
            in_cwd = not isinstance(error, BadFolder)
            return Exited(errno=error.errno or errno.EIO, in_cwd=in_cwd, others=self._has_survivors)
        finally:
            for descriptor in {run.stdin, run.stdout, run.stderr, run.stops}:
                if descriptor is not None:
                    os.close(descriptor)
        return self._supervise(leader, run.mark)

    def _supervise(self, leader: int, mark: int | None) -> Exited | None:
        """Answer requests until `leader` is dead, and without a mark all other children too."""
        reaper, others = _Reaper(leader, mark if self._has_survivors else None), False
        while reaper.status is None:
            if self._deaths in dict(self._poll.poll()):
                os.read(self._deaths, _SIGNAL_INFO_SIZE)
                others = reaper.reap()
            if reaper.status is None and self._has_request() and not self._obey(leader):
                return None
        if mark is not None:
            self._has_survivors = others
        elif others := others and self._outlast(reaper):
            while reaper.reap():
                self._signal_everyone(signal.SIGKILL)
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | _ALL_CHILDREN)
        return Exited(reaper.status, 0, True, reaper.seconds, reaper.memory, others)

    def _has_request(self) -> bool:
        return self._broker.fileno() in dict(self._poll.poll(0))

    def _outlast(self, reaper: "_Reaper") -> bool:
        """Give the remaining children a moment to exit, and return whether any has not."""
        deadline = time.monotonic() + _LINGER
        while (left := deadline - time.monotonic()) > 0:
            signal.sigtimedwait([signal.SIGCHLD], left)
            if not reaper.reap():
                return False
        return True

    def _obey(self, leader: int) -> bool:
        """Carry out one request during a command. Return False if the broker has gone."""
        match protocol.receive_request(self._broker):
            case None:
                return False
            case protocol.SetPathRules() as request:
                self._adopt(request)
            case protocol.ForgetAttempts():
                self._forget()
            case protocol.Signal(number, everyone=True):
                self._signal_everyone(number)
            case protocol.Signal(number):
                _kill(-leader, number)
        return True


class _Reaper:
    """Reaps children, and adds up what they used. With a mark, earlier commands' do not count."""

    def __init__(self, leader: int = 0, mark: int | None = None) -> None:
        self._leader, self._mark = leader, mark
        self.status: int | None = None
        self.seconds, self.memory = 0.0, 0

    def reap(self) -> bool:
        """Reap the children that have ended, and return whether any other is left."""
        ended = os.WEXITED | os.WNOHANG | os.WNOWAIT | _ALL_CHILDREN
        try:
            while child := os.waitid(os.P_ALL, 0, ended):
                is_own = self._is_own(child.si_pid)
                pid, code, usage = os.wait4(child.si_pid, _ALL_CHILDREN)
                if is_own:
                    self.seconds += usage.ru_utime + usage.ru_stime
                    self.memory = max(self.memory, usage.ru_maxrss * 1024)
                if pid == self._leader:
                    self.status = code
        except ChildProcessError:
            return False
        return True

    def _is_own(self, pid: int) -> bool:
        if self._mark is not None and pid != self._leader:
            with contextlib.suppress(OSError):
                # The `resource` module would hold the GIL, which the mediator needs to answer.
                call("prlimit64", pid, _MARK_LIMIT, None, limits := ctypes.create_string_buffer(16))
                return bool(struct.unpack("QQ", limits.raw)[1] <= self._mark)
        return True


def end_everyone(kill: Callable[[int], None]) -> None:
    """Kill and reap every descendant. `kill` sends a signal to all that it can find of them."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG | _ALL_CHILDREN)[0]:
                kill(signal.SIGKILL)
                os.waitpid(-1, _ALL_CHILDREN)


def signal_namespace(number: int) -> None:
    """Signal every other process in this pid namespace. Only its pid 1 may call this."""
    if os.getpid() != 1:  # anywhere else, this would reach all of the user's processes
        raise RuntimeError("the launcher is not pid 1")
    _kill(-1, number)


def _kill(target: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(target, number)
