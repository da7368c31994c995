"""Finds the workspace's repository, its submodules and its worktrees.

Git on the host starts the programs that a repository's configuration and hooks name, outside any
sandbox. This module lists those files, so that the scanner can protect them. It never runs git, and
treats all that it reads as something that a command may have written.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from msgspec import Struct

from stockade.policy import paths
from stockade.policy.scan import filesystem
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.git import config
from stockade.policy.scan.git.index import Index

# In a git folder: what makes git start a program, or look elsewhere for what does.
CONTROL_FILES = ("config", "config.worktree", "commondir", "hooks")
MAX_INDEXED_BYTES = 1 << 20

T = TypeVar("T")


class Repository(Struct):
    """A git folder, or a `.git` that points at one, with the paths that it makes git trust."""

    path: str
    is_pointer: bool
    control: list[str]
    """Its own control files, which the patterns in `git_paths` cover too."""
    named: list[str] = []
    """What its configuration names and its hooks link to, which no pattern can know of."""


class Worktree(Struct, frozen=True):
    """A linked worktree, as the repository has registered it."""

    git_dir: str
    """Its folder `worktrees/NAME` in the repository."""
    top: str | None
    """Where it is checked out, or None if it is gone."""

    def points_back(self) -> bool:
        """Whether its `.git` is a regular file that holds nothing but the way to `git_dir`."""
        content = _read_exactly(f"{self.top}/.git") or b""
        is_one_line = b"\n" not in content.rstrip() and b"\0" not in content
        return (
            0 < len(content) <= 4096 and is_one_line and follow(f"{self.top}/.git") == self.git_dir
        )


class Layout:
    """Every repository that git on the host would obey when it is run in the workspace.

    The constructor does the search, and the attributes hold the result. Work trees are followed
    only inside the `writable` roots. `sources` are the user's and the system's git configuration.
    `others` are more work trees to start from.
    """

    def __init__(
        self,
        workspace: str,
        writable: Sequence[str],
        sources: config.Sources,
        disk: Disk,
        others: Sequence[str] = (),
        *,
        is_searched: bool = True,
    ) -> None:
        """Unless `is_searched`, only `user_files` are found, and no repository."""
        self._writable, self._sources, self._disk = writable, sources, disk
        self._git_dirs: dict[str, str] = {}
        """The git folder of each work tree."""
        self.repositories: dict[str, Repository] = {}
        self.worktrees: list[Worktree] = []
        self.closed: list[str] = []
        """Folders that may hold repositories but cannot be listed."""
        self.user_files: list[str] = []
        self._user_hooks = config.core_values(sources.entries, "hookspath")
        self._checkouts: list[str] = []
        for path in sources.roots:
            self._user_hooks += self._read_config(os.path.join(workspace, path), self.user_files)
        # These hold for a repository that a command has yet to make.
        self.user_files += self._hook_paths(self._user_hooks, workspace)
        self.tops = list(work_trees_around(workspace, sources.home, disk)) if is_searched else []
        """All of these count, or `git init` in a subfolder would lift the protection around it."""
        if not is_searched:
            return
        self._add_work_trees([*self.tops, *others])

        # Git takes the workspace itself for a git folder if it looks like one and `.git` does not.
        for name in ("HEAD", "objects", "commondir"):
            disk.depend(f"{workspace}/{name}")
        if os.path.lexists(f"{workspace}/HEAD") and any(
            os.path.lexists(f"{workspace}/{name}") for name in ("objects", "commondir")
        ):
            self._add_git_dir(workspace)

    def in_index(self, path: str, content: bytes) -> bool:
        """Whether the index of a work tree that holds `path` has a file with this content."""
        return any(
            top in self._git_dirs and self._ask_index(top, lambda index: index.holds(content))
            for top in paths.lineage(path)
        )

    def is_indexed(self, path: str) -> bool:
        """Whether this is a file whose content the index has, or a folder with tracked files."""
        if (top := paths.nearest(os.path.dirname(path), self._git_dirs)) is None:
            return False
        name = os.path.relpath(path, top)
        if os.path.isdir(path):
            return self._ask_index(top, lambda index: index.tracks_beneath(name))
        if not self._ask_index(top, lambda index: index.tracks(name)):
            return False
        self._disk.depend(path, content=True)
        content = _read_exactly(path)
        return content is not None and self._ask_index(top, lambda i: i.tracks(name, content))

    def _ask_index(self, top: str, question: Callable[[Index], T]) -> T:
        """Put a question to a work tree's index, which nearly every git command rewrites."""
        return self._disk.ask(f"{self._git_dirs[top]}/index", _read_index, question)

    def _add_work_trees(self, tops: list[str]) -> None:
        """Add the repositories of work trees, and of their submodules and linked worktrees."""
        pending, seen, listed = list(dict.fromkeys(tops)), set(tops), set[str]()
        while pending:
            top = pending.pop()
            git_dir = self._add_dot_git(top)
            if git_dir is None:
                continue
            self._git_dirs[top] = git_dir
            trees = [_join(top, name) for name in self._ask_index(top, Index.gitlinks)]
            if (common := common_dir(git_dir)) not in listed:
                listed.add(common)
                for linked in self._disk.folders(f"{common}/worktrees") or ():
                    trees += self._add_linked(linked)
            # A submodule that was dropped from the index is back after `git reset`.
            trees += self._checkouts
            self._checkouts = []
            for tree in trees:
                if tree not in seen and paths.nearest(tree, self._writable):
                    seen.add(tree)
                    pending.append(tree)

    def _add_linked(self, git_dir: str) -> list[str]:
        """Add the worktree that is registered in `git_dir`, and return the folder that it names."""
        self._disk.depend(f"{git_dir}/gitdir", content=True)
        pointer = _target(f"{git_dir}/gitdir")
        if pointer is None:
            self.worktrees.append(Worktree(git_dir, None))
            return []
        self._disk.depend(pointer, content=True)
        top, trail = os.path.dirname(pointer), filesystem.resolve(pointer)
        self.worktrees.append(Worktree(git_dir, top if trail.exists or trail.closed else None))
        return [top]

    def _add_dot_git(self, top: str) -> str | None:
        """Add what a work tree's `.git` leads to, with its hooks, and return the git folder."""
        dot_git = f"{top}/.git"
        self._disk.depend(dot_git)
        if not os.path.lexists(dot_git):
            if closed := filesystem.resolve(dot_git).closed:
                self.closed.append(closed)
            return None
        git_dir = follow(dot_git)
        pointer = None
        if git_dir != dot_git:
            pointer = Repository(dot_git, is_pointer=True, control=[dot_git])
            self.repositories[dot_git] = pointer
            if route := route_of(dot_git):
                pointer.control.append(f"{route}/config")
        if git_dir is None:
            return None
        self._add_git_dir(git_dir)
        self._add_git_dir(common_dir(git_dir))
        if owner := pointer or self.repositories.get(git_dir):
            hooks = list(self._user_hooks)
            for file in (f"{common_dir(git_dir)}/config", f"{git_dir}/config.worktree"):
                hooks += self._read_config(file, [])
            owner.named += self._hook_paths(hooks, top)
        return git_dir

    def _hook_paths(self, values: list[str], top: str) -> list[str]:
        """Return the paths that these values of core.hooksPath make git run in a work tree."""
        found = []
        for path in (
            path for value in filter(None, values) for path in self._sources.expand(value)
        ):
            folder = os.path.join(top, path)
            found += [folder, *self._disk.links(folder)]
            if folder.endswith("/.husky/_"):  # these only start the scripts one folder up
                found.append(os.path.dirname(folder))
        return found

    def _add_git_dir(self, top: str) -> None:
        """Add a git folder, and those that it keeps for its submodules and worktrees."""
        pending, seen = self._add_alone(top), {top}
        while pending:
            holder = pending.pop()
            folders = self._disk.folders(holder)
            if folders is None:
                self.closed.append(holder)
            for folder in set(map(filesystem.canonical, folders or ())) - seen:
                seen.add(folder)
                pending += self._add_alone(folder)
                # A submodule's name may hold slashes, so its git folder can lie at any depth.
                if folder not in self.repositories and paths.within(folder, holder):
                    pending.append(folder)

    def _add_alone(self, git_dir: str) -> list[str]:
        """Add one git folder, and return the folders in which it may keep others."""
        if git_dir in self.repositories:
            return []
        for name in ("HEAD", *CONTROL_FILES):
            self._disk.depend(f"{git_dir}/{name}", content=name != "HEAD")
        if not os.access(git_dir, os.X_OK):
            if os.path.isdir(git_dir):
                self.repositories[git_dir] = Repository(git_dir, False, [git_dir])
            return []
        if not is_git_dir(git_dir):
            return []
        control = [f"{git_dir}/{name}" for name in CONTROL_FILES]
        if os.path.lexists(f"{git_dir}/gitdir"):
            control.append(f"{git_dir}/gitdir")
        named = self._disk.links(f"{git_dir}/hooks")  # a hook is often a link to a script
        for name in ("config", "config.worktree"):
            self._read_config(f"{git_dir}/{name}", named)
        named = [path for path in named if path not in control]
        self.repositories[git_dir] = Repository(git_dir, False, control, named)
        self._checkouts += _work_trees(git_dir)
        return [f"{git_dir}/modules", f"{git_dir}/worktrees"]

    def _read_config(self, path: str, files: list[str]) -> list[str]:
        """Add a file and its includes to `files`, and return their hook folders."""
        hooks = []
        for file, entries in self._sources.load(path):
            self._disk.depend(file, content=True)
            files.append(file)
            hooks += config.core_values(entries, "hookspath")
        return hooks


