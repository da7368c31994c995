"""Opens and creates files for a command."""

import contextlib
import errno
import os
import re
import stat
import struct

from stockade.backends.call import Call
from stockade.backends.launcher.mediator import terminals
from stockade.backends.launcher.mediator.caller import Tracee, failure, field, read_proc
from stockade.backends.launcher.mediator.git_files import GitFiles
from stockade.backends.launcher.mediator.looking import Looker
from stockade.backends.launcher.mediator.lookup import Lookup
from stockade.backends.launcher.mediator.metadata import SET_ID
from stockade.backends.launcher.mediator.roots import GitKind, Roots
from stockade.backends.launcher.mediator.waiting import BlockingCalls, become_uninterruptible
from stockade.backends.launcher.plans import FilePlan
from stockade.backends.launcher.protocol import MAX_GIT_FILE
from stockade.backends.launcher.syscalls import (
    O_UNNAMED,
    PAGE_SIZE,
    RESOLVE_CACHED,
    RESOLVE_IN_ROOT,
    call,
)

_WRITING = os.O_ACCMODE | os.O_TRUNC
_OVERWRITES = (os.O_WRONLY | os.O_TRUNC, os.O_RDWR | os.O_TRUNC)
_HARMLESS = frozenset(os.makedev(1, minor) for minor in (3, 5, 7, 8, 9))  # null to urandom
_TRIES = 8  # against a name that keeps coming and going


