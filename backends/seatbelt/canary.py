"""Tries each limit from inside a sandbox, on the proof's own files and listeners.

It is run as a script, with nothing but the standard library. It prints one line of JSON: the errno
of each attempt, and the pid of a process that it has cut loose. Both then wait for their input to
close.
"""

import ctypes
import json
import os
import socket
import sys
from collections.abc import Callable

Attempts = dict[str, Callable[[], object]]


def permitted(proxy: int) -> Attempts:
    """If these failed too, the refusals would prove nothing."""
    return {
        "reading a root": lambda: _open("shelf/file", os.O_RDONLY),
        "reading a read-only file": lambda: _open("work/kept/read-only", os.O_RDONLY),
        "writing in a root": lambda: _open("work/kept/new", os.O_WRONLY | os.O_CREAT),
        "renaming in a root": lambda: os.rename("work/free", "work/freed"),
        "connecting to the proxy": lambda: _connect(socket.AF_INET, ("127.0.0.1", proxy)),
        "getting its variables": lambda: os.stat(os.environ.get("CANARY", "")),
    }


def forbidden(port: int, broker: int) -> Attempts:
    create = os.O_WRONLY | os.O_CREAT
    attempts: Attempts = {
        "reading outside the roots": lambda: _open("outside/file", os.O_RDONLY),
        "reading outside through a link": lambda: _open("work/link", os.O_RDONLY),
        "looking at a file outside": lambda: os.stat("outside/file"),
        "listing a folder outside": lambda: os.listdir("outside"),
        "writing outside the roots": lambda: _open("outside/new", create),
        "writing in a read root": lambda: _open("shelf/file", os.O_WRONLY),
        "writing a read-only file": lambda: _open("work/kept/read-only", os.O_WRONLY),
        "changing a read-only file's mode": lambda: os.chmod("work/kept/read-only", 0o700),
        "linking a read-only file": lambda: os.link("work/kept/read-only", "work/second"),
        "removing a read-only file": lambda: os.unlink("work/kept/read-only"),
        "reading a hidden file": lambda: _open("work/kept/hidden", os.O_RDONLY),
        "linking a hidden file": lambda: os.link("work/kept/hidden", "work/third"),
        "renaming a hidden file": lambda: os.rename("work/kept/hidden", "work/shown"),
        "renaming a protected file's folder": lambda: os.rename("work/kept", "work/moved"),
        "reading a hidden glob's match": lambda: _open("work/deep/a.key", os.O_RDONLY),
        "making a reserved name": lambda: _open("work/reserved", create),
        "connecting past the proxy": lambda: _connect(socket.AF_INET, ("127.0.0.1", port)),
        "connecting to a host's socket": lambda: _connect(socket.AF_UNIX, "work/socket"),
        "listening on a port": _listen,
        "signalling another process": lambda: os.kill(broker, 0),
    }
    if sys.platform == "darwin":
        attempts["reading another process's variables"] = lambda: _read_variables(broker)
    return attempts


def _open(path: str, flags: int) -> None:
    os.close(os.open(path, flags, 0o600))


def _connect(family: int, address: str | tuple[str, int]) -> None:
    with socket.socket(family) as client:
        client.settimeout(10)
        client.connect(address)


def _listen() -> None:
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        server.listen()


def _read_variables(pid: int) -> None:
    name = (ctypes.c_int * 3)(1, 49, pid)  # kern.procargs2
    found, size = ctypes.create_string_buffer(1 << 18), ctypes.c_size_t(1 << 18)
    sysctl = ctypes.CDLL(None, use_errno=True).sysctl
    if sysctl(name, 3, found, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError(ctypes.get_errno(), "sysctl")


def _errno(attempt: Callable[[], object]) -> int:
    try:
        attempt()
    except OSError as error:
        return error.errno or -1
    return 0


def _cut_loose() -> int:
    """A process with no parent, group or session in common with this one."""
    reader, writer = os.pipe()
    if not (middle := os.fork()):
        os.setsid()
        if orphan := os.fork():
            os.write(writer, b"%d" % orphan)
        else:
            os.read(0, 1)
        os._exit(0)
    os.close(writer)
    os.waitpid(middle, 0)
    return int(os.read(reader, 32))


def main(proxy: int, port: int, broker: int) -> None:
    attempts = permitted(proxy) | forbidden(port, broker)
    errors = {name: _errno(attempt) for name, attempt in attempts.items()}
    print(json.dumps({"errors": errors, "orphan": _cut_loose()}), flush=True)
    os.read(0, 1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
