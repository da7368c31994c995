"""Makes a folder of an overlay's lower layer one that can be renamed.

An overlay that was mounted in a user namespace cannot record that such a folder has moved, so the
kernel answers EXDEV. The folder is therefore replaced, from the deepest level up, by a new one with
the same entries, mode, attributes and times. The rename is then judged and made anew.

1. Each step replaces one folder, and is undone if it fails. So between steps every file is at its
   own path, and stopping there loses nothing.
2. Only a step holds up other trapped calls. Copying the files' content, which is slow, does not.
3. A folder that holds anything protected is left alone, and the command gets the kernel's EXDEV.
"""

import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager

from stockade.backends.launcher.mediator.caller import Tracee, failure, field, read_proc
from stockade.backends.launcher.mediator.lookup import Lookup
from stockade.backends.launcher.mediator.metadata import NO_FOLLOW
from stockade.backends.launcher.mediator.roots import Roots
from stockade.backends.launcher.syscalls import Handle, call

_OVERLAY, _STATFS_SIZE = 0x794C7630, 120
_NO_REPLACE, _UTIME_OMIT = 1, (1 << 30) - 2
_MAX_DEPTH = 100


def share_an_overlay(one: int, other: int) -> bool:
    """Return whether two descriptors are on the same mount, and that is an overlay."""
    call("fstatfs", one, answer := ctypes.create_string_buffer(_STATFS_SIZE))
    mounts = {field(read_proc(b"/proc/self/fdinfo/%d" % each), b"mnt_id") for each in (one, other)}
    return struct.unpack_from("q", answer) == (_OVERLAY,) and len(mounts) == 1


class FolderCopier:
    """A FolderCopier works in a thread of its own, and takes `lock` for each step."""

    def __init__(self, lookup: Lookup, roots: Roots, lock: AbstractContextManager[object]) -> None:
        self._lookup, self._roots, self.lock = lookup, roots, lock

    def copy_up(self, caller: Tracee, parent: int, name: bytes, depth: int = 0) -> None:
        """Make the entry one that can be renamed. Raises OSError if it cannot, or once the caller
        has died.
        """
        with self.lock:
            self._check(caller, parent, [name])
            state = os.lstat(name, dir_fd=parent)
            is_lower_folder = stat.S_ISDIR(state.st_mode) and not _can_move(parent, name)
        if stat.S_ISREG(state.st_mode):  # any change copies it up
            times = struct.pack("4q", *divmod(state.st_atime_ns, 10**9), 0, _UTIME_OMIT)
            call("utimensat", parent, name, times, NO_FOLLOW)
        elif is_lower_folder:
            if depth > _MAX_DEPTH:
                raise failure(errno.ELOOP)
            with _open_folder(parent, name) as folder, _unlocked(folder):
                for inner in os.listdir(_named(folder)):
                    with contextlib.suppress(FileNotFoundError):
                        self.copy_up(caller, folder, inner, depth + 1)
                with self.lock:
                    names = os.listdir(_named(folder))
                    self._check(caller, parent, [name])
                    self._check(caller, folder, names)
                    _replace(parent, name, folder, names, state)

    def _check(self, caller: Tracee, folder: int, names: list[bytes]) -> None:
        """Raise unless the caller still waits, and could itself move these names and put them back.

        An entry is at another path for a moment, where another sandbox's command could change it.
        """
        roots, above = self._roots, self._lookup.path_of(folder).rstrip(b"/")
        if not caller.traps.is_waiting(caller.identity):
            raise failure(errno.ESRCH)
        for path in (above + b"/" + name for name in names):
            if (
                not roots.may_create(path)
                or any(map(roots.is_exact, roots.reserved_beneath(path)))
                or roots.git.kind(path)
                or roots.git.is_in_modules(path)
            ):
                raise failure(errno.EACCES)


def _can_move(parent: int, name: bytes) -> bool:
    """Find out by trying, as nothing else tells which layers a folder is in."""
    try:
        call("renameat2", parent, name, parent, spare := _spare_name(), _NO_REPLACE)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    call("renameat2", parent, spare, parent, name, _NO_REPLACE)
    return True


def _replace(parent: int, name: bytes, old: int, names: list[bytes], state: os.stat_result) -> None:
    """Put a new folder, which takes over the entries, in the place of the old one."""
    with contextlib.ExitStack() as handles, contextlib.ExitStack() as undo:
        os.mkdir(spare := _spare_name(), dir_fd=parent)
        undo.callback(os.rmdir, spare, dir_fd=parent)
        new = handles.enter_context(_open_folder(parent, spare))
        os.chmod(_named(new), stat.S_IRWXU)
        for attribute in os.listxattr(_named(old)):
            os.setxattr(_named(new), attribute, os.getxattr(_named(old), attribute))
        for each in names:
            _move(old, each, new)
            undo.callback(_move, new, each, old)
        os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
        undo.pop_all()
        os.chmod(_named(new), stat.S_IMODE(state.st_mode))
        os.utime(_named(new), ns=(state.st_atime_ns, state.st_mtime_ns))


def _move(source: int, name: bytes, target: int) -> None:
    try:
        call("renameat2", source, name, target, name, _NO_REPLACE)
    except PermissionError:  # a folder must be writable to get another parent
        with _open_folder(source, name) as folder, _unlocked(folder):
            call("renameat2", source, name, target, name, _NO_REPLACE)


@contextlib.contextmanager
def _unlocked(folder: int) -> Iterator[None]:
    """Let the owner list and change the folder within the block, whatever its mode."""
    mode = stat.S_IMODE(os.fstat(folder).st_mode)
    if os.access(_named(folder), os.R_OK | os.W_OK | os.X_OK):
        yield
        return
    os.chmod(_named(folder), mode | stat.S_IRWXU)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # it has been replaced
            os.chmod(_named(folder), mode)


def _open_folder(parent: int, name: bytes) -> Handle:
    return Handle(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent))


def _named(handle: int) -> bytes:
    return b"/proc/self/fd/%d" % handle


def _spare_name() -> bytes:
    return b".stockade-" + os.urandom(8).hex().encode()
