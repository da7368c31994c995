"""Stands in for `ssh` inside a sandbox, and hands git's request to the broker.

This runs as a script, under whichever Python 3 the sandbox has, so it imports only the standard
library and uses no recent syntax. The broker trusts nothing that it says.

It sends a request with the method GIT to the proxy port. After a 101, its input goes up as it is,
and what comes down is frames: a channel, a length and that many bytes.
"""

import base64
import getopt
import os
import socket
import struct
import sys
import threading
import urllib.parse

UPGRADE = "stockade-git"
FRAME_HEAD = struct.Struct("!BI")
EXIT_STATUS, STDOUT, STDERR = 0, 1, 2
FAILED = 255
"""The exit status of `ssh` when the failure is its own."""


def _request(arguments: "list[str]", password: str) -> bytes:
    """Return the request for the arguments that git gives to OpenSSH."""
    options, (destination, *command) = getopt.getopt(arguments, "46o:p:")
    fields = {
        "Destination": destination,
        "Port": dict(options).get("-p", ""),
        "Command": " ".join(command),
        "Protocol": os.environ.get("GIT_PROTOCOL", ""),
    }
    login = base64.b64encode(f"stockade:{password}".encode()).decode()
    lines = [
        "GIT / HTTP/1.1",
        "Host: stockade",
        "Connection: Upgrade",
        f"Upgrade: {UPGRADE}",
        f"Proxy-Authorization: Basic {login}",
        *(f"Git-{name}: {urllib.parse.quote(os.fsencode(v))}" for name, v in fields.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def _send_input(broker: socket.socket) -> None:
    try:
        for data in iter(lambda: os.read(0, 1 << 16), b""):
            broker.sendall(data)
        broker.shutdown(socket.SHUT_WR)
    except OSError:  # the broker has hung up, and its last frames say why
        return


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _relay(arguments: "list[str]") -> int:
    """Relay one run of a git service, and return the exit status of the host's `ssh`."""
    proxy = urllib.parse.urlsplit(os.environ["STOCKADE_GIT_PROXY"])
    request = _request(arguments, proxy.password or "")
    broker = socket.socket()
    broker.connect((proxy.hostname, proxy.port))
    broker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    broker.sendall(request)
    answer = broker.makefile("rb")
    is_accepted = answer.readline().split()[1:2] == [b"101"]
    while answer.readline().strip():
        pass
    if not is_accepted:
        _write(STDERR, answer.read() or b"stockade: The broker closed the connection.\n")
        return FAILED
    threading.Thread(target=_send_input, args=(broker,), daemon=True).start()
    while True:
        channel, size = FRAME_HEAD.unpack(answer.read(FRAME_HEAD.size))
        data = answer.read(size)
        if channel == EXIT_STATUS:
            return int(data)
        _write(channel, data)


def main() -> int:
    try:
        return _relay(sys.argv[1:])
    except BrokenPipeError:  # git has left
        return FAILED
    except (getopt.GetoptError, ValueError):
        problem = "This stands in for ssh only as git runs it: [-p PORT] HOST COMMAND."
    except KeyError:
        problem = "Git over SSH needs the variable STOCKADE_GIT_PROXY, which has been unset."
    except (OSError, struct.error):
        problem = "The connection to the broker has ended."
    _write(STDERR, f"stockade: {problem}\n".encode())
    return FAILED


if __name__ == "__main__":
    os._exit(main())  # without waiting for the thread, which may be reading