def work_trees_around(workspace: str, home: str, disk: Disk) -> Iterator[str]:
    """Yield the folders that have a `.git`, from the workspace upwards.

    One at or above the home folder counts only if it is the workspace itself.
    """
    for top in paths.lineage(workspace):
        if top != workspace and paths.within(home, top):
            break
        disk.depend(f"{top}/.git")
        if os.path.lexists(f"{top}/.git"):
            yield top


def vouched_data(top: str) -> str | None:
    """Return the data folder of the work tree at `top`, or None.

    A command could forge a `.git` pointer to gain access to another repository. So a pointer
    counts only if the folder that it names points back at this work tree.
    """
    dot_git = f"{top}/.git"
    if os.path.isdir(dot_git) and not os.path.islink(dot_git):
        return dot_git if is_git_dir(dot_git) else None
    git_dir = follow(dot_git)
    if git_dir is None or not is_git_dir(git_dir):
        return None
    holder = os.path.dirname(git_dir)
    if os.path.basename(holder) == "worktrees":
        common = os.path.dirname(holder)
        points_back = _target(f"{git_dir}/gitdir") == dot_git
        return common if points_back and is_git_dir(common) else None
    return git_dir if _work_trees(git_dir)[-1:] == [top] else None


def indexed_content(path: str, hidden: str | None = None) -> bytes | None:
    """Return a file's content if git's index has exactly that for its path, or else None.

    The path must be canonical, and no link is followed. `hidden` is the hidden folder that holds
    the file, if there is one. A repository in there does not count, being hidden itself.
    """
    for top in paths.lineage(os.path.dirname(hidden or path)):
        if git_dir := follow(f"{top}/.git"):
            try:
                status = os.stat(f"{git_dir}/index")
            except OSError:
                return None
            index = _index_in_state(git_dir, status.st_ino, status.st_ctime_ns, status.st_size)
            name = os.path.relpath(path, top)
            content = _read_exactly(path) if index.tracks(name) else None
            return content if content is not None and index.tracks(name, content) else None
    return None


