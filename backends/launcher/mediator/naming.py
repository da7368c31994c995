"""Makes, moves and removes names for a command."""

import contextlib
import errno
import itertools
import os
import stat

from stockade.backends.call import Call
from stockade.backends.launcher.mediator.caller import Tracee, failure
from stockade.backends.launcher.mediator.copy_up import FolderCopier, share_an_overlay
from stockade.backends.launcher.mediator.git_files import GitFiles
from stockade.backends.launcher.mediator.looking import Looker
from stockade.backends.launcher.mediator.lookup import Lookup
from stockade.backends.launcher.mediator.metadata import SET_ID
from stockade.backends.launcher.mediator.roots import GitKind, Roots
from stockade.backends.launcher.mediator.waiting import BlockingCalls, become_uninterruptible
from stockade.backends.launcher.syscalls import AT_EMPTY_PATH, call

AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x200, 0x400
_NO_REPLACE, _EXCHANGE, _WHITEOUT = 1, 2, 4
_SHADOWS = (b"/tmp", b"/dev/shm")
_MAX_DEPTH = 100  # of a folder that is looked through before it is moved
_NODES = (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)


class DirEntry:
    """A name in a folder. None of the calls here follows it, were it a link."""

    __slots__ = ("folder", "name", "path")

    def __init__(self, lookup: Lookup, caller: Tracee, folder: int, name: bytes) -> None:
        self.folder, self.name = lookup.parent(caller, folder, name)
        self.locate(lookup)

    def locate(self, lookup: Lookup) -> None:
        """Set `path` to where the entry is now."""
        self.path = lookup.path_in(self.folder, self.name)

    def exists(self) -> bool:
        return os.access(self.name.rstrip(b"/"), os.F_OK, dir_fd=self.folder, follow_symlinks=False)


