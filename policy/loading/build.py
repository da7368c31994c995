"""Resolves layers of settings, against the disk, into a Policy, and narrows one for a child.

The table in `keys` combines the layers, and says by each key's kind how it is resolved. Only what
involves several keys at once is written out here.
"""

import importlib.util
import os
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from stockade.policy import defaults, keys, limits, paths
from stockade.policy.errors import PolicyError
from stockade.policy.keys import KEYS
from stockade.policy.loading import (
    additions,
    environments,
    layers,
    lifting,
    remembered,
    roots,
    special_files,
)
from stockade.policy.loading.layers import Layer, Stack
from stockade.policy.model import Ceiling, Policy
from stockade.policy.profiles import TRAITS, Approval, Effect, Profile, narrowest, strictest
from stockade.policy.rules import globs
from stockade.policy.rules.routes import Route
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import Settings, given, parse_size

_IN_EVERY_SANDBOX = {"/dev", *(f"/dev/{name}" for name in (*defaults.DEVICES, "ptmx", "pts"))}


def load(
    workspace: str,
    profile: str | None,
    policy: str | None,
    keywords: Settings,
    host: HostEnvironment,
    *,
    temporary: bool = False,
    are_flags: bool = False,
    agent: str | None = None,
    has_history: bool = False,
    origin: layers.Origin | None = None,
) -> tuple[Policy, Stack]:
    """Read the policy files and return a top-level session's policy, with the Stack behind it.

    `temporary` says that Stockade made the workspace, which may then lie in its own folders.
    `are_flags` says that the keywords were typed on the command line. `agent` names the agent that
    the session is for. `has_history` is what holds if no file or keyword says. `origin`
    stands in for the workspace's own policy file.
    Raise PolicyError if the workspace, a file or a setting is unusable.
    """
    top = roots.workspace_trail(workspace, host, workspace if temporary else None)
    entries = remembered.Store(host.state, top.real).entries()
    allowed = [entry.resource for entry in entries if entry.kind is remembered.Kind.WRITE]
    stack = layers.gather(top.real, profile, policy, keywords, host, agent, allowed, origin)
    if has_history:
        stack = replace(
            stack, layers=(Layer("this subcommand", Settings(history=True)), *stack.layers)
        )
    if keywords.write and not TRAITS[stack.base].writes:
        raise PolicyError(f"The {stack.base} profile writes nothing, so it takes no `write` roots.")
    stack = replace(stack, flags=keywords) if are_flags else stack
    if entries:
        stack = _with_remembered(stack, entries)
    built = build(top, stack, host)
    added, unused = additions.layers_for(built, entries, host)
    if added:
        stack = replace(stack, layers=(*stack.layers[:-1], *added, stack.layers[-1]))
        built = build(top, stack, host)
    notices = (*stack.notices, *unused, *special_files.notices(built, stack, host))
    return built, replace(stack, notices=notices)


def _with_remembered(stack: Stack, entries: Iterable[remembered.Entry]) -> Stack:
    """Add what the user has allowed for the workspace, as a layer just below the flags.

    Its paths are approvals, so they add no root where no approval could.
    """
    settings, notices = remembered.as_settings(entries)
    layer, outside = settings, Effect(_combine(stack)["outside"])
    if strictest(TRAITS[stack.base].outside, outside) is Effect.DENY:
        layer = replace(settings, read=None, write=None)
    return replace(
        stack,
        layers=(*stack.layers[:-1], Layer(remembered.SOURCE, layer), stack.layers[-1]),
        notices=(*stack.notices, *notices),
        remembered=settings,
    )