@functools.lru_cache(maxsize=4)
def _index_in_state(git_dir: str, *state: int) -> Index:
    return Index(git_dir)


def _read_exactly(path: str) -> bytes | None:
    """Return the content of a small regular file, following no link on the way to it."""
    try:
        folder = filesystem.open_folder(os.path.dirname(path))
    except OSError:
        return None
    try:
        return filesystem.read_regular(os.path.basename(path), MAX_INDEXED_BYTES, folder)
    finally:
        os.close(folder)


def is_git_dir(path: str) -> bool:
    """Whether git might take this for a git folder.

    The test is looser than git's own, so that removing one file does not lift the protection.
    """
    if path.endswith("/.git"):  # `git init` would take over whatever it finds here
        return any(os.path.lexists(f"{path}/{name}") for name in ("HEAD", *CONTROL_FILES))
    is_file = (os.path.isfile(f"{path}/{name}") for name in ("HEAD", "config", "commondir"))
    return any(is_file) or os.path.islink(f"{path}/HEAD")


def route_of(dot_git: str) -> str | None:
    """Return the git folder that a `.git` names, with no link resolved, or None."""
    if os.path.isdir(dot_git):
        return dot_git
    line = _first_line(dot_git)
    if line is None or not line.startswith("gitdir: "):
        return None
    return os.path.join(os.path.dirname(dot_git), line.removeprefix("gitdir: "))


def follow(dot_git: str) -> str | None:
    """Return the canonical git folder that a `.git` names, or None."""
    route = route_of(dot_git)
    return filesystem.canonical(route) if route else None


def common_dir(git_dir: str) -> str:
    """Return the folder that holds a git folder's shared data. Only a worktree's differs."""
    return _target(f"{git_dir}/commondir") or git_dir


def _work_trees(git_dir: str) -> list[str]:
    entries = config.read(f"{git_dir}/config")
    return [_join(git_dir, value) for value in config.core_values(entries, "worktree")]


def _read_index(path: str) -> Index:
    return Index(os.path.dirname(path))


def _target(file: str) -> str | None:
    line = _first_line(file)
    return _join(os.path.dirname(file), line) if line else None


def _first_line(file: str) -> str | None:
    content = filesystem.read_regular(file, 1 << 20)
    return os.fsdecode(content.rstrip(b"\r\n").partition(b"\0")[0]) if content else None


def _join(base: str, path: str) -> str:
    return filesystem.canonical(os.path.join(base, path))
