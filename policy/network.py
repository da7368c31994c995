"""Decides what may be done on the network: a connection, an HTTP request, a fetch or a push.

Each function judges by one policy, without regard to its ancestors, in this order:

1. `deny_hosts`, a profile without a network, and the ceilings deny.
2. A local address that nothing names is denied and never asks, which guards against SSRF.
3. The `git` and `http` rules of a host decide, if it has any. What none of them matches asks.
4. Any other host is allowed if `hosts` lists it, and otherwise asks.
"""

from collections.abc import Container

from msgspec.structs import replace

from stockade.policy.access import Verdict
from stockade.policy.model import Ceiling, Policy
from stockade.policy.needs import Capability, GitNeed, HostNeed, HttpNeed, Need
from stockade.policy.profiles import TRAITS, Effect
from stockade.policy.rules import hosts, http, logins
from stockade.policy.rules.git import GitRule
from stockade.policy.rules.remembered import RememberedGitRule, RememberedHttpRule

_GRANTED = Verdict(Effect.ALLOW, "granted", "grant")
_LOCAL = Verdict(Effect.DENY, "local_address", "hosts: only a rule can name a local address")


def connection(policy: Policy, need: HostNeed) -> Verdict:
    """Judge a connection. One to a host that has rules is allowed, as its requests are judged."""
    host, port = hosts.parse_endpoint(need.resource)
    if denial := _ban(policy, host, port):
        return denial
    profile = f"profile: {policy.profile}"
    if TRAITS[policy.profile].network is Effect.ALLOW:
        return Verdict(Effect.ALLOW, "in_scope", profile)
    is_local = _is_local(host)
    if need.capability is Capability.DIAL and not is_local:
        return Verdict(Effect.ALLOW, "in_scope", "a public address")
    if ceiling := _ceiling_over(policy, host, port):
        return Verdict(Effect.DENY, "ceiling", ceiling.source)
    if need.is_for_route and not is_local:
        return Verdict(Effect.ALLOW, "host_rule", "credentials")
    if rule := policy.allowed_hosts.match(host, port):
        return Verdict(Effect.ALLOW, "host_rule", f"hosts: {rule}")
    if policy.request_rules.opens(host, port):
        return Verdict(Effect.ALLOW, "inspected_host", "http")
    return _LOCAL if is_local else Verdict(Effect.ASK, "unlisted_host", profile)


def request(policy: Policy, need: HttpNeed, granted: Container[Need]) -> Verdict:
    """Judge one HTTP request."""
    host, port, rules = need.host, need.port, policy.request_rules
    endpoint = hosts.endpoint(host, port)
    reaching = connection(policy, HostNeed(endpoint, is_for_route=need.is_for_route))
    if reaching.effect is Effect.DENY:
        return reaching
    rule = rules.http.match(need.method, host, port, need.path)
    verdicts = [Verdict(rule.effect, "http_rule", f"http: {rule}")] if rule else []
    for ceiling in policy.ceilings:
        if verdict := _bound(ceiling, need):
            verdicts.append(verdict)
    strictest = max(verdicts, key=lambda verdict: verdict.effect.strictness, default=None)
    if strictest:
        return strictest
    if need.is_for_route and (verdict := _with_a_login(policy, need)):
        return verdict
    if need.is_git:
        return Verdict(Effect.ALLOW, "git_rule", "git")
    if need.method in http.DOWNLOADS and HostNeed(endpoint, is_download=True) in granted:
        return _GRANTED
    if not policy.has_http_rules(host, port):
        if reaching.effect is Effect.ALLOW and reaching.reason != "inspected_host":
            return reaching
        if HostNeed(endpoint) in granted:
            return _GRANTED
    if written := _as_written(policy):
        verdict = request(written, need, granted)
        if verdict.effect is Effect.ALLOW:
            return verdict
    return Verdict(Effect.ASK, "unlisted_request", "http: no rule")


def _with_a_login(policy: Policy, need: HttpNeed) -> Verdict | None:
    """Judge a request that carries a registry's login, or return None if its host has none.

    The login itself is approved apart from this, and serves for downloads unless a rule says more.
    """
    place = need.host, need.port
    there = [route for route in policy.credentials if route.secret_from and route.endpoint == place]
    if not there:
        return None
    if any(logins.is_download(route, need.method, need.path) for route in there):
        return Verdict(Effect.ALLOW, "host_rule", "credentials")
    return Verdict(Effect.ASK, "unlisted_request", "credentials: a registry's login only downloads")


