"""Applies a mount plan.

Another of the session's commands may be changing the workspace meanwhile. So every path is opened
once, with no link followed, and the mounting is done on that descriptor.
"""

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Callable, Collection

from stockade.backends.launcher import restrict
from stockade.backends.launcher.plans import MountKind, MountPlan, MountStep
from stockade.backends.launcher.syscalls import AT_EMPTY_PATH, Handle, call, open_exactly

READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8

# The rack is a tmpfs that holds the pins, and the file and the folder that every mask shows. It is
# attached, because kernels before 6.15 cannot clone from a detached mount. Its place is there in
# every sandbox, and is masked, so only a descriptor leads to it.
_RACK = b"/proc/fs"
_MASKS, _EMPTY = b"masks", b"empty"
_CLOSED_FILE, _CLOSED_FOLDER = _MASKS + b"/file", _MASKS + b"/folder"
_CLOSED = READ_ONLY | NO_SUID | NO_DEVICES | NO_EXEC

_COVERS = (MountKind.FREEZE, MountKind.MASK)

# A path that fails in one of these ways leads no command to what was to be protected.
_OUT_OF_REACH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ESTALE)
_MAX_TRIES = 20

_AT_RECURSIVE, _MS_REC, _MS_PRIVATE, _MNT_DETACH, _UMOUNT_NOFOLLOW = 0x8000, 0x4000, 0x40000, 2, 8
_FSOPEN_CLOEXEC = _FSMOUNT_CLOEXEC = _OPEN_TREE_CLONE = 1
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6
_MOVE_FROM_EMPTY_PATH, _MOVE_TO_EMPTY_PATH = 0x04, 0x40


def new_rack() -> int:
    """Return the rack for one sandbox. No command may ever get this descriptor."""
    rack = _new(b"tmpfs", _CLOSED & ~READ_ONLY, {b"mode": b"0"})
    for folder in (_MASKS, _EMPTY):
        os.mkdir(folder, dir_fd=rack)
        os.chmod(folder, 0o111, dir_fd=rack)
    os.mknod(_CLOSED_FILE, stat.S_IFREG, dir_fd=rack)
    os.mkdir(_CLOSED_FOLDER, 0, dir_fd=rack)
    _set(rack, READ_ONLY)
    return rack


def build(plan: MountPlan, rack: int, *, is_root: bool) -> None:
    """Make a new root, of which the first step is the bottom, and leave the host's behind.

    `is_root` says that commands can override modes, so that a mode alone closes nothing.
    """
    call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    host = os.open(b"/", os.O_PATH)
    bottom = plan.steps[0]
    # Mount points are made in an image, so it turns read-only last, as an empty folder does.
    is_closed_last = bottom.kind is MountKind.FOLDER or (
        bottom.source != b"/" and bool(bottom.attributes & READ_ONLY)
    )
    attributes = bottom.attributes & ~(READ_ONLY * is_closed_last)
    root = _source(bottom._replace(attributes=attributes), host)
    _attach(root, host)  # `host` still leads to what is underneath
    unfinished = [os.dup(root)] if is_closed_last else []
    for step in plan.steps[1:]:
        kind, path, text, _ = step
        if kind is MountKind.LINK:
            _link(root, path, text)
        elif kind in _COVERS:
            _protect(root, rack, kind, path)
        else:
            with _source(step, host) as mount, _make_place(root, path, _is_folder(mount)) as place:
                _attach(mount, place)
                if kind is MountKind.FOLDER:
                    unfinished.append(os.dup(mount))
            if kind is MountKind.PROC:
                _attach_rack(root, rack, is_root)
    for kind, path, mode, _ in reversed(plan.steps) if is_root else ():
        if kind is MountKind.FOLDER and not int(mode, 8) & stat.S_IRUSR:
            _enforce_modes(root, rack, path, _mounts_in(plan, path))
    for path in plan.pins:
        _pin(root, rack, path)
    for folder in unfinished:
        _set(folder, READ_ONLY, recursive=False)
    os.fchdir(root)
    call("pivot_root", b".", b".")
    call("umount2", b".", _MNT_DETACH)
    os.chdir(b"/")


def writable_proc() -> int:
    """Return a view of the sandbox's /proc that is not read-only, and that no path leads to."""
    with Handle(os.open(b"/proc", os.O_PATH)) as proc:
        view = _clone(proc, 0, recursive=False)
    _set(view, 0, clear=READ_ONLY, recursive=False)
    return view


def masks(plan: MountPlan) -> set[bytes]:
    """Return the paths that the plan hides."""
    return {step.path for step in plan.steps if step.kind is MountKind.MASK}


