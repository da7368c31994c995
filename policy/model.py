"""The effective policy: immutable, with every root canonical."""

import hashlib
import os
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from stockade.policy import defaults, paths, patterns
from stockade.policy.errors import PolicyError
from stockade.policy.host import Host
from stockade.policy.patterns import Pattern
from stockade.policy.profiles import TRAITS, Approval, Effect, Profile, strictest
from stockade.policy.settings import LimitSettings, Settings, parse_size


class Limits(Struct, frozen=True):
    timeout: float | None = None
    memory: int | None = None
    processes: int | None = None


class Policy(Struct, frozen=True, kw_only=True):
    profile: Profile
    workspace: str
    approval: Approval
    outside: Effect
    read: tuple[str, ...]
    write: tuple[str, ...]
    system: tuple[str, ...]
    links: tuple[tuple[str, str], ...]
    """The links through which the roots were named, so that both spellings work."""
    read_only: tuple[Pattern, ...]
    hide: tuple[Pattern, ...]
    deny: tuple[Pattern, ...]
    own: tuple[str, ...]
    """Stockade's folders."""
    hosts: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    limits: Limits
    observe: bool
    version: str = ""

    @property
    def has_defaults(self) -> bool:
        """Whether the default protections and the private folders apply."""
        return self.profile is not Profile.FULL_ACCESS

    def digest(self) -> str:
        """Variables count by name alone, so that the digest tells nothing of a secret."""
        names = tuple((name, "") for name, _ in self.env)
        plain = msgspec.structs.replace(self, env=names, version="")
        return hashlib.sha256(ascii(msgspec.to_builtins(plain)).encode()).hexdigest()[:16]


def build(workspace: str, profile: Profile, settings: Settings, host: Host) -> Policy:
    """Resolve settings against the disk. Relative paths are in the workspace."""
    traits = TRAITS[profile]
    top = workspace_trail(workspace, host)

    def trails(entries: Iterable[str] | None) -> list[paths.Trail]:
        return [paths.resolve(paths.absolute(e, top.real, host.home)) for e in entries or ()]

    def parsed(entries: Iterable[str] | None) -> tuple[Pattern, ...]:
        return tuple(patterns.parse(entry, top.real, host.home) for entry in entries or ())

    if settings.write and not traits.writes:
        raise PolicyError(f"The {profile} profile writes nothing, so it takes no `write` roots.")
    read, write = [top, *trails(settings.read)], [top, *trails(settings.write)]
    # Under a profile that writes nothing, an earlier session may still have written there.
    exposed = [trail.real for trail in write]
    for trail in read[1:] + write[1:]:
        _refuse_planted_link(trail, exposed)
    system = host.system_roots(exposed)
    everything = ("/",) if profile is Profile.FULL_ACCESS else ()
    policy = Policy(
        profile=profile,
        workspace=top.real,
        approval=settings.approval or Approval.ON_REQUEST,
        outside=strictest(traits.outside, Effect(settings.outside or "ask")),
        read=everything or _roots(read + write),
        write=everything or (_roots(write) if traits.writes else ()),
        system=_roots(system),
        links=tuple(sorted({link for trail in read + write + system for link in trail.links})),
        read_only=parsed(settings.read_only),
        hide=parsed(settings.hide),
        deny=parsed(settings.deny),
        own=host.own_folders,
        hosts=settings.hosts or (),
        env=_environment(profile, settings.env or (), host),
        limits=_limits(settings.limits or LimitSettings()),
        observe=settings.observe is not False,
    )
    return msgspec.structs.replace(policy, version=policy.digest())


def workspace_trail(workspace: str, host: Host) -> paths.Trail:
    if "\0" in workspace:
        raise PolicyError("The workspace's path holds a NUL character.")
    try:
        trail = paths.resolve(
            workspace if os.path.isabs(workspace) else f"{os.getcwd()}/{workspace}"
        )
    except FileNotFoundError:
        raise PolicyError("The current folder no longer exists; change to one that does.") from None
    if not os.path.isdir(trail.real):
        problem = "is not a folder" if trail.exists else "does not exist"
        raise PolicyError(f"The workspace {workspace} {problem}.")
    if paths.within(host.home, trail.real) or trail.real == "/":
        what = "your home folder" if trail.real == host.home else "a folder above your home folder"
        raise PolicyError(
            f"The workspace {trail.real} is {'the root folder' if trail.real == '/' else what}, "
            "which would expose all your files; use a project folder as the workspace."
        )
    if paths.nearest(trail.real, ("/proc", "/sys")) or trail.real == "/dev":
        raise PolicyError(
            f"The workspace {trail.real} belongs to the kernel; use a project folder."
        )
    if own := paths.nearest(trail.real, host.own_folders):
        raise PolicyError(f"The workspace lies in Stockade's own folder {own}; use another.")
    return trail


def _refuse_planted_link(trail: paths.Trail, writable: Sequence[str]) -> None:
    for link, _ in trail.links:
        root = paths.nearest(os.path.dirname(link), writable)
        if root and not paths.within(trail.real, root):
            raise PolicyError(
                f"The root {link} is a link in the writable folder {root}, so a command could have "
                f"aimed it; if you mean {trail.real}, name that instead."
            )


def _roots(trails: Iterable[paths.Trail]) -> tuple[str, ...]:
    """Without those that lie in another."""
    roots = {trail.real for trail in trails}
    return tuple(
        sorted(r for r in roots if r == "/" or not paths.nearest(os.path.dirname(r), roots))
    )


def _environment(
    profile: Profile, entries: Iterable[str], host: Host
) -> tuple[tuple[str, str], ...]:
    passed = host.environ if profile is Profile.FULL_ACCESS else defaults.PASSED_VARIABLES
    values = {name: host.environ[name] for name in passed if name in host.environ}
    values.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    for entry in entries:
        name, assigns, value = entry.partition("=")
        if not name:
            raise PolicyError("An `env` entry has no name; write NAME or NAME=VALUE.")
        if assigns or name in host.environ:
            values[name] = value if assigns else host.environ[name]
    return tuple(sorted(values.items()))


def _limits(settings: LimitSettings) -> Limits:
    return Limits(
        timeout=settings.timeout,
        memory=None if settings.memory is None else parse_size(settings.memory),
        processes=settings.processes,
    )
