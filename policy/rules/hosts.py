"""Host names and addresses: one spelling for each, and the rules that match them."""

import ipaddress
import re
from collections.abc import Iterable

from stockade.policy.errors import PolicyError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Range = ipaddress.IPv4Network | ipaddress.IPv6Network

WEB_PORTS = (80, 443)

# Ranges that `is_global` lets through on some Python, or that carry an IPv4 address inside.
_NOT_PUBLIC: list[Range] = [
    *map(ipaddress.IPv4Network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")),
    *map(ipaddress.IPv6Network, ("2001::/23", "2002::/16", "3fff::/20")),
]


def parse_host(text: str) -> str:
    """Return a host's canonical spelling, or raise ValueError.

    That is a name in lower-case ASCII without a final dot, or an address in its usual form.
    """
    if ":" in text:
        bare = text[1:-1] if text[:1] + text[-1:] == "[]" else text
        if not re.fullmatch(r"[0-9A-Fa-f:.]+", bare):
            raise ValueError("it is no IPv6 address")
        return str(ipaddress.IPv6Address(bare))
    if len(text) > 254:
        raise ValueError("it is too long")
    if not text.isascii():
        import idna

        text = idna.encode(text, uts46=True).decode()
    name = text.lower().removesuffix(".")
    if len(name) > 253 or not re.fullmatch(r"[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_-]{1,63})*", name):
        raise ValueError("a name holds only letters, digits, hyphens and single dots")
    # Resolvers read 127.1, 0x7f000001 and 0177.0.0.1 as addresses. Only the plain form passes.
    if re.fullmatch(r"[0-9]+|0x[0-9a-f]*", name.rpartition(".")[2]):
        return str(ipaddress.IPv4Address(name))
    return "127.0.0.1" if name == "localhost" else name


def split_port(text: str) -> tuple[str, int | None]:
    host, colon, port = text.rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        return text, None
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("the port is not a number from 1 to 65535")
    return host, int(port)


def parse_endpoint(text: str, default_port: int = 443) -> tuple[str, int]:
    host, port = split_port(text)
    return parse_host(host), port or default_port


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def as_address(host: str) -> Address | None:
    """Return the address that a parsed host is, or None if it is a name."""
    is_numeric = ":" in host or host.rpartition(".")[2].isdigit()
    return ipaddress.ip_address(host) if is_numeric else None


def is_public(address: Address) -> bool:
    if address.version == 6 and address.packed[0] >> 5 != 1:  # outside 2000::/3
        return False
    return (
        address.is_global
        and not address.is_multicast
        and not any(address in special for special in _NOT_PUBLIC)
    )


def _aliases(address: Address) -> list[Address]:
    """The addresses at which a connection to this one can end up."""
    plain = getattr(address, "ipv4_mapped", None) or address
    if plain.is_unspecified:
        return [address, plain, *map(ipaddress.ip_address, ("127.0.0.1", "::1"))]
    return [address, plain]


class HostRules:
    """Rules of the form `host`, `*.host` or `address/bits`, each with an optional `:port`."""

    def __init__(self, rules: Iterable[str], *, denying: bool = False) -> None:
        """Without a port, a rule covers the web's two, or all of them if it is `denying`."""
        self._denying = denying
        self._names: dict[str, list[tuple[int | None, str]]] = {}
        self.ranges: list[tuple[Range, int | None, str]] = []
        self._by_prefix: dict[int, dict[int, list[tuple[Range, int | None, str]]]] = {}
        """The ranges, by how many bits they leave open and then by the bits that they fix."""
        for rule in rules:
            try:
                self._add(rule)
            except ValueError as error:
                raise PolicyError(
                    f"{rule!r} is no host rule ({error}); write HOST, *.HOST or ADDRESS/BITS, "
                    "with an optional :PORT and no scheme."
                ) from None

    def _add(self, rule: str) -> None:
        host, port = split_port(rule.strip())
        if "/" in host:
            self._add_range(host.strip("[]"), port, rule)
            return
        name = "localhost" if host.lower() == "*.localhost" else parse_host(host.removeprefix("*."))
        if as_address(name) is None:
            key = f".{name}" if host.startswith("*.") else name
            self._names.setdefault(key, []).append((port, rule))
        elif host.startswith("*."):
            raise ValueError("an address has no subdomains")
        else:
            self._add_range(name, port, rule)

    def _add_range(self, text: str, port: int | None, rule: str) -> None:
        span = ipaddress.ip_network(text)
        if self._denying and (mapped := getattr(span[0], "ipv4_mapped", None)):
            span = ipaddress.IPv4Network((mapped, span.prefixlen - 96))
        self.ranges.append((span, port, rule))
        open_bits = span.max_prefixlen - span.prefixlen
        fixed = int(span.network_address) >> open_bits
        self._by_prefix.setdefault(open_bits, {}).setdefault(fixed, []).append(self.ranges[-1])

    def match(self, host: str, port: int) -> str | None:
        """The first, alphabetically, of the rules that cover a parsed host."""
        return min(self.matches(host, port), default=None)

    def matches(self, host: str, port: int) -> list[str]:
        """All the rules that cover a parsed host."""
        if (address := as_address(host)) is not None:
            near = dict.fromkeys(
                entry
                for alias in map(int, _aliases(address))
                for open_bits, ranges in self._by_prefix.items()
                for entry in ranges.get(alias >> open_bits, ())
            )
            found = [(p, rule) for span, p, rule in near if self._holds(span, address)]
        else:
            keys = [host, *(host[at:] for at, c in enumerate(host) if c == ".")]
            found = [entry for key in keys for entry in self._names.get(key, ())]
        usual = self._denying or port in WEB_PORTS
        return [rule for p, rule in found if p == port or (p is None and usual)]

    @property
    def loopback_services(self) -> list[tuple[str, int]]:
        """The loopback addresses that the rules name one by one, with their ports."""
        return [
            (str(span[0]), port)
            for span, named, _ in self.ranges
            if span.is_loopback and span.num_addresses == 1
            for port in ((named,) if named else WEB_PORTS)
        ]

    def names_on(self, port: int) -> list[str]:
        """The names that the rules cover on a port. `*.a.test` is given as `.a.test`."""
        return [
            name
            for name, rules in self._names.items()
            if any(p == port or (p is None and port in WEB_PORTS) for p, _ in rules)
        ]

    def covers_any_loopback(self) -> bool:
        loopback = [ipaddress.ip_network(text) for text in ("127.0.0.0/8", "::1")]
        return any(name.rpartition(".")[2] == "localhost" for name in self._names) or any(
            span.overlaps(own) for span, _, _ in self.ranges for own in loopback
        )

    def _holds(self, span: Range, address: Address) -> bool:
        if self._denying:
            return any(alias in span for alias in _aliases(address))
        if address not in span:
            return False
        # A range such as 0.0.0.0/0 does not name the local addresses that happen to lie in it.
        is_local = span.prefixlen >= 7 and not (is_public(span[0]) or is_public(span[-1]))
        return is_public(address) or is_local
