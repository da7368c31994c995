"""Records what reviewers have approved. Grants live in memory only, and end with the session."""

import secrets
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from stockade.policy.access import Widening
from stockade.policy.decision import NO_CONSENT, Consent
from stockade.policy.needs import Capability, HostNeed, Need
from stockade.policy.rules.commands import Words
from stockade.policy.rules.hosts import WEB_PORTS

_WHILE_RUNNING = (Capability.CONNECT, Capability.HTTP, Capability.GIT)


class Scope(StrEnum):
    """How long an approval lasts: for one attempt, for the session, or for the workspace."""

    ONCE = "once"
    SESSION = "session"
    ALWAYS = "always"


class Ticket(Struct, frozen=True):
    """Identifies one attempt at one action, so that a one-time grant serves nothing else."""

    id: str
    action: str
    """The kind of action: `run`, `file` or `external`."""
    digest: str
    """A digest of the action's arguments."""


class Grant(Struct, frozen=True):
    """One approved need. It lapses when it expires, or when the policy's version changes."""

    id: str
    session: str
    ticket: Ticket
    """The action that asked. A grant for the session serves later ones of the same kind too."""
    need: Need
    prefixes: tuple[Words, ...]
    scope: Scope
    policy_version: str
    expires: float

    @property
    def capability(self) -> Capability:
        return self.need.capability

    @property
    def resource(self) -> str:
        return self.need.resource


class Grants:
    """The grants of one session. No method waits, so each is atomic under Trio."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._grants: dict[str, Grant] = {}

    def __len__(self) -> int:
        return len(self._grants)

    def add(
        self,
        ticket: Ticket,
        need: Need,
        scope: Scope,
        version: str,
        expires: float,
        prefixes: Iterable[Words] = (),
    ) -> Grant:
        """Record an approval and return it. `prefixes` count only in a grant for the session."""
        covered = tuple(prefixes) if scope is Scope.SESSION else ()
        identity = secrets.token_hex(6)
        grant = Grant(identity, self._session, ticket, need, covered, scope, version, expires)
        self._grants[identity] = grant
        return grant

    def live(self, version: str, now: float) -> list[Grant]:
        """Forget the grants that have expired or belong to another policy, and return the rest."""
        self._grants = {
            identity: grant
            for identity, grant in self._grants.items()
            if grant.policy_version == version and now < grant.expires
        }
        return list(self._grants.values())

    def serving(self, ticket: Ticket, version: str, now: float) -> list[Grant]:
        """Return the live grants that this attempt may use: its own, those for always, and those
        for the session that the same kind of action asked for."""
        return [
            grant
            for grant in (self.live(version, now) if self._grants else ())
            if grant.ticket == ticket
            or grant.scope is Scope.ALWAYS
            or (grant.scope is Scope.SESSION and grant.ticket.action == ticket.action)
        ]

    def spend(self, ticket: Ticket, *, keep_hosts: bool = False) -> None:
        """Remove the one-time grants of this ticket.

        A command that is starting passes `keep_hosts`, since it connects while it runs.
        """
        for grant in list(self._grants.values()):
            is_kept = keep_hosts and grant.capability in _WHILE_RUNNING
            if grant.scope is Scope.ONCE and grant.ticket == ticket and not is_kept:
                del self._grants[grant.id]

    def revoke(self, identity: str) -> Grant | None:
        """Remove the grant with this id and return it, or return None if there is none."""
        return self._grants.pop(identity, None)

    def clear(self) -> None:
        self._grants.clear()


def _covered(need: Need) -> list[Need]:
    """Return the needs that a grant satisfies. A host without a port covers 80 and 443."""
    if not (isinstance(need, HostNeed) and need.names_no_port):
        return [need]
    host = need.resource.rpartition(":")[0]
    return [need, *(HostNeed(f"{host}:{port}", is_download=need.is_download) for port in WEB_PORTS)]


def consent(grants: list[Grant]) -> Consent:
    """Summarise grants in the form that `decide` takes."""
    if not grants:
        return NO_CONSENT

    def resources(capability: Capability) -> frozenset[str]:
        return frozenset(grant.resource for grant in grants if grant.capability is capability)

    return Consent(
        Widening(resources(Capability.READ), resources(Capability.WRITE)),
        frozenset(need for grant in grants for need in _covered(grant.need)),
        frozenset(prefix for grant in grants for prefix in grant.prefixes),
    )
