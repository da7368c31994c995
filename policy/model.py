"""Defines the Policy, the immutable result of loading every layer of settings."""

import functools
import hashlib
from typing import Literal

import msgspec
from msgspec import Struct

from stockade.policy import paths
from stockade.policy.agents import Chosen
from stockade.policy.limits import Limits
from stockade.policy.profiles import Approval, Effect, Profile
from stockade.policy.rules.commands import CommandRule, CommandRules
from stockade.policy.rules.git import GitRule, Remote
from stockade.policy.rules.globs import Pattern
from stockade.policy.rules.hosts import HostRules, endpoint, split_port
from stockade.policy.rules.http import HttpRule
from stockade.policy.rules.requests import RequestRules
from stockade.policy.rules.routes import Route
from stockade.policy.settings import ExternalRule


def _lists_port(listed: HostRules, host: str, port: int) -> bool:
    """Return whether an entry gives the host with this very port."""
    return any(split_port(rule.strip())[1] for rule in listed.matches(host, port))


class Ceiling(Struct, frozen=True, dict=True):
    """An administrator's upper bounds, which no approval can pass. None means no bound."""

    source: str
    read: tuple[str, ...] | None
    write: tuple[str, ...] | None
    hosts: tuple[str, ...] | None
    unprotect: tuple[str, ...] | None = None
    sockets: tuple[str, ...] | None = None
    devices: tuple[str, ...] | None = None
    """Paths, of which a folder covers all in it. Without either list, `write` is its bound."""
    http: tuple[HttpRule, ...] | None = None
    git: tuple[GitRule, ...] | None = None

    @functools.cached_property
    def request_rules(self) -> RequestRules:
        return RequestRules(self.http or (), self.git or ())

    @functools.cached_property
    def host_rules(self) -> HostRules:
        return HostRules(self.hosts or ())


