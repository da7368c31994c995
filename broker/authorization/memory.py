"""Keeps a session's "always" answers for later sessions of its workspace."""

import contextlib

from msgspec.structs import replace

from stockade.policy import paths
from stockade.policy.errors import PolicyError
from stockade.policy.loading import remembered
from stockade.policy.loading.remembered import Entry, Kind
from stockade.policy.messages import Reason
from stockade.policy.model import Policy
from stockade.policy.needs import ExternalNeed, GitNeed, HostNeed, HttpNeed, Need
from stockade.policy.rules import hosts, http, routes
from stockade.policy.rules.git import Remote
from stockade.policy.rules.logins import LoginRoute
from stockade.policy.scan.environment import HostEnvironment

# A rule that asks is stricter than an entry, so a later session would ask again.
_ASKS_EACH_TIME = ("http_rule", "external_rule", "ceiling")


class Memory:
    """A session's view of its workspace's remembered answers.

    The entries that were there at the start are part of the policy. One that is added later, as by
    `stockade allow` in another terminal, answers this session's questions instead.
    """

    def __init__(self, store: remembered.Store, policy: Policy) -> None:
        """A child may have been narrowed on purpose, so no entry answers for it."""
        self._store, self._policy = store, policy
        self._at_start = None if policy.parent else set(store.entries())

    def can_keep(self, need: Need, reason: Reason) -> bool:
        """Return whether an entry would stop the question that a decision has this reason for.

        If not, "always" must not be offered, and what `has_learnt` says must not answer it.
        """
        return reason not in _ASKS_EACH_TIME and self._entry_for(need) is not None

    def keep(self, need: Need) -> None:
        """Remember a need. Raises PolicyError if it cannot be stored."""
        self._store.add(filter(None, [self._entry_for(need)]))

    def forget(self, need: Need) -> None:
        self._store.remove(filter(None, [self._entry_for(need)]))

    def has_learnt(self, need: Need) -> bool:
        """Return whether an entry that was added since the start allows the need."""
        wanted = self._entry_for(need)
        return wanted is not None and any(
            entry == wanted or self._covers(entry, need, wanted) for entry in self._learnt()
        )

    def has_learnt_download(self, need: Need) -> bool:
        """Return whether such an entry allows downloads from the host of a connection."""
        return isinstance(need, HostNeed) and self.has_learnt(replace(need, is_download=True))

    def _learnt(self) -> list[Entry]:
        if self._at_start is not None:
            with contextlib.suppress(PolicyError):  # the person is asked, as without the file
                added = set(self._store.entries()) - self._at_start
                return [entry for entry in added if not remembered.problem_with(entry)]
        return []

    def _entry_for(self, need: Need) -> Entry | None:
        if isinstance(need, ExternalNeed) and need.effect == routes.EFFECT:
            for route in self._policy.credentials:
                if route.upstream == need.resource and isinstance(route, LoginRoute):
                    return Entry(Kind.REGISTRY, route.authority)
        return remembered.entry_for(need)

    def _covers(self, entry: Entry, need: Need, wanted: Entry) -> bool:
        """A path counts only as itself, since a folder's entry lifts no protection beneath it."""
        if isinstance(need, GitNeed):
            return entry.kind is Kind.GIT and _permits(entry, need)
        if isinstance(need, HttpNeed):
            if entry.kind is Kind.HOST:  # that lifts no rule, and lets no registry's login upload
                is_plain = not self._policy.has_http_rules(need.host, need.port)
                is_named = hosts.HostRules([entry.resource]).match(need.host, need.port)
                return bool(is_named) and is_plain and not need.is_for_route
            rules = http.HttpRules(remembered.http_rules(entry))
            return rules.match(need.method, need.host, need.port, need.path) is not None
        is_wider = wanted.kind is Kind.DOWNLOAD and entry.kind is Kind.REGISTRY
        if wanted.kind in remembered.HOST_KINDS and (entry.kind is wanted.kind or is_wider):
            named = hosts.HostRules([entry.resource])
            ends = (hosts.parse_endpoint(wanted.resource, usual) for usual in hosts.WEB_PORTS)
            return all(named.match(*end) for end in ends)
        return False


def memory_for(policy: Policy, host: HostEnvironment) -> Memory | None:
    """Return None for a temporary workspace, or a child's subfolder. Neither is opened again."""
    if policy.workspace != policy.anchor or paths.nearest(policy.anchor, host.runtimes):
        return None
    return Memory(remembered.Store(host.state, policy.workspace), policy)


def _permits(entry: Entry, need: GitNeed) -> bool:
    rule = remembered.git_rule(entry)
    is_named = Remote.parse(rule.remote).identity == need.remote.identity
    return is_named and (not need.ref or rule.may_push(need.ref))
