"""Defines the Survey: the paths that a policy protects, as a scan of the disk found them.

`scan.scanner` reads the disk and makes one. Deciding and compiling then need no I/O.
"""

from collections.abc import Container, Mapping, Sequence, Set
from enum import StrEnum

from msgspec import Struct

from stockade.policy import defaults, paths
from stockade.policy.git_paths import GitRules
from stockade.policy.model import Policy
from stockade.policy.rules.globs import Pattern

FileState = tuple[int, int, int]
"""A file's inode, modification time and size, which identify one version of it. Its device is left
out, since that changes when a fork mounts the workspace anew."""


class Rule(StrEnum):
    """Why a path is protected. The rules of one path are sorted in this order."""

    STOCKADE = "stockade"
    DENY = "deny"
    HIDE = "hide"
    CREDENTIAL = "credential"
    DOTENV = "dotenv"
    UNLISTABLE = "unlistable"
    SOCKET = "socket"
    READ_ONLY = "read_only"
    POLICY_FILE = "policy_file"
    GIT = "git"
    HOST_SETTING = "host_setting"


HIDING = frozenset(Rule) - {Rule.READ_ONLY, Rule.POLICY_FILE, Rule.GIT, Rule.HOST_SETTING}
"""The rules that forbid reading as well as writing."""
HARD = frozenset({Rule.STOCKADE, Rule.DENY, Rule.READ_ONLY, Rule.POLICY_FILE})
"""The rules that no approval lifts. The others are soft: they ask."""
BY_DEFAULT = frozenset({Rule.CREDENTIAL, Rule.DOTENV, Rule.GIT, Rule.HOST_SETTING})
"""The rules that `unprotect` lifts."""


class Survey(Struct, frozen=True):
    """What `scanner.scan` found for one policy. Nothing changes it afterwards."""

    protected: Mapping[str, Sequence[Rule]] = {}
    """The rules that protect each canonical path, whether or not it exists."""
    missing: Mapping[str, str] = {}
    """The protected names that do not exist, as they are spelled, with their canonical paths."""
    steps: Mapping[str, Set[str]] = {}
    """For each protected path, the folders and links on the way to it."""
    read: tuple[str, ...] = ()
    """What git needs beyond the roots, and may read: the repository's data folder, the work tree
    around the workspace, and the `.git` pointers of worktrees elsewhere."""
    write: tuple[str, ...] = ()
    """The data folder, if it may be written too."""
    git_data: str | None = None
    """The data folder of the workspace's repository, if it may be read."""
    work_tree: str | None = None
    """The work tree of which the topmost session's workspace is a subfolder, if it may read it."""
    repositories: frozenset[str] = frozenset()
    """The git folders and `.git` pointers that are protected."""
    fresh: tuple[str, ...] = ()
    """Repositories that a running command may have made. Only the patterns in `git` protect their
    control files so far."""
    git: GitRules | None = None
    """The patterns for git's control files, or None if the policy has no default protections."""
    removable: frozenset[str] = frozenset()
    """The protected control files of worktrees in the workspace, which those patterns cover too."""
    has_worktrees_elsewhere: bool = False
    """Whether a live worktree lies outside the writable roots, with its records protected."""
    hooks: Mapping[str, Sequence[str]] = {}
    """The protected hooks folders that those patterns cover too, each with the hooks in it."""
    indexed: frozenset[str] = frozenset()
    """The hidden files whose content is in git's index, and hidden folders with tracked files."""
    dotenvs: Mapping[str, FileState] = {}
    """The dotenv files that are hidden, each with its state when it was read."""
    absent: frozenset[str] = frozenset()
    """The policy's roots that do not exist, and its lifted paths that do not or are links. Its
    sockets and devices that cannot be used now are here too."""
    lifted: frozenset[str] = frozenset()
    """The policy's `lifted_to_write`."""
    has_unlisted_matches: bool = False
    """Whether a glob reaches into a root that was not searched for its matches."""
    listed: frozenset[str] = frozenset()
    """If so, the roots that were searched in full."""
    unlisted_hiding: tuple[Pattern, ...] = ()
    """The `hide` globs among those. Outside `listed` they hide each match, whoever made it."""
    user_is_root: bool = False
    stamp: int = 0
    """A number that changes when a root or a protected path is replaced."""
    is_provisional: bool = False
    """Whether something was left unprotected because commands were running."""

    def hides_unlisted(self, path: str) -> bool:
        """Whether a `hide` glob matches this very path, in a place that was not searched."""
        is_match = any(pattern.matches(path) for pattern in self.unlisted_hiding)
        return is_match and not paths.nearest(path, self.listed)

    def reserves(self, path: str, granted: Container[str]) -> bool:
        """Whether a missing protected path may not be created, given grants to write."""
        lifted = path in self.lifted or path in granted
        return any(r in HARD or not (lifted or r is Rule.HIDE) for r in self.protected[path])


def covers_dotenv(policy: Policy, path: str, work_tree: str | None = None) -> bool:
    """Whether this canonical path has the name and place of a dotenv file that is hidden.

    `work_tree` is the Survey's. The scanner still exempts a file that the session wrote, or whose
    content is in git's index.
    """
    top = paths.nearest(path, (policy.anchor, work_tree or policy.anchor))
    if not (policy.has_defaults and policy.hides_dotenvs) or top is None:
        return False
    *folders, name = path[len(top) + 1 :].split("/")
    return (
        defaults.is_dotenv(name)
        and len(folders) <= defaults.DOTENV_DEPTH
        and defaults.DOTENV_SKIPPED.isdisjoint(folders)
    )
