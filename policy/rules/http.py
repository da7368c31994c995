"""Matches HTTP requests against `http` rules.

Servers disagree on what a path means: on whether `%2f` is a slash, how often to decode, and whether
case, `;parameters` and doubled slashes count. The proxy sends a path on exactly as it came, so:

1. A path that some server would resolve to another place is refused (`check_path`).
2. Allow rules count only if one matches under each way of decoding the path.
3. An ask or deny rule counts if it matches under any, or with the other differences ignored.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Annotated
from urllib.parse import unquote

from msgspec import Meta, Struct

from stockade.policy.errors import PolicyError
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts

DOWNLOADS = ("GET", "HEAD")
WEBSOCKET = "WEBSOCKET"
"""Stands for the method of a request that asks for a WebSocket, which can send anything."""
MAX_PATH = 8192
_MAX_DECODINGS = 3
_WILDCARD = r"(/\*\*(?=/|\Z)|\*\*|\*)"

Method = Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z_-]{0,31}$")]


class HttpRule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A rule for the requests to a host. Without `methods` it is for all of them."""

    host: Annotated[str, Meta(min_length=1, max_length=300)]
    effect: Effect
    methods: Annotated[tuple[Method, ...], Meta(max_length=64)] = ()
    path: Annotated[str, Meta(max_length=MAX_PATH)] = "/**"

    def __str__(self) -> str:
        return f"{self.effect} {','.join(self.methods) or '*'} {self.host}{self.path}"

    def check(self) -> None:
        """Raise PolicyError if the rule is malformed, or could never match."""
        hosts.HostRules([self.host])
        if not self.path.startswith("/") or re.search(r"[?#\\]", self.path):
            raise PolicyError(
                f"The path {self.path!r} must start with /, and cannot have a query or a backslash."
            )

    def covers_method(self, method: str) -> bool:
        named = [each.upper() for each in self.methods]
        if method == WEBSOCKET and self.effect is Effect.ALLOW:
            return method in named
        # To a server, a HEAD or a WebSocket's first request is a GET.
        is_get = method in ("HEAD", WEBSOCKET) and self.effect is not Effect.ALLOW
        return not named or method in named or (is_get and "GET" in named)


def download_rule(host: str) -> HttpRule:
    """Return the rule for a host that may only be downloaded from."""
    return HttpRule(host, Effect.ALLOW, DOWNLOADS)


def escape(path: str) -> str:
    """Return the glob that matches only this path."""
    return path.replace("*", "%2A")


def check_path(path: str) -> None:
    """Raise ValueError unless the path leads to the same place on every server."""
    if len(path) > MAX_PATH:
        raise ValueError(f"its path is longer than {MAX_PATH} bytes")
    if not re.fullmatch(r"/[!-~]*", path) or re.search(r"[?#]|%(?![0-9A-Fa-f]{2})", path):
        raise ValueError("its path is not well formed")
    plain = decoded(path)
    if unquote(plain) != plain or "\ufffd" in plain:
        raise ValueError("its path is encoded too often, or is not UTF-8")
    plain = unicodedata.normalize("NFKC", plain)
    if re.search(r"[\x00-\x1f\x7f\\]", plain):
        raise ValueError("its path holds a backslash or a control character")
    if re.search(r"/ *\.[. ]*(?:[/;?#]|\Z)", plain):
        raise ValueError("its path has a dot segment")


def decoded(path: str) -> str:
    """Return the path as it ends up behind a chain of servers that each decode it."""
    for _ in range(_MAX_DECODINGS):
        path = unquote(path)
    return path


def _with_slashes_kept(path: str) -> str:
    """Decode as a server does for which `%2f` is part of a name, here shown as NUL.

    npm asks for the package `@scope/name` as `@scope%2fname`, and means the slash.
    """
    path = re.sub(r"(?i)(/(?:@|%40)[\w.~-]+)%2f", r"\1/", path)
    return unquote(re.sub("(?i)%2f", "\0", path))


def loosely(path: str) -> str:
    """Return the path without any of the differences that some server ignores."""
    plain = unicodedata.normalize("NFKC", decoded(path)).casefold()
    return re.sub("/+", "/", re.sub(";[^/]*", "", plain))


Reading = Callable[[str], str]
_READINGS: tuple[Reading, ...] = (_with_slashes_kept, unquote, decoded)


@functools.lru_cache(4096)
def _matcher(glob: str, reading: Reading) -> Callable[[str], object]:
    """Compile a glob for one reading. RE2 takes linear time, however many stars there are."""
    import re2

    wildcards = {"/**": "(?:/.*)?", "**": ".*", "*": "[^/]*"}
    pieces = re.split(_WILDCARD, glob)
    expression = "".join(wildcards.get(piece) or re2.escape(reading(piece)) for piece in pieces)
    if reading is loosely:
        expression = expression.removesuffix(re2.escape("/")) + "/?"
    matcher: Callable[[str], object] = re2.compile(f"(?s){expression}").fullmatch
    return matcher


def _fixed_text(glob: str, reading: Reading) -> tuple[str, str]:
    """Return text that every match starts with, and text that it holds.

    They spare most paths the matcher, and its making.
    """
    pieces = [reading(piece).rstrip("/") for piece in re.split(_WILDCARD, glob)[::2]]
    return pieces[0], max(pieces[1:], key=len, default="")


class HttpRules:
    """A list of rules, indexed by host."""

    def __init__(self, rules: Iterable[HttpRule]) -> None:
        self._by_host: dict[str, list[HttpRule]] = {}
        for rule in rules:
            self._by_host.setdefault(rule.host, []).append(rule)
        globs = {rule.path for rules in self._by_host.values() for rule in rules}
        self._fixed = {r: {g: _fixed_text(g, r) for g in globs} for r in (*_READINGS, loosely)}
        self._hosts = hosts.HostRules(self._by_host)
        self._on_any_port = hosts.HostRules(self._by_host, denying=True)

    def at(self, host: str, port: int) -> list[HttpRule]:
        """Return the rules for a host and port. As with `hosts` and `deny_hosts`, a rule without a
        port covers 80 and 443 if it allows, and otherwise every port."""
        usual = self._hosts.matches(host, port)
        return [
            rule
            for named in sorted({*usual, *self._on_any_port.matches(host, port)})
            for rule in self._by_host[named]
            if named in usual or rule.effect is not Effect.ALLOW
        ]

    def match(self, method: str, host: str, port: int, path: str) -> HttpRule | None:
        """Return the strictest rule that matches a request whose path has passed `check_path`."""
        rules = self.at(host, port)
        allows = [rule for rule in rules if rule.effect is Effect.ALLOW]
        others = [rule for rule in rules if rule.effect is not Effect.ALLOW]

        def matching(rules: list[HttpRule], reading: Reading) -> list[HttpRule]:
            text, fixed = reading(path) if rules else "", self._fixed[reading]
            return [
                rule
                for rule in rules
                if text.startswith(fixed[rule.path][0])
                and fixed[rule.path][1] in text
                and rule.covers_method(method)
                and (rule.path == "/**" or _matcher(rule.path, reading)(text))
            ]

        stopping = {rule for each in (*_READINGS, loosely) for rule in matching(others, each)}
        if stopping:
            return max(stopping, key=lambda rule: (rule.effect.strictness, str(rule)))
        allowing = [matching(allows, reading) for reading in _READINGS]
        return min(allowing[0], key=str) if all(allowing) else None
