"""Judges what a command wants in one of git's control files, and writes the file for it.

The mediator asks from inside the sandbox, so nothing that it says is trusted. The path is judged
again here, the content is a copy that the command can no longer change, and the file that is put
in place is new, so that no descriptor or hard link which the command kept leads to it.

A key of a configuration file is granted like a path beneath that file, such as
`.git/config/core.hooksPath`.
"""

import contextlib
import errno
import os
import re
import stat
import threading
from collections.abc import Callable
from urllib.parse import quote

from stockade.policy import git_keys, paths
from stockade.policy.access import Widening, judge
from stockade.policy.git_paths import DRAFT_PREFIX, GitRules
from stockade.policy.profiles import Effect
from stockade.policy.scan import filesystem
from stockade.policy.scan.git import config, layout
from stockade.policy.snapshot import Snapshot

_MAX_REFUSALS = 32
_INSTALLING = threading.Lock()
"""Each command's questions are answered in a thread, and a file must be judged against the last."""
_ABOVE = r"(\.\./)*\.git/(modules|worktrees)(/(?!\.\.?(/|\Z))[^/]+)+"
"""A relative pointer that leads into a `.git` above it, and so is safe wherever it is moved."""


class GitArbiter:
    """Answers the mediator's questions about one command. See `interface.GitArbiter`."""

    def __init__(
        self, latest: Callable[[], Snapshot], widening: Widening, made: set[tuple[str, int]]
    ) -> None:
        """`made` holds the path and inode of each git folder that the session's commands made."""
        self._latest, self._widening, self._made = latest, widening, made
        self.refused: list[str] = []
        """The paths, of files or of keys, for which the answer was no."""

    def _effect(self, path: str, *, write: bool = True) -> Effect:
        snapshot = self._latest()
        return judge(snapshot.policy, snapshot.survey, path, write, self._widening).effect

    def _is_up_to_the_content(self, path: str) -> bool:
        """Return whether nothing keeps the command from the file but that git obeys it."""
        return (
            self._effect(path) is not Effect.DENY
            and self._effect(path, write=False) is Effect.ALLOW
            and self._effect(f"{path}.lock") is Effect.ALLOW
        )

    def indexed_content(self, path: str) -> bytes | None:
        indexed = self._latest().survey.indexed
        holders = [step for step in paths.lineage(path) if step in indexed]
        return layout.indexed_content(path, holders[-1]) if holders else None

    def install(self, path: str, content: bytes, mode: int) -> int:
        with _INSTALLING:
            return self._install(path, content, mode)

    def _install(self, path: str, content: bytes, mode: int) -> int:
        git, (above, name) = self._latest().survey.git, os.path.split(path)
        is_control_file = git and paths.nearest(path, git.roots) and re.search(git.judged, path)
        if not (git and is_control_file and path == os.path.normpath(path)):
            return errno.EACCES
        try:
            folder = filesystem.open_folder(above)
        except OSError as error:
            return error.errno or errno.EIO
        try:
            if not self._is_up_to_the_content(path):
                refused = [path]
            elif name in ("config", "config.worktree"):
                refused = self._refused_keys(path, folder, content)
            else:
                content, refused = self._as_pointer(git, path, content)
            if refused:
                self.refused += refused[: _MAX_REFUSALS - len(self.refused)]
                return errno.EACCES
            _write_fresh(folder, name, content, mode)
        except OSError as error:
            return error.errno or errno.EIO
        finally:
            os.close(folder)
        return 0

    def _refused_keys(self, path: str, folder: int, content: bytes) -> list[str]:
        """Return the paths of the keys whose change is neither harmless nor granted."""
        git_dir, name = os.path.split(path)
        identity, exists = (git_dir, os.fstat(folder).st_ino), os.path.lexists(path)
        is_first = name == "config" and not exists and not self._is_listed(path)
        old = filesystem.read_regular(path, config.MAX_BYTES) if exists else b""

        git = self._latest().survey.git
        is_submodule = bool(git and re.search(git.modules, git_dir))

        def is_work_tree(value: str) -> bool:
            tree = os.path.join(git_dir, value)
            return (
                "\0" not in tree and self._effect(f"{filesystem.canonical(tree)}/_") is Effect.ALLOW
            )

        if old is None or os.path.islink(path):
            return [path]
        try:
            is_new = is_first or (name == "config" and identity in self._made)
            keys = git_keys.refused_keys(
                old, content, is_new=is_new, is_work_tree=is_work_tree, is_submodule=is_submodule
            )
        except ValueError:
            return [path]
        named = (f"{path}/{quote(key, safe=':@ *', errors='surrogateescape')}" for key in keys)
        refused = [key for key in dict.fromkeys(named) if not self._is_granted(key)]
        if is_first and not refused:
            self._made.add(identity)
        return refused

    def _is_listed(self, path: str) -> bool:
        """Return whether the scan protects the path, so that no command may make it anew."""
        survey = self._latest().survey
        return path in survey.protected and path not in survey.removable

    def _is_granted(self, key: str) -> bool:
        """Git ignores the letter case of a key's first and last part, so a grant does too."""
        granted = self._widening.write | self._latest().policy.lifted_to_write
        spellings = (each for each in granted if _plain(each) == _plain(key))
        return any(self._effect(each) is Effect.ALLOW for each in (key, *spellings))

    def _as_pointer(self, git: GitRules, path: str, content: bytes) -> tuple[bytes, list[str]]:
        """Return what a file that points at a git folder is to hold, or else the path as refused.

        A command can later swap any ordinary folder for a link, or move the folder that holds the
        pointer. So the pointer must lead into a git folder by a route that neither can change.
        """
        above, name = os.path.split(path)
        line = os.fsdecode(content).rstrip("\r\n")
        if self._is_listed(path) or "\n" in line or "\0" in line:
            return content, [path]
        if name == "gitdir":  # it leads back to a worktree, and git obeys nothing there
            return content, []
        if name == "commondir":
            is_worktree = os.path.basename(os.path.dirname(above)) == "worktrees"
            return content, [] if is_worktree and line == "../.." else [path]
        route = line.removeprefix("gitdir: ")
        if route != line and re.fullmatch(_ABOVE, route):
            return content, [] if re.search(git.judged, f"/{route}/config") else [path]
        target = filesystem.canonical(os.path.join(above, route))
        own = (f"{self._latest().policy.anchor}/.git", *git.roots[1:])
        if (
            route != line
            and paths.nearest(target, own)
            and re.search(git.judged, f"{target}/config")
        ):
            return os.fsencode(f"gitdir: {target}\n"), []
        return content, [path]


def _plain(key: str) -> tuple[str, ...]:
    file, _, key = key.rpartition("/")
    section, _, rest = key.partition(".")
    subsection, _, name = rest.rpartition(".")
    return file, section.lower(), subsection, name.lower()


def _write_fresh(folder: int, name: str, content: bytes, mode: int) -> None:
    """Give the name to a new file, whose draft has a name that no command may open or make.

    It keeps the mode of the file that it replaces, or a command could open that to other users.
    """
    mode &= ~stat.S_IWOTH
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISREG(old := os.lstat(name, dir_fd=folder).st_mode):
            mode = old
    draft = f"{DRAFT_PREFIX}{os.urandom(8).hex()}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
            file.write(content)
            os.fchmod(file.fileno(), mode & 0o777)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
