"""Mounts a session's overlay, in the session process.

That process enters a mount namespace of its own for this, so the host never sees the mount, and it
goes when the process does. Every sandbox that is forked afterwards has the same overlay.
"""

import _socket
import contextlib
import os

from stockade.backends.launcher import protocol
from stockade.backends.launcher.protocol import AttachMount, LendMount, MountOverlay, Ready, Step
from stockade.backends.launcher.syscalls import AT_EMPTY_PATH, Handle, call, open_exactly

_NEW_MOUNTS = 0x20000
_MS_NOSUID, _MS_NODEV, _MS_REC, _MS_SLAVE, _MNT_DETACH = 2, 4, 0x4000, 0x80000, 2
_OPEN_TREE_CLONE, _MOVE_BETWEEN_DESCRIPTORS = 1, 0x44
# The files are thrown away with the session, so nothing is ever flushed to the disk.
_OPTIONS = b"userxattr,index=off,volatile"


def serve(request: protocol.MountRequest, broker: _socket.socket) -> None:
    """Carry out a request, and reply. Raises StepFailed."""
    with Step.OVERLAY, contextlib.ExitStack() as stack:
        if isinstance(request, AttachMount):
            stack.enter_context(request.tree)
        if not isinstance(request, LendMount):
            call("unshare", _NEW_MOUNTS)
            call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
            with contextlib.suppress(OSError):  # there is none the first time
                call("umount2", request.place, _MNT_DETACH)
        root = stack.enter_context(Handle(os.open(b"/", os.O_PATH)))

        def opened(path: bytes) -> int:
            return stack.enter_context(open_exactly(root, path))

        match request:
            case MountOverlay(place, lower, upper, work):
                # Named by their descriptors, 500 layers fit in the one page that options may take.
                layers = b":".join(b"%d" % opened(layer) for layer in reversed(lower))
                options = b"lowerdir=%b,upperdir=%d,workdir=%d,%b"
                options %= (layers, opened(upper), opened(work), _OPTIONS)
                os.chdir(b"/proc/self/fd")
                stack.callback(os.chdir, b"/")
                call("mount", b"overlay", place, b"overlay", _MS_NOSUID | _MS_NODEV, options)
                reply = opened(place)
            case LendMount(place):
                flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH
                reply = stack.enter_context(Handle(call("open_tree", opened(place), b"", flags)))
            case AttachMount(place, tree):
                call("move_mount", tree, b"", opened(place), b"", _MOVE_BETWEEN_DESCRIPTORS)
                reply = opened(place)
        protocol.send_reply(broker, Ready(reply))
