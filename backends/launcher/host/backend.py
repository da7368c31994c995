"""This module holds the base of the backends that fork their sandboxes from a session process.

It must load on any operating system, so that such a backend can refuse with `OtherSystem`. The
backends import the rest of `host` only after starting the session process, so the two overlap.
"""

import contextlib
import os
import select
import signal
import socket
import sys
from collections.abc import Mapping

import trio

from stockade.backends import forks
from stockade.backends.interface import OtherSystem, Protection, Site, Unavailable
from stockade.backends.launcher import syscalls
from stockade.backends.launcher.host import cgroups, fork_servers, waking
from stockade.policy.confinement import Confinement, Network

_EXIT_SECONDS = 10


class SessionProcess:
    """This is the broker's handle on a session process, wherever that was started."""

    def __init__(self, channel: socket.socket, cgroup: str = "") -> None:
        """Take over the channel to the process, which nothing else holds the other end of."""
        self.channel, self.cgroup = channel, cgroup

    def has_exited(self) -> bool:
        poll = select.poll()
        poll.register(self.channel, select.POLLHUP)
        return bool(poll.poll(0))

    def wake(self, generations: int = 1) -> None:
        """Continue the process if it is stopped, with that many generations of its helpers."""
        if self.channel.fileno() >= 0 and (pid := self._pid()) and not self.has_exited():
            waking.continue_family(pid, generations)

    def _pid(self) -> int | None:
        """Return the process's id, if that is known yet."""
        return None

    def close(self) -> None:
        """Let go of the process, without waiting for it."""
        self.channel.close()

    async def aclose(self) -> None:
        """Ask the process to exit, and wait up to ten seconds for it. This cannot be cancelled."""
        with contextlib.closing(self), trio.move_on_after(_EXIT_SECONDS, shield=True):
            self.channel.shutdown(socket.SHUT_WR)
            while await self._next_packet():
                pass

    async def _next_packet(self) -> bytes:
        await waking.until_readable(self.channel, self.wake)
        try:
            return self.channel.recv(64)
        except ConnectionResetError:
            return b""


class _ForkedProcess(SessionProcess):
    """This session process comes from the fork server that the broker's sessions share."""

    def __init__(self, main: str, site: Site, network: Network) -> None:
        try:
            parent = cgroups.delegated()
        except OSError as error:
            cause = f"the cgroup in {cgroups.VARIABLE} cannot be used ({error.strerror})"
            raise Unavailable(cause, "delegate memory and pids to it, or unset that") from None
        cgroup = f"{parent}/stockade-{os.urandom(6).hex()}" if parent else ""
        is_private = network is Network.PRIVATE
        ours, theirs = forks.socketpair(socket.SOCK_SEQPACKET)
        super().__init__(ours, cgroup)
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(ours.close)
            for is_last in (False, True):
                self._server = fork_servers.take(main)
                try:
                    self._server.request(cgroup, is_private, theirs.fileno(), site.lifeline)
                    break
                except OSError:
                    fork_servers.shared.retire(self._server)
                    fork_servers.shared.release(self._server)
                    if is_last:
                        raise
            undo.pop_all()
        self._known_pid: int | None = None

    def wake(self, generations: int = 1) -> None:
        if self._pid() is None:
            self._server.wake()
        super().wake(generations)

    def _pid(self) -> int | None:
        if self._known_pid is None:
            with contextlib.suppress(OSError, ValueError):
                self._known_pid = int(self.channel.recv(64, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        return self._known_pid

    def close(self) -> None:
        super().close()
        fork_servers.shared.release(self._server)

    async def aclose(self) -> None:
        """Ask the process to exit, and kill it after ten seconds. This cannot be cancelled."""
        with contextlib.ExitStack() as stack, trio.move_on_after(_EXIT_SECONDS, shield=True):
            stack.callback(self.channel.close)
            pidfd = await self._open_pidfd()
            if pidfd is not None:
                stack.callback(_kill_and_close, pidfd)
            self.channel.shutdown(socket.SHUT_WR)
            await waking.until_readable(self.channel if pidfd is None else pidfd, self.wake)
        try:
            with trio.CancelScope(shield=True):  # its last user may wait for the server's exit
                await trio.to_thread.run_sync(fork_servers.shared.release, self._server)
        except RuntimeError:  # no more threads
            fork_servers.shared.release(self._server)

    async def _open_pidfd(self) -> int | None:
        """Return a pidfd of the process, whose pid the fork server has sent on the channel."""
        with contextlib.suppress(OSError, ValueError):
            self._known_pid = int(await self._next_packet())
            pidfd = syscalls.pidfd_open(self._known_pid)
            if not self.has_exited():  # or the pid may be another's by now
                return pidfd
            os.close(pidfd)
        return None


def _kill_and_close(pidfd: int) -> None:
    with syscalls.Handle(pidfd), contextlib.suppress(OSError):
        syscalls.call("pidfd_send_signal", pidfd, signal.SIGKILL, None, 0)


class ForkingBackend:
    """This base class owns a session process for each kind of network that is in use.

    A subclass supplies `name`, `socket`, `open`, and in `_MAIN` the session process's entry
    point.
    """

    _MAIN: str

    def __init__(self, site: Site) -> None:
        if sys.platform != "linux":
            raise OtherSystem("Linux")
        self._site = site
        self._processes: dict[Network, SessionProcess] = {}
        with contextlib.suppress(OSError):  # `open` tries again, and reports it
            self._process(site.network)

    def lacks(self, confinement: Confinement) -> Mapping[Protection, str]:
        return {} if cgroups.delegated() else {Protection.HARD_LIMITS: cgroups.REMEDY}

    def _process(self, network: Network) -> SessionProcess:
        """Return the session process for this network, and start it if it is not running."""
        known = self._processes.get(network)
        if known is None or known.has_exited():
            if known:
                self._processes.pop(network).close()
            known = self._processes[network] = self._start_process(network)
        return known

    def _start_process(self, network: Network) -> SessionProcess:
        """Start a session process. A subclass may supply one that runs elsewhere."""
        return _ForkedProcess(self._MAIN, self._site, network)

    async def aclose(self) -> None:
        while self._processes:
            await self._processes.popitem()[1].aclose()
