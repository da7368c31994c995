"""Turns a Confinement into the rules by which the mediator judges paths, on any Linux backend."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from stockade.backends.launcher.path_table import PathKind, PathTable
from stockade.backends.launcher.plans import GitPatterns, PathRules
from stockade.policy import paths
from stockade.policy.confinement import Access, Confinement
from stockade.policy.rules.globs import Pattern


def mediated(confinement: Confinement) -> Confinement:
    """Return the Confinement without the protections that git's patterns take the place of."""
    git = confinement.git
    if not (git and (dropped := {*git.removable, *git.opened})):
        return confinement
    pinned = (set(confinement.pinned) - dropped).union(git.opened).difference(git.removable)
    return replace(
        confinement,
        read_only=tuple(path for path in confinement.read_only if path not in dropped),
        writable=tuple(p for p in confinement.writable if os.path.dirname(p) not in git.opened),
        pinned=tuple(sorted(pinned)),
        reserved=tuple(path for path in confinement.reserved if path not in dropped),
    )


def rules_for(
    confinement: Confinement,
    reading: Mapping[str, PathKind],
    writing: Mapping[str, PathKind],
    *,
    judges_reads: bool,
) -> PathRules:
    """Add the pins, reserved names, sockets, globs and git's patterns to a backend's two tables."""
    whole = dict.fromkeys(confinement.pinned, PathKind.PINNED) | dict(writing)
    whole |= dict.fromkeys((*confinement.reserved, *confinement.sockets), PathKind.PROTECTED)
    regexes = {each: Pattern(*each[:2]).expression for each in confinement.globs}
    reserved = set(confinement.reserved_patterns)
    globs = [each for each, regex in regexes.items() if regex in reserved]
    denied = [regexes[each] for each in globs if each[2] is Access.NONE]
    leads: dict[bytes, list[bytes]] = {}
    for path in (*confinement.reserved, *(f"{base}/{glob}" for base, glob, _ in globs)):
        for step in paths.lineage(os.path.dirname(path)):
            leads.setdefault(os.fsencode(step), []).append(os.fsencode(path))
    return PathRules(
        reading=_table(reading, (*denied, *confinement.hidden_patterns)),
        writing=_table(whole, confinement.reserved_patterns + confinement.hidden_patterns),
        protected_beneath=leads,
        granted={os.fsencode(path) for path in (*confinement.readable, *confinement.writable)},
        links={os.fsencode(link) for link, _ in confinement.links},
        ignores_case=_ignores_case([p for p in whole if paths.nearest(p, confinement.writable)]),
        judges_reads=judges_reads,
        git=_git_patterns(confinement),
    )


def as_folders(folders: Iterable[str]) -> tuple[bytes, ...]:
    """Return each path with a final slash, so that `startswith` tests for lying in it."""
    return tuple(os.fsencode(folder).rstrip(b"/") + b"/" for folder in folders)


def _table(entries: Mapping[str, PathKind], patterns: Iterable[str]) -> PathTable:
    return PathTable({os.fsencode(path): kind for path, kind in entries.items()}, tuple(patterns))


def _git_patterns(confinement: Confinement) -> GitPatterns:
    if (git := confinement.git) is None:
        return GitPatterns()
    return GitPatterns(
        roots=as_folders(git.roots),
        other_git_dirs=as_folders(git.other_git_dirs),
        judged=git.judged,
        hooks=git.hooks,
        containers=git.containers,
        modules=git.modules,
        lifted_files=frozenset(map(os.fsencode, git.lifted)),
        lifted_folders=as_folders(path for path in git.lifted if not path.endswith("/.git")),
        indexed=as_folders(git.indexed),
        other_hooks=as_folders(git.other_hooks),
    )


def _ignores_case(known: Collection[str]) -> bool:
    for path in known:
        folder, name = os.path.split(path)
        with contextlib.suppress(OSError):
            other = os.path.join(folder, name.swapcase())
            if other != path and os.path.samestat(os.lstat(path), os.lstat(other)):
                return True
    return False
