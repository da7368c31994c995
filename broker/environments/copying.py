"""Copies a folder into a session's files, for a seed or a fork.

Commands may be changing the source meanwhile. So every entry is opened by its folder's descriptor,
no link is followed, and an entry that vanishes or changes its kind is left out.
"""

import contextlib
import errno
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator

import trio

from stockade.broker.storage import folders
from stockade.broker.storage.folders import closing
from stockade.policy.scan import filesystem

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)
_PIECE = 1 << 20
_OPAQUE = "user.overlay.opaque"

Wanted = Callable[[str, os.stat_result], bool]
"""Whether to copy the entry at this relative path."""


def copy_tree(source: str, target: str, *, is_own: bool, wanted: Wanted | None = None) -> None:
    """Copy what is in one canonical folder into another, over what is there. This blocks.

    Modes, times, links, hard links, holes and an overlay's whiteouts are kept. Sockets, devices and
    the setuid bit are not. `is_own` says that the source is a session's, whose closed entries may
    be opened up for a moment. Raises OSError, with the entry's relative path.
    """
    with (
        closing(filesystem.open_folder(source)) as way_here,
        closing(os.open(".", _READ, dir_fd=way_here)) as here,
        closing(filesystem.open_folder(target)) as there,
    ):
        try:
            _Copier(there, is_own, wanted).entries(here, there, "")
        except RecursionError:
            raise OSError(errno.ELOOP, "Its folders are nested too deeply") from None


class _Copier:
    def __init__(self, top: int, is_own: bool, wanted: Wanted | None) -> None:
        self._top, self._is_own, self._wanted = top, is_own, wanted
        self._first_names: dict[tuple[int, int], str] = {}

    def entries(self, here: int, there: int, prefix: str) -> None:
        """Copy all that is in the folder `here`."""
        trio.from_thread.check_cancelled()
        present = set(_names_in(there))
        for name in os.listdir(here):
            relative = prefix + name
            try:
                status = os.lstat(name, dir_fd=here)
                if self._wanted is None or self._wanted(relative, status):
                    is_merged = name in present and _make_room(there, name, status)
                    self._entry(here, there, name, relative, status, is_merged)
            except _Located:
                raise
            except OSError as error:
                if error.errno not in _CHANGED:
                    raise _Located(error.errno, error.strerror, relative) from None

    def _entry(
        self,
        here: int,
        there: int,
        name: str,
        relative: str,
        status: os.stat_result,
        is_merged: bool,
    ) -> None:
        kind, times = stat.S_IFMT(status.st_mode), (status.st_atime_ns, status.st_mtime_ns)
        if kind == stat.S_IFLNK:
            os.symlink(os.readlink(name, dir_fd=here), name, dir_fd=there)
            os.utime(name, ns=times, dir_fd=there, follow_symlinks=False)
        elif kind == stat.S_IFIFO:
            os.mkfifo(name, stat.S_IMODE(status.st_mode) & 0o777, dir_fd=there)
        elif kind == stat.S_IFCHR and status.st_rdev == 0:  # a whiteout
            os.mknod(name, stat.S_IFCHR, 0, dir_fd=there)
        elif kind == stat.S_IFDIR:
            with self._opened(here, name, status, stat.S_IRUSR | stat.S_IXUSR) as inner:
                if not is_merged:
                    os.mkdir(name, 0o700, dir_fd=there)
                with closing(os.open(name, _READ | os.O_DIRECTORY, dir_fd=there)) as copy:
                    self._attributes(inner, copy)
                    self.entries(inner, copy, f"{relative}/")
                    os.fchmod(copy, stat.S_IMODE(status.st_mode))
                    os.utime(copy, ns=times)
        elif kind == stat.S_IFREG and not self._linked(there, name, relative, status):
            with (
                self._opened(here, name, status, stat.S_IRUSR) as file,
                closing(os.open(name, _CREATE, 0o600, dir_fd=there)) as copy,
            ):
                _copy_content(file, copy, status)
                self._attributes(file, copy)
                os.fchmod(copy, status.st_mode & 0o777)
                os.utime(copy, ns=times)

    def _attributes(self, original: int, copy: int) -> None:
        """Copy the extended attributes of a session's entry, but not an overlay's notes on it."""
        with contextlib.suppress(OSError):  # its file system may have none
            for name in os.listxattr(original) if self._is_own and sys.platform == "linux" else ():
                if name == _OPAQUE or re.match(r"user\.(?!overlay\.)", name):
                    os.setxattr(copy, name, os.getxattr(original, name))

    def _linked(self, there: int, name: str, relative: str, status: os.stat_result) -> bool:
        """Make a hard link if the file has been copied under another name, and say so."""
        if status.st_nlink > 1:
            first = self._first_names.setdefault((status.st_dev, status.st_ino), relative)
            with contextlib.suppress(PermissionError, FileNotFoundError):  # its folder is closed
                if first != relative:
                    ends = {"src_dir_fd": self._top, "dst_dir_fd": there}
                    os.link(first, name, **ends, follow_symlinks=False)
                    return True
        return False

    @contextlib.contextmanager
    def _opened(self, here: int, name: str, status: os.stat_result, bits: int) -> Iterator[int]:
        """Open an entry, if it is still the one that `status` describes."""
        mode = stat.S_IMODE(status.st_mode)
        is_closed = self._is_own and mode & bits != bits and os.geteuid() != 0
        if is_closed:
            with contextlib.suppress(NotImplementedError, ValueError):  # it has become a link
                os.chmod(name, mode | bits, dir_fd=here, follow_symlinks=False)
        with closing(os.open(name, _READ, dir_fd=here)) as handle:
            if stat.S_IFMT(os.fstat(handle).st_mode) != stat.S_IFMT(status.st_mode):
                raise FileNotFoundError(errno.ENOENT, "It has been replaced")
            try:
                yield handle
            finally:
                if is_closed:
                    os.fchmod(handle, mode)


class _Located(OSError):
    """An error that already names its entry by its whole relative path."""


def _names_in(folder: int) -> list[str]:
    with closing(os.open(".", _READ, dir_fd=folder)) as listing:
        return os.listdir(listing)


def _make_room(there: int, name: str, status: os.stat_result) -> bool:
    """Remove what has the name already. Return True if it stays, since both are folders."""
    if stat.S_ISDIR(status.st_mode) and stat.S_ISDIR(os.lstat(name, dir_fd=there).st_mode):
        os.chmod(name, 0o700, dir_fd=there)
        return True
    folders.remove_entry(there, name)
    return False


def _copy_content(file: int, copy: int, status: os.stat_result) -> None:
    """Copy at most the size in `status`. Holes stay, so a sparse file cannot fill the disk."""
    at, size = 0, status.st_size
    has_holes = size > _PIECE and status.st_blocks * 512 < size
    while at < size:
        if has_holes:
            try:
                at = os.lseek(file, at, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                break
        if not (piece := os.pread(file, max(0, min(_PIECE, size - at)), at)):
            return
        at += os.pwrite(copy, piece, at)
        if at < size:
            trio.from_thread.check_cancelled()
    if at != size:
        os.ftruncate(copy, size)
