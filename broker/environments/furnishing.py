"""Adds to a session's overlay what a container engine would add to an image."""

import contextlib
import os
import socket

from stockade.backends.interface import Unavailable
from stockade.broker.storage import folders
from stockade.policy.scan import filesystem

_FOR_APT = {
    # Only one user exists, so apt cannot become its own.
    "/etc/apt/apt.conf.d/99stockade": (b'APT::Sandbox::User "root";\n', 0o644),
    # There is no init, so installing a package must not try to start its service.
    "/usr/sbin/policy-rc.d": (b"#!/bin/sh\nexit 101\n", 0o755),
}


def make_folders(files: str, needed: dict[str, int]) -> None:
    """Make each folder in an image, with its mode, unless it is there. Raises Unavailable."""
    for path, mode in needed.items():
        try:
            with folders.parent_of(files + path, create=True, mode=0o755) as (above, name):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=above)
                    os.chmod(name, mode, dir_fd=above)
                os.close(filesystem.open_folder(files + path))
        except OSError as error:
            cause = f"{path} in the image is no folder, or leads through a link ({error.strerror})"
            raise Unavailable(cause, "choose another `workdir`, or another image") from None


def furnish(files: str, home: str) -> None:
    """Write the files that tools expect. One that the image has no place for is passed over."""
    names = os.fsencode(socket.gethostname()).split()
    hosts = b"127.0.0.1 localhost %b\n::1 localhost ip6-localhost\n" % b" ".join(names)
    wanted = {"/etc/hosts": (hosts + folders.get(f"{files}/etc/hosts"), 0o644)}
    users = folders.get(f"{files}/etc/passwd")
    if (uid := os.getuid()) and not any(
        line.split(b":")[2:3] == [b"%d" % uid] for line in users.splitlines()
    ):
        entry = os.fsencode(f"user:x:{uid}:{os.getgid()}::{home}:/bin/sh\n")
        wanted["/etc/passwd"] = users.rstrip(b"\n") + b"\n" * bool(users) + entry, 0o644
    if os.path.lexists(f"{files}/etc/apt"):
        wanted |= _FOR_APT
    for path, (content, mode) in wanted.items():
        with contextlib.suppress(OSError):
            folders.put(files + path, content, mode)
