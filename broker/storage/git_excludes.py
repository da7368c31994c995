"""Has git in the sandbox ignore the hidden files, or `git add -A` would fail on an untracked one.

Every command's git includes one file in the `settings` folder, which this module keeps current. For
each repository that holds a hidden file, it sets core.excludesFile to a list of those files. Git
reads only one such list, so ours begins with the one that git would have read.

A command can change its home and much of what is read here. So nothing is read that the command
could not read itself.
"""

import contextlib
import fnmatch
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from stockade.broker.storage import folders
from stockade.policy import defaults, git_config, paths
from stockade.policy.confinement import Confinement, PrivateFolders
from stockade.policy.git_config import Entry
from stockade.policy.needs import Capability, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.scan import filesystem
from stockade.policy.scan.git import config, layout
from stockade.policy.snapshot import Snapshot
from stockade.policy.survey import covers_dotenv

_MAX_CONFIG_FILES = 50  # for one repository, which also ends a cycle of includes


class GitExcludes:
    """Writes the files for a session's commands, and again only if something has changed."""

    def __init__(self) -> None:
        self._confinement: Confinement | None = None
        self._seen = _Seen()

    def update(self, snapshot: Snapshot, confinement: Confinement) -> None:
        """Bring the files up to date for the commands that run in this Confinement."""
        private = confinement.private
        if private and (confinement is not self._confinement or self._seen.is_stale()):
            self._confinement, self._seen = None, _Seen()
            with contextlib.suppress(OSError):
                trees = _by_work_tree(snapshot, confinement, self._seen)
                variables = list(config.from_variables(dict(confinement.environment)))
                self._write(snapshot, private, trees, variables)
                self._confinement = confinement

    def _write(
        self,
        snapshot: Snapshot,
        private: PrivateFolders,
        trees: Mapping[str, list[str]],
        variables: list[Entry],
    ) -> None:
        main, files, includes = f"{private.settings}/{defaults.GIT_INCLUDE}", {}, []
        for number, (top, hidden) in enumerate(trees.items()):
            repository = _Repository(snapshot, private.home, top, self._seen)
            included, excludes = f"{main}.{number}", f"{main}.{number}.ignore"
            rules = (os.fsencode(_literal(path)) for path in hidden)
            files[excludes] = b"\n".join([repository.usual_excludes(variables), *rules, b""])
            files[included] = git_config.render([Entry.of("core.excludesFile", excludes)])
            seen = private.relocation.for_commands if private.relocation else str
            condition = f"gitdir:{_literal(seen(repository.git_dir))}"
            includes.append(Entry.of(f"includeIf.{condition}.path", included))
        files[main] = git_config.render(includes)
        for path, content in files.items():
            if folders.get(path) != content:
                folders.put(path, content)
            self._seen.add(path)


class _Seen:
    """The paths on which the files depend, each with the state that it had then."""

    def __init__(self) -> None:
        self._states: dict[str, tuple[int, ...]] = {}

    def add(self, path: str) -> bool:
        """Note a path before it is read, and return whether it exists."""
        return bool(self._states.setdefault(path, _state(path)))

    def is_stale(self) -> bool:
        return any(_state(path) != state for path, state in self._states.items())


def _state(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    if stat.S_ISDIR(status.st_mode):
        return (status.st_ino,)
    return status.st_ino, status.st_ctime_ns, status.st_size


def _by_work_tree(
    snapshot: Snapshot, confinement: Confinement, seen: _Seen
) -> dict[str, list[str]]:
    """Return the hidden paths of each work tree, relative to its top.

    The workspace counts as one even without a repository, since the command may run `git init`.
    """
    policy, found = snapshot.policy, defaultdict(list)
    is_top = {policy.workspace: True}
    for path in confinement.hidden:
        if paths.within(path, policy.anchor) or not paths.nearest(path, policy.system):
            for folder in paths.lineage(os.path.dirname(path)):
                if folder not in is_top:
                    is_top[folder] = seen.add(f"{folder}/.git")
                if is_top[folder]:
                    found[folder].append(path.removeprefix(folder.rstrip("/")))
    return found


def _literal(path: str) -> str:
    """Return a pattern of git's for this path. No pattern can hold a line break."""
    return re.sub(r"[\r\n]", "?", re.sub(r"[\\*?\[ ]", r"\\\g<0>", path))


class _Repository:
    """Reads one repository's configuration as git in the sandbox would."""

    def __init__(self, snapshot: Snapshot, home: str, top: str, seen: _Seen) -> None:
        self._snapshot, self._home, self._top, self._seen = snapshot, home, top, seen
        seen.add(f"{top}/.git")
        self._files_left = _MAX_CONFIG_FILES
        git_dir = layout.follow(f"{top}/.git")
        self.git_dir = git_dir if git_dir and self._may_read(git_dir) else f"{top}/.git"

    def usual_excludes(self, variables: Iterable[Entry]) -> bytes:
        """Return the content of core.excludesFile. `variables` are the environment's settings."""
        files = (
            *("/etc/gitconfig", f"{self._home}/.config/git/config", f"{self._home}/.gitconfig"),
            *(f"{layout.common_dir(self.git_dir)}/config", f"{self.git_dir}/config.worktree"),
        )
        entries = [*(Entry.of("include.path", file) for file in files), *variables]
        *_, last = "~/.config/git/ignore", *self._excludes_files(entries, self._top)
        return self._read(paths.absolute(last.removeprefix(":(optional)"), self._top, self._home))

    def _excludes_files(self, entries: Iterable[Entry], folder: str) -> Iterator[str]:
        """Yield each value of core.excludesFile in the entries and their includes, in order."""
        for entry in entries:
            if entry.key == ("core", None, "excludesfile"):
                yield entry.value or ""
            elif entry.name == "path" and self._files_left and self._is_included(entry):
                self._files_left -= 1
                file = paths.absolute(entry.value or "", folder, self._home)
                included, _ = git_config.parse(self._read(file))
                yield from self._excludes_files(included, os.path.dirname(file))

    def _is_included(self, entry: Entry) -> bool:
        """Return whether an include applies. Of the conditions, only `gitdir` is understood."""
        if entry.section != "includeif":
            return entry.section == "include"
        kind, _, pattern = (entry.subsection or "").partition(":")
        pattern = pattern if pattern.startswith("/") else f"*/{pattern}"
        pattern = f"{pattern}*" if pattern.endswith("/") else pattern
        fold = str.lower if kind == "gitdir/i" else str
        is_match = fnmatch.fnmatchcase(fold(self.git_dir), fold(pattern.replace("**/", "*")))
        return kind in ("gitdir", "gitdir/i") and is_match

    def _may_read(self, path: str) -> bool:
        policy, survey = self._snapshot.policy, self._snapshot.survey
        if covers_dotenv(policy, path, survey.work_tree):  # it may be newer than the scan
            return False
        need = PathNeed(Capability.READ, path, is_private=paths.within(path, self._home))
        return self._snapshot.decide(need).effect is Effect.ALLOW

    def _read(self, spelled: str) -> bytes:
        """Return a regular file's content, or nothing if a command could not read it."""
        self._seen.add(spelled)
        path = filesystem.canonical(spelled)
        return folders.get(path) if os.path.isfile(path) and self._may_read(path) else b""
