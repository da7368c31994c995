"""The arguments that a session's policy is made from, kept so that it can be made again."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy import defaults, keys, notices, paths
from stockade.policy.actions import Path
from stockade.policy.errors import PolicyError
from stockade.policy.loading import build, environments, layers, pitfalls, roots, spelling
from stockade.policy.loading.layers import Layer, Origin, Stack
from stockade.policy.model import Policy
from stockade.policy.notices import NamedPath
from stockade.policy.profiles import Profile
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import Settings, from_keywords
from stockade.policy.snapshot import Snapshot


class Loaded(Struct, frozen=True):
    """A policy, with what the user should be told about it."""

    policy: Policy
    warnings: Sequence[str]
    named: Sequence[NamedPath]

    def notices(self, snapshot: Snapshot) -> list[str]:
        """Return the warnings, and those that depend on what a scan has found."""
        return [*self.warnings, *notices.without_effect(self.named, snapshot)]


class Source(Struct):
    host: HostEnvironment
    workspace: str
    profile: str | None
    settings: Mapping[str, Any]

    def load(self, parent: Policy | None) -> Loaded:
        """Read the files and make the policy. Raise PolicyError if that cannot be done."""
        raise NotImplementedError

    def _named_paths(self, settings: Settings, workspace: str) -> list[NamedPath]:
        """Return the entries of `read`, `write` and `unprotect`. A Policy keeps only some."""
        return [
            NamedPath(key, os.path.normpath(path), filesystem.canonical(path))
            for key in keys.of_kind(keys.ROOTS)
            for entry in getattr(settings, key) or ()
            for path in [paths.absolute(entry, workspace, self.host.home)]
        ]

    def changed(
        self, profile: str | None, policy: Path | None, settings: Mapping[str, Any]
    ) -> "Source":
        return replace(
            self, profile=profile or self.profile, settings={**self.settings, **settings}
        )


class RootSource(Source):
    policy: Path | None
    is_temporary: bool
    are_flags: bool = False
    """Whether the settings were typed on the command line, where naming a path approves it."""
    agent: str | None = None
    has_history: bool = False
    """Whether the history is on unless the policy says otherwise."""
    seed: str | None = None
    """The canonical folder from which a temporary workspace is filled."""
    forked_from: tuple[str, ...] = ()
    """The workspaces of the sessions that this is a fork of, the first one first."""
    origin: Origin | None = None
    """Set once the workspace's files are known to come from a seed, an image or a fork."""
    stack: Stack | None = None
    """What a temporary session's last load read. Until `changed`, later ones read no file."""

    def load(self, parent: Policy | None) -> Loaded:
        file = None if self.policy is None else os.path.abspath(self.policy)
        if self.seed and not self.origin:
            self.origin = Origin(layers.workspace_file(self.seed))
        if stack := self.stack:
            top = roots.workspace_trail(self.workspace, self.host, self.workspace)
            policy = build.build(top, stack, self.host)
        else:
            policy, stack = build.load(
                self.workspace,
                self.profile,
                file,
                from_keywords(self.settings),
                self.host,
                temporary=self.is_temporary,
                are_flags=self.are_flags,
                agent=self.agent,
                has_history=self.has_history,
                origin=self.origin,
            )
        environments.check(policy, self.seed, self.host.home)
        if self.is_temporary:
            policy = self._as_temporary(policy, stack)
        # Both must mean the same after the broker has changed its directory.
        self.policy = file
        if not os.path.isabs(self.workspace):
            self.workspace = policy.workspace
        named = self._named_paths(keys.merge(x.settings for x in stack.layers), policy.workspace)
        return Loaded(policy, [*stack.notices, *_warnings(policy)], named)

    def _as_temporary(self, policy: Policy, stack: Stack) -> Policy:
        """Keep what later loads must not read anew, and complete a temporary session's policy."""
        if policy.image and not self.stack:  # a relative path was from the current folder
            self.settings = {**self.settings, "image": policy.image}
            pinned = Layer("image", Settings(image=policy.image))
            stack = replace(stack, layers=(*stack.layers, pinned))
        self.stack = stack
        workdir = policy.workdir or (policy.image and defaults.IMAGE_WORKDIR)
        if workdir:
            self.origin = Origin(stack.local)
        seen_at = (*filter(None, [workdir]), *self.forked_from)
        policy = replace(policy, seen_at=seen_at, hides_dotenvs=self.origin is None)
        return environments.with_twins(policy, self.seed)

    def forked(self) -> "RootSource":
        """Return the source of a fork, whose policy is built from what this one last read."""
        assert self.stack
        earlier = (*self.forked_from, self.workspace)
        return replace(self, forked_from=earlier, origin=Origin(self.stack.local))

    def load_temporary(self, make: Callable[[str], str]) -> tuple["RootSource", Loaded]:
        """Load the policy of a temporary session, and return it with the source that has its
        workspace. `make` makes that at a place among the session's files, and returns its path.
        """
        loaded = (source := replace(self, workspace=make(defaults.IMAGE_WORKDIR))).load(None)
        if loaded.policy.image and loaded.policy.workdir:  # it is a folder of the image's
            loaded = (source := replace(source, workspace=make(loaded.policy.workdir))).load(None)
        return source, loaded

    def changed(
        self, profile: str | None, policy: Path | None, settings: Mapping[str, Any]
    ) -> Source:
        changed = super().changed(profile, None, settings)
        return replace(changed, policy=policy or self.policy, stack=None)


