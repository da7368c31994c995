"""The session process forks a supervisor for each of a session's sandboxes.

It is a single-threaded fork of the fork server, so it can fork safely whatever threads the broker
has. It runs outside every sandbox, and takes requests from the broker alone. It holds the session's
lifeline and exits last, so clean-up after a crash begins only once every command is dead.
"""

import _socket
import contextlib
import os
import select
import signal
from collections.abc import Callable, Iterator

from stockade.backends.launcher import protocol
from stockade.backends.launcher.protocol import LendSocket, OpenSandbox, Ready, Step, StepFailed
from stockade.backends.launcher.syscalls import pidfd_open

Supervise = Callable[[OpenSandbox, _socket.socket, _socket.socket, int], None]
"""A supervisor's main function. It takes the request, its own channel to the broker, the launcher's
channel, and a pidfd of the broker. It returns once everything in the sandbox is dead."""


def serve(
    cgroup: str,
    channel: int,
    broker_pid: int,
    set_up: Callable[[], None],
    supervise: Supervise,
    mount: Callable[[protocol.MountRequest, _socket.socket], None] | None = None,
) -> None:
    """Serve requests until the broker goes, wait for every sandbox to end, and exit.

    If `set_up` raises `StepFailed`, every request is refused with that failure.
    """
    control = _socket.socket(fileno=channel)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors are reaped by the kernel
    failure, broker = None, protocol.NO_DESCRIPTOR
    try:
        with Step.START:
            # A fork of the broker may hold the socket open after the broker has died.
            broker = pidfd_open(broker_pid)
        set_up()
    except StepFailed as error:
        failure = error

    def open_sandbox(request: OpenSandbox) -> None:
        def work() -> None:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            supervise(request, own, launcher, broker)

        own = _socket.socket(fileno=request.supervisor)
        with contextlib.closing(own), _replying(request.launcher) as launcher:
            if failure:
                raise failure
            fork(work, launcher)

    for request in requests(control, broker):
        if isinstance(request, LendSocket):
            lend_socket(request, failure)
        elif mount and isinstance(request, protocol.MountRequest):
            with _replying(request.reply_to) as asker:
                if failure:
                    raise failure
                mount(request, asker)
        else:
            assert isinstance(request, OpenSandbox)
            open_sandbox(request)
    with contextlib.suppress(ChildProcessError):  # with SIGCHLD ignored, the wait ends this way
        os.wait()
    if cgroup:
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
    os._exit(0)


def requests(channel: _socket.socket, *pidfds: int) -> Iterator[protocol.Request]:
    """Yield the broker's requests until it closes the channel, or one of the processes dies."""
    poll = select.poll()
    for descriptor in {channel.fileno(), *pidfds} - {protocol.NO_DESCRIPTOR}:
        poll.register(descriptor, select.POLLIN)
    while [descriptor for descriptor, _ in poll.poll()] == [channel.fileno()]:
        if (request := protocol.receive_request(channel)) is None:
            return
        yield request


def lend_socket(request: LendSocket, failure: StepFailed | None = None) -> None:
    """Send the broker a new socket, which stays in this process's network namespace."""
    with _replying(request.reply_to) as broker:
        if failure:
            raise failure
        with contextlib.closing(_socket.socket(request.family, _socket.SOCK_STREAM)) as made:
            protocol.send_reply(broker, Ready(made.fileno()))


@contextlib.contextmanager
def _replying(descriptor: int) -> Iterator[_socket.socket]:
    """Own the socket on which the broker awaits a reply, and report there if the block fails."""
    with contextlib.closing(_socket.socket(fileno=descriptor)) as channel:
        try:
            with Step.START:
                yield channel
        except StepFailed as error:
            protocol.report_failure(channel, error)


def fork(work: Callable[[], None], report_to: _socket.socket) -> int:
    """Run `work` in a child and return its pid. The child reports any exception, and then exits."""
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException as error:
        protocol.report_failure(report_to, error)
    finally:
        os._exit(0)