class Policy(Struct, frozen=True, kw_only=True, dict=True):
    """Everything that decisions are made from, apart from the state of the disk.

    Every root is canonical, and defaults, restrictions and ceilings have already been applied. A
    field that is named after a key of `Settings` holds that key's effective value. `loading.build`
    makes a Policy, and narrows one for a child.
    """

    profile: Profile
    workspace: str
    anchor: str
    """The workspace of the topmost session, whose default protections a child keeps."""
    approval: Approval
    approval_timeout: float
    outside: Effect
    read: tuple[str, ...]
    write: tuple[str, ...]
    system: tuple[str, ...]
    """The roots that are readable without being asked for, such as /usr and toolchains."""
    links: tuple[tuple[str, str], ...]
    """The links through which the roots were named, so that both spellings work."""
    read_only: tuple[Pattern, ...]
    hide: tuple[Pattern, ...]
    deny: tuple[Pattern, ...]
    own: tuple[str, ...]
    """Stockade's own folders, which no command may read or write."""
    files: tuple[str, ...]
    """The policy files in use, which no command may change."""
    hosts: tuple[str, ...]
    deny_hosts: tuple[str, ...]
    commands: tuple[CommandRule, ...]
    external: tuple[ExternalRule, ...]
    credentials: tuple[Route, ...]
    delete_folders: Effect
    env: tuple[tuple[str, str], ...]
    limits: Limits
    image: str | None
    observe: bool | Literal["reads"]
    require: tuple[str, ...]
    local_servers: bool = False
    """Whether commands may have all of the loopback, even where that is the host's."""
    unprotect: tuple[str, ...] = ()
    approved_read: tuple[str, ...] = ()
    approved_write: tuple[str, ...] = ()
    """The paths of `--read`, `--write` and `stockade allow`. Each is an approval that is given in
    advance, so it lifts `hide` too. Like `unprotect`, they are no roots."""
    read_repository: bool = True
    """Whether a workspace that is a subfolder of a repository may read all of that repository."""
    sockets: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    """The canonical paths of the Unix sockets and the device nodes that commands may use whenever
    they exist. They are no roots."""
    history: bool = False
    history_size: int | str = "5G"
    history_file_size: int | str = "256M"
    http: tuple[HttpRule, ...] = ()
    git: tuple[GitRule, ...] = ()
    root: bool = False
    workdir: str | None = None
    """Where commands find the topmost session's temporary workspace, if not at `anchor`."""
    keep_processes: bool = False
    seen_at: tuple[str, ...] = ()
    """Other paths by which `anchor` is known: where commands find it, and then where the sessions
    that this was forked from had theirs."""
    hides_dotenvs: bool = True
    """False where the workspace came from a seed, an image or a fork, which leave secrets out."""
    ceilings: tuple[Ceiling, ...] = ()
    agent: Chosen | None = None
    """The agent that the session is for. Its commands then have a home apart from all others."""
    parent: "Policy | None" = None
    """The parent session's policy, whose rules must allow a need too. Its roots are already
    accounted for in this policy's."""

    @property
    def has_defaults(self) -> bool:
        """Whether the default protections and the private folders apply."""
        return self.profile is not Profile.FULL_ACCESS

    @functools.cached_property
    def is_temporary(self) -> bool:
        """Whether Stockade made the topmost session's workspace, in one of its own folders."""
        return paths.nearest(self.anchor, self.own) is not None

    @property
    def has_open_network(self) -> bool:
        """Whether commands bypass the proxy. They cannot if any host is denied or has rules, since
        only the proxy can hold them to that."""
        has_git_rules = bool(self.git) or self._has_git_ceiling
        return not (self.has_defaults or self.deny_hosts or has_git_rules or self.inspects_any)

    @property
    def _has_git_ceiling(self) -> bool:
        is_inherited = self.parent is not None and self.parent._has_git_ceiling
        return is_inherited or any(ceiling.git is not None for ceiling in self.ceilings)

    @functools.cached_property
    def local_services(self) -> tuple[tuple[str, int], ...]:
        """The loopback addresses that `hosts` names one by one, with their ports.

        One is left out if a name that has rules on its port could lead to it.
        """
        services = self.allowed_hosts.loopback_services
        return tuple(each for each in services if not self.names_with_rules(each[1]))

    @functools.cached_property
    def request_rules(self) -> RequestRules:
        return RequestRules(self.http, self.git)

    @functools.cached_property
    def _all_request_rules(self) -> list[tuple[RequestRules, HostRules]]:
        """The rules that name a host, of this policy, its ceilings and its ancestors, each with
        the `hosts` of its owner."""
        own = [(self.request_rules, self.allowed_hosts)]
        own += [(ceiling.request_rules, ceiling.host_rules) for ceiling in self.ceilings]
        inherited = self.parent._all_request_rules if self.parent else []
        return [(rules, listed) for rules, listed in own if rules.hosts] + inherited

    @functools.cached_property
    def _hosts_with_rules(self) -> HostRules:
        return HostRules(host for rules, _ in self._all_request_rules for host in rules.hosts)

    @functools.cached_property
    def _transparent(self) -> HostRules:
        return HostRules(endpoint(*r.endpoint) for r in self.credentials if r.transparent)

    @functools.cached_property
    def inspects_any(self) -> bool:
        """Whether the proxy has to read the requests to some host."""
        return bool(self._all_request_rules) or any(r.transparent for r in self.credentials)

    @property
    def needs_tls(self) -> bool:
        """Whether something that the policy allows works only if the proxy can end TLS."""
        return any(route.transparent for route in self.credentials) or any(
            rules.needs_tls or any(self.allowed_hosts.match(h, 443) for h in rules.git.ssh_hosts)
            for rules, _ in self._all_request_rules
        )

    def inspects(self, host: str, port: int) -> bool:
        """Whether the proxy reads the requests to a host and port, and opens no tunnel there."""
        return self.inspects_any and (
            self.has_rules(host, port) or self._transparent.match(host, port) is not None
        )

    def has_rules(self, host: str, port: int) -> bool:
        """Whether `http` or `git` rules hold for a host and port.

        They hold on all of a host's ports. The exception is a port that `hosts` gives in so many
        words and no rule covers, such as a database beside a web server. Only the `hosts` of the
        rules' owner count, so no layer can make an exception to a ceiling's or a parent's rules.
        """
        return any(
            rules.names(host, port)
            or (
                (rules.serves_http(host) or rules.serves_git(host))
                and not _lists_port(listed, host, port)
            )
            for rules, listed in self._all_request_rules
        )

    def judges_git(self, host: str, port: int) -> bool:
        """Whether a rule could bear on a fetch or a push that the proxy reads on its way there."""
        return self._has_git_ceiling or self.has_rules(host, port)

    def serves_git(self, host: str) -> bool:
        """Whether a `git` rule, here or in a ceiling or an ancestor, is for the host over HTTP."""
        return any(rules.serves_git(host) for rules, _ in self._all_request_rules)

    def has_http_rules(self, host: str, port: int) -> bool:
        """Whether this policy's own `http` rules, and not `hosts`, say what may be sent there."""
        rules = self.request_rules
        return rules.serves_http(host) and (
            rules.names(host, port) or not _lists_port(self.allowed_hosts, host, port)
        )

    def names_with_rules(self, port: int) -> list[str]:
        """Return the host names that have rules for a port. `*.a.test` is given as `.a.test`."""
        return self._hosts_with_rules.names_on(port)

    @functools.cached_property
    def inspected_services(self) -> tuple[tuple[str, int], ...]:
        """The loopback addresses and ports that a rule or a transparent route names."""
        named = self._hosts_with_rules.loopback_services + self._transparent.loopback_services
        return tuple(sorted(set(named)))

    def names_remote(self, remote: Remote) -> bool:
        """Whether a `git` rule names the remote, both here and in each ancestor."""
        is_inherited = self.parent is None or self.parent.names_remote(remote)
        return is_inherited and bool(self.request_rules.git.naming(remote))

    @functools.cached_property
    def version(self) -> str:
        """A digest of every field, to which grants and cache folders are tied.

        Variables count by name alone, so that the digest reveals nothing about a secret. Where a
        temporary workspace lies does not count, so that equal sessions have equal versions.
        """
        names = tuple((name, "") for name, _ in self.env)
        plain = msgspec.structs.replace(self, env=names, parent=None, seen_at=())
        text = ascii((msgspec.to_builtins(plain), self.parent and self.parent.version))
        if self.is_temporary:
            text = text.replace(self.anchor, "")
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @functools.cached_property
    def command_rules(self) -> CommandRules:
        return CommandRules(self.commands)

    @functools.cached_property
    def allowed_hosts(self) -> HostRules:
        return HostRules(self.hosts)

    @functools.cached_property
    def denied_hosts(self) -> HostRules:
        return HostRules(self.deny_hosts, denying=True)

    @functools.cached_property
    def readable(self) -> frozenset[str]:
        return frozenset(self.read + self.system)

    @functools.cached_property
    def writable(self) -> frozenset[str]:
        return frozenset(self.write)

    @functools.cached_property
    def lifted_to_write(self) -> frozenset[str]:
        """The paths whose default protection is lifted for writing."""
        return frozenset(self.unprotect + self.approved_write)

    @property
    def changeable(self) -> frozenset[str]:
        """The paths whose content a command may have had a hand in.

        A workspace counts even if it is read-only, as an earlier session may have written it.
        """
        return self.lifted_to_write.union((self.workspace, *self.write, *self.own))

    @functools.cached_property
    def lifted(self) -> frozenset[str]:
        """The paths whose default protection is lifted, at least for reading."""
        return self.lifted_to_write.union(self.approved_read)

    def lifts_more_than(self, other: "Policy") -> bool:
        """Whether this lifts a protection that the other keeps, from a path that need not exist."""
        return not (self.lifted <= other.lifted and self.lifted_to_write <= other.lifted_to_write)

    @functools.cached_property
    def sets_git_editor(self) -> bool:
        return "GIT_EDITOR" in dict(self.env)
