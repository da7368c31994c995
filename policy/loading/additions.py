"""Works out the rules and routes that remembered entries and the user's registry logins add.

They depend on the rest of the policy, since they must not stop anything that works without them:

- A host that is allowed whole gets no `http` rule, and so stays a tunnel.
- A login that nobody has approved gets a route, which asks, only where its host would have asked
  anyway. A registry that is allowed already goes on being used without the login, as is one that
  no setting names: a login to npm's default registry is mostly for publishing.
- Without the `https` extra they are left out, and the session starts all the same.
"""

import importlib.util
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stockade.policy import network
from stockade.policy.loading import remembered
from stockade.policy.loading.layers import Layer
from stockade.policy.loading.remembered import Entry, Kind
from stockade.policy.model import Policy
from stockade.policy.needs import HostNeed
from stockade.policy.profiles import Approval, Effect
from stockade.policy.rules import hosts
from stockade.policy.rules.http import DOWNLOADS, HttpRule
from stockade.policy.rules.routes import Route
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.scan.tools import registries
from stockade.policy.settings import Settings, given

SOURCE = "your npm or pip settings"
"""How `stockade policy show` cites a login that has not been approved."""


def layers_for(
    policy: Policy, entries: Sequence[Entry], host: HostEnvironment
) -> tuple[list[Layer], list[str]]:
    """Return the layers to add to a policy that was built without them, and any notices."""
    if policy.has_open_network:
        return [], []
    kinds = (Kind.DOWNLOAD, Kind.HTTP, Kind.GIT, Kind.REGISTRY)
    entries = [e for e in entries if e.kind in kinds and not remembered.problem_with(e)]
    usable = registries.usable(host, policy)
    found, notices = [login.route for login in usable], []
    if (entries or found) and importlib.util.find_spec("cryptography") is None:
        useless = [entry for entry in entries if _is_inspected(policy, entry)]
        notices = [
            f"`{remembered.SOURCE} {entry.kind} {entry.resource}` does nothing without the `https` "
            "extra; run `./install` again."
            for entry in useless
        ]
        entries, found = [entry for entry in entries if entry not in useless], []
    written = {route.endpoint for route in policy.credentials}
    found = [route for route in found if route.endpoint not in written]
    named = hosts.HostRules(entry.resource for entry in entries if entry.kind is Kind.REGISTRY)
    approved = [replace(route, effect="allow") for route in found if named.match(*route.endpoint)]
    offered = [r for r in found if not named.match(*r.endpoint) and _is_offered(policy, r)]
    if offered:
        in_use = registries.installed_from(host, policy.anchor, usable)
        offered = [route for route in offered if route in in_use]
    logins = [route for route in (*policy.credentials, *approved) if route.secret_from]
    allowed = Settings(
        http=tuple(_http_rules(policy, entries, logins)) or None,
        git=tuple(remembered.git_rule(e) for e in entries if e.kind is Kind.GIT) or None,
        credentials=tuple(approved) or None,
    )
    layers = (
        Layer(remembered.SOURCE, allowed),
        Layer(SOURCE, Settings(credentials=tuple(offered) or None)),
    )
    return [layer for layer in layers if given(layer.settings)], notices


def _is_inspected(policy: Policy, entry: Entry) -> bool:
    if entry.kind is not Kind.GIT:
        return True
    return replace(policy, git=(remembered.git_rule(entry),)).needs_tls


def _reaching(policy: Policy, host: str, port: int) -> Effect:
    return network.connection(policy, HostNeed(hosts.endpoint(host, port))).effect


def _is_offered(policy: Policy, route: Route) -> bool:
    return (
        policy.approval is not Approval.NEVER and _reaching(policy, *route.endpoint) is Effect.ASK
    )


def _http_rules(
    policy: Policy, entries: Sequence[Entry], logins: Sequence[Route]
) -> Iterator[HttpRule]:
    """Yield the entries' rules, apart from those for a host that is allowed whole.

    That does not let a registry's login upload, so a rule for such a request stays.
    """
    with_a_login = {route.endpoint for route in logins}
    for rule in (rule for entry in entries for rule in remembered.http_rules(entry)):
        try:
            place = hosts.parse_endpoint(rule.host)
        except ValueError:  # a wildcard or a range
            yield rule
            continue
        is_whole = _reaching(policy, *place) is Effect.ALLOW and not policy.has_rules(*place)
        if not is_whole or (place in with_a_login and rule.methods != DOWNLOADS):
            yield rule
