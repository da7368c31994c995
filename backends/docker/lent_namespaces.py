"""This module is the first process of a container that serves as a `linux` session process.

Some machines give a new user namespace its capabilities only if a privileged process made it. An
engine gives capabilities to user 0 alone, so this process starts as that, and then, in this order:

    1. becomes the user, and keeps only the capabilities that the next steps need
    2. joins the broker's namespaces, and so sees exactly the files that the broker does
    3. makes the session's user namespace, at which the kernel takes every capability in the host's

It reads nothing but Stockade's code and the broker's first request before the last step is done.
"""

import os
import resource
import sys

from stockade.backends.docker import init
from stockade.backends.launcher import protocol, restrict, syscalls
from stockade.backends.launcher.protocol import Ready, StartSession, Step
from stockade.backends.linux import supervisor

_PR_SET_KEEPCAPS = 8
_CAP_SYS_CHROOT, _CAP_SYS_ADMIN, _CAP_SETFCAP = 1 << 18, 1 << 21, 1 << 31


def serve(path: str, user: int) -> None:
    """Run the session process as `user`, for the broker that listens at `path`."""
    sys.meta_path.clear()  # the folders that modules came from are about to be left behind
    to_make = _CAP_SYS_ADMIN | (0 if user else _CAP_SETFCAP)  # only with that can user 0 be mapped
    syscalls.prctl(_PR_SET_KEEPCAPS, 1)
    os.setresuid(user, user, user)
    syscalls.prctl(_PR_SET_KEEPCAPS, 0)
    restrict.drop_capabilities(to_make | _CAP_SYS_CHROOT)
    broker = init.connect(path)
    try:
        if isinstance(request := protocol.receive_request(broker), StartSession):
            with Step.NAMESPACES:
                _join(request)
                restrict.drop_capabilities(to_make)
                # Its own uid_map is root's until then. No process with fewer rights can trace it.
                syscalls.prctl(restrict.PR_SET_DUMPABLE, 1)
                with syscalls.Handle(os.open(b"/", os.O_PATH)) as root:
                    protocol.send_reply(broker, Ready(root, os.getpid()))
            numbers = broker.fileno(), request.broker_pid, request.has_private_network
            supervisor.main("", *(f"{number:d}" for number in numbers))
    except BaseException as error:
        protocol.report_failure(broker, error)
    finally:
        os._exit(0)


def _join(request: StartSession) -> None:
    """Take on what a session process inherits when the broker itself starts it."""
    for namespace in request.namespaces:
        with namespace:
            syscalls.call("setns", namespace, 0)
    os.umask(request.umask)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    soft, hard = (min(limit, most) for limit in request.open_files)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