def build(top: filesystem.Trail, stack: Stack, host: HostEnvironment) -> Policy:
    """Make a Policy from a Stack, for the workspace that `top` leads to.

    Relative paths are in the workspace, which is always a root. Links are resolved now, so changing
    one later moves no root. Raise PolicyError if a root is named through a link that a command
    could have planted, or if an entry cannot be enforced.
    """
    profile, traits = stack.base, TRAITS[stack.base]
    values = _combine(stack)

    def trails(entries: Iterable[str] | None) -> list[filesystem.Trail]:
        found = [filesystem.resolve(paths.absolute(e, top.real, host.home)) for e in entries or ()]
        return [top, *found]

    def bound(entries: Iterable[str] | None, is_closed: bool) -> tuple[str, ...] | None:
        return tuple(t.real for t in trails(entries)) if is_closed or entries is not None else None

    read, write = trails(values["read"]), trails(values["write"])
    # Under a profile that writes nothing, an earlier session may still have written there.
    exposed = [trail.real for trail in write]
    for trail in read[1:] + write[1:]:
        roots.refuse_planted_link(trail, exposed)
    sockets = special_files.socket_trails(values["sockets"], top.real, host.home, exposed)
    devices = special_files.device_trails(values["devices"], exposed)
    image = environments.image(values["image"], top.real, exposed, host)
    system = host.kernel_roots() if image else host.system_roots(exposed)
    everything = ("/",) if profile is Profile.FULL_ACCESS else ()
    readable = everything or paths.outermost(trail.real for trail in read + write)
    writable = everything or (paths.outermost(exposed) if traits.writes else ())
    ceilings = []
    for layer in stack.ceilings:
        cap, is_closed = layer.settings, layer.settings.outside == "deny"
        most_read, most_write = bound(cap.read, is_closed), bound(cap.write, is_closed)
        most_read = most_read and most_read + (most_write or ())
        if most_read and most_write is None:
            most_write = most_read
        liftable = None if cap.unprotect is None else lifting.exact(cap.unprotect, top, host.home)
        usable = {
            key: special_files.canonical(KEYS[key].kind, entries, top.real, host.home)
            for key in keys.of_kind(keys.SOCKETS, keys.DEVICES)
            if (entries := getattr(cap, key)) is not None
        }
        ceiling = Ceiling(layer.source, most_read, most_write, cap.hosts, liftable)
        ceilings.append(replace(ceiling, http=cap.http, git=cap.git, **usable))
        readable, writable = paths.common(readable, most_read), paths.common(writable, most_write)
    routes = _routes(values["credentials"], top.real, stack.ceilings, host)
    secret_names = {route.secret_env for route in values["credentials"]}
    environment = _environment(profile, values["env"], host, has_image=bool(image))
    values |= {
        "read": tuple(r for r in readable if not special_files.exceeds_a_bound(r, ceilings)),
        "write": tuple(r for r in writable if not special_files.exceeds_a_bound(r, ceilings)),
        "sockets": tuple(sorted({trail.real for trail in sockets})),
        "devices": tuple(sorted({trail.real for trail in devices})),
        "unprotect": lifting.unprotected(values["unprotect"], top, host.home, stack.ceilings),
        "credentials": routes,
        "image": image,
        "workdir": values["workdir"] and os.path.normpath("/" + values["workdir"].lstrip("/")),
        "env": tuple(variable for variable in environment if variable[0] not in secret_names),
        "outside": strictest(traits.outside, Effect(values["outside"])),
        "local_servers": values["local_servers"] and all(c.hosts is None for c in ceilings),
    }
    for key in keys.of_kind(keys.ROOTS, keys.GLOBS, keys.HOSTS, keys.NAMES, keys.RULES):
        if key not in ("read", "write", "unprotect"):
            kind = KEYS[key].kind
            entries = sorted(set(values[key]), key=repr if kind is keys.RULES else str)
            values[key] = tuple(roots.resolve_entry(kind, e, top.real, host.home) for e in entries)
    for rule in (*values["http"], *values["git"]):
        rule.check()
    for key in ("hide", "deny"):
        _refuse_unhideable(key, values[key])
    values["deny"] += tuple(globs.Pattern(f, "", f) for r in routes if (f := r.secret_file))
    is_approving = values["approval"] is not Approval.NEVER
    approved = keys.merge([stack.remembered, stack.flags] if is_approving else [])
    links = {link for trail in read + write + system for link in trail.links}
    policy = Policy(
        profile=profile,
        workspace=top.real,
        anchor=top.real,
        system=paths.outermost(trail.real for trail in system),
        links=tuple(sorted(links | special_files.links(sockets + devices))),
        own=host.own_folders,
        files=stack.files,
        agent=stack.agent,
        ceilings=tuple(ceilings),
        approved_read=lifting.exact(approved.read, top, host.home),
        approved_write=lifting.exact(approved.write, top, host.home),
        **values,
    )
    policy.allowed_hosts, policy.denied_hosts  # noqa: B018  (a wrong rule is an error now)
    parse_size(policy.history_size), parse_size(policy.history_file_size)
    _refuse_without_tls(policy)
    return special_files.permitted(policy, stack, host)


def _combine(stack: Stack) -> dict[str, Any]:
    """Return the value of every key once the layers, restrictions and ceilings have applied."""
    usual = keys.DEFAULTS
    if stack.base is Profile.FULL_ACCESS:
        usual = replace(usual, delete_folders=Effect.ALLOW)
    merged = keys.merge([usual, *(layer.settings for layer in stack.layers)])
    values: dict[str, Any] = dict.fromkeys(KEYS, ()) | dict.fromkeys(keys.of_kind(keys.VALUE))
    values |= given(merged) | {"limits": limits.resolve(merged.limits)}
    for layer in stack.restrictions:
        for key, value in given(layer.settings).items():
            values[key] = KEYS[key].restriction(values[key], value)
    for layer in stack.ceilings:
        for key, value in given(layer.settings).items():
            values[key] = KEYS[key].ceiling(values[key], value)
    return values


def _refuse_without_tls(policy: Policy) -> None:
    if policy.needs_tls and importlib.util.find_spec("cryptography") is None:
        raise PolicyError(
            "`http` rules, transparent credentials, and `git` rules for an https:// remote or for "
            "a host that is in `hosts` too, need the `https` extra; run `./install` again, or "
            "`pip install '.[https]'` in the checkout."
        )


