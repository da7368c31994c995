"""Starts and shares the broker's fork servers. It loads little, so that one can start early."""

import os
import signal
import socket
import struct

from stockade.backends import forks, interpreter
from stockade.backends.sharing import Shared

_MAIN = "stockade.backends.launcher.fork_server:main"


class ForkServer:
    """This is the broker's handle on a fork server. It starts one, without waiting for it."""

    def __init__(self, main: str) -> None:
        self._channel, theirs = forks.socketpair(socket.SOCK_SEQPACKET)
        with theirs:
            try:
                argv = interpreter.command(_MAIN, main, theirs.fileno(), os.getpid())
                self._process = interpreter.start(argv, (theirs.fileno(),))
            except BaseException:
                self._channel.close()
                raise
        self._channel.setblocking(False)

    def request(self, cgroup: str, is_private: bool, channel: int, lifeline: int) -> None:
        """Ask for a session process. Raises OSError if the server is dead, or has stalled."""
        packet = b"%d%s" % (is_private, os.fsencode(cgroup))
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("2i", channel, lifeline))
        self._channel.sendmsg([packet], [rights], socket.MSG_NOSIGNAL)

    def wake(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()


shared = Shared[ForkServer]()


def take(main: str) -> ForkServer:
    """Return the server for a session process's entry point. Release it to `shared` once."""
    return shared.take((main, interpreter.inheritance()), lambda: ForkServer(main))
