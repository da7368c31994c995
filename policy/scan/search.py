"""Searches the disk for dotenv files and for the matches of a policy's globs.

A glob may start far above anything that commands can reach, as `/**/.env` does, so the search is
bounded:

1. The workspace and the granted roots, but not `/`, are *listed*: they are searched in full.
2. Outside them, a glob is followed through at most MAX_FOLDERS_ELSEWHERE folders. One with `**` is
   not followed there at all if it starts at the home folder or above a root.
3. A glob that was not followed to its end has *unlisted* matches, which a backend must judge by
   their paths. The folders on PATH are still searched, since running a program opens no file.

A folder is entered only if a match could lie beneath it, and links are never followed.
"""

import errno
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence

from stockade.policy import defaults, paths
from stockade.policy.rules import globs
from stockade.policy.rules.globs import Pattern
from stockade.policy.scan import filesystem
from stockade.policy.scan.disk import Disk

MAX_FOLDERS_ELSEWHERE = 1000
_REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)  # since it was listed


class Search:
    """Collects the findings of one scan's searches. The folders in `closed` are not entered."""

    def __init__(self, disk: Disk, patterns: Sequence[Pattern], closed: Container[str]) -> None:
        self._disk, self._patterns, self._closed = disk, patterns, closed
        self._wanted = _wanted(patterns)
        self.found: set[str] = set()
        """The paths that may be a dotenv file or match a glob."""
        self.unlistable: list[str] = []
        """The folders that could not be listed, although a command could enter them."""

    def for_dotenvs(self, top: str) -> None:
        """Search a work tree down to the depth at which dotenv files are hidden."""
        deepest = top.count("/") + defaults.DOTENV_DEPTH

        def enters(folder: str) -> bool:
            name = folder.rpartition("/")[2]
            return name not in defaults.DOTENV_SKIPPED and folder.count("/") <= deepest

        self._walk(top, enters)

    def for_globs(
        self, listed: Collection[str], system: Collection[str], home: str, path_variable: str
    ) -> set[Pattern]:
        """Search for the globs' matches, and return the globs that have unlisted ones."""
        groups: dict[tuple[str, bool], list[Pattern]] = defaultdict(list)
        for pattern in self._patterns:
            groups[pattern.base, pattern.depth is None].append(pattern)
        roots, unlisted = {*listed, *system}, set()
        for (base, is_deep), group in groups.items():
            enters = _leads_to_match(group)
            if paths.nearest(base, listed):
                self._walk(base, enters)
                continue
            for root in sorted(listed):
                if paths.within(root, base) and enters(root):
                    self._walk(root, enters)
            is_above = paths.within(home, base) or any(
                paths.within(r, base) for r in roots - {base}
            )
            if (is_deep and is_above) or not self._walk(base, enters, listed):
                unlisted.update(group)
        if unlisted:
            programs = {filesystem.canonical(f) for f in path_variable.split(":") if f[:1] == "/"}
            for folder in sorted(programs):
                if any(paths.within(folder, pattern.base) for pattern in unlisted):
                    self._walk(folder, lambda _: False)
            # A match at or above one of these covers all that is in it.
            self.found.update(step for top in roots | programs for step in paths.lineage(top))
        return unlisted

    def _walk(
        self, top: str, enters: Callable[[str], bool], around: Container[str] | None = None
    ) -> bool:
        """Search `top` and the folders beneath it that `enters` accepts. Return whether it ended.

        With `around`, the walk keeps out of those roots, and stops after MAX_FOLDERS_ELSEWHERE.
        """
        self._disk.depend(top)
        pending, left = [top], math.inf if around is None else MAX_FOLDERS_ELSEWHERE
        while pending:
            folder = pending.pop()
            if folder in self._closed or folder in (around or ()):
                continue
            if folder == "/proc":  # each sandbox has its own
                continue
            if (left := left - 1) < 0:
                return False
            try:
                listing = self._disk.search(folder, self._wanted)
            except PermissionError:
                # The cause may be the folder above, if that can be listed but not searched.
                if could_enter(closed := filesystem.resolve(folder).closed or folder):
                    self.unlistable.append(closed)
                continue
            except OSError as error:
                if error.errno not in _REPLACED:
                    raise
                continue
            prefix = folder.rstrip("/") + "/"
            if listing.names:
                self.found.update(prefix + name for name in listing.names)
            pending += filter(enters, (prefix + name for name in listing.folders))
        return True


def _leads_to_match(patterns: Sequence[Pattern]) -> Callable[[str], bool]:
    if any(pattern.glob.startswith("**/") for pattern in patterns):
        return lambda folder: True
    return lambda folder: any(pattern.may_match_beneath(folder) for pattern in patterns)


def _wanted(patterns: Sequence[Pattern]) -> Callable[[str], bool]:
    """Return a test for paths. It looks at the name first, so that many globs cost little more."""
    if not patterns:
        return lambda path: "/.env" in path
    has_name = globs.last_names(patterns)

    def is_wanted(path: str) -> bool:
        if has_name(path[path.rfind("/") :]) and any(p.matches(path) for p in patterns):
            return True
        return "/.env" in path

    return is_wanted


def could_enter(folder: str) -> bool:
    """Whether a command could get into a closed folder, by a name it knows or with chmod."""
    try:
        return os.lstat(folder).st_uid == os.getuid() or os.access(folder, os.X_OK)
    except OSError:
        return False
