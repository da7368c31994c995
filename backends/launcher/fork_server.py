"""The fork server forks a session process for each of a broker's sessions.

It is a fresh, single-threaded Python that loads a backend's modules once, so a session process
starts in a millisecond and shares most of its memory with the others. It learns nothing of any
session but its cgroup and its kind of network, so no fork inherits another session's secrets. A
session process does not depend on it once it has been forked.

A request is one packet: `1` for a private network or else `0`, and then the cgroup. With it come
the session process's end of its channel, and the lifeline. The reply, on that channel, is the pid.
"""

import _socket
import contextlib
import gc
import os
import select
import signal
import sys

from stockade.backends.launcher import protocol, syscalls


def main(entry_point: str, channel: str, broker_pid: str) -> None:
    """Serve until the broker goes. `entry_point` is the session process's, as `module:function`."""
    gc.disable()  # a collection would leave holes, which each fork would fill and so copy
    module, _, name = entry_point.partition(":")
    __import__(module)
    run = getattr(sys.modules[module], name)
    control, poll = _socket.socket(fileno=int(channel)), select.poll()
    poll.register(control, select.POLLIN)
    with contextlib.suppress(OSError):  # each session process reports it
        poll.register(syscalls.pidfd_open(int(broker_pid)), select.POLLIN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # session processes are reaped by the kernel
    gc.freeze()
    while [descriptor for descriptor, _ in poll.poll()] == [control.fileno()]:
        packet, descriptors = protocol.receive(control)
        if not packet:
            break
        # If this fails, the channel closes, from which the broker learns it.
        with contextlib.suppress(OSError, ValueError):
            theirs, lifeline = descriptors
            if pid := os.fork():
                os.write(theirs, b"%d" % pid)
            else:
                try:
                    control.detach()
                    syscalls.close_all_but(theirs, lifeline)
                    os.setsid()
                    gc.enable()
                    run(os.fsdecode(packet[1:]), str(theirs), broker_pid, packet[:1].decode())
                finally:
                    os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)
