"""Git remotes in one spelling, and the `git` rules that name them."""

import re
from collections.abc import Iterable
from typing import Annotated, ClassVar
from urllib.parse import unquote

from msgspec import Meta, Struct

from stockade.policy.errors import PolicyError
from stockade.policy.profiles import Effect
from stockade.policy.rules import commands, hosts

BRANCHES = "refs/heads/"
_PORTS = {"https": 443, "http": 80, "ssh": 22}
_MAX_LENGTH = 1024
_USER = r"(?:([A-Za-z0-9_][A-Za-z0-9_.+-]*)@)?"
_NOT_IN_A_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|\Z)|[/.]\Z")


class Remote(Struct, frozen=True):
    """A repository on a server."""

    scheme: str
    user: str
    """The account, for SSH alone."""
    host: str
    port: int
    path: str
    """It starts with a slash, except for an SSH path in the account's home."""

    @classmethod
    def parse(cls, url: str) -> "Remote":
        """Read a URL or `[USER@]HOST:PATH` as git does, or raise ValueError."""
        if len(url) > _MAX_LENGTH:
            raise ValueError("it is too long")
        if parts := re.fullmatch(rf"(https?|ssh)://{_USER}([^/@]+)(/.*)", url):
            scheme, user, authority, path = parts.groups()
            host, port = hosts.parse_endpoint(authority, _PORTS[scheme])
            path = re.sub("^/~", "~", unquote(path)) if scheme == "ssh" else unquote(path)
        elif "://" not in url and (parts := re.fullmatch(rf"{_USER}(\[.+\]|[^/:@]+):(.+)", url)):
            scheme, user, path = "ssh", parts[1], parts[3]
            host, port = hosts.parse_host(parts[2]), _PORTS["ssh"]
        else:
            raise ValueError("it is no https:// or ssh:// URL without a password, nor HOST:PATH")
        names = path.removeprefix("/").removesuffix("/").split("/")
        if not all(re.fullmatch(r"[\w.~+@=,][\w.~+@=, -]*", n) and n.strip(". ") for n in names):
            raise ValueError("its path is empty, or has a dot segment or an unusual character")
        return cls(scheme, user or "" if scheme == "ssh" else "", host, port, path.rstrip("/"))

    def __str__(self) -> str:
        authority = hosts.endpoint(self.host, self.port).removesuffix(f":{_PORTS[self.scheme]}")
        authority = f"{self.user}@{authority}" if self.user else authority
        if self.path.startswith("/"):
            return f"{self.scheme}://{authority}{self.path.replace(' ', '%20')}"
        if self.port == _PORTS["ssh"]:
            return f"{authority}:{self.path}"
        return f"ssh://{authority}/{self.path if self.path[0] == '~' else f'~/{self.path}'}"

    @property
    def identity(self) -> tuple[object, ...]:
        """A value that is equal for two spellings of one repository.

        Code hosts serve `https://HOST/PATH` and `git@HOST:PATH` alike, with or without `.git`.
        """
        path = self.path.removesuffix(".git").removeprefix("~/")
        is_hosted = self.scheme == "https" or self.user == "git"
        if is_hosted and self.port == _PORTS[self.scheme]:
            return self.host, path.removeprefix("/")
        return self.scheme, self.user, self.host, self.port, path


def is_ref(text: str) -> bool:
    """Return whether the text is a whole ref name, by the rules of git-check-ref-format."""
    return text.startswith("refs/") and len(text) <= _MAX_LENGTH and not _NOT_IN_A_REF.search(text)


Branch = Annotated[str, Meta(min_length=1, max_length=_MAX_LENGTH)]


class GitRule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A remote that may be fetched, and the branches that may be pushed to it.

    A `*` in a branch matches any text, as it does in git's own refspecs.
    """

    effect: ClassVar[Effect] = Effect.ALLOW
    remote: str
    push: Annotated[tuple[Branch, ...], Meta(max_length=1000)] = ()

    def __str__(self) -> str:
        return f"{self.remote} push {','.join(self.push)}" if self.push else self.remote

    def check(self) -> None:
        """Raise PolicyError if the rule is malformed, or could never match."""
        try:
            Remote.parse(self.remote)
        except ValueError as error:
            shown = re.sub(r"//[^/]*@", "//", self.remote)  # it may hold a password
            raise PolicyError(f"{shown!r} is no git remote: {error}.") from None
        for branch in self.push:
            name = branch.removeprefix(BRANCHES).replace("*", "x")
            if name.startswith("refs/") or not is_ref(BRANCHES + name):
                raise PolicyError(f"{branch!r} is no branch; write a name such as main or agent/*.")

    def may_push(self, ref: str) -> bool:
        return any(commands.matches(BRANCHES + b.removeprefix(BRANCHES), ref) for b in self.push)


class GitRules:
    """A list of rules, indexed by repository."""

    def __init__(self, rules: Iterable[GitRule]) -> None:
        self._by_identity: dict[tuple[object, ...], list[GitRule]] = {}
        self.web_hosts: list[str] = []
        """Host rules for the places where the remotes are served over HTTP."""
        self.ssh_hosts: list[str] = []
        """The hosts that also serve over HTTPS a remote that a rule spells for SSH."""
        for rule in rules:
            remote = Remote.parse(rule.remote)
            self._by_identity.setdefault(remote.identity, []).append(rule)
            if remote.scheme != "ssh":
                named = hosts.endpoint(remote.host, remote.port)
                is_usual = remote.port == _PORTS[remote.scheme]
                self.web_hosts.append(named.rpartition(":")[0] if is_usual else named)
            elif (remote.user, remote.port) == ("git", _PORTS["ssh"]):
                self.ssh_hosts.append(remote.host)

    def naming(self, remote: Remote) -> list[GitRule]:
        return self._by_identity.get(remote.identity, [])
