"""Resolves a path as a command would see it, and finds what it is on the host.

The two differ because a session has its own /tmp and home, and may have a `workdir` or an image. A
protected path can also have other names, by letter case, a hard link or a bind mount, and is
protected under all of them.
"""

import os
import stat
import unicodedata

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy import git_paths, paths
from stockade.policy.access import Widening
from stockade.policy.confinement import PrivateFolders
from stockade.policy.decision import Consent
from stockade.policy.needs import Capability, Need, PathNeed
from stockade.policy.profiles import Effect
from stockade.policy.relocation import rebased
from stockade.policy.scan import filesystem
from stockade.policy.snapshot import Snapshot
from stockade.policy.survey import HIDING


class Location(Struct, frozen=True):
    """One resolved path, under each of the names that matter."""

    seen: str
    """The canonical path as a command would see it."""
    real: str
    """The canonical path on the host."""
    judged: str
    """What the policy decides on: `real`, or the protected path of which that is an alias."""
    is_private: bool
    """Whether it lies in the session's own /tmp, /dev/shm, home, cache or image."""
    is_fixed: bool = False
    """Whether it is private, but may only be read: a part of the image that cannot change."""

    def needs(self, capability: Capability, *, is_removal: bool = False) -> list[Need]:
        """Return the needs for using the path. An alias needs both names, so only restricts."""
        if self.is_private and not (self.is_fixed and capability is not Capability.READ):
            return [PathNeed(capability, self.seen, is_private=True)]
        names = dict.fromkeys((self.judged, self.real))
        return [PathNeed(capability, name, is_removal=is_removal) for name in names]

    def below(self, relative: str) -> "Location":
        """Return the Location of something that was found beneath this one, resolving nothing."""
        seen, real, judged = (
            os.path.join(p, relative) for p in (self.seen, self.real, self.judged)
        )
        return Location(seen, real, judged, self.is_private, self.is_fixed)


def folded(path: str) -> str:
    """Return the path as a disk that ignores letter case compares it."""
    return unicodedata.normalize("NFD", path).casefold()


