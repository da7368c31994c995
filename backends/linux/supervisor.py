"""This module runs the `linux` backend's session process and its supervisors.

The session process enters a user namespace and, for a private network, a network namespace. Each
supervisor builds one sandbox and stays just outside it: it shares the sandbox's mounts but not
its processes. It keeps the right to mount, so that it can restore a protection that the host
undid, and it takes requests from the broker alone.
"""

import _socket
import fcntl
import functools
import os
import signal
import struct

from stockade.backends.launcher import protocol, restrict, session_process, setup, syscalls
from stockade.backends.launcher.plans import MountPlan, NamespacePlan
from stockade.backends.launcher.protocol import OpenSandbox, Ready, Step
from stockade.backends.linux import mounts, overlays
from stockade.backends.linux.mask_watcher import MaskWatcher

_NEW_MOUNTS, _NEW_IPC, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x20000000, 0x40000000
_PR_SET_PDEATHSIG = 1
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def main(cgroup: str, *numbers: str) -> None:
    """Run the session process. The arguments are those that `SessionProcess` passes."""
    channel, broker_pid, private_network = map(int, numbers)
    set_up = functools.partial(_enter_namespaces, bool(private_network))
    session_process.serve(cgroup, channel, broker_pid, set_up, _supervise, overlays.serve)


def _supervise(
    request: OpenSandbox, control: _socket.socket, commands: _socket.socket, broker: int
) -> None:
    """Fork the launcher as pid 1 of new namespaces, and kill it when the broker lets go or dies."""
    plan = request.plan
    assert isinstance(plan, NamespacePlan)
    with Step.NAMESPACES:
        syscalls.call("unshare", _NEW_MOUNTS | _NEW_IPC | _NEW_PIDS)
    with Step.MOUNTS:
        rack = mounts.new_rack()
    with Step.NAMESPACES:
        built, report = os.pipe()
        pid = session_process.fork(lambda: _become_launcher(plan, rack, commands, report), commands)
    try:
        commands.close()
        os.close(report)
        protocol.send_reply(control, Ready(pid=pid))
        if os.read(built, 1):  # otherwise the launcher has told the broker what failed
            with Step.MOUNTS:
                _keep_mounts(plan.mounts, rack, control, broker, syscalls.pidfd_open(pid))
        else:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)  # returns when the whole namespace is dead
    control.close()  # the broker need not wait for the mounts to be taken down


def _keep_mounts(plan: MountPlan, rack: int, control: _socket.socket, *pidfds: int) -> None:
    """Keep the masks in place and apply newer plans, until the broker lets go or a process dies."""
    watcher = MaskWatcher(rack, control.fileno(), *pidfds)
    watcher.watch(masked := mounts.masks(plan))
    watcher.serve()
    for newer in session_process.requests(control, *pidfds):
        assert isinstance(newer, MountPlan)
        watcher.watch(masked := mounts.tighten(newer, rack, masked))
        protocol.send_reply(control, Ready())
        watcher.serve()


def _become_launcher(
    plan: NamespacePlan, rack: int, broker: _socket.socket, supervisor: int
) -> None:
    """Build the sandbox around this process and serve in it. If a step fails, nothing runs.

    A byte on the pipe `supervisor` says that the mounts are built.
    """
    syscalls.close_all_but(broker.fileno(), rack, supervisor)
    syscalls.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    setup.prepare(plan.launcher)
    # Mounts come first: they need capabilities, and Landlock forbids them.
    with Step.MOUNTS:
        mounts.build(plan.mounts, rack, is_root=plan.launcher.is_root)
        os.write(supervisor, b".")
        syscalls.close_all_but(broker.fileno())
        files = plan.launcher.mediator
        proc = mounts.writable_proc() if files and files.names_threads else None
    with Step.CAPABILITIES:
        if plan.launcher.is_root:
            with syscalls.Handle(mounts.writable_proc()) as view:
                restrict.become_root(view)
        else:
            restrict.drop_root()
    setup.finish(plan.launcher, broker, proc)


def _enter_namespaces(private_network: bool) -> None:
    user, group = os.geteuid(), os.getegid()
    with Step.NAMESPACES:
        syscalls.call("unshare", syscalls.CLONE_NEWUSER | (_NEW_NETWORK if private_network else 0))
        syscalls.write_setting("/proc/self/setgroups", "deny")
        syscalls.write_setting("/proc/self/uid_map", f"{user} {user} 1")
        syscalls.write_setting("/proc/self/gid_map", f"{group} {group} 1")
        if private_network:
            any_socket = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            any_socket.close()
            syscalls.write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
