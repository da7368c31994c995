"""Scans the disk for the paths that a policy protects, and returns them as a Survey."""

import contextlib
import os
import re
import stat
from collections.abc import Container, Iterator, Set

from msgspec.structs import replace

from stockade.policy import defaults, git_paths, paths
from stockade.policy.errors import PolicyError
from stockade.policy.model import Policy
from stockade.policy.relocation import rebased
from stockade.policy.rules.globs import Pattern
from stockade.policy.scan import file_types, filesystem
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.scan.git.layout import Layout, Worktree, follow, vouched_data
from stockade.policy.scan.git.reach import Reach, reach_of
from stockade.policy.scan.search import Search, could_enter
from stockade.policy.survey import HIDING, FileState, Rule, Survey, covers_dotenv

MAX_PROTECTED = 25_000  # each takes a mount, and the kernel allows 100,000
_MAX_DOTENV_BYTES = 1 << 20
_RULES = list(Rule)
_NEVER_INDEXED = frozenset({Rule.STOCKADE, Rule.UNLISTABLE, Rule.SOCKET})


class Unsurveyable(PolicyError):
    """The disk is in a state in which the policy cannot be enforced."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"Nothing can be done, as {cause}; {remedy}.")
        self.cause, self.remedy = cause, remedy


def file_state(status: os.stat_result) -> FileState:
    return (status.st_ino, status.st_mtime_ns, status.st_size)


def scan(
    policy: Policy,
    host: HostEnvironment,
    disk: Disk,
    *,
    written: Container[FileState | str] = (),
    before: Survey | None = None,
) -> Survey:
    """Return what the policy protects as the disk is now. This blocks, and changes nothing.

    `written` holds the dotenv files that the session itself wrote, which are not hidden. It holds
    each by its state, or by its path while it may still be being written.

    While commands run, the caller passes the last survey as `before`. A repository, socket or
    closed folder that has appeared since may be a command's own work, and is not protected yet.

    Raise Unsurveyable if the workspace is gone, or if there are too many paths to protect.
    """
    return _Scanner(policy, disk).take(host, written, before)


class _Scanner:
    """Collects the findings of one scan. It is used once."""

    def __init__(self, policy: Policy, disk: Disk) -> None:
        self._policy, self._disk = policy, disk
        self._protected: dict[str, list[Rule]] = {}
        self._missing: dict[str, str] = {}
        self._steps: dict[str, set[str]] = {}
        self._dotenvs: dict[str, FileState] = {}
        self._identities: list[tuple[str, int, int]] = []
        self._granted = set(policy.readable)
        self._unlistable: list[str] = []

    def take(
        self, host: HostEnvironment, written: Container[FileState | str], before: Survey | None
    ) -> Survey:
        policy, survey = self._policy, Survey()
        for root in {policy.anchor, policy.workspace, *policy.read, *policy.write, *policy.lifted}:
            self._disk.depend(root)
            self._identify(root, by_change=False)
        for path in (*policy.sockets, *policy.devices):  # a restarted server makes a new socket
            self._disk.depend(path)
            self._identify(path, by_change=True)
        if not os.path.isdir(policy.workspace):
            raise Unsurveyable(f"the workspace {policy.workspace} is gone", "make it again")
        reach = reach_of(policy, host.home, self._disk) if policy.has_defaults else None
        for root in reach.read if reach else ():
            self._granted.add(root)
            self._identify(root, by_change=False)
        for folder in policy.own:
            self._protect(folder, Rule.STOCKADE)
        for path in policy.files:
            self._protect(path, Rule.POLICY_FILE)
        self._protect_renamed(f"{host.state}/{defaults.RENAMED}")
        globs = []
        for rule, group in (
            (Rule.DENY, policy.deny),
            (Rule.HIDE, policy.hide),
            (Rule.READ_ONLY, policy.read_only),
        ):
            globs += [(rule, pattern) for pattern in group if pattern.glob]
            for pattern in group:
                if not pattern.glob:
                    self._protect(pattern.spelled, rule)
                    self._protect(pattern.base, rule)
        work_tree = reach.outer_work_tree if reach else None
        if work_tree:  # a glob that hides a name at any depth holds in all of the work tree
            globs += [
                (rule, replace(pattern, base=work_tree))
                for rule, pattern in globs
                if rule in HIDING and pattern.base == policy.anchor and pattern.glob[:3] == "**/"
            ]
        listed = frozenset({policy.anchor, policy.workspace, *policy.write, *policy.read} - {"/"})
        listed = listed.union(reach.read if reach else ())
        found, unlisted = self._search([pattern for _, pattern in globs], listed, work_tree, host)
        for path in found:
            for rule, pattern in globs:
                if pattern.matches(path):
                    self._protect(path, rule)
        if reach:
            for path in host.credentials():
                self._protect(path, Rule.CREDENTIAL)
            # Of a temporary workspace the host reads only this, and none that came from elsewhere.
            read_on_host = [defaults.WORKSPACE_POLICY] * policy.hides_dotenvs
            for name in read_on_host if policy.is_temporary else defaults.HOST_SETTINGS:
                self._protect(f"{policy.anchor}/{name}", Rule.HOST_SETTING)
            # While commands run, a new socket may be theirs.
            earlier = (
                [p for p, r in before.protected.items() if Rule.SOCKET in r] if before else None
            )
            for path in _host_sockets() if earlier is None else earlier:
                if paths.holder(path, self._granted) and file_types.is_socket(path):
                    self._protect(path, Rule.SOCKET)
            dotenvs = [path for path in found if covers_dotenv(policy, path, work_tree)]
            if policy.is_temporary:
                layout = self._protect_users_git(host, with_index=bool(dotenvs))
            else:
                layout, survey = self._protect_git(host, reach, before)
            for path in dotenvs:
                self._protect_dotenv(path, layout, written)
            survey = replace(survey, indexed=frozenset(self._indexed(layout, reach.data)))
        # A secret could be put out of the search's sight with chmod, and fetched later. A running
        # command closes its own new folders for good reasons, and has to be able to open them.
        hidden = [p for p, r in before.protected.items() if r[0] in HIDING] if before else []
        for folder in self._unlistable:
            if before is None or any(paths.within(path, folder) for path in hidden):
                self._protect(folder, Rule.UNLISTABLE)
        for path in policy.lifted:
            if paths.holder(path, self._protected):  # it is mounted, and may be a placeholder
                self._identify(path, by_change=True)
        absent = [r for r in {*policy.readable, *policy.write} if not os.path.lexists(r)]
        absent += (p for p in policy.lifted if (t := filesystem.resolve(p)).links or not t.exists)
        absent += file_types.unusable(policy)
        return replace(
            survey,
            protected=self._protected,
            missing=self._missing,
            steps=self._steps,
            dotenvs=self._dotenvs,
            absent=frozenset(absent),
            lifted=policy.lifted_to_write,
            has_unlisted_matches=bool(unlisted),
            listed=listed if unlisted else frozenset(),
            unlisted_hiding=tuple(p for p in policy.hide if p in unlisted),
            user_is_root=os.getuid() == 0,
            stamp=hash((self._disk.generation, *sorted(self._identities))),
            is_provisional=before is not None and bool(survey.fresh or self._unlistable),
        )

    def _protect(self, spelled: str, rule: Rule, *, is_busy: bool = False) -> None:
        """Protect what a path resolves to, and record the folders and links on the way.

        If a folder on the way cannot be searched but a command could enter it, the whole folder is
        protected instead. `is_busy` marks a folder whose entries ordinary work on the host changes.
        """
        trail = self._resolve(spelled)
        for path in {trail.real, *trail.steps} if trail.links or ".." in spelled else (spelled,):
            self._disk.depend(path)
        real = trail.real
        if trail.closed and could_enter(trail.closed):
            real = trail.closed
        elif not trail.exists:
            self._missing[spelled] = real
        rules = self._protected.setdefault(real, [])
        if len(self._protected) - len(self._missing) > MAX_PROTECTED:
            cause = f"more than {MAX_PROTECTED} paths are hidden or read-only"
            raise Unsurveyable(cause, "protect folders in place of their files")
        if rule not in rules:
            rules.append(rule)
            rules.sort(key=_RULES.index)
        steps = self._steps.setdefault(real, set())
        if spelled in self._missing:  # its folders are free to go
            steps.update(link for link, _ in trail.links)
        else:
            steps.update(trail.steps)
            if paths.nearest(real, self._granted) or rule is Rule.GIT:
                self._identify(real, by_change=not is_busy and rule is not Rule.STOCKADE)
        for link, _ in trail.links:
            self._identify(link, by_change=True)

    def _resolve(self, spelled: str) -> filesystem.Trail:
        """Follow a path. In a relocated workspace, links lead where they do for commands."""
        policy = self._policy
        if not (policy.seen_at and paths.within(spelled, policy.anchor)):
            return filesystem.resolve(spelled)
        workdir = policy.seen_at[0]
        table = {workdir: policy.anchor}
        if policy.image and policy.anchor.endswith(workdir):
            hosts = {root: root for root in policy.readable}
            table = {"/": policy.anchor.removesuffix(workdir)} | hosts | table

        def on_host(path: str) -> str:
            return rebased(path, table)

        trail = filesystem.resolve(workdir + spelled.removeprefix(policy.anchor), on_host)
        return replace(
            trail,
            exists=os.path.lexists(on_host(trail.real)),  # the folders above `workdir` may not
            real=on_host(trail.real),
            steps=tuple(on_host(step) for step in trail.steps if not paths.within(workdir, step)),
            links=tuple((on_host(link), target) for link, target in trail.links),
            closed=trail.closed and on_host(trail.closed),
        )

    def _protect_renamed(self, folder: str) -> None:
        """Keep hiding the files that a repair has renamed. A symlink among them hides nothing."""
        for link in self._disk.links(folder):
            with contextlib.suppress(OSError):
                trail = filesystem.resolve(path := os.readlink(link))
                if trail.exists and not trail.links and paths.nearest(path, self._granted):
                    self._protect(path, Rule.DENY)

    def _identify(self, path: str, *, by_change: bool) -> None:
        """Add a path's inode number to the stamp, so that replacing the path changes it.

        Inode numbers are soon reused, so `by_change` adds the change time too. That suits only a
        path which ordinary work leaves alone.
        """
        try:
            status = os.lstat(path)
        except OSError:
            return
        self._identities.append((path, status.st_ino, status.st_ctime_ns if by_change else 0))

    def _protect_users_git(self, host: HostEnvironment, *, with_index: bool) -> Layout:
        """Protect only git's settings outside the workspace, as no git on the host enters it."""
        policy = self._policy
        sources = host.git_sources()
        layout = Layout(policy.anchor, policy.write, sources, self._disk, is_searched=with_index)
        for path in layout.user_files:
            if not paths.within(path, policy.anchor):
                self._protect(path, Rule.GIT)
        return layout

    def _protect_git(
        self, host: HostEnvironment, reach: Reach, before: Survey | None
    ) -> tuple[Layout, Survey]:
        """Protect what git obeys, and return a Survey that has only the fields about git."""
        policy = self._policy
        tops = [reach.top] if reach.top else []
        layout = Layout(policy.anchor, policy.write, host.git_sources(), self._disk, tops)
        fresh = [p for p in layout.repositories if before and p not in before.repositories]
        # Git locks a worktree while it fills it, and must be left to finish.
        unfinished = [w for w in layout.worktrees if w.git_dir in fresh and self._is_locked(w)]
        unfinished_pointers = {f"{worktree.top}/.git" for worktree in unfinished}
        earlier = before.protected if before else {}
        trusted = [*layout.user_files, *self._bare_names(layout, earlier)]
        for found in layout.repositories.values():
            if found.path not in fresh:
                trusted += found.control
            is_held_back = found.path in unfinished_pointers
            trusted += (path for path in found.named if not is_held_back or path in earlier)
        if before is None:
            trusted += layout.closed
        else:
            fresh += layout.closed
        for path in trusted:
            self._protect(path, Rule.GIT)
        read, has_worktrees_elsewhere = list(reach.read), False
        for worktree in self._worktrees_elsewhere(layout, reach):
            if worktree not in unfinished or worktree.git_dir in earlier:
                self._protect(worktree.git_dir, Rule.GIT, is_busy=True)
            if not (reach.data and paths.within(worktree.git_dir, reach.data)):
                continue
            has_worktrees_elsewhere = True
            # Git takes a worktree for gone if it cannot see this file.
            if worktree.points_back() and reach.may_lend(pointer := f"{worktree.top}/.git"):
                read.append(pointer)
                self._identify(pointer, by_change=True)
        git_dirs = (found.path for found in layout.repositories.values() if not found.is_pointer)
        around = map(vouched_data, layout.tops)
        roots = dict.fromkeys(filter(None, (policy.anchor, *around, reach.data)))
        git, removable = self._removable(layout, reach, git_paths.rules_for(roots, git_dirs))
        return layout, Survey(
            read=tuple(read),
            write=reach.write,
            git_data=reach.data,
            work_tree=reach.outer_work_tree,
            repositories=frozenset(layout.repositories).difference(fresh),
            fresh=tuple(fresh),
            git=git,
            removable=removable,
            hooks=dict(self._hooks(git)),
            has_worktrees_elsewhere=has_worktrees_elsewhere,
        )

    def _is_locked(self, worktree: Worktree) -> bool:
        self._disk.depend(f"{worktree.git_dir}/locked")
        return os.path.lexists(f"{worktree.git_dir}/locked")

    def _bare_names(self, layout: Layout, earlier: Container[str]) -> list[str]:
        """Return the names to protect so that git cannot take the workspace for a bare repository.

        That takes a HEAD, with `objects` or `commondir`. Reserving either side is enough. The
        `earlier` choice stays while commands run, or one could race the switch from side to side.
        """
        top = self._policy.anchor
        if top in layout.repositories:
            return []
        head, others = f"{top}/HEAD", [f"{top}/objects", f"{top}/commondir"]
        chosen = (
            others if os.path.lexists(head) and not any(map(os.path.lexists, others)) else [head]
        )
        return [name for name in (head, *others) if name in chosen or name in earlier]

    def _worktrees_elsewhere(self, layout: Layout, reach: Reach) -> Iterator[Worktree]:
        """Yield the live worktrees that lie outside the writable roots, but not the session's own.

        One in Stockade's folders was made by a command, in its private home or /tmp.
        """
        ours = {*self._policy.write, *self._policy.own}
        for worktree in layout.worktrees:
            # A worktree keeps the data of its submodules, and the workspace may be one of those.
            is_own = worktree.top == reach.top or paths.within(reach.data or "", worktree.git_dir)
            if worktree.top and not is_own and not paths.nearest(worktree.top, ours):
                yield worktree

    def _removable(
        self, layout: Layout, reach: Reach, git: git_paths.GitRules
    ) -> tuple[git_paths.GitRules, frozenset[str]]:
        """Return the patterns, and the protected paths of the worktrees that a command may remove.

        Those are the worktrees that are gone, or that lie inside the workspace or a private folder.
        A path is removable only if the patterns protect it in its turn, so they are extended to the
        folder that a relative core.hooksPath names in such a worktree.
        """
        workspace = self._policy.workspace
        own = reach.top and follow(f"{reach.top}/.git")
        folders: set[str] = set()
        for worktree in layout.worktrees:
            top = worktree.top
            if worktree.git_dir == own or top == workspace:
                continue
            if top is None or paths.nearest(top, self._policy.own):
                folders.add(worktree.git_dir)
            if top and paths.within(top, workspace):
                folders.update((worktree.git_dir, top))
                pointer = layout.repositories.get(f"{top}/.git")
                for path in pointer.named if pointer else ():
                    if paths.holder(path, {top}) and path in self._protected:
                        git = git_paths.with_hooks(git, path, workspace)
        return git, frozenset(
            path
            for path in (self._protected if folders else ())
            if paths.holder(path, folders)
            and paths.nearest(path, git.roots)
            and (re.search(git.judged, path) or re.search(git.hooks, f"{path}/"))
        )

    def _indexed(self, layout: Layout, data: str | None) -> Iterator[str]:
        """Yield the hidden paths that git tracks, if commands can read the history anyway."""
        hidden = {path: rules for path, rules in self._protected.items() if rules[0] in HIDING}
        if data is None:
            return
        if (above := paths.nearest(f"{data}/objects", hidden)) and above not in self._policy.own:
            return
        for path, rules in hidden.items():
            if _NEVER_INDEXED.isdisjoint(rules) and layout.is_indexed(path):
                yield path

    def _hooks(self, git: git_paths.GitRules) -> Iterator[tuple[str, list[str]]]:
        """Yield each hooks folder that the patterns cover and that holds no link, and its hooks."""
        for folder, rules in self._protected.items():
            if (
                rules == [Rule.GIT]
                and folder.endswith("/hooks")
                and paths.nearest(folder, git.roots)
                and re.search(git.containers, folder)
                and not self._disk.links(folder)
            ):
                with contextlib.suppress(OSError):
                    names = [name for name in os.listdir(folder) if not name.endswith(".sample")]
                    yield folder, [f"{folder}/{name}" for name in sorted(names)]

    def _protect_dotenv(
        self, path: str, layout: Layout, written: Container[FileState | str]
    ) -> None:
        """Hide a dotenv file, unless the session wrote it or git's index has its content."""
        self._disk.depend(path, content=True)
        try:
            status = os.lstat(path)
        except PermissionError:
            self._unlistable.append(os.path.dirname(path))
            return
        except OSError:
            return
        if not stat.S_ISREG(status.st_mode) or path in written or file_state(status) in written:
            return
        content = filesystem.read_regular(path, _MAX_DOTENV_BYTES)
        if content is None or not layout.in_index(path, content):
            self._dotenvs[path] = file_state(status)
            self._protect(path, Rule.DOTENV)

    def _search(
        self, globs: list[Pattern], listed: Set[str], work_tree: str | None, host: HostEnvironment
    ) -> tuple[list[str], set[Pattern]]:
        """Return the paths that may be a dotenv file or match a glob, in order, and the globs that
        may have matches which were not searched for."""
        policy = self._policy
        closed = {p for p, r in self._protected.items() if Rule.STOCKADE in r or Rule.DENY in r}
        search = Search(self._disk, globs, closed)
        unlisted = search.for_globs(
            listed, policy.system, host.home, dict(policy.env).get("PATH", "")
        )
        hides_dotenvs = policy.has_defaults and policy.hides_dotenvs
        for top in filter(None, (policy.anchor, work_tree) if hides_dotenvs else ()):
            search.for_dotenvs(top)
        self._unlistable += search.unlistable
        return sorted(search.found), unlisted


def _host_sockets() -> set[str]:
    """Return the paths of the host's Unix sockets.

    They must be hidden, since before ABI 9 Landlock lets a command connect to any in a root.
    """
    try:
        with open("/proc/net/unix", "rb") as table:
            names = {line.partition(b" /")[2].rstrip(b"\n") for line in table}
    except FileNotFoundError:
        return set()
    return {filesystem.canonical("/" + os.fsdecode(name)) for name in names if name}
