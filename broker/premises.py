"""What a session owns on the host's disk."""

import os

import msgspec

from stockade.broker import folders
from stockade.broker.guard.janitor import Janitor
from stockade.policy.confinement import PrivateFolders
from stockade.policy.host import Host
from stockade.policy.model import Policy


class Premises:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._private: dict[str, PrivateFolders] = {}
        for folder in (host.state, host.cache):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        self.folder = folders.make_session(host.runtimes)
        try:
            self.tmp, self.shm = f"{self.folder}/tmp", f"{self.folder}/shm"
            os.mkdir(self.tmp)
            os.mkdir(self.shm)
            self.janitor = Janitor(self.folder)
        except BaseException:
            folders.remove_session(self.folder)
            raise

    def private(self, policy: Policy) -> PrivateFolders | None:
        """The home and cache are kept per policy, so that a narrower one cannot plant code for a
        wider one. The cache outlasts the session, and a change of PATH."""
        if not policy.has_defaults:
            return None
        if policy.version not in self._private:
            key = msgspec.structs.replace(policy, system=(), links=()).digest()
            cache = f"{self._host.cache}/{key}"
            os.makedirs(cache, mode=0o700, exist_ok=True)
            self._private[policy.version] = self._make(policy, cache)
        return self._private[policy.version]

    def _make(self, policy: Policy, cache: str) -> PrivateFolders:
        home = f"{self.folder}/home-{os.urandom(3).hex()}"
        folders.make_home(home, cache, self._host, policy.system)
        return PrivateFolders(home, cache, self.tmp, self.shm)

    def remove(self) -> None:
        try:
            folders.remove_session(self.folder)
        finally:
            self.janitor.dismiss()