class Opener:
    def __init__(
        self,
        lookup: Lookup,
        looker: Looker,
        roots: Roots,
        git: GitFiles,
        blocking: BlockingCalls,
        plan: FilePlan,
    ) -> None:
        self._lookup, self._roots, self._git, self._blocking = lookup, roots, git, blocking
        self._looker, self._plan = looker, plan
        self.terminals = terminals.Terminals(plan.has_mounts)
        self.proc: int | None = None
        """A writable view of /proc, if the mounted one is read-only."""

    def is_direct(self, path: bytes) -> bool:
        """Return whether Landlock lets commands write there themselves, and nothing forbids it."""
        return (path + b"/").startswith(self._plan.direct) and self._roots.may_write(path)

    def _may_continue(self, caller: Tracee, path: bytes, flags: int) -> bool:
        """Landlock refuses an open for writing outside the direct folders, whatever the path is
        by then. It would not refuse one that only reads, creates or truncates."""
        return (
            self.is_direct(path)
            and flags & os.O_ACCMODE in (os.O_WRONLY, os.O_RDWR)
            and caller.resolve is None
            and not caller.is_altered
        )

    def open_with_limits(
        self, caller: Tracee, folder: int, address: int, how_at: int, size: int
    ) -> int | None:
        """Make an `openat2` call, under the same rules as any other open."""
        if size > PAGE_SIZE:
            raise failure(errno.E2BIG)
        how = caller.read(how_at, size)
        with contextlib.suppress(FileNotFoundError):  # the kernel checks `how` before the path
            call("openat2", -1, b"", how, size)
        flags, mode, resolve = struct.unpack_from("QQQ", how)
        if mode & stat.S_ISUID and not self._plan.is_root:
            raise failure(errno.EPERM)
        if resolve & RESOLVE_CACHED or flags >> 31:
            raise failure(errno.EAGAIN)
        caller.resolve = resolve
        return self.open(caller, folder, address, flags, mode)

    def _open_path(self, caller: Tracee, folder: int, name: bytes, flags: int) -> int | None:
        """Seccomp cannot hand over an O_PATH descriptor, so the file is opened for reading."""
        handle = self._lookup.find(caller, folder, name, not flags & os.O_NOFOLLOW)
        kind = stat.S_IFMT(os.fstat(handle).st_mode)
        if flags & os.O_DIRECTORY and kind != stat.S_IFDIR:
            raise failure(errno.ENOTDIR)
        if kind in (stat.S_IFDIR, stat.S_IFREG):
            with contextlib.suppress(PermissionError):
                return self._reopen(caller, handle, flags & os.O_CLOEXEC)
        raise failure(errno.ENOSYS)  # on which callers of `openat2` use `openat`

    def open(self, caller: Tracee, folder: int, address: int, flags: int, mode: int) -> int | None:
        lookup, flags = self._lookup, flags & 0x7FFFFFFF
        if self._plan.is_root and flags & (os.O_CREAT | O_UNNAMED) and mode & SET_ID:
            mode, caller.is_altered = mode & ~SET_ID, True
        only_reads = flags & os.O_PATH or not flags & (_WRITING | os.O_CREAT)
        is_judged = caller.resolve is not None or (
            self._roots.judges_reads and not flags & os.O_PATH
        )
        if only_reads and not (is_judged or self._looker.is_needed):
            return caller.proceed()
        name, follows = caller.text(address), not flags & os.O_NOFOLLOW
        if not only_reads:
            caller.wanted.append((Call.CREATE if flags & os.O_CREAT else Call.CHANGE, folder, name))
        elif self._looker.is_needed and name and not (caller.resolve or 0) & RESOLVE_IN_ROOT:
            if not flags & os.O_PATH and (listing := self._looker.listing_of(name)):
                return caller.give(caller.keep(os.open(listing, os.O_DIRECTORY)), flags)
            if not (self._looker.screen(caller, folder, name, opens=True) or is_judged):
                return caller.proceed()
        if flags & os.O_PATH:
            return self._open_path(caller, folder, name, flags)
        if flags & O_UNNAMED:
            return self._make_unnamed(caller, lookup.find(caller, folder, name), flags, mode)
        if not flags & os.O_CREAT:
            return self._reopen(caller, lookup.find(caller, folder, name, follows), flags)
        if flags & os.O_DIRECTORY:
            raise failure(errno.EINVAL)
        if name.endswith(b"/"):
            is_dots = lookup.parent(caller, folder, name)[1].rstrip(b"/") in (b".", b"..")
            raise failure(errno.EEXIST if is_dots and flags & os.O_EXCL else errno.EISDIR)
        parent, last = lookup.parent(caller, folder, name)
        path = lookup.path_in(parent, last)
        if flags & os.O_EXCL:
            return self._create(caller, parent, last, path, flags, mode)
        if self._roots.is_plain(path) and not _exists(parent, last):
            try:
                return self._create(caller, parent, last, path, flags, mode)
            except FileExistsError:
                pass
        return self._open_or_create(caller, folder, name, flags, mode)

    def _open_or_create(
        self, caller: Tracee, folder: int, name: bytes, flags: int, mode: int
    ) -> int | None:
        lookup, follows = self._lookup, not flags & os.O_NOFOLLOW
        for attempt in range(_TRIES):
            try:
                return self._reopen(caller, lookup.find(caller, folder, name, follows), flags)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    raise
                if error.errno != errno.ENOENT:
                    lookup.walk(caller, folder, name, follows, creates=True)
                    raise
            if attempt and caller.resolve:  # it may be a link to a file that is yet to be made
                with contextlib.suppress(OSError):
                    name = lookup.behind_link(caller, folder, name)
            if attempt and not caller.resolve:
                parent, last = lookup.walk(caller, folder, name, follows, creates=True)
            else:
                parent, last = lookup.parent(caller, folder, name)
            with contextlib.suppress(FileExistsError):
                if last:
                    path = lookup.path_in(parent, last)
                    return self._create(caller, parent, last, path, flags, mode)
        raise failure(errno.EAGAIN)

    def _create(
        self, caller: Tracee, parent: int, name: bytes, path: bytes, flags: int, mode: int
    ) -> int | None:
        roots = self._roots
        if not roots.may_create(path):
            if _exists(parent, name):
                raise failure(errno.EEXIST)
            if roots.git.kind(path) is GitKind.JUDGED and roots.may_remove(path):
                return self._git.open_draft(caller, path, b"", flags, mode & ~caller.take_umask())
            raise roots.refusal(Call.CREATE, path)
        # A dangling link must first be followed, to see where the file would really be made.
        if flags & os.O_EXCL and self._may_continue(caller, path, flags):
            return caller.proceed()
        roots.note_written(path)
        caller.take_umask()
        opened = os.open(name, flags | os.O_EXCL, mode & 0o7777, dir_fd=parent)
        try:
            return _hand_over(caller, opened, flags, mode)
        except OSError as error:
            if error.errno == errno.EMFILE:  # which the kernel finds out before it makes a file
                os.unlink(name, dir_fd=parent)
            raise

    def _make_unnamed(self, caller: Tracee, folder: int, flags: int, mode: int) -> int | None:
        path = self._lookup.path_of(folder)
        if not self._roots.may_write(path):
            raise self._roots.refusal(Call.CHANGE, path)
        caller.take_umask()
        return _hand_over(caller, os.open(b".", flags, mode & 0o7777, dir_fd=folder), flags, mode)

    def _reopen(self, caller: Tracee, handle: int, flags: int) -> int | None:
        lookup, state = self._lookup, os.fstat(handle)
        path, kind = lookup.path_of(handle), stat.S_IFMT(state.st_mode)
        if kind == stat.S_IFDIR and flags & (os.O_CREAT | _WRITING):
            raise failure(errno.EISDIR)
        if self._may_continue(caller, path, flags):
            return caller.proceed()
        if self._plan.names_threads and flags & _WRITING and _is_a_threads_name(caller, path):
            name = path if self.proc is None else path.removeprefix(b"/proc/")
            opened = os.open(name, flags & os.O_ACCMODE, dir_fd=self.proc)
            return caller.give(caller.keep(opened), flags)
        if kind in (stat.S_IFCHR, stat.S_IFBLK):
            handle = self._device(caller, handle, path, state, flags)
        elif kind == stat.S_IFREG and not flags & _WRITING and not self._roots.may_read(path):
            return caller.give(self._git.indexed_copy(caller, path), flags)
        elif kind == stat.S_IFREG and flags & _WRITING and self._is_drafted(path):
            size = 0 if flags & os.O_TRUNC else MAX_GIT_FILE + 1
            content = read_proc(b"/proc/self/fd/%d" % handle, size)
            return self._git.open_draft(caller, path, content, flags, state.st_mode)
        else:
            self._judge(path, flags)
        name = b"%d" % handle
        flags &= ~(os.O_CREAT | os.O_NOFOLLOW)
        if kind == stat.S_IFIFO and not flags & (os.O_NONBLOCK | os.O_RDWR) and path[:1] == b"/":
            traps, identity = caller.traps, caller.identity

            def wait_for_the_other_end() -> None:
                opened = call("openat", lookup.own, name, flags)
                become_uninterruptible()
                try:
                    traps.give(identity, opened, flags, ends=True)
                finally:
                    os.close(opened)

            self._blocking.start(caller, wait_for_the_other_end)
            return None
        if kind == stat.S_IFREG and state.st_size and flags & _WRITING in _OVERWRITES:
            # The caller may have no free descriptor, and must then keep its file's content.
            opened = caller.keep(os.open(name, flags & ~os.O_TRUNC, dir_fd=lookup.own))
            number = caller.traps.give(caller.identity, opened, flags, ends=False)
            os.ftruncate(opened, 0)
            return number
        opened = os.open(name, flags | os.O_NOCTTY, dir_fd=lookup.own)
        if kind == stat.S_IFCHR and state.st_rdev == terminals.MULTIPLEXER:
            self.terminals.add_peer_of(caller.keep(opened))
            caller.give(opened, flags)
            return None
        return _hand_over(caller, opened, flags, state.st_mode)

    def _is_drafted(self, path: bytes) -> bool:
        return self._roots.git.kind(path) is GitKind.JUDGED and self._roots.is_unprotected(path)

    def _judge(self, path: bytes, flags: int) -> None:
        if flags & _WRITING:
            if not self._roots.may_write(path):
                raise self._roots.refusal(Call.CHANGE, path)
            self._roots.note_written(path)
        elif not self._roots.may_read(path) or self._lookup.is_the_mediators(path):
            raise failure(errno.EACCES)

    def _device(
        self, caller: Tracee, handle: int, path: bytes, state: os.stat_result, flags: int
    ) -> int:
        device = state.st_rdev if stat.S_ISCHR(state.st_mode) else 0
        if device == terminals.CONTROLLING:
            return self.terminals.controlling(caller)
        if device in _HARMLESS or device == terminals.MULTIPLEXER:
            return handle
        if os.major(device) in terminals.MAJORS and (own := self.terminals.own(device)):
            return own
        if not (self._plan.has_devices and path.startswith(b"/dev/")):
            raise (
                self._roots.refusal(Call.CHANGE, path)
                if flags & _WRITING
                else failure(errno.EACCES)
            )
        self._judge(path, flags)
        return handle


def _exists(folder: int, name: bytes) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False)


def _is_a_threads_name(caller: Tracee, path: bytes) -> bool:
    """Return whether the path is the `comm` of one of the caller's own threads."""
    found = re.fullmatch(rb"/proc/(\d+)(?:/task/\d+)?/comm", path)
    return found is not None and found[1] == field(caller.status(), b"Tgid")


def _hand_over(caller: Tracee, opened: int, flags: int, mode: int) -> int | None:
    """A program cannot start while anyone has it open for writing, so then ours is closed first."""
    is_program = bool(flags & os.O_ACCMODE and mode & 0o111)
    try:
        number = caller.traps.give(caller.identity, opened, flags, ends=not is_program)
    finally:
        os.close(opened)
    return number if is_program else None
