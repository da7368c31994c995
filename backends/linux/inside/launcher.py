"""Pid 1 of a sandbox: starts one command at a time, and kills all that it leaves behind."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import select
import struct

from stockade.backends.linux.inside import wire
from stockade.backends.linux.inside.kernel import call
from stockade.backends.linux.inside.observer import Observer

RUN, SIGNAL, PLACES = range(3)


class Launcher:
    def __init__(
        self,
        broker: _socket.socket,
        environment: dict[bytes, bytes],
        nothing: int,
        observer: Observer | None,
    ) -> None:
        self._broker, self._environment = broker, environment
        self._nothing, self._observer = nothing, observer
        self._search_path = b""
        # With no handler installed, nothing inside can signal pid 1. Commands inherit the defaults.
        for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, [_signal.SIGCHLD])
        mask = struct.pack("Q120x", 1 << (_signal.SIGCHLD - 1))
        self._deaths = call("signalfd", -1, mask, os.O_CLOEXEC)
        self._poll = select.poll()
        for descriptor in (broker.fileno(), self._deaths):
            self._poll.register(descriptor, select.POLLIN)
        if observer:
            self._poll.register(observer.listener, select.POLLIN)

    def serve(self) -> None:
        """Until the broker goes. The kernel then kills the rest of the namespace."""
        while True:
            order, descriptors = wire.next_order(self._broker)
            if order is None:
                return
            if order[0] == RUN:
                ending = self._run(descriptors, *order[1:])
                if ending is None:
                    return
                self._broker.send(wire.EXITED + ending)

    def _run(
        self,
        descriptors: list[int],
        argv: list[bytes],
        cwd: bytes,
        extra: dict[bytes, bytes],
        terminal: bool,
    ) -> bytes | None:
        in_cwd = False
        try:
            os.chdir(cwd)
            in_cwd = True
            leader = self._spawn(argv, self._environment | extra, descriptors, terminal)
        except OSError as error:
            return wire.EXIT.pack(0, error.errno, in_cwd, 0, 0)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        if self._observer:
            self._observer.reset()
        return self._supervise(leader)

    def _spawn(
        self, argv: list[bytes], environment: dict[bytes, bytes], fds: list[int], terminal: bool
    ) -> int:
        actions: list[tuple[int, int, int] | tuple[int, int, bytes, int, int]] = [
            (os.POSIX_SPAWN_DUP2, fds[0], 1),
            (os.POSIX_SPAWN_DUP2, fds[1], 2),
            (os.POSIX_SPAWN_DUP2, fds[2] if len(fds) > 2 else self._nothing, 0),
        ]
        if terminal:
            # A session's leader takes the first terminal that it opens. Opening it for writing
            # would be trapped, while this process waits for the exec and cannot answer.
            name = b"/proc/self/fd/0"
            actions.append((os.POSIX_SPAWN_OPEN, 3, name, os.O_RDONLY | os.O_CLOEXEC, 0))
        search_path = environment.get(b"PATH", b"/usr/bin:/bin")
        if search_path != self._search_path:
            os.putenv(b"PATH", search_path)  # where posix_spawnp looks
            self._search_path = search_path

        def spawn(*argv: bytes) -> int:
            return os.posix_spawnp(
                argv[0], argv, environment, file_actions=actions, setsid=True, setsigmask=()
            )

        try:
            return spawn(*argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return spawn(b"/bin/sh", b"-c", b'exec "$0" "$@"', *argv)  # a script with no `#!`

    def _supervise(self, leader: int) -> bytes | None:
        status, seconds, memory = None, 0.0, 0
        while status is None:
            for descriptor, _ in self._poll.poll():
                if descriptor == self._deaths:
                    os.read(self._deaths, 128)
                    try:
                        # Once the leader is gone, this waits for the others to die.
                        while True:
                            pid, code, usage = os.wait4(-1, os.WNOHANG | _ALL_CHILDREN)
                            if pid == 0:
                                if status is None:
                                    break
                                _signal_everyone(_signal.SIGKILL)
                                pid, code, usage = os.wait4(-1, _ALL_CHILDREN)
                            seconds += usage.ru_utime + usage.ru_stime
                            memory = max(memory, usage.ru_maxrss * 1024)
                            if pid == leader:
                                status = code
                    except ChildProcessError:
                        pass
                elif self._observer and descriptor == self._observer.listener:
                    self._observer.handle()
                elif not self._obey(leader):
                    return None
                if status is not None:
                    break
        return wire.EXIT.pack(status, 0, True, seconds, memory)

    def _obey(self, leader: int) -> bool:
        order, _ = wire.next_order(self._broker)
        if order is None:
            return False
        if order[0] == PLACES and self._observer:
            self._observer.set_places(order[1])
        elif order[0] == SIGNAL:
            _, number, everyone = order
            if everyone:
                _signal_everyone(number)
            else:
                _kill(-leader, number)
        return True


_ALL_CHILDREN = 0x40000000  # __WALL: also those made with another exit signal


def _signal_everyone(number: int) -> None:
    if os.getpid() != 1:  # anywhere else, this would reach all of the user's processes
        raise RuntimeError("the launcher is not pid 1")
    _kill(-1, number)


def _kill(target: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(target, number)
    except ProcessLookupError:
        pass
