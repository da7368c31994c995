"""Judges canonical paths, and reports each one that it refuses."""

import errno
import functools
import os
import re
import unicodedata
from enum import Enum, auto

from stockade.backends.call import Call
from stockade.backends.launcher.mediator.caller import failure
from stockade.backends.launcher.path_table import PathKind, PathTable
from stockade.backends.launcher.plans import GitPatterns, PathRules
from stockade.backends.launcher.reports import DOTENV, Reports

_DELETED = b" (deleted)"
_MAX_FOLDERS = 256


class GitKind(Enum):
    """What a path is to git. `policy.git_paths` explains each."""

    JUDGED = auto()
    HOOK = auto()
    CONTAINER = auto()


def _folded(path: bytes) -> bytes:
    return os.fsencode(unicodedata.normalize("NFD", os.fsdecode(path)).casefold())


def _within(path: bytes, folders: tuple[bytes, ...]) -> bool:
    """Return whether the path is or lies in one of the folders, which end with a slash."""
    return (path + b"/").startswith(folders)


class _Spellings:
    """A table that also matches a path in another letter case, if the disk ignores that."""

    def __init__(self, table: PathTable, ignores_case: bool) -> None:
        self.exact = table
        entries = table.entries if ignores_case else {}
        folded = {_folded(path): kind for path, kind in entries.items()}
        self._folded = PathTable(folded) if folded else None

    def of(self, path: bytes) -> PathKind:
        kind = self.exact.of(path)
        if kind is not PathKind.FREE:
            return kind
        if path.endswith(_DELETED):  # it may be a secret that the host has replaced
            return self.of(path.removesuffix(_DELETED))
        return self._folded.of(_folded(path)) if self._folded else kind


class _Git:
    """Matches paths against the patterns for git's control files."""

    def __init__(self, patterns: GitPatterns, ignores_case: bool) -> None:
        self._patterns, self._ignores_case = patterns, ignores_case
        self._roots = tuple(map(_folded, patterns.roots)) if ignores_case else patterns.roots
        self.other_folders = patterns.other_git_dirs + patterns.other_hooks
        """The folders in which the patterns can match a path that has no `.git` in it."""
        self.other_steps = frozenset(
            folder[: slash.start()]
            for folder in self.other_folders
            for slash in re.finditer(b"/", folder)
        )
        """Those folders and all above them, without a final slash."""
        self._kinds = (
            (GitKind.HOOK, patterns.hooks),
            (GitKind.JUDGED, patterns.judged),
            (GitKind.CONTAINER, patterns.containers),
        )

    def _matches(self, pattern: str, path: bytes) -> bool:
        """A pattern is compiled when first used, so a command that never uses git does not pay."""
        flags = re.IGNORECASE if self._ignores_case else 0
        return re.search(pattern, os.fsdecode(path), flags) is not None

    def guards(self, path: bytes) -> bool:
        return _within(_folded(path) if self._ignores_case else path, self._roots)

    def _applies_to(self, path: bytes) -> bool:
        patterns = self._patterns
        is_other = path in self.other_steps or path.startswith(self.other_folders)
        if not (self._ignores_case or is_other or b"/.git" in path):
            return False
        is_lifted = path in patterns.lifted_files or _within(path, patterns.lifted_folders)
        return self.guards(path) and not is_lifted

    def kind(self, path: bytes) -> GitKind | None:
        if self._applies_to(path):
            return next((kind for kind, each in self._kinds if self._matches(each, path)), None)
        return None

    def is_in_modules(self, path: bytes) -> bool:
        return self._applies_to(path) and self._matches(self._patterns.modules, path)

    def is_in_git_folder(self, path: bytes) -> bool:
        """Return whether the path is among git's own files, which git writes through any link."""
        if not self._applies_to(path):
            return False
        if _within(path, self._patterns.other_git_dirs):
            return True
        path = _folded(path) if self._ignores_case else path
        root = max((each for each in self._roots if _within(path, (each,))), key=len)
        # Some tools keep a checkout inside `.git`. As a workspace, it holds ordinary files.
        is_data = root.endswith(b"/.git/") or re.search(rb"/\.git/(modules|worktrees)/", root)
        return bool(is_data) or b"/.git/" in path[len(root) - 1 :]

    def is_control_name(self, name: bytes) -> bool:
        """Return whether git obeys a file or folder of this name in a git folder."""
        return any(self._matches(each, b"/.git/" + name) for _, each in self._kinds)