class View:
    """Resolves paths as a command would see them, under one Snapshot."""

    def __init__(self, snapshot: Snapshot, private: PrivateFolders | None, home: str) -> None:
        self.snapshot, self.private = snapshot, private
        self.policy, self.survey = policy, survey = snapshot.policy, snapshot.survey
        self._home = private.tilde if private else home
        self._shadows = private.shadows if private and paths.SHADOWED else {}
        self._own = private.writable if private else ()
        links = (link for link, _ in policy.links)
        self._roots = {*policy.readable, *policy.sockets, *survey.read, *links, *self._own}
        self._relocation = relocation = private.relocation if private else None
        self._moved: dict[str, str] = {}
        self.workdir = policy.workspace
        """The workspace as commands see it."""
        if private and relocation:
            self.workdir = relocation.for_commands(policy.workspace)
            self._moved = private.on_host({*self._roots, *private.readable, *policy.devices})
        held = (*survey.protected, *policy.write, policy.workspace)
        self._holders = {folded(step): step for path in held for step in paths.lineage(path)}
        self._by_case = {folded(path): path for path in survey.protected}
        self._by_inode: dict[tuple[int, int], str] = {}
        for path in survey.protected.keys() - survey.missing.values():
            try:
                status = os.lstat(path)
            except OSError:
                continue
            # Writing replaces a file, so a second name for a read-only one does it no harm.
            if stat.S_ISDIR(status.st_mode) or survey.protected[path][0] in HIDING:
                self._by_inode[status.st_dev, status.st_ino] = path

    def locate(self, path: str, *, follow: bool = True) -> Location:
        """Resolve a path as an agent gave it. Unless `follow`, a final link stands for itself."""
        spelled = paths.absolute(path, self.workdir, self._home)
        if self._relocation and spelled.startswith(self._relocation.files):
            spelled = self._relocation.for_commands(spelled)
        above, name = os.path.split(spelled.rstrip("/"))
        if follow or name in ("", ".", ".."):
            seen = filesystem.resolve(spelled, self._on_host).real
        else:
            seen = os.path.join(filesystem.resolve(above, self._on_host).real, name)
        real = self._on_host(seen)
        is_own = real != seen and not paths.within(real, self.policy.anchor)
        if is_own or paths.nearest(seen, self._own):
            return Location(seen, real, real, is_private=True, is_fixed=self._is_fixed(seen))
        return Location(seen, real, self.protected_name(real), is_private=False)

    def _is_fixed(self, seen: str) -> bool:
        """Return whether a private path is in an image that is read-only, or leads to a root."""
        if not (self.private and self._moved):
            return False
        is_in_image = paths.nearest(seen, self._moved) == "/"
        return (is_in_image and not self.private.writes_image) or any(
            paths.within(place, seen) for place in self._moved
        )

    def needs_to_remove(self, place: Location) -> list[Need]:
        """Return the needs for removing a place.

        The session may change what is in its private folders, but not remove the folders
        themselves, since sandboxes are built from them.
        """
        if place.real in (*self._own, *self._shadows.values()):
            return [PathNeed(Capability.WRITE, place.real, is_removal=True)]
        return place.needs(Capability.WRITE, is_removal=True)

    def _on_host(self, path: str) -> str:
        """Return where a path of the sandbox is on the host."""
        if paths.nearest(path, self._moved):
            return rebased(path, self._moved)
        shadow = paths.nearest(path, self._shadows)
        if shadow is None or path in self._roots or paths.holder(path, self._roots):
            return path
        private = self._shadows[shadow] + path.removeprefix(shadow)
        leads_to_root = any(paths.within(root, path) for root in (*self._roots, *self._moved))
        if path == shadow or (filesystem.exists_exactly(private) and not leads_to_root):
            return private
        # A folder that only the host has, or that the session has only as the way to a root, is
        # meant as the host's. Saying so is better than making a private double of it.
        top = shadow + "/" + path.removeprefix(shadow).split("/")[1]
        if leads_to_root or (
            top != path and os.path.isdir(top) and self._is_only_hosts(path, shadow)
        ):
            return path
        return private

    def _is_only_hosts(self, path: str, shadow: str) -> bool:
        """Return whether the private `shadow` has no folder above the path, roots aside."""
        for step in paths.lineage(os.path.dirname(path)):
            if step == shadow or any(paths.within(root, step) for root in self._roots):
                break
            own = self._shadows[shadow] + step.removeprefix(shadow)
            if os.path.isdir(own) and filesystem.exists_exactly(own):
                return False
        return True

    def protected_name(self, path: str) -> str:
        """Return the name by which the policy knows a path, which is usually the path itself.

        A protected path can have other names by letter case, a hard link or a bind mount. A root,
        or a folder that holds something protected, can have them by letter case.
        """
        for step in paths.lineage(path):
            if step in self.survey.protected:
                continue
            twin = self._by_case.get(key := folded(step))
            try:
                status = os.lstat(step)
                if not (twin and _is_same_name(step, twin)):
                    twin = self._by_inode.get((status.st_dev, status.st_ino))
                holder = self._holders.get(key, step)
                if not twin and holder != step and os.path.samestat(status, os.lstat(holder)):
                    twin = holder
            except OSError:
                twin = twin if twin and _is_same_name(step, twin) else None
            if twin:
                return twin + path.removeprefix(step)
        if (start := path.lower().find("/.git")) >= 0 and path.lower() != path:
            twin = path[:start] + path[start:].lower()
            if twin != path and self.is_git_control(twin) and _is_same_name(path, twin):
                return twin
        return path

    def is_git_control(self, path: str) -> bool:
        """Return whether git's patterns protect the path, be its repository surveyed or not."""
        git = self.survey.git
        if not (git and paths.nearest(path, git.roots)):
            return False
        return any(git_paths.controls(git, step, path) for step in paths.lineage(path))

    def may_read(
        self, place: Location, granted: Widening, status: os.stat_result | None = None
    ) -> bool:
        """Return whether something that was found beneath an allowed folder may be read too.

        With its `status`, a hard link to a hidden file is recognised. Nobody is asked for approval.
        """
        if place.is_private and not paths.within(place.real, self.policy.anchor):
            return True
        place = replace(place, is_private=False)  # the workspace can lie in a folder of the image
        needs, consent = place.needs(Capability.READ), Consent(granted)
        if status and (twin := self._by_inode.get((status.st_dev, status.st_ino))):
            needs.append(PathNeed(Capability.READ, twin))
        return all(self.snapshot.decide(need, consent).effect is Effect.ALLOW for need in needs)

    def shown(self, place: Location) -> str:
        """Return the path as results show it: relative to the workspace if it lies in it."""
        if paths.within(place.seen, self.workdir):
            return place.seen[len(self.workdir) + 1 :] or "."
        return place.seen


def _is_same_name(path: str, twin: str) -> bool:
    """Return whether the disk ignores the difference in case of two paths. In doubt, it does."""
    differing = [
        (a, b) for a, b in zip(paths.lineage(path), paths.lineage(twin), strict=False) if a != b
    ]
    for ours, theirs in differing:
        if os.path.basename(ours) == os.path.basename(theirs):
            continue
        folder = next(
            step for step in paths.lineage(os.path.dirname(theirs)) if os.path.isdir(step)
        )
        try:
            names = set(os.listdir(folder))
        except OSError:
            continue
        sample = next((n for n in names if n.isascii() and n.swapcase() != n), None)
        if sample and (
            sample.swapcase() in names or not os.path.lexists(f"{folder}/{sample.swapcase()}")
        ):
            return False
    return True