def _as_written(policy: Policy) -> Policy | None:
    """Return the policy without its remembered rules, or None if it has none.

    What that policy allows stays allowed, so that "always" never causes another question.
    """
    requests = tuple(rule for rule in policy.http if not isinstance(rule, RememberedHttpRule))
    remotes = tuple(rule for rule in policy.git if not isinstance(rule, RememberedGitRule))
    if len(requests + remotes) == len(policy.http + policy.git):
        return None
    return replace(policy, http=requests, git=remotes)


def _bound(ceiling: Ceiling, need: HttpNeed) -> Verdict | None:
    """Return what a ceiling holds against a request. For a host that it has an allow rule for,
    its rules are the most that may be done."""
    rules = ceiling.request_rules
    if rule := rules.http.match(need.method, need.host, need.port, need.path):
        is_allowed = rule.effect is Effect.ALLOW
        return None if is_allowed else Verdict(rule.effect, "ceiling", ceiling.source)
    is_listed = ceiling.hosts is None or ceiling.host_rules.match(need.host, need.port)
    if (is_listed and not rules.bounds(need.host)) or (need.is_git and ceiling.git):
        return None
    return Verdict(Effect.DENY, "ceiling", ceiling.source)


def transfer(policy: Policy, need: GitNeed, granted: Container[Need]) -> Verdict:
    """Judge a fetch from a remote, or one ref of a push to it."""
    remote = need.remote
    if denial := _ban(policy, remote.host, remote.port):
        return denial
    for ceiling in policy.ceilings:
        if ceiling.git is not None:
            is_within = _permitting(ceiling.request_rules.git.naming(remote), need) is not None
        else:
            is_listed = ceiling.hosts is None or ceiling.host_rules.match(remote.host, remote.port)
            # SSH would pass round the ceiling's `http` rules, which a request over HTTP is held to.
            has_rules = ceiling.request_rules.bounds(remote.host)
            is_within = remote.scheme != "ssh" if has_rules else bool(is_listed)
        if not is_within:
            return Verdict(Effect.DENY, "ceiling", ceiling.source)
    is_open = remote.scheme == "ssh" or _is_open(policy, remote.host, remote.port, granted)
    rules = policy.request_rules.git.naming(remote) if is_open else []
    if rule := _permitting(rules, need):
        return Verdict(Effect.ALLOW, "git_rule", f"git: {rule}")
    if written := _as_written(policy):
        verdict = transfer(written, need, granted)
        if verdict.effect is Effect.ALLOW:
            return verdict
    if rules:
        return Verdict(Effect.ASK, "unlisted_ref", f"git: {rules[0]}")
    reaching = connection(policy, HostNeed(hosts.endpoint(remote.host, remote.port)))
    if reaching.reason == "local_address":
        return reaching
    # On a host with git rules, another spelling of a named remote must not count as any request.
    if remote.scheme != "ssh" and not policy.request_rules.serves_git(remote.host):
        verdict = request(policy, need.as_request(), granted)
        if verdict.effect is Effect.ALLOW:
            return verdict
    return Verdict(Effect.ASK, "unlisted_remote", "git: no rule")


def _is_open(policy: Policy, host: str, port: int, granted: Container[Need]) -> bool:
    """Return whether anything lets requests go to the host. A rule spelt for SSH does not."""
    need = HostNeed(hosts.endpoint(host, port))
    return (
        policy.request_rules.opens(host, port)
        or connection(policy, need).effect is Effect.ALLOW
        or need in granted
        or any(route.endpoint == (host, port) for route in policy.credentials)
    )


def _permitting(rules: list[GitRule], need: GitNeed) -> GitRule | None:
    allowing = (r for r in rules if not need.ref or (r.may_push(need.ref) and not need.is_deletion))
    return next(allowing, None)


def _ban(policy: Policy, host: str, port: int) -> Verdict | None:
    if rule := policy.denied_hosts.match(host, port):
        return Verdict(Effect.DENY, "denied_host", f"deny_hosts: {rule}")
    if TRAITS[policy.profile].network is Effect.DENY:
        return Verdict(Effect.DENY, "profile_network", f"profile: {policy.profile}")
    return None


def _ceiling_over(policy: Policy, host: str, port: int) -> Ceiling | None:
    """Return a ceiling whose `hosts` and rules all leave this host out."""
    for ceiling in policy.ceilings:
        is_listed = ceiling.hosts is None or ceiling.host_rules.match(host, port)
        if not (is_listed or ceiling.request_rules.opens(host, port)):
            return ceiling
    return None


def _is_local(host: str) -> bool:
    address = hosts.as_address(host)
    return address is not None and not hosts.is_public(address)
