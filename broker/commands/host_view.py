"""Relates the paths that a command used to the host's files, for denial reports."""

import os
import stat

from stockade.broker.result import Denial, DenialKind, Evidence
from stockade.policy import defaults, paths
from stockade.policy.access import Verdict, Widening, judge
from stockade.policy.confinement import Confinement
from stockade.policy.profiles import Effect
from stockade.policy.relocation import rebased
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.snapshot import Snapshot
from stockade.policy.survey import HIDING

_BASIC_DEVICES = {f"/dev/{name}" for name in (*defaults.DEVICES, "ptmx", "pts")}


class HostView:
    """A HostView answers questions about the host's paths, for one command that has ended."""

    def __init__(
        self,
        snapshot: Snapshot,
        confinement: Confinement,
        widening: Widening,
        host: HostEnvironment,
    ) -> None:
        self.policy, self.survey, self._widening = snapshot.policy, snapshot.survey, widening
        self.confinement, self.host = confinement, host
        private = confinement.private
        self.private = (
            {private.home: host.home, private.cache: f"{host.home}/.cache"} if private else {}
        )
        """The command's own home and cache, each with the person's folder that it stands for."""
        self._special_files = {*confinement.sockets, *confinement.devices}
        self.own_folders = (*private.writable, *private.readable) if private else ()
        roots = (*confinement.readable, *confinement.writable)
        self._moved = private.on_host(roots) if private else {}

    def on_host(self, path: str) -> str:
        """Return where a command's path is, if it lies in a `workdir` or an image."""
        return rebased(path, self._moved)

    def meant(self, path: str) -> str | None:
        """Return the host's path that a command was looking for, or None if it had its own.

        A path under the private home stands for the same place under the real one.
        """
        private = self.confinement.private
        path = self.on_host(seen := filesystem.resolve(path, self.on_host).real)
        if paths.within(path, self.policy.anchor):
            return path
        if path != seen:
            return None  # it is the image's
        if self.policy.image and paths.nearest(path, defaults.SYSTEM_ROOTS):
            return path if paths.nearest(path, self.policy.read) else None
        if folder := paths.nearest(path, self.private):
            if os.path.lexists(path):
                return None
            return filesystem.canonical(self.private[folder] + path.removeprefix(folder))
        if paths.nearest(path, self.own_folders):
            return None
        if private and paths.SHADOWED and paths.nearest(path, private.shadows):
            own = rebased(path, private.shadows)
            if not paths.nearest(path, self.policy.readable) and filesystem.exists_exactly(own):
                return None
        return path

    def leads_to_a_root(self, path: str) -> bool:
        """Return whether the command sees the path as a mere parent of a root."""
        roots = (*self.confinement.readable, *self.confinement.writable)
        return any(root != path and paths.within(root, path) for root in roots)

    def is_unseen_secret(self, path: str) -> bool:
        """Return whether the command has no way to tell if this hidden path exists.

        A report must not tell it either. The name of a hidden file in a root can be listed.
        """
        folder = os.path.dirname(path)
        if self.verdict(DenialKind.READ, folder).effect is Effect.ALLOW:
            return False
        return (
            defaults.is_dotenv(os.path.basename(path))
            or any(pattern.covers(path) for pattern in (*self.policy.hide, *self.policy.deny))
            or any(HIDING & {*self.survey.protected.get(step, ())} for step in paths.lineage(path))
        )

    def is_missing_device(self, path: str) -> bool:
        """Return whether the host has a character device there that the command was not given."""
        return (
            self.confinement.private is not None
            and not paths.nearest(path, {*_BASIC_DEVICES, *self.confinement.devices})
            and is_kind(path, stat.S_IFCHR)
        )

    def verdict(self, kind: DenialKind, path: str) -> Verdict:
        return judge(self.policy, self.survey, path, kind is DenialKind.WRITE, self._widening)

    def denial(self, kind: DenialKind, path: str, evidence: Evidence) -> Denial | None:
        """Return the denial of reading or writing a canonical path, or None if that is allowed."""
        verdict = self.verdict(kind, path)
        if verdict.effect is Effect.ALLOW or path in self._special_files:
            return None
        data, folder = self.survey.git_data, None
        if verdict.reason == "outside_roots":  # git needs all of its data, and not one lock file
            if data and paths.within(path, data):
                path = data
            elif kind is DenialKind.WRITE:
                folder = next(filter(is_git_folder, paths.lineage(os.path.dirname(path))), None)
        return Denial(kind, path, evidence, verdict.effect is Effect.ASK, folder)

    def socket_denial(self, path: str, evidence: Evidence) -> Denial | None:
        """Return the denial of connecting to a Unix socket of the host's, if there is one."""
        is_ours = paths.nearest(path, self.confinement.writable) and (
            self.verdict(DenialKind.WRITE, path).effect is Effect.ALLOW
        )
        if is_ours or path in self._special_files or not is_kind(path, stat.S_IFSOCK):
            return None
        return Denial(DenialKind.NETWORK, path, evidence, grantable=False)


def is_git_folder(path: str) -> bool:
    """Return whether the folder holds a repository's data, by the test that git itself makes."""
    return all(os.path.exists(f"{path}/{name}") for name in ("HEAD", "objects", "refs"))


def is_kind(path: str, kind: int) -> bool:
    try:
        return stat.S_IFMT(os.stat(path).st_mode) == kind
    except OSError:
        return False
