"""Keeps a Move or a Copy from creating a protected name that was not approved.

A command can change the source, or a draft, at any moment. So what the plan saw there only says
whom to ask. What is enforced depends on the two paths alone:

    guarded     A protected name could lie beneath the destination, as beneath `.vscode` or `.git`.
                Each entry is checked as it is made there, and nothing is renamed into place.
    crossing    The source lies where git's patterns do not apply, such as /tmp, and the destination
                where they do. Each entry is checked as it is copied to a draft, in which the
                patterns keep commands from adding a control file.
    otherwise   Whatever is in the source may be in the destination too, so it can be renamed.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator

import trio

from stockade.broker.files.view import Location, View, folded
from stockade.policy import git_paths, paths
from stockade.policy.access import Widening
from stockade.policy.decision import Consent
from stockade.policy.needs import Capability, Need, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.rules.globs import Pattern


def holds_protected_names(view: View, place: Location) -> bool:
    """Return whether a folder or a link at this place could bring a protected name with it."""
    if place.is_private:
        return False
    bases = [pattern.base for pattern in _globs(view) if not os.path.isdir(pattern.base)]
    here = folded(place.judged)
    return _is_git_container(view, place.judged) or any(
        paths.within(folded(path), here)
        for path in (*bases, *(os.path.dirname(p) for p in view.survey.missing.values()))
    )


def _is_git_container(view: View, path: str) -> bool:
    git = view.survey.git
    if not (git and paths.nearest(path, git.roots)):
        return False
    patterns = (git.containers, git.modules)
    return any(re.search(pattern, name) for pattern in patterns for name in (path, path.lower()))


def _is_in_git_folder(view: View, place: Location) -> bool:
    git = view.survey.git
    return bool(git and not place.is_private and git_paths.is_in_git_folder(git, place.judged))


def _globs(view: View) -> list[Pattern]:
    return [pattern for pattern in view.policy.deny + view.policy.read_only if pattern.glob]


class Arrival:
    """Judges what one source would become at one destination."""

    def __init__(self, view: View, source: Location, destination: Location) -> None:
        self._view, self.source, self.destination = view, source, destination
        roots = view.survey.git.roots if view.survey.git else ()
        self._is_from_inside, is_to_inside = (
            not place.is_private and bool(paths.nearest(place.judged, roots))
            for place in (source, destination)
        )
        self.is_guarded = (
            holds_protected_names(view, destination)
            or _is_in_git_folder(view, destination)
            or (not destination.is_private and any(map(self._gains_matches, _globs(view))))
        )
        self.may_be_renamed = not self.is_guarded and (self._is_from_inside or not is_to_inside)

    def _gains_matches(self, pattern: Pattern) -> bool:
        """Return whether the glob could match beneath the destination, but not the source."""
        here, base = self.destination.judged, pattern.base
        if not paths.within(here, base):
            return paths.within(base, here)
        if re.fullmatch(r"\*\*/[^/]+", pattern.glob):  # it matches a name at any depth
            return here == base or not paths.within(self.source.judged, base)
        return pattern.depth is None or here.removeprefix(base).count("/") <= pattern.depth

    def needs_at_hand(self) -> list[Need]:
        """Return a need for each reserved name that would arrive, without listing the source."""
        source, destination = self.source.real, self.destination.judged
        needs: list[Need] = []
        for path in sorted(set(self._view.survey.missing.values())):
            if not self.destination.is_private and paths.within(path, destination):
                twin = source + path.removeprefix(destination)
                on_the_way = (step for step in paths.lineage(twin) if paths.within(step, source))
                if os.path.lexists(twin) or any(map(os.path.islink, on_the_way)):
                    needs.append(PathNeed(Capability.WRITE, path))
        return needs

    def needs_beneath(self) -> list[Need]:
        """Return the needs of the entries that could not simply be made there."""
        if self.may_be_renamed and not _globs(self._view):
            return []
        needs = (need for entry in self.entries() for need in self._needs(*entry) or ())
        return [need for need in needs if not self._allows(need, Widening())]

    def entries(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the relative path and the status of the source and of all that is in it."""
        pending = [""]
        while pending:
            trio.from_thread.check_cancelled()
            relative = pending.pop()
            path = _below(self.source, relative).real
            with contextlib.suppress(OSError):  # copying reports it
                yield relative, (status := os.lstat(path))
                if stat.S_ISDIR(status.st_mode):
                    pending += [os.path.join(relative, name) for name in os.listdir(path)]

    def permits(self, granted: Widening, relative: str, status: os.stat_result) -> bool:
        """Return whether an entry may be read from the source, and made at the destination."""
        needs = self._needs(relative, status)
        return (
            needs is not None
            and all(self._allows(need, granted) for need in needs)
            and self._view.may_read(_below(self.source, relative), granted, status)
        )

    def _allows(self, need: Need, granted: Widening) -> bool:
        return self._view.snapshot.decide(need, Consent(granted)).effect is Effect.ALLOW

    def _needs(self, relative: str, status: os.stat_result) -> list[Need] | None:
        """Return what it takes to make one entry, or None if no approval would do."""
        view, place = self._view, _below(self.destination, relative)
        if place.is_private:
            return []
        path = place.judged
        if self.is_guarded or ".git" in relative.lower():
            path = view.protected_name(path)
        is_link, is_folder = stat.S_ISLNK(status.st_mode), stat.S_ISDIR(status.st_mode)
        # A repository that comes whole from inside the patterns holds nothing that is unjudged.
        is_judged = self._is_from_inside and "/.git/" in f"/{relative}/"
        is_named = paths.nearest(path, view.survey.protected) or any(
            pattern.covers(path) for pattern in _globs(view)
        )
        if not is_named and (is_judged or (is_folder and path.endswith("/.git"))):
            return []
        if is_link and _is_git_container(view, path) and not path.endswith("/.git"):
            return None
        if is_link and not is_named and _is_in_git_folder(view, place):
            return None  # git on the host would write through it
        missing = view.survey.missing.values() if is_link else ()
        beneath = [name for name in missing if paths.within(folded(name), folded(path))]
        return [PathNeed(Capability.WRITE, name) for name in (path, *beneath)]


def _below(place: Location, relative: str) -> Location:
    return place.below(relative) if relative else place