def tighten(plan: MountPlan, rack: int, masked: Collection[bytes]) -> set[bytes]:
    """Bring a sandbox in use up to a newer plan, and return the paths that are masked from now on.

    Protections that are lacking are added. Of the paths that were `masked`, those that the plan
    shows are uncovered. One that the plan leaves out for another reason, such as that its root is
    no longer granted, keeps its mask, because the root is still mounted.

    A path that the host has changed since it was planned is passed over. The broker hears of that
    change too, and sends another plan.
    """
    steps = {step.path: step for step in plan.steps}
    shown = {path for path in masked if _shows(steps, path)}
    with Handle(os.open(b"/", os.O_PATH)) as root:
        for path in shown:
            _if_there(_unmask, root, rack, path)
        for step in plan.steps:
            if step.kind in _COVERS:
                _if_there(_protect, root, rack, step.kind, step.path)
        for path in plan.pins:
            _if_there(_pin, root, rack, path)
    return {*masked, *masks(plan)} - shown


def mask(root: int, rack: int, path: bytes) -> None:
    """Hide what is at the path now, if anything is there and it is not hidden yet."""
    _if_there(_protect, root, rack, MountKind.MASK, path)


def _shows(steps: dict[bytes, MountStep], path: bytes) -> bool:
    """Return whether a sandbox that was built from these steps would show the host's `path`."""
    while path not in steps:
        path = os.path.dirname(path)
    step = steps[path]
    return step.kind is MountKind.FREEZE or (step.kind is MountKind.BIND and step.source == path)


def _if_there(function: Callable[..., None], *arguments: object) -> None:
    """Call the function, and pass over the failures that a change on the host can cause.

    When the host replaces a file, the kernel detaches the mounts on it. A descriptor that was
    opened just before then gives EINVAL, so the function is called again to open the path anew.
    """
    for tries_left in reversed(range(_MAX_TRIES)):
        try:
            return function(*arguments)
        except OSError as error:
            if error.errno in _OUT_OF_REACH:
                break
            if error.errno != errno.EINVAL or not tries_left:
                raise
    return None


def _source(step: MountStep, host: int) -> Handle:
    kind, _, text, attributes = step
    if kind is MountKind.FOLDER:
        return _new(b"tmpfs", attributes, {b"mode": text})
    if kind is MountKind.PROC:
        return _new(b"proc", attributes, {})
    if kind is MountKind.TERMINALS:
        return _new(b"devpts", attributes, {b"ptmxmode": b"666", b"mode": b"600"})
    with open_exactly(host, text) as source:
        _refuse_link(source, text)
        return _clone(source, attributes)


def _attach_rack(root: int, rack: int, is_root: bool) -> None:
    with open_exactly(root, _RACK) as place:
        _attach(rack, place)
    if is_root:
        _enforce_modes(rack, rack, _MASKS)
    _protect(root, rack, MountKind.MASK, _RACK)


def _enforce_modes(root: int, rack: int, path: bytes, mounted: Collection[bytes] = ()) -> None:
    """Cover a folder with a read-only view in which modes hold even against CAP_DAC_OVERRIDE.

    The view is an overlay, where each access must also be open to whoever mounted it, with the
    capabilities that they had then. The mounts at the paths in `mounted` are put on top again.
    """
    with contextlib.ExitStack() as stack:
        hold = stack.enter_context
        kept = {each: hold(_clone(hold(open_exactly(root, each)), 0)) for each in mounted}
        folder, empty = hold(open_exactly(root, path)), hold(open_exactly(rack, _EMPTY))
        layers = b"/proc/self/fd/%d:/proc/self/fd/%d" % (folder, empty)  # it takes at least two
        with restrict.bound_by_modes():
            view = hold(_new(b"overlay", _CLOSED, {b"lowerdir": layers}))
        _attach(view, folder)
        for each, mount in kept.items():
            _attach(mount, hold(open_exactly(root, each)))


def _mounts_in(plan: MountPlan, folder: bytes) -> list[bytes]:
    """Return the paths of the mounts that are directly on the folder's own mount."""
    found: list[bytes] = []
    for kind, path, _, _ in plan.steps:
        is_nested = any(path.startswith(each + b"/") for each in found)
        if path.startswith(folder + b"/") and kind is not MountKind.LINK and not is_nested:
            found.append(path)
    return found


