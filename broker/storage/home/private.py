"""Gives a session's commands their PrivateFolders, and makes again what has been removed."""

import contextlib
import os
import pwd
import re
import shutil
import sys
from collections.abc import Iterator

import trio

from stockade.broker.storage import folders
from stockade.broker.storage.home import agent_settings, logins, record
from stockade.broker.storage.home.claims import Claim
from stockade.broker.storage.home.plan import HomePlan, plan
from stockade.broker.storage.session_folders import SessionFolders
from stockade.policy import defaults, paths
from stockade.policy.access import Widening
from stockade.policy.model import Policy
from stockade.policy.private_folders import PrivateFolders
from stockade.policy.relocation import Relocation
from stockade.policy.scan import filesystem
from stockade.policy.scan.tools import settings
from stockade.policy.scan.tools.settings import ToolSettings

_WITH_STAND_INS = ("auto", "linux", "linux-landlock", "docker")
_PASSWD, _MAX_PASSWD = "/etc/passwd", 1 << 24
# What tools say when they fail for want of a login, a certificate, a store or the right program.
_MAY_LACK_A_SETTING = (
    r"(?i)\bE?40[137]\b|unauthori[sz]ed|forbidden|authenticat|certificate|registry|mirror"
    r"|matching distribution|unexpected.store|command not found|unsupported.engine"
)


