"""These steps turn a sandbox's pid 1 into its launcher. If one fails, no command runs."""

import _socket
import os
import sys

from stockade.backends.launcher import protocol, restrict
from stockade.backends.launcher.main import Launcher
from stockade.backends.launcher.mediator.threaded import ThreadedMediator
from stockade.backends.launcher.plans import LauncherPlan
from stockade.backends.launcher.protocol import Step


def prepare(plan: LauncherPlan) -> None:
    """Set the resource limits and disable imports. Call this before the sandbox's files are in
    view.
    """
    restrict.set_limits(plan.rlimits)
    sys.meta_path.clear()  # from here on, a module could come from the workspace


def finish(plan: LauncherPlan, broker: _socket.socket, proc: int | None = None) -> None:
    """Give up all rights, reply `Ready`, and serve as the launcher until the broker goes.

    The mounts must be in place. `proc` is a writable view of /proc, if the mediator needs one and
    the mounted one is read-only. Raises `StepFailed` if any restriction cannot be applied.
    """
    with Step.MOUNTS:
        nothing = os.open(b"/dev/null", os.O_RDWR)  # on a read-only mount, unlike the host's
        for standard in range(3):
            os.dup2(nothing, standard)
        os.close(nothing)
        terminals = os.open(b"/dev/pts", os.O_PATH)
    with Step.LANDLOCK:
        if plan.ruleset:
            restrict.restrict_files(plan.ruleset)
    with Step.CAPABILITIES:
        restrict.drop_capabilities(restrict.ROOT_CAPABILITIES if plan.is_root else 0)
    mediator = None
    if plan.mediator:
        # Its thread starts now, so that it keeps the rights that the main thread gives up next.
        with Step.START:
            mediator = ThreadedMediator(plan.mediator, broker, proc)
    launcher = Launcher(broker, plan.environment, mediator)
    with Step.LANDLOCK:
        if plan.inner:
            restrict.restrict_files(plan.inner)
    if mediator and plan.mediator:
        with Step.LISTENER:
            mediator.serve(restrict.load_listener(plan.mediator.traps))
    # The filter comes last, as it forbids the calls above.
    with Step.SECCOMP:
        restrict.load_filter(plan.filter)
    protocol.send_reply(broker, protocol.Ready(terminals))
    os.close(terminals)
    launcher.serve()