class ChildSource(Source):
    def load(self, parent: Policy | None) -> Loaded:
        assert parent is not None
        if self.profile not in (None, *Profile):
            raise PolicyError(f"A child's profile is one of {', '.join(Profile)}.")
        if not paths.within(filesystem.canonical(self.workspace), parent.workspace):
            raise PolicyError(f"A child's workspace must lie in its parent's, {parent.workspace}.")
        if self.settings.get("image") not in (None, parent.image):
            raise PolicyError("A child session has its parent's `image`, and cannot name another.")
        profile = None if self.profile is None else Profile(self.profile)
        written = from_keywords(self.settings)
        for alias in parent.seen_at[:1]:
            written = spelling.relative_to(
                written, alias + self.workspace.removeprefix(parent.anchor)
            )
        settings = spelling.expanded(written, self.workspace)
        policy = build.narrowed(parent, self.workspace, profile, settings, self.host)
        policy = environments.with_twins(policy)
        warnings = pitfalls.warnings([("", written)], policy.workspace, self.host.home)
        return Loaded(policy, warnings, self._named_paths(settings, policy.workspace))

    def changed(
        self, profile: str | None, policy: Path | None, settings: Mapping[str, Any]
    ) -> Source:
        if policy is not None:
            raise PolicyError("A child session takes settings, and no policy file.")
        return super().changed(profile, None, settings)


def _warnings(policy: Policy) -> list[str]:
    found = [
        f"{ceiling.source} has `git` and no `hosts`, so over HTTPS it does not bound pushes to "
        "hosts that no rule names."
        for ceiling in policy.ceilings
        if ceiling.git is not None and all(each.hosts is None for each in policy.ceilings)
    ]
    # An editable install has its own code in one place, and the libraries that it runs in another.
    code = (__file__, sys.prefix)
    roots_of_code = {paths.nearest(filesystem.canonical(p), policy.write) for p in code}
    found += (
        f"Stockade is installed in the writable folder {root}, where a command could change "
        "it; install it elsewhere."
        for root in sorted(filter(None, roots_of_code))
        if policy.has_defaults
    )
    owner = os.stat(policy.workspace)
    if os.getuid() == 0 and policy.write and owner.st_uid != 0 and not owner.st_mode & 0o002:
        found.append(
            f"Commands lack root's powers, and the workspace belongs to user {owner.st_uid}; "
            "to write in it, start Stockade as that user."
        )
    return found