def _protect(root: int, rack: int, kind: MountKind, path: bytes) -> None:
    """Cover a path, unless it is covered.

    A mask is an empty file or folder with mode 0, whose mount is read-only so that its owner cannot
    change the mode. A command has no capability that would open it: see `_enforce_modes`.
    """
    with open_exactly(root, path) as place:
        _refuse_link(place, path)
        if kind is MountKind.FREEZE:
            _freeze(place)
            return
        name = _CLOSED_FOLDER if _is_folder(place) else _CLOSED_FILE
        with open_exactly(rack, name) as closed:
            if not os.path.sameopenfile(place, closed):
                with _clone(closed, _CLOSED, recursive=False) as cover:
                    _attach(cover, place)


def _freeze(place: int) -> None:
    if not os.fstatvfs(place).f_flag & os.ST_RDONLY:
        with _clone(place, READ_ONLY) as cover:
            _attach(cover, place)


def _unmask(root: int, rack: int, path: bytes) -> None:
    """Take away the mask on a path, if it has one. Any other mount stays."""
    above, name = os.path.split(path)
    with open_exactly(root, above) as parent:
        if os.lstat(name, dir_fd=parent).st_dev == os.stat(_MASKS, dir_fd=rack).st_dev:
            os.fchdir(parent)  # `umount2` takes no descriptor
            try:
                call("umount2", name, _MNT_DETACH | _UMOUNT_NOFOLLOW)
            finally:
                os.fchdir(root)


def _pin(root: int, rack: int, path: bytes) -> None:
    """Make a path a mount point, which cannot be renamed or removed, unless that has been done.

    Mounting a folder on itself would make renames across it fail. Being a mount point anywhere in
    the namespace is enough, so the mount goes on a second view of it, on the rack. That view keeps
    the folder's inode number from being used again, so its name there tells if it is pinned.
    """
    with open_exactly(root, path) as place:
        state = os.fstat(place)
        name = b"%d.%d.%d" % (state.st_dev, state.st_ino, hash(path))
        if not stat.S_ISDIR(state.st_mode):
            _freeze(place)
        elif not os.access(name, os.F_OK, dir_fd=rack, effective_ids=True):
            with _view(place) as view, _clone(rack, 0, recursive=False) as open_rack:
                _set(open_rack, 0, clear=READ_ONLY, recursive=False)
                os.mkdir(name, dir_fd=open_rack)
                with open_exactly(rack, name) as slot, _clone(rack, 0, recursive=False) as cover:
                    _attach(view, slot)
                    _attach(cover, view)


def _view(folder: int) -> Handle:
    try:
        return _clone(folder, READ_ONLY | NO_EXEC, recursive=False)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return _clone(folder, READ_ONLY | NO_EXEC)  # the host has mounts in it, which must stay


def _make_place(root: int, path: bytes, is_folder: bool) -> Handle:
    with contextlib.suppress(FileNotFoundError):
        return open_exactly(root, path)
    above, name = os.path.split(path)
    # The private /tmp is shared with the session's other sandboxes, so one may be quicker.
    with _make_place(root, above, is_folder=True) as parent, contextlib.suppress(FileExistsError):
        if is_folder:
            os.mkdir(name, 0o755, dir_fd=parent)
        else:
            os.mknod(name, dir_fd=parent)
    return open_exactly(root, path)


def _link(root: int, path: bytes, target: bytes) -> None:
    above, name = os.path.split(path)
    with _make_place(root, above, is_folder=True) as parent, contextlib.suppress(FileExistsError):
        os.symlink(target, name, dir_fd=parent)


def _refuse_link(handle: int, path: bytes) -> None:
    if stat.S_ISLNK(os.fstat(handle).st_mode):
        raise OSError(errno.ELOOP, "It has become a link", path)


def _is_folder(handle: int) -> bool:
    return stat.S_ISDIR(os.fstat(handle).st_mode)


def _new(kind: bytes, attributes: int, options: dict[bytes, bytes]) -> Handle:
    with Handle(call("fsopen", kind, _FSOPEN_CLOEXEC)) as context:
        for key, value in options.items():
            call("fsconfig", context, _FSCONFIG_SET_STRING, key, value, 0)
        call("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return Handle(call("fsmount", context, _FSMOUNT_CLOEXEC, attributes))


def _clone(handle: int, attributes: int, *, recursive: bool = True) -> Handle:
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    mount = Handle(call("open_tree", handle, b"", flags))
    _set(mount, attributes | NO_SUID)
    return mount


def _set(mount: int, attributes: int, *, clear: int = 0, recursive: bool = True) -> None:
    change = struct.pack("QQQQ", attributes, clear, 0, 0)
    flags = AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    call("mount_setattr", mount, b"", flags, change, len(change))


def _attach(mount: int, place: int) -> None:
    call("move_mount", mount, b"", place, b"", _MOVE_FROM_EMPTY_PATH | _MOVE_TO_EMPTY_PATH)
