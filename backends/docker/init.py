"""This module is pid 1 of a container, whose namespaces and mounts the engine has made."""

import _socket
import ctypes
import os

from stockade.backends.launcher import main, protocol, session_process, setup, syscalls


def connect(path: str) -> _socket.socket:
    """Connect to the broker, and send it this root, through which it checks the mounts."""
    broker = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    broker.connect(path)
    with syscalls.Handle(os.open(b"/", os.O_PATH)) as root:
        protocol.send_reply(broker, protocol.Ready(root))
    return broker


def hold_loopback(path: str) -> None:
    """Hold the session's loopback, and lend sockets on it."""
    broker = connect(path)
    for request in session_process.requests(broker):
        assert isinstance(request, protocol.LendSocket)
        session_process.lend_socket(request)
    os._exit(0)


def launch(path: str) -> None:
    """Wait for the plan, which comes once the mounts are checked, and become the launcher."""
    broker = connect(path)
    try:
        if isinstance(request := protocol.receive_request(broker), protocol.StartLauncher):
            os.umask(request.umask)
            setup.prepare(request.plan)
            setup.finish(request.plan, broker)
    except BaseException as error:
        protocol.report_failure(broker, error)
    finally:
        main.end_everyone(main.signal_namespace)  # before the lifeline closes
        os._exit(0)


def list_libraries() -> None:
    """Print the files that this process has loaded, the dynamic loader marked with a `*`."""
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    loader = b"%x-" % getauxval(7)  # AT_BASE
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            _, slash, path = line.partition(b"/")
            if slash and b".so" in path:
                os.write(1, (b"*/" if line.lstrip(b"0").startswith(loader) else b"/") + path)
