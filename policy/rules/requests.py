"""Says which hosts a policy's `http` and `git` rules bear on."""

from collections.abc import Iterable

from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts
from stockade.policy.rules.git import GitRule, GitRules
from stockade.policy.rules.http import HttpRule, HttpRules


def _on_every_port(rules: Iterable[str]) -> hosts.HostRules:
    return hosts.HostRules({hosts.split_port(rule.strip())[0] for rule in rules}, denying=True)


class RequestRules:
    """The `http` and `git` rules of a policy or a ceiling."""

    def __init__(self, http: tuple[HttpRule, ...], git: tuple[GitRule, ...]) -> None:
        self.http, self.git = HttpRules(http), GitRules(git)
        named = [rule.host for rule in http]
        git_hosts = [*self.git.web_hosts, *(hosts.endpoint(h, 443) for h in self.git.ssh_hosts)]
        self.needs_tls = bool(named or self.git.web_hosts)
        """Whether a rule is of no use unless the proxy can read requests."""
        self.hosts = (*named, *git_hosts)
        """The host of each rule, as a host rule."""
        self._named = hosts.HostRules(self.hosts, denying=True)
        self._with_http, self._with_git = _on_every_port(named), _on_every_port(git_hosts)
        self._bounded = _on_every_port(rule.host for rule in http if rule.effect is Effect.ALLOW)
        opening = [rule.host for rule in http if rule.effect is not Effect.DENY]
        self._opened = hosts.HostRules([*opening, *self.git.web_hosts])

    def names(self, host: str, port: int) -> bool:
        """Whether a rule names the host with this port, or with none."""
        return self._named.match(host, port) is not None

    def opens(self, host: str, port: int) -> bool:
        """Whether a rule could let some request through to the host and port.

        A `git` rule that is spelt for SSH holds over HTTPS too, but does not open the host for it.
        """
        return self._opened.match(host, port) is not None

    def serves_http(self, host: str) -> bool:
        """Whether the host has an `http` rule, for any port."""
        return self._with_http.match(host, 0) is not None

    def serves_git(self, host: str) -> bool:
        """Whether a `git` rule names a remote that the host serves over HTTP, on any port."""
        return self._with_git.match(host, 0) is not None

    def bounds(self, host: str) -> bool:
        """Whether the host has an `http` rule that allows, for any port."""
        return self._bounded.match(host, 0) is not None