def _refuse_unhideable(key: str, patterns: Iterable[globs.Pattern]) -> None:
    for pattern in patterns:
        if paths.within(pattern.base, "/proc") or pattern.base in _IN_EVERY_SANDBOX:
            raise PolicyError(
                f"`{key}` names {pattern.spelled}, which cannot be hidden, as each sandbox "
                "has a /proc and basic devices of its own; remove that entry."
            )


def _routes(
    entries: Iterable[Route], workspace: str, ceilings: Sequence[Layer], host: HostEnvironment
) -> tuple[Route, ...]:
    """Return the checked routes, sorted by name. Of several with one name, the last stands.

    A route is dropped if its secret is in a variable that a ceiling's `env` does not list.
    """
    bounds = [layer.settings.env for layer in ceilings if layer.settings.env is not None]
    routes = {}
    for route in entries:
        route.check()
        if route.secret_file:
            file = filesystem.canonical(paths.absolute(route.secret_file, workspace, host.home))
            routes[route.name] = replace(route, secret_file=file)
        elif all(route.secret_env in bound for bound in bounds):
            routes[route.name] = route
    return tuple(routes[name] for name in sorted(routes))


def _environment(
    profile: Profile, entries: Iterable[str], host: HostEnvironment, *, has_image: bool
) -> tuple[tuple[str, str], ...]:
    """Return the variables that the profile passes on from the host, with the `env` entries."""
    passed: Iterable[str] = (
        host.environ if profile is Profile.FULL_ACCESS else defaults.PASSED_VARIABLES
    )
    passed = defaults.PASSED_INTO_AN_IMAGE if has_image else passed
    values = host.git_variables() | {n: host.environ[n] for n in passed if n in host.environ}
    if not has_image:
        values.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    for entry in entries:
        name, assigns, value = entry.partition("=")
        if not name:
            raise PolicyError("An `env` entry has no name; write NAME or NAME=VALUE.")
        if assigns:
            values[name] = value
        elif name in host.environ:
            values[name] = host.environ[name]
    return tuple(sorted(values.items()))


def narrowed(
    parent: Policy,
    workspace: str,
    profile: Profile | None,
    settings: Settings,
    host: HostEnvironment,
) -> Policy:
    """Return the parent's policy, narrowed to a workspace, a profile and settings.

    The caller must have checked that `workspace` lies in the parent's. The settings are first built
    into a policy of their own, and each key that they give is then combined with the parent's value
    by the `child` rule of its row in `keys`. Every other key is inherited. Asking for more than the
    parent has is no error, and has no effect. Raise PolicyError as `build` does.
    """
    top = roots.workspace_trail(workspace, host, parent.anchor)
    base = narrowest(profile or parent.profile, parent.profile)
    own = build(top, Stack(base, base, (Layer("child", settings),)), host)

    def inherited(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...]:
        if parent.has_defaults:
            ours += tuple(root for root in theirs if not paths.within(parent.workspace, root))
        return paths.common(ours, theirs)

    # The child's workspace, profile and routes change these even if it does not give the key.
    values: dict[str, Any] = {
        "read": inherited(own.read, parent.read),
        "write": inherited(own.write, parent.write) if TRAITS[base].writes else (),
        "outside": strictest(own.outside, parent.outside),
        "deny": parent.deny + own.deny,
    }
    asked = {key: getattr(own, key) for key in given(settings)}
    # These two count as they were written, since `own` has filled in the host's values.
    if settings.limits:
        asked["limits"] = settings.limits
    if settings.env is not None or own.has_defaults != parent.has_defaults:
        asked["env"] = (*dict(own.env), *(settings.env or ()))
    values |= {key: KEYS[key].child(getattr(parent, key), v) for key, v in asked.items()}
    values["read"] = paths.outermost(values["read"] + values["write"])
    # The flags that the parent was started with lift nothing that the child wants protected.
    for name in ("approved_read", "approved_write"):
        values[name] = tuple(
            path
            for path in getattr(parent, name)
            if (settings.unprotect is None or path in own.unprotect)
            and not any(p.covers(path) for p in own.hide)
        )
    # A socket or a device that the child hides stays its parent's alone, unless it names it too.
    for key in keys.of_kind(keys.SOCKETS, keys.DEVICES):
        values[key] = tuple(
            path
            for path in values.get(key, getattr(parent, key))
            if key in asked or not any(p.covers(path) for p in own.hide + own.deny + own.read_only)
        )
    system = (*own.system, *special_files.driver_roots(values["devices"]))
    return replace(
        parent,
        parent=parent,
        profile=base,
        workspace=own.workspace,
        system=paths.common(system, parent.readable),
        links=tuple(sorted({*own.links, *parent.links})),
        **values,
    )
