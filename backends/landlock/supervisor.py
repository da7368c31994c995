"""Builds a sandbox of three processes, each the child of the one before.

The supervisor is unconfined, and kills what is left if either of the others dies. The mediator is
confined to the policy's roots. The launcher, and so every command, is in a Landlock domain inside
the mediator's that can write nothing. A step that fails ends all three before any command.
"""

import _socket
import contextlib
import os
import resource
import select

from stockade.backends.launcher import protocol, restrict, session_process, setup, syscalls
from stockade.backends.launcher.main import Launcher, end_everyone
from stockade.backends.launcher.mediator import serving, tree
from stockade.backends.launcher.plans import MediatorPlan
from stockade.backends.launcher.protocol import OpenSandbox, Ready, Step
from stockade.backends.launcher.seccomp_notify import Traps
from stockade.backends.launcher.session_process import fork

_PR_SET_CHILD_SUBREAPER = 36
_GRACE = 1.0  # for the mediator to tidy up


def main(cgroup: str, channel: str, broker: str, _: str) -> None:
    """Run the session process, which needs no namespaces here."""
    session_process.serve(cgroup, int(channel), int(broker), lambda: None, _supervise)


def _supervise(
    request: OpenSandbox, control: _socket.socket, commands: _socket.socket, broker: int
) -> None:
    """Fork the mediator, wait until it or the broker goes, and kill every descendant."""
    plan = request.plan
    assert isinstance(plan, MediatorPlan)
    with Step.START:
        syscalls.prctl(_PR_SET_CHILD_SUBREAPER, 1)
        pid = fork(lambda: _mediate(plan, control, commands, broker), commands)
    try:
        commands.close()
        mediator, poll = syscalls.pidfd_open(pid), select.poll()
        poll.register(control, select.POLLRDHUP)
        for descriptor in (broker, mediator):
            poll.register(descriptor, select.POLLIN)
        poll.poll()
        select.select([mediator], [], [], _GRACE)
    finally:
        end_everyone(lambda number: tree.signal_beneath(os.getpid(), number))


def _mediate(
    plan: MediatorPlan, control: _socket.socket, commands: _socket.socket, broker: int
) -> None:
    """Confine this process, fork the launcher, and answer its trapped calls."""
    syscalls.close_all_but(control.fileno(), commands.fileno(), broker)
    os.setsid()
    setup.prepare(plan.launcher)
    with Step.CAPABILITIES:
        # Without that right there are no capabilities to regain, once new privileges are forbidden.
        with contextlib.suppress(PermissionError):
            restrict.drop_root()
        restrict.drop_capabilities()
    with Step.LANDLOCK:
        restrict.restrict_files(plan.ruleset)
    with Step.START:
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        launcher = fork(lambda: _launch(plan, commands, theirs), commands)
        theirs.close()
        death = syscalls.pidfd_open(launcher)
        if not (listeners := protocol.receive(ours)[1]):
            return
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        mediator = serving.Mediator(plan, Traps(listeners[0]), launcher, commands)
    protocol.send_reply(commands, Ready())
    protocol.send_reply(control, Ready(pid=launcher))
    try:
        mediator.serve(control, broker, death)
    finally:
        mediator.conclude()


def _launch(plan: MediatorPlan, broker: _socket.socket, mediator: _socket.socket) -> None:
    """Confine this process further, hand the seccomp listener to the mediator, and serve."""
    syscalls.close_all_but(broker.fileno(), mediator.fileno())
    os.setsid()
    with Step.START:
        syscalls.prctl(_PR_SET_CHILD_SUBREAPER, 1)
        launcher = _MediatedLauncher(broker, plan.launcher.environment, None)
    with Step.LANDLOCK:
        assert plan.launcher.ruleset
        restrict.restrict_files(plan.launcher.ruleset)
    with Step.LISTENER:
        listener = restrict.load_listener(plan.files.traps)
    with Step.SECCOMP:
        restrict.load_filter(plan.launcher.filter)
    protocol.send_reply(mediator, Ready(listener))
    os.close(listener)
    mediator.close()
    launcher.serve()


class _MediatedLauncher(Launcher):
    def _conclude(self) -> None:
        requests = serving.LauncherRequest
        os.kill(requests.CONCLUDE_FILES if self._has_survivors else requests.CONCLUDE, 0)

    def _forget(self) -> None:
        os.kill(serving.LauncherRequest.FORGET, 0)

    def _signal_everyone(self, number: int) -> None:
        os.kill(serving.LauncherRequest.SIGNAL_EVERYONE, number)