class Roots:
    """Answers what may be done with a path, under rules that the broker can replace at any time."""

    def __init__(self, reports: Reports, rules: PathRules, outside_error: int) -> None:
        """`outside_error` is the errno for a write outside the writable roots."""
        self.reports, self._outside_error = reports, outside_error
        self.adopt(rules)

    def adopt(self, rules: PathRules) -> None:
        self._ignores_case = rules.ignores_case
        self._reading = _Spellings(rules.reading, self._ignores_case)
        self._writing = _Spellings(rules.writing, self._ignores_case)
        self._granted, self.has_patterns = rules.granted, bool(rules.writing.patterns)
        self._inside = tuple(root.rstrip(b"/") + b"/" for root in rules.granted)
        self.ways: dict[bytes, set[bytes]] = {}
        """Each folder above a root or a link to one, with its entries that lead there."""
        for path in rules.granted | rules.links:
            while path != b"/":
                path, name = os.path.split(path)
                self.ways.setdefault(path, set()).add(name)
        self._leads = {self._spelled(path): to for path, to in rules.protected_beneath.items()}
        self.git, self._indexed = _Git(rules.git, rules.ignores_case), rules.git.indexed
        self.judges_reads = rules.judges_reads
        self._named = {*rules.writing.entries, *self.git.other_steps}
        self._is_plain_folder = functools.lru_cache(_MAX_FOLDERS)(self._judge_folder)

    def is_plain(self, path: bytes) -> bool:
        """Return whether the path lies in a writable folder, and no rule singles it out.

        A command may then make, change and remove it. This is a short cut for most paths, and
        False decides nothing. What it remembers follows from the rules alone, not from the disk.
        """
        return (
            self._is_plain_folder(path.rpartition(b"/")[0])
            and path not in self._named
            and path.find(b"/.git") < 0
            and not path.endswith(_DELETED)
        )

    def _judge_folder(self, folder: bytes) -> bool:
        return (
            not (self.has_patterns or self._ignores_case or _within(folder, self.git.other_folders))
            and folder.startswith(b"/")
            and self.is_unprotected(folder)
            and self._writing.of(folder + b"/") is PathKind.FREE
        )

    def _spelled(self, path: bytes) -> bytes:
        return _folded(path) if self._ignores_case else path

    def names(self, path: bytes) -> bool:
        """Return whether the path is a writable root itself."""
        return self._writing.exact.entries.get(path) is PathKind.FREE

    def grants(self, path: bytes) -> bool:
        """Return whether the path is a root of either kind."""
        return path in self._granted

    def is_in_a_root(self, path: bytes) -> bool:
        return _within(path, self._inside)

    def leads_to_a_root(self, path: bytes) -> bool:
        return path in self.ways

    def may_read(self, path: bytes) -> bool:
        return _has_no_path(path) or self._reading.of(path) is PathKind.FREE

    def may_be_indexed(self, path: bytes) -> bool:
        """Return whether git's index may have the content of this hidden file."""
        return _within(path, self._indexed)

    def is_unprotected(self, path: bytes) -> bool:
        """Return whether the table lets the file be changed. Git's patterns are left aside."""
        return _has_no_path(path) or self._writing.of(path) in (PathKind.FREE, PathKind.PINNED)

    def may_write(self, path: bytes) -> bool:
        """Return whether a command may have the file open for writing."""
        if self.is_plain(path):
            return True
        is_obeyed = self.git.kind(path) in (GitKind.JUDGED, GitKind.HOOK)
        return not is_obeyed and self.is_unprotected(path)

    def is_pinned(self, path: bytes) -> bool:
        """Return whether the path is a root or leads to something protected, and cannot move."""
        return self._writing.of(path) is PathKind.PINNED or self.names(path)

    def may_remove(self, path: bytes) -> bool:
        if self.is_plain(path):
            return True
        folder = path.rpartition(b"/")[0] or b"/"
        return self._writing.of(path) is PathKind.FREE and self.is_unprotected(folder)

    def may_create(self, path: bytes) -> bool:
        """Return whether a file of the command's own may be put there, new or over another."""
        if self.is_plain(path):
            return True
        return self.may_remove(path) and self.git.kind(path) not in (GitKind.JUDGED, GitKind.HOOK)

    def reserved_beneath(self, path: bytes) -> list[bytes]:
        """Return the protected names that would exist if the right link or folder were there."""
        return self._leads.get(self._spelled(path), [])

    def is_exact(self, reserved: bytes) -> bool:
        """Return whether a reserved name is a path, and no glob."""
        return reserved in self._writing.exact.entries

    def refusal(self, call: Call, path: bytes, error: int = 0) -> OSError:
        """Report the attempt, and return the error to raise for it."""
        self.reports.attempt(call, path)
        is_outside = self._writing.of(path) is PathKind.OUTSIDE
        return failure(error or (self._outside_error if is_outside else errno.EACCES))

    def note_written(self, path: bytes) -> None:
        if path.find(DOTENV) >= 0:  # `in` would first try it as an integer, and raise
            self.reports.changing(path)


def _has_no_path(path: bytes) -> bool:
    return not path.startswith(b"/") or (path.startswith(b"/memfd:") and path.endswith(_DELETED))
