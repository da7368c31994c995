"""The effective policy as rows, each with where it came from."""

import shlex
from collections.abc import Iterator

from stockade.policy import keys
from stockade.policy.limits import numbers
from stockade.policy.loading import remembered, roots, special_files
from stockade.policy.loading.layers import Stack
from stockade.policy.model import Policy
from stockade.policy.rules.routes import Route
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import given

_DEFAULT = "default"


def rows(policy: Policy, stack: Stack, host: HostEnvironment) -> Iterator[tuple[str, object, str]]:
    """(key, value, source). The values of variables are left out."""
    layers = (*stack.layers, *stack.restrictions, *stack.ceilings)

    def sources(key: str) -> dict[object, str]:
        """Map each value or entry, as the policy holds it, to the last layer that gives it."""
        kind, found = keys.KEYS[key].kind, sources("write") if key == "read" else {}
        if key in ("http", "git"):
            return _sources_of_rules(key, stack)
        # An untrusted file's devices are not looked up, so that a wrong one stops nothing.
        for layer in stack.layers if kind in (keys.SOCKETS, keys.DEVICES) else layers:
            value = getattr(layer.settings, key)
            for entry in [value] if kind is keys.VALUE else value or ():
                if kind in (keys.SOCKETS, keys.DEVICES):
                    named = special_files.canonical(kind, [entry], policy.workspace, host.home)
                    found |= dict.fromkeys(named, layer.source)
                    continue
                held = roots.resolve_entry(kind, entry, policy.workspace, host.home)
                found[held.partition("=")[0] if kind is keys.ENV else held] = layer.source
        return found

    yield "workspace", policy.workspace, "--cwd or the current folder"
    yield "profile", policy.profile, f"profile {stack.name}"
    for key in keys.of_kind(keys.VALUE):
        if (value := getattr(policy, key)) is not None:
            yield key, value, sources(key).get(value, _DEFAULT)
    for key in keys.of_kind(*set(keys.Kind) - {keys.VALUE, keys.ROUTES, keys.LIMITS}):
        found, entries = sources(key), getattr(policy, key)
        for entry in dict(entries) if keys.KEYS[key].kind is keys.ENV else entries:
            yield key, str(entry), found.get(entry, _DEFAULT)
    for key, approved in (("read", policy.approved_read), ("write", policy.approved_write)):
        for path in approved:
            is_remembered = path in (getattr(stack.remembered, key) or ())
            yield f"approved to {key}", path, remembered.SOURCE if is_remembered else f"--{key}"
    named = {route.name: x.source for x in stack.layers for route in x.settings.credentials or ()}
    for route in policy.credentials:
        yield "credentials", _describe(route), named[route.name]
    for key, value in given(policy.limits).items():
        setting = (
            x.source for x in reversed(layers) if numbers(x.settings.limits).get(key) == value
        )
        yield f"limits.{key}", value, next(setting, _DEFAULT)
    for ceiling in policy.ceilings:
        for key, bound in given(ceiling).items():
            if key in keys.KEYS:
                yield f"at most: {key}", [str(entry) for entry in bound], ceiling.source
    yield from (("system", root, "the broker's environment") for root in policy.system)


def _sources_of_rules(key: str, stack: Stack) -> dict[object, str]:
    """Map each `http` or `git` rule to the last layer from which it counts.

    A restriction may drop a rule or make it stricter, and a ceiling's rules are only bounds.
    """
    found: dict[object, str] = {}
    for layer in stack.layers:
        found |= dict.fromkeys(getattr(layer.settings, key) or (), layer.source)
    for layer in stack.restrictions:
        counted = keys.KEYS[key].restriction((), getattr(layer.settings, key) or ())
        found |= dict.fromkeys(counted, layer.source)
    return found


def _describe(route: Route) -> str:
    """Describe a route, and where its secret comes from if that is a program or a tool."""
    parts = [f"{route.effect} {route.name} {route.upstream}"]
    if route.transparent:
        parts.append("transparent")
    if route.secret_command:
        parts.append(f"secret from `{shlex.join(route.secret_command)}`")
    if route.secret_from:
        parts.append(f"secret from {route.secret_from}'s settings")
    return ", ".join(parts)