class Namer:
    """A reserved name is never made, and neither is a link or a folder that could hold one."""

    def __init__(
        self,
        lookup: Lookup,
        looker: Looker,
        roots: Roots,
        git: GitFiles,
        copier: FolderCopier,
        blocking: BlockingCalls,
        is_root: bool,
    ) -> None:
        self._copier, self._blocking = copier, blocking
        self._mode_bits = 0xFFFF & ~(SET_ID if is_root else 0)
        self._lookup, self._looker, self._roots, self._git = lookup, looker, roots, git

    def entry(self, caller: Tracee, folder: int, name: bytes, kind: Call) -> DirEntry:
        caller.wanted.append((kind, folder, name))
        return DirEntry(self._lookup, caller, folder, name)

    def _entry(self, caller: Tracee, folder: int, address: int, kind: Call = Call.LINK) -> DirEntry:
        return self.entry(caller, folder, caller.text(address), kind)

    def check_new(self, entry: DirEntry, kind: Call = Call.CREATE) -> None:
        """Raise unless a command may make that name, for a folder if that is the `kind`."""
        roots, path = self._roots, entry.path
        if kind is Call.MAKE_FOLDER:
            is_allowed = roots.is_unprotected(path) and roots.git.kind(path) is not GitKind.HOOK
        else:
            is_allowed = roots.may_create(path)
        if not is_allowed:
            is_there = entry.exists() and not self._looker.is_absent(path)
            raise failure(errno.EEXIST) if is_there else roots.refusal(kind, path)
        roots.note_written(path)

    def make_folder(self, caller: Tracee, folder: int, address: int, mode: int) -> int:
        entry = self._entry(caller, folder, address, Call.MAKE_FOLDER)
        if self._roots.is_plain(entry.path):
            if entry.exists():  # package managers ask again for each file
                return -errno.EEXIST
            self._roots.note_written(entry.path)
        elif self._is_an_empty_root(entry.path):
            self._roots.reports.named(entry.path)  # it had to be made before the command asked
            return 0
        else:
            self.check_new(entry, Call.MAKE_FOLDER)
        caller.take_umask()
        os.mkdir(entry.name, mode & 0o7777, dir_fd=entry.folder)
        return 0

    def _is_an_empty_root(self, path: bytes) -> bool:
        seen = self._lookup.stand_ins.seen_as(path)
        return self._roots.names(path) and seen not in _SHADOWS and _size(path) == 0

    def make_node(self, caller: Tracee, folder: int, address: int, mode: int) -> int:
        entry = self._entry(caller, folder, address)
        if stat.S_IFMT(mode & 0xFFFF) not in _NODES:
            raise failure(errno.EPERM)
        self.check_new(entry, Call.LINK)
        caller.take_umask()
        os.mknod(entry.name, mode & self._mode_bits, dir_fd=entry.folder)
        return 0

    def symlink(self, caller: Tracee, target: int, folder: int, address: int) -> int:
        if not (text := caller.text(target)):
            raise failure(errno.ENOENT)
        self.check_new(entry := self._entry(caller, folder, address), Call.LINK)
        self._refuse_if_it_leads_on(entry, text)
        stand_ins = self._lookup.stand_ins
        if stand_ins.seen_as(entry.path) != entry.path:  # the kernel would follow it to the host's
            text = stand_ins.of(text)
        os.symlink(text, entry.name, dir_fd=entry.folder)
        return 0

    def link(
        self, caller: Tracee, folder: int, address: int, to_folder: int, to: int, flags: int
    ) -> int:
        lookup, name = self._lookup, caller.text(address)
        if flags & 0xFFFFFFFF & ~(AT_EMPTY_PATH | _AT_SYMLINK_FOLLOW):
            raise failure(errno.EINVAL)
        if flags & AT_EMPTY_PATH and not name:
            source = caller.handle(folder)
        else:
            source = lookup.find(caller, folder, name, bool(flags & _AT_SYMLINK_FOLLOW))
        self.check_new(entry := self._entry(caller, to_folder, to), Call.LINK)
        if not self._roots.may_write(path := lookup.path_of(source)):
            if self._roots.may_read(path):
                raise failure(errno.EXDEV)  # on which package managers copy instead
            raise self._roots.refusal(Call.READ, path)
        if stat.S_ISLNK(os.fstat(source).st_mode):
            self._refuse_if_it_leads_on(entry)
        self._roots.reports.linked()
        return call(
            "linkat", lookup.own, b"%d" % source, entry.folder, entry.name, _AT_SYMLINK_FOLLOW
        )

    def _refuse_if_it_leads_on(self, entry: DirEntry, text: bytes = b"/") -> None:
        """Raise if a link there, with that text, could lead a protected name anywhere."""
        git, path = self._roots.git, entry.path
        if reserved := self._roots.reserved_beneath(path):
            raise self._roots.refusal(Call.CREATE, reserved[0])
        # Git tests whether links work by making one to a neighbour, under the same patterns.
        is_to_neighbour = b"/" not in text and text not in (b".", b"..")
        if git.kind(path) or (
            git.is_in_git_folder(path) and (not is_to_neighbour or git.is_control_name(text))
        ):
            raise self._roots.refusal(Call.CREATE, path)

    def _refuse_new_matches(self, folder: bytes, moved_to: bytes) -> None:
        def unlisted(error: OSError) -> None:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):  # it is closed, or too deep
                raise failure(errno.EXDEV)

        for inner, folders, files in os.walk(folder, onerror=unlisted):
            if inner.count(b"/") > _MAX_DEPTH:
                raise failure(errno.EXDEV)
            for name in (*folders, *files):
                if not self._roots.may_write(path := moved_to + inner[len(folder) :] + b"/" + name):
                    raise self._roots.refusal(Call.CREATE, path)
                # The folders above a match that was never listed are not pinned.
                if not self._roots.is_unprotected(path := inner + b"/" + name):
                    raise self._roots.refusal(Call.CHANGE, path)

    def remove(self, caller: Tracee, folder: int, address: int, flags: int) -> int:
        entry = self._entry(caller, folder, address, Call.REMOVE)
        if flags & AT_REMOVEDIR and self._roots.is_pinned(entry.path) and _size(entry.path):
            raise failure(errno.ENOTEMPTY)  # git tries this in passing, and it is no denial
        self._check_removal(entry)
        return call("unlinkat", entry.folder, entry.name, flags)

    def _check_removal(self, entry: DirEntry) -> None:
        if not self._roots.may_remove(entry.path):
            if not entry.exists():
                raise failure(errno.ENOENT)
            raise self._roots.refusal(Call.REMOVE, entry.path)
        self._roots.note_written(entry.path)

    def rename(
        self, caller: Tracee, folder: int, address: int, to_folder: int, to: int, flags: int
    ) -> int | None:
        source = self._entry(caller, folder, address, Call.REMOVE)
        target = self._entry(caller, to_folder, to)
        if flags & _WHITEOUT:
            raise failure(errno.EPERM)
        if self._rename(caller, source, target, flags) == 0:
            return 0
        if not share_an_overlay(source.folder, target.folder):
            raise failure(errno.EXDEV)
        if not flags & _EXCHANGE and _size(target.path):
            raise failure(errno.ENOTEMPTY)
        self._blocking.start(caller, lambda: self._rename_lower(caller, source, target, flags))
        return None

    def _rename_lower(self, caller: Tracee, source: DirEntry, target: DirEntry, flags: int) -> int:
        """Rename a folder of an overlay's lower layer, while other trapped calls go on."""
        become_uninterruptible()
        caller = Tracee(caller.traps, caller.identity, caller.thread)  # with handles of its own
        try:
            for entry in (source, target)[: 2 if flags & _EXCHANGE else 1]:
                self._copier.copy_up(caller, entry.folder, entry.name.rstrip(b"/"))
        except OSError:
            return -errno.EXDEV
        with self._copier.lock:
            try:
                source.locate(self._lookup)
                target.locate(self._lookup)
                return self._rename(caller, source, target, flags)
            finally:
                self._roots.reports.call_is_over()
                caller.finish(None)

    def _rename(self, caller: Tracee, source: DirEntry, target: DirEntry, flags: int) -> int:
        """Judge a rename and make it. Return -EXDEV if it is the kernel that answers so."""
        roots, git = self._roots, self._roots.git
        self._check_removal(source)
        if source.path == target.path and not flags and source.exists():
            return 0
        if git.kind(target.path) is GitKind.JUDGED and not flags & _EXCHANGE:
            if flags & _NO_REPLACE and target.exists():
                raise failure(errno.EEXIST)
            return self._git.replace(target.path, source.folder, source.name)
        if not roots.may_create(target.path):
            raise roots.refusal(Call.LINK, target.path)
        for moved, entry in ((source, target), (target, source))[: 2 if flags & _EXCHANGE else 1]:
            # What is in the source could change after any look at it. On this error `mv` copies.
            if (
                any(map(roots.is_exact, roots.reserved_beneath(entry.path)))
                or git.kind(entry.path)
                or (git.is_in_modules(entry.path) and not git.is_in_modules(moved.path))
                or (git.is_in_git_folder(entry.path) and not git.is_in_git_folder(moved.path))
                or (flags & _EXCHANGE and git.guards(entry.path) != git.guards(moved.path))
            ):
                raise failure(errno.EXDEV)
            if roots.has_patterns and os.path.islink(moved.path):
                self._refuse_if_it_leads_on(entry)
            elif roots.has_patterns:
                self._refuse_new_matches(moved.path, entry.path)
        roots.note_written(target.path)
        if git.guards(target.path) and not git.guards(source.path):
            return self._bring_in(caller, source, target, flags)
        try:
            return call("renameat2", source.folder, source.name, target.folder, target.name, flags)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return -errno.EXDEV

    def _bring_in(self, caller: Tracee, source: DirEntry, target: DirEntry, flags: int) -> int:
        """Move a file in from where git's patterns do not apply. A folder might hold a `.git`.

        The source could be swapped for a folder after any look at it, but a hard link can only
        ever be made to a file.
        """
        file = caller.keep(os.open(source.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=source.folder))
        stopover = b".stockade-" + os.urandom(8).hex().encode()
        try:
            own = self._lookup.own
            call("linkat", own, b"%d" % file, target.folder, stopover, _AT_SYMLINK_FOLLOW)
        except OSError:
            raise failure(errno.EXDEV) from None
        try:
            call("renameat2", target.folder, stopover, target.folder, target.name, flags)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(stopover, dir_fd=target.folder)
        return call("unlinkat", source.folder, source.name, 0)


def _size(folder: bytes) -> int | None:
    """Return 0 for an empty folder, 1 for one with entries, and None for anything else."""
    try:
        with os.scandir(folder) as entries:
            return sum(1 for _ in itertools.islice(entries, 1))
    except OSError:
        return None
