"""Makes, in the session's folder, the files and folders that a container's plan mounts."""

import contextlib
import os
import pwd
import stat

from stockade.backends.docker import plan, verify_mounts
from stockade.backends.launcher.host import plan as shared
from stockade.backends.launcher.syscalls import Handle
from stockade.policy import paths
from stockade.policy.confinement import Confinement, Network
from stockade.policy.scan import filesystem


def create(confinement: Confinement, own_folder: str) -> plan.Mounts:
    os.mkdir(folder := f"{own_folder}/{os.urandom(4).hex()}")
    disk = plan.HostFacts(
        [point for point in verify_mounts.mount_table("self") if os.path.exists(point)],
        {path for path in (*confinement.hidden, *confinement.pinned) if _is_folder(path)},
        folder,
    )
    layout = plan.layout(confinement, disk)
    os.mkdir(disk.closed_folder, 0)
    os.mknod(disk.closed_file, stat.S_IFREG)  # with mode 0, and commands have no capabilities
    for path in layout.closed:
        os.mkdir(layout.binds[path].source)
    private = confinement.private
    _add_user(layout, f"{folder}/passwd", private.home if private else "/nonexistent")
    if confinement.network is Network.PRIVATE:
        _add_localhost(layout, f"{folder}/hosts")
    _make_places(layout.binds | layout.rack, {*shared.stand_ins(confinement), *layout.closed})
    for path, mode in layout.closed.items():
        os.chmod(layout.binds[path].source, mode)
    return layout


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _make_places(binds: dict[str, plan.Bind], ours: set[str]) -> None:
    """The engine cannot make them in a read-only folder, and in another they would be root's."""
    for target, bind in binds.items():
        if (holder := paths.holder(target, binds)) and holder in ours:
            above, name = os.path.split(binds[holder].source + target.removeprefix(holder))
            folder = Handle(filesystem.open_folder(above, create=True))
            with folder, contextlib.suppress(FileExistsError):
                (os.mkdir if _is_folder(bind.source) else os.mknod)(name, dir_fd=folder)


def _add_user(layout: plan.Mounts, path: str, home: str) -> None:
    """A user from a directory service, or one in another image, may have no entry yet."""
    is_the_hosts = paths.nearest("/etc/passwd", layout.binds) is not None
    known = (filesystem.read_regular("/etc/passwd", 1 << 24) or b"") if is_the_hosts else b""
    uid, name = os.getuid(), "user"
    if any(line.split(b":")[2:3] == [b"%d" % uid] for line in known.splitlines()):
        return
    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(uid).pw_name
    with open(path, "xb") as file:
        file.write(os.fsencode(f"{name}:x:{uid}:{os.getgid()}::{home}:/bin/sh\n") + known)
    layout.binds.setdefault("/etc/passwd", plan.Bind(path))


def _add_localhost(layout: plan.Mounts, path: str) -> None:
    """Name the loopback if the host's file is not shown, since an image's own is empty."""
    if paths.nearest("/etc/hosts", layout.binds) is None:
        with open(path, "xb") as file:
            file.write(b"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n")
        layout.binds["/etc/hosts"] = plan.Bind(path)
