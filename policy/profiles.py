"""The four built-in profiles."""

from enum import StrEnum

from msgspec import Struct


class Effect(StrEnum):
    ALLOW = "allow"
    ASK = "ask"
    DENY = "deny"

    @property
    def strictness(self) -> int:
        return _STRICTNESS[self]


_STRICTNESS = {Effect.ALLOW: 0, Effect.ASK: 1, Effect.DENY: 2}


def strictest(*effects: Effect) -> Effect:
    return max(effects, key=_STRICTNESS.__getitem__)


class Approval(StrEnum):
    ON_REQUEST = "on-request"
    NEVER = "never"


class Profile(StrEnum):
    """The built-in profiles, from the narrowest to the widest."""

    READ_ONLY = "read-only"
    WORKSPACE_EDIT = "workspace-edit"
    WORKSPACE_WRITE = "workspace-write"
    FULL_ACCESS = "full-access"

    def next(self) -> "Profile":
        """The next wider profile, and after the widest the narrowest."""
        profiles = list(Profile)
        return profiles[(profiles.index(self) + 1) % len(profiles)]


def narrowest(*profiles: Profile) -> Profile:
    return min(profiles, key=list(Profile).index)


class Traits(Struct, frozen=True):
    writes: bool
    commands: Effect
    outside: Effect
    """For a path outside the roots."""
    network: Effect
    """For a host that the policy does not list."""


TRAITS = {
    Profile.READ_ONLY: Traits(False, Effect.DENY, Effect.DENY, Effect.DENY),
    Profile.WORKSPACE_EDIT: Traits(True, Effect.ASK, Effect.DENY, Effect.ASK),
    Profile.WORKSPACE_WRITE: Traits(True, Effect.ALLOW, Effect.ASK, Effect.ASK),
    Profile.FULL_ACCESS: Traits(True, Effect.ALLOW, Effect.ASK, Effect.ALLOW),
}
