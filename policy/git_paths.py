"""Recognises the files that git obeys by their paths alone, so that new repositories are covered.

A scan finds only the repositories that exist. These patterns cover every repository in the
workspace from the moment that it is made, at any depth:

    judged      `config` and the files that point at a git folder. A command may replace one, but
                the broker judges the content first, and writes the file itself.
    hooks       Everything in a `hooks` folder but git's samples, the files in `remotes` and
                `branches` that can still define a remote, and the broker's drafts of judged files.
                They cannot be made or changed.
    containers  The folders that hold those. No link and no renamed folder may take such a name,
                or files that nobody has judged would arrive with it.
    modules     A submodule's name may hold slashes, so any folder under `modules` may be a git
                folder. Nothing may be renamed into there from elsewhere.

Git writes its other files through any link. So none may be made in a git folder, except to a plain
name beside it, and nothing may be renamed into one from elsewhere.

None of these stops a removal, since git runs nothing because of a file that is gone.
"""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy import paths

DRAFT_PREFIX = ".git-draft-"


class GitRules(Struct, frozen=True):
    """How a backend that mediates calls protects git. Each pattern is searched for in a path."""

    roots: tuple[str, ...]
    """The folders in which the patterns apply."""
    other_git_dirs: tuple[str, ...]
    """The known git folders that have no `.git` in their paths."""
    judged: str
    hooks: str
    containers: str
    modules: str
    lifted: tuple[str, ...] = ()
    """Control files and hooks folders that were granted, to which the patterns do not apply."""
    removable: tuple[str, ...] = ()
    """The Confinement's read-only, pinned and reserved paths that the patterns make needless. A
    backend that applies the patterns drops these, so that a worktree can be removed."""
    opened: tuple[str, ...] = ()
    """The read-only hooks folders in which a hook is lifted. A backend that applies the patterns
    only pins these, so that the hook can be made. Their other hooks are read-only one by one."""
    indexed: tuple[str, ...] = ()
    """The hidden paths that hold tracked files. Git must see their true size and times, and may
    read what its index has already, or it would take them for changed."""
    other_hooks: tuple[str, ...] = ()
    """The paths outside git's folders to which `hooks` was extended, less those that are lifted.
    `containers` then covers the folders above them too."""


def rules_for(roots: Iterable[str], git_dirs: Iterable[str]) -> GitRules:
    """Return the patterns for those roots. `git_dirs` are the known git folders, by any name."""
    others = tuple(sorted(path for path in git_dirs if "/.git/" not in f"{path}/"))
    named = "".join(f"|^{re.escape(path)}" for path in others)
    top = rf"(?:/\.git{named})"
    own = rf"{top}(?:/worktrees/[^/]+)?"
    git_dir = rf"{own}(?:/modules(?:/.+)?)?"
    remotes = rf"{top}/(?:remotes|branches)"
    return GitRules(
        roots=tuple(roots),
        other_git_dirs=others,
        judged=rf"(?s)(?:/\.git|{git_dir}/(?:config|config\.worktree|commondir|gitdir))\Z",
        hooks=rf"(?s){git_dir}/hooks/(?![^/]*\.sample\Z)|{remotes}/|/{re.escape(DRAFT_PREFIX)}",
        containers=rf"(?s)(?:{own}|{own}/modules|{top}/worktrees|{git_dir}/hooks|{remotes})\Z",
        modules=rf"(?s){own}/modules/",
    )


def with_hooks(rules: GitRules, hooks: str, workspace: str) -> GitRules:
    """Return the patterns, extended so that nothing can be made at or in the path `hooks`."""
    return _with_other_hooks(
        replace(rules, hooks=rf"{rules.hooks}|^{re.escape(hooks)}(?:/|\Z)"),
        (*rules.other_hooks, hooks),
        workspace,
    )


def with_lifted(rules: GitRules, lifted: tuple[str, ...], workspace: str) -> GitRules:
    """Return the patterns without those paths. A link may then be made above a lifted folder."""
    kept = tuple(hooks for hooks in rules.other_hooks if hooks not in lifted)
    rules = replace(rules, lifted=lifted)
    return rules if kept == rules.other_hooks else _with_other_hooks(rules, kept, workspace)


def _with_other_hooks(rules: GitRules, folders: tuple[str, ...], workspace: str) -> GitRules:
    steps = {s for hooks in folders for s in paths.lineage(hooks) if paths.holder(s, {workspace})}
    return replace(
        rules,
        containers=rules_for(rules.roots, rules.other_git_dirs).containers
        + "".join(rf"|^{re.escape(step)}\Z" for step in sorted(steps)),
        other_hooks=folders,
    )


def controls(rules: GitRules, step: str, path: str) -> bool:
    """Return whether `step`, which is `path` or a folder above it, is why git would obey `path`."""
    if step.endswith(("/hooks", "/remotes", "/branches")) and step != path:
        return bool(re.search(rules.hooks, path) and re.search(rules.containers, step))
    return (step == path or not step.endswith("/.git")) and bool(re.search(rules.judged, step))


def is_in_git_folder(rules: GitRules, path: str) -> bool:
    """Return whether the path is among git's own files. A checkout kept inside `.git` is not."""
    if not (root := paths.nearest(path, rules.roots)):
        return False
    is_data = re.search(r"/\.git(\Z|/modules/|/worktrees/)", root)
    is_named = paths.nearest(path, rules.other_git_dirs)
    return bool(is_data or is_named) or "/.git/" in path[len(root.rstrip("/")) :].lower()


def is_key(rules: GitRules, path: str) -> bool:
    """Return whether the path lies beneath a configuration file, and so stands for one key."""
    files = (path[: found.end()] for found in re.finditer(r"/config(?:\.worktree)?(?=/)", path))
    return any(re.search(rules.judged, file) for file in files)