class Homes:
    """Holds a session's claims: one for its policy, and one for each command that has grants."""

    def __init__(self, session: SessionFolders, backend: str) -> None:
        self._session, self.host = session, session.host
        self._has_stand_ins = sys.platform == "linux" and backend in _WITH_STAND_INS
        self._policy: Policy | None = None
        self._relocation = session.relocation
        self._tools, self._settings = ToolSettings(), ""
        self._usual: tuple[Claim, PrivateFolders] | None = None
        self._needed: tuple[str, ...] = ()
        """The paths that `_usual` rests on, which are checked before each command."""
        self._latest: Claim | None = None
        self._logins: logins.Logins | None = None
        self._troubles: dict[str, None] = {}
        self._told: set[str] = set()
        self._told_before: list[str] | None = None

    @property
    def relocation(self) -> Relocation | None:
        """Where commands find the session's files, if not at the host's paths."""
        return self._session.relocation

    def news(self, failure: str) -> list[str]:
        """Return the lines that say what the home lacks, each once in a session.

        One that the workspace's last session gave too is held back until `failure`, the output of
        a command that failed, suggests that a setting was missed.
        """
        lines = [*self._tools.notices, *self._troubles]
        if not self._policy or self._told.issuperset(lines):
            return []
        if self._told_before is None:
            self._told_before = self.recall(self._policy, "notices")
            self.remember("notices", lines)
        is_relevant = re.search(_MAY_LACK_A_SETTING, failure)
        due = [line for line in lines if is_relevant or line not in self._told_before]
        due = [line for line in due if line not in self._told]
        self._told.update(due)
        return due

    def recall(self, policy: Policy, topic: str) -> list[str]:
        """Return the notes on a topic that earlier sessions stored for the workspace."""
        with contextlib.suppress(OSError):
            if found := record.read(f"{self._lasting(policy)}/{record.RECORD}"):
                return found.notes.get(topic, [])
        return []

    def remember(self, topic: str, notes: list[str]) -> None:
        """Store notes on a topic for later sessions, where commands cannot change them."""
        if self._latest:
            self._latest.remember(topic, notes)

    def _lasting(self, policy: Policy) -> str:
        return record.folder_for(self.host.cache, policy)

    def mend(self) -> None:
        """Start over if a cleaner has removed any of the folders, or a file that commands need."""
        if not (self._session.is_intact() and all(os.access(p, os.F_OK) for p in self._needed)):
            self._session.make_again()
            self.close()
            self._policy = None

    def private(self, policy: Policy) -> PrivateFolders | None:
        """Return the folders of the policy's commands, or None if they use the host's own.

        The result is the same object for as long as sandboxes that were built on it are good.
        """
        self.mend()
        if not policy.has_defaults:
            return None
        self._follow(policy)
        if self._usual is None:
            claim = self._claim(policy, plan(self.host, policy, Widening(), self._tools))
            with contextlib.ExitStack() as undo:
                undo.callback(claim.release)
                if policy.agent:
                    claim.remember("agent", [policy.agent.name])
                    notices = agent_settings.merge_settings(claim, policy, self.host)
                    self._troubles |= dict.fromkeys(notices)
                    self._logins = logins.Logins(self.host, policy.agent, claim)
                    self._logins.synchronise()
                private = self._folders(policy, Widening(), claim, self._settings)
                undo.pop_all()
            self._usual = claim, private
            shim = f"{private.settings}/{folders.NODE_SHIM}"
            self._needed = (claim.marker, shim, *private.writable)
        return self._usual[1]

    @contextlib.contextmanager
    def widened(
        self, policy: Policy, widening: Widening, *, is_alone: bool
    ) -> Iterator[PrivateFolders | None]:
        """Give the folders of one command that has grants, in whose home those appear too.

        `is_alone` says that the session has no other command, so that its own claim can give way.
        """
        if not self.private(policy):
            yield None
            return
        with contextlib.ExitStack() as stack:
            if is_alone:
                self.close()
                stack.callback(self._claim_again)
            claim = self._claim(policy, plan(self.host, policy, widening, self._tools))
            stack.callback(claim.release)
            stack.callback(folders.remove_tree, own := self._new_settings())
            yield self._folders(policy, widening, claim, own)

    def _claim_again(self) -> None:
        """Take back the session's own claim, without which its home could be cleaned away."""
        if self._policy:
            with contextlib.suppress(OSError):  # the next command tries again, and reports it
                self.private(self._policy)

    def close(self) -> None:
        """Release the claim of the session's policy. `private` makes another if it is called."""
        if self._usual:
            (claim, _), self._usual, self._needed = self._usual, None, ()
            claim.release()
            if self._logins:  # after the release, which brings over what an overlay had
                self._logins.synchronise()
                self._logins = None

    async def follow_logins(self) -> None:
        """Keep an agent's login in step with its other workspaces', until cancelled."""
        while True:
            await trio.sleep(logins.PAUSE)
            if self._logins:
                self._logins.synchronise()

    def _follow(self, policy: Policy) -> None:
        if policy is not self._policy or self._session.relocation is not self._relocation:
            self.close()
            self._relocation = relocation = self._session.relocation
            if relocation and relocation.has_image and policy.is_temporary:
                self._tools = ToolSettings()  # the image has tools and settings of its own
            else:
                has_stores = self._has_stand_ins and not policy.image
                self._tools = settings.collect(self.host, policy, has_stores=has_stores)
            self._policy, self._settings = policy, self._new_settings()

    def _new_settings(self) -> str:
        return f"{self._session.folder}/settings-{os.urandom(3).hex()}"

    def _claim(self, policy: Policy, wanted: HomePlan) -> Claim:
        """Claim the workspace's folder, or else one that lasts only as long as the session."""
        whose, claim = (policy.workspace, record.is_read_only(policy)), None
        if not paths.nearest(policy.anchor, self.host.runtimes):
            try:
                claim = Claim(self._lasting(policy), *whose, wanted)
            except OSError as error:
                if error.errno in filesystem.EXHAUSTED:
                    raise
                trouble = f"The private home will not outlast this session ({error})."
                self._troubles[trouble] = None
        passing = f"{self._session.folder}/{record.name_for(policy)}"
        claim = self._latest = claim or Claim(passing, *whose, wanted)
        for place, failure in claim.failures.items():
            self._troubles[
                f"~/{place} is missing from the private home ({failure.strerror}); "
                f"`stockade clean {policy.workspace}` starts that home afresh."
            ] = None
        return claim

    def _folders(
        self, policy: Policy, widening: Widening, claim: Claim, own: str
    ) -> PrivateFolders:
        """Write the broker's own files in the folder `own`, and describe it all for a backend."""
        os.makedirs(own, mode=0o700, exist_ok=True)
        if not os.path.exists(shim := f"{own}/{folders.NODE_SHIM}"):
            shutil.copyfile(folders.NODE_SHIM_SOURCE, shim)
        home, stand_ins, relocation = f"{claim.root}/home", {}, self._relocation
        variables = dict(self._session.variables) | dict(self._tools.variables)
        if "pyenv" in dict(policy.env).get("PATH", ""):
            variables["PYENV_HOOK_PATH"] = f"{own}/pyenv"
            if not os.path.exists(hook := f"{own}/pyenv/exec/no-rehash.bash"):
                os.makedirs(os.path.dirname(hook), exist_ok=True)
                shutil.copyfile(folders.PYENV_HOOK_SOURCE, hook)
        owns_image = relocation is not None and relocation.has_image and not relocation.is_shared
        writes_image = owns_image and bool(policy.write)
        granted = {*policy.read, *policy.lifted, *widening.read, *widening.write}
        writable = {*policy.write, *widening.write}
        if paths.nearest(f"{self.host.home}/.cache", writable):
            variables["XDG_CACHE_HOME"] = f"{home}/.cache"
        seen_home = self.host.home if paths.nearest(self.host.home, writable) else home
        if writes_image and policy.is_temporary:
            seen_home = defaults.image_home(policy.root)
        variables["HOME"] = seen_home
        for seen, name in self._tools.stores.items():
            if _may_stand_in(seen, policy, granted, writable):
                stand_ins[seen] = f"{claim.folder}/stores/{name}"
                os.makedirs(stand_ins[seen], mode=0o700, exist_ok=True)
        stores = (*stand_ins.values(), *claim.behind)
        for former in self._session.former_homes:  # a copied link or script may name one
            stand_ins |= {f"{former}/{name}": f"{claim.root}/{name}" for name in ("home", "cache")}
        passwd = filesystem.canonical(_PASSWD)
        if (
            self._has_stand_ins
            and not policy.image
            and _may_stand_in(passwd, policy, granted, writable)
        ):
            stand_ins[passwd] = f"{own}/passwd-{os.path.basename(claim.root)}"
            if not os.path.exists(stand_ins[passwd]):
                folders.put(stand_ins[passwd], _passwd_with(seen_home))
        elif '"' not in seen_home:  # Java goes by the passwd entry, and not by HOME
            options = variables.get("JAVA_TOOL_OPTIONS", "")
            variables["JAVA_TOOL_OPTIONS"] = f'-Duser.home="{seen_home}" {options}'.rstrip()
        return PrivateFolders(
            home,
            f"{claim.root}/cache",
            self._session.tmp,
            self._session.shm,
            settings=own,
            stores=stores,
            stand_ins=tuple(stand_ins.items()),
            pinned=claim.pinned,
            variables=tuple(variables.items()),
            var_tmp="" if paths.nearest("/var/tmp", granted) else self._session.var_tmp,
            relocation=relocation,
            writes_image=writes_image,
        )


def _may_stand_in(path: str, policy: Policy, granted: set[str], writable: set[str]) -> bool:
    """Return whether the policy says nothing of a path that a stand-in would contradict."""
    return not (
        paths.nearest(path, {*writable, *policy.own})
        or any(paths.within(root, path) for root in granted)
        or any(pattern.covers(path) for pattern in (*policy.deny, *policy.hide))
        # Nothing can be mounted at a missing path of a read-only root.
        or (paths.nearest(path, {*granted, *policy.system}) and not os.path.exists(path))
    )


def _passwd_with(home: str) -> bytes:
    """Return the host's passwd file, with `home` in the entry of the user who runs Stockade."""
    uid, name, shown, shell = os.getuid(), "user", "", "/bin/sh"
    with contextlib.suppress(KeyError):  # a user from a directory service is not in the file
        name, _, _, _, shown, _, shell = pwd.getpwuid(uid)
    lines = (filesystem.read_regular(_PASSWD, _MAX_PASSWD) or b"").splitlines(keepends=True)
    ours = os.fsencode(f"{name}:x:{uid}:{os.getgid()}:{shown}:{home}:{shell}\n")
    return ours + b"".join(line for line in lines if not line.startswith(os.fsencode(f"{name}:")))
