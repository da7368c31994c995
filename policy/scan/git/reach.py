"""Decides what a session may reach beyond its roots, because git needs it.

    The workspace is                    It is lent
    a linked worktree or a submodule    the repository's data, writable if the workspace is
    a subfolder of a work tree          that work tree and the data, read-only

Each is lent whole or not at all, since git takes a file that it cannot see for deleted. Nothing is
lent that a ceiling rules out, or that the parent session cannot reach.
"""

import os
import stat

from msgspec import Struct

from stockade.policy import paths
from stockade.policy.model import Policy
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.git import layout


class Reach(Struct, frozen=True):
    """What one session is lent."""

    policy: Policy
    parent: "Reach | None"
    top: str | None = None
    """The top of the work tree that holds the workspace, whether or not it is lent."""
    data: str | None = None
    """The repository's data folder, if it is lent or lies in a root."""
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()

    @property
    def outer_work_tree(self) -> str | None:
        """The work tree that is lent to the topmost session, which is a subfolder of it."""
        if self.parent:
            return self.parent.outer_work_tree
        return self.top if self.top in self.read else None

    def may_lend(self, path: str, *, write: bool = False) -> bool:
        """Whether the ceilings and the parent session leave room for this path."""
        bounds = [ceiling.write if write else ceiling.read for ceiling in self.policy.ceilings]
        if parent := self.parent:
            policy = parent.policy
            bounds.append(
                policy.write + parent.write if write else (*policy.readable, *parent.read)
            )
        return all(bound is None or paths.nearest(path, bound) for bound in bounds)


def reach_of(policy: Policy, home: str, disk: Disk) -> Reach:
    """Return what the session with this policy is lent, as the disk is now."""
    parent = reach_of(policy.parent, home, disk) if policy.parent else None
    if policy.is_temporary:  # it has nothing to do with any repository of the host's
        return Reach(policy, parent)
    top = next(layout.work_trees_around(policy.workspace, home, disk), None)
    nothing = Reach(policy, parent, top)
    data = layout.vouched_data(top) if top else None
    if top is None or data is None or not nothing.may_lend(data):
        return nothing
    read = () if paths.nearest(data, policy.write) else (data,)
    if top == policy.workspace:
        writes = paths.nearest(top, policy.write) and nothing.may_lend(data, write=True)
        # A read-only `.git` means the same in a linked worktree, where it only points to the data.
        writes = writes and not any(pattern.covers(f"{top}/.git") for pattern in policy.read_only)
        return Reach(policy, parent, top, data, read, read if writes else ())
    if policy.read_repository and nothing.may_lend(top) and _belongs_with(top, policy):
        return Reach(policy, parent, top, data, (top, *read))
    return nothing


def _belongs_with(top: str, policy: Policy) -> bool:
    """Whether the repository at `top` is the workspace's own, and does not just lie above it.

    Anyone can make a `.git` in a shared folder such as /tmp.
    """
    try:
        owners = (os.getuid(), os.stat(policy.workspace).st_uid)
        is_shared = os.stat(top).st_mode & stat.S_ISVTX
        return not is_shared and os.lstat(f"{top}/.git").st_uid in owners
    except OSError:
        return False
