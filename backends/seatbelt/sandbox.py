"""The broker's end of one sandbox: a profile, and the supervisor that runs commands under it."""

import contextlib
import os
import socket
import subprocess

import psutil
import trio

from stockade.backends import forks, interpreter
from stockade.backends.interface import (
    Command,
    Exit,
    Sandbox,
    SandboxLost,
    Site,
    Trace,
    Unavailable,
)
from stockade.backends.seatbelt import launch, macos, profile, spelling, wire, workarounds
from stockade.backends.seatbelt.denials import Log
from stockade.backends.seatbelt.tree import Tree
from stockade.policy.confinement import Confinement

_MAIN = "stockade.backends.seatbelt.supervisor:main"
_TIMEOUT = 30  # seconds, for a step that takes milliseconds
_LOG_DELAY = 0.15  # how long a failed command's result waits for its denials


class SeatbeltSandbox(Sandbox):
    def __init__(self, confinement: Confinement, proxy_port: int, site: Site) -> None:
        self._confinement = spelling.respelled(confinement)
        self._profile = profile.generate(self._confinement, proxy_port)
        self._mark = f"stockade.{os.urandom(12).hex()}"
        self._profile_file = f"{site.folder}/profile-{os.urandom(4).hex()}"
        try:
            self.tree = Tree(macos.LIBRARY, self._mark)
        except (OSError, AttributeError) as error:
            cause = f"this macOS cannot say which processes are in a sandbox ({error})"
            raise Unavailable(cause, "report this with your version of macOS") from None
        self._count = 0
        self._trace = Trace()
        self._exit: Exit | None = None
        self._exceeded: str | None = None
        self._log_deadline = 0.0
        self._in_flight: list[int] = []
        self._is_lost = False
        self._closing = trio.Lock()
        self._channel, theirs = forks.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self._channel).settimeout(_TIMEOUT)
            arguments = theirs.fileno(), macos.LIBRARY, self._mark
            argv = interpreter.command(_MAIN, *arguments, needs=(psutil,))
            self._supervisor = interpreter.start(argv, (theirs.fileno(), site.lifeline))
            undo.callback(self._supervisor.wait)
            undo.callback(self._supervisor.kill)
            self._log = Log(self._mark) if confinement.observe else None
            undo.pop_all()
        self.pid = self._supervisor.pid

    def start(self, command: Command) -> None:
        self._count += 1
        self._trace, self._exit, tag = Trace(), None, f"{self._mark}-{self._count}"
        if self._log:
            self._log.begin(tag, self._trace.attempts)
        terminal = os.ttyname(command.stdout) if command.terminal else os.devnull
        parameters = {profile.MARK: self._mark, profile.TAG: tag, profile.TERMINAL: terminal}
        parameters |= self._profile.parameters
        env = workarounds.variables(self._confinement, command.env)
        option = launch.profile_option(self._profile, self._profile_file)
        words, packed = launch.arguments(option, parameters, command.argv, env)
        limits = self._confinement.limits
        names = ("cpu", "memory", "processes", "file_size")
        order = {
            "argv": [os.fsencode(macos.SANDBOX_EXEC), *words],
            "env": packed,
            "cwd": os.fsencode(command.cwd),
            "terminal": command.terminal,
            "limits": {name: value for name in names if (value := getattr(limits, name))},
            "program": os.fsencode(command.argv[0]),
            "path": os.fsencode(env.get("PATH", os.defpath)),
        }
        # On macOS a descriptor can be lost on its way if the sender closes it meanwhile.
        self._in_flight += [] if command.stdin is None else [os.dup(command.stdin)]
        try:
            descriptors = [command.stdout, command.stderr, *self._in_flight]
            wire.send(self._channel, (wire.RUN, order), descriptors)
        except (ConnectionError, TimeoutError):
            raise SandboxLost from None

    async def wait(self) -> Exit:
        async with trio.open_nursery() as nursery:
            if self._log:
                nursery.start_soon(self._log.follow)
            while self._exit is None and not self._is_lost:
                with contextlib.suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_readable(self._channel)
                if not self._is_lost:
                    self._receive()
            if self._log and self._log.is_open:
                await trio.sleep_until(self._log_deadline)
            nursery.cancel_scope.cancel()
        if self._exit is None:
            raise SandboxLost
        return self._exit

    def _receive(self) -> None:
        try:
            (kind, *fields), _ = wire.receive(self._channel)
        except (EOFError, OSError):
            self._is_lost = True
            return
        self._release_descriptors()
        if kind == wire.EXITED:
            self._exit, self._exceeded = Exit(*fields[0]), fields[1]
            has_failed = os.WIFEXITED(self._exit.status) and self._exit.status != 0
            self._log_deadline = trio.current_time() + _LOG_DELAY * has_failed

    def _release_descriptors(self) -> None:
        while self._in_flight:
            os.close(self._in_flight.pop())

    def signal(self, number: int, *, everyone: bool = False) -> None:
        with contextlib.suppress(OSError):  # it is dead already, which `wait` reports
            wire.send(self._channel, (wire.SIGNAL, int(number), everyone), [])

    def trace(self) -> Trace:
        if self._log:
            self._log.read()
        return self._trace

    def forget_attempts(self) -> None:
        self.trace().attempts.clear()

    def exceeded(self) -> str | None:
        return self._exceeded

    def open_terminal(self) -> tuple[int, int]:
        return os.openpty()

    async def tighten(self, confinement: Confinement) -> None:
        """Rules go by path, so they outlast the file that they were made for."""
        if path := profile.left_open(self._confinement, spelling.respelled(confinement)):
            cause = f"{path!r} has become protected, and a running Seatbelt profile cannot change"
            raise Unavailable(cause, "run it again")

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            async with self._closing:
                if self._channel.fileno() >= 0:
                    await self._close()

    async def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        if await _reap(self._supervisor):  # it was killed, or failed, and may have left the command
            await trio.to_thread.run_sync(self.tree.end)
        self._is_lost = True
        trio.lowlevel.notify_closing(self._channel)
        self._channel.close()
        self._release_descriptors()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._profile_file)
        if self._log:
            await _reap(self._log.close())


async def _reap(process: subprocess.Popen[bytes]) -> int:
    with trio.move_on_after(_TIMEOUT):
        while process.poll() is None:
            await trio.sleep(0.002)
    process.kill()
    return process.wait()
