"""Finds the policy files, and puts their profiles in the order in which they apply.

The rule throughout is that a file which the agent could have written never widens access. This
module decides which role each table plays. `keys` says what a key does in each role.
"""

import os
from collections.abc import Sequence

from msgspec import Struct

from stockade.policy import defaults, keys, paths
from stockade.policy.agents import Chosen
from stockade.policy.errors import PolicyError
from stockade.policy.keys import KEYS
from stockade.policy.loading import file, piped, pitfalls, spelling
from stockade.policy.loading.file import PolicyFile
from stockade.policy.profiles import Profile, narrowest
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import Settings, given

MAX_EXTENDS = 64
"""The most profiles in one chain of `extends`, besides the built-in one."""
_BUILT_IN = frozenset(map(str, Profile))


class Layer(Struct, frozen=True):
    """One table of settings, with the name under which `stockade policy show` cites it."""

    source: str
    settings: Settings


class Stack(Struct, frozen=True):
    """All that a policy is built from: a built-in profile, and layers in three roles."""

    name: str
    """The profile that was chosen, which may be one of the user's own."""
    base: Profile
    layers: tuple[Layer, ...]
    """The layers that may grant. They merge in order, and later ones win."""
    restrictions: tuple[Layer, ...] = ()
    """The layers of which only what they take away counts. No layer or flag overrides them."""
    ceilings: tuple[Layer, ...] = ()
    """Restrictions whose lists of roots, hosts and variables are upper bounds too."""
    files: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    flags: Settings = Settings()
    """What was typed on the command line, where naming a path approves it."""
    remembered: Settings = Settings()
    """What the user has allowed for the workspace. Its paths are approved too."""
    agent: Chosen | None = None
    local: PolicyFile | None = None
    """The workspace's own policy file."""


class Origin(Struct, frozen=True):
    """What stands in for a workspace's own policy file, where its files came from elsewhere."""

    local: PolicyFile | None


def gather(
    workspace: str,
    profile: str | None,
    policy: str | None,
    keywords: Settings,
    host: HostEnvironment,
    agent: str | None = None,
    also_writable: Sequence[str] = (),
    origin: Origin | None = None,
) -> Stack:
    """Read the policy files, choose the profile, and sort its tables into a Stack.

    `workspace` is canonical. `profile`, `policy` and `keywords` are what the caller gave as
    `--profile`, `--policy` and other flags. The steps are:

    1. The files that may grant are the user's, the workspace's if it is trusted, and the one named
       by `policy`, in that order. With an `origin`, the workspace's is the one that it has.
    2. The profile is `profile`, or else those files' default, or else workspace-write. Its tables,
       from the most distant parent on, become the layers. If only an untrusted file defines it, the
       default profile's tables are used instead.
    3. If a built-in profile was chosen over the default, the default's prohibitions stay, as
       restrictions.
    4. The workspace file's own tables become restrictions if it is untrusted, or if it does not
       define the chosen profile. Its base can then narrow the profile too. An untrusted file may
       also clear inherited grants, and causes a notice if it tries to grant.
    5. Each administrator's file becomes a ceiling, and may narrow the profile.
    6. The keywords become the last layer. Before them comes that of the `agent`, if one is named,
       whose profile only the files that may grant can change. `also_writable` are roots that no
       layer names.
    7. Braces and `$HOME` are expanded in every layer, and a misleading spelling causes a notice.

    Raise PolicyError if a file cannot be read or any profile is unsound, even one not in use.
    """
    user = file.load_if_present(f"{host.config}/policy.toml")
    local = origin.local if origin else workspace_file(workspace)
    named = None if policy is None else file.load(os.path.abspath(policy))
    is_trusted = local is not None and _is_trusted(local, named, host)
    files = [f for f in (user, local if is_trusted else None, named) if f]
    for each in files:
        _check(each, files)
    usual = (local and is_trusted and _only_profile(local)) or str(Profile.WORKSPACE_WRITE)
    default = _default(files, named, must_choose=profile is None) or usual
    name = default if profile is None else profile
    everything = [*files, local] if local and not is_trusted else files
    is_local_only = bool(local and name in local.profiles) and not _defines(name, files)
    base, layers = _chain(default if is_local_only else name, files)
    layers[:0] = (
        Layer(f.path, Settings(history=f.history)) for f in files if f.history is not None
    )
    restrictions: list[Layer] = []
    if name in _BUILT_IN and name != default:  # `--readonly` must not bring denied files to light
        restrictions += (
            Layer(x.source, _prohibitions(x.settings)) for x in _chain(default, files)[1]
        )
    notices = []
    if local:
        _check(local, everything)
        chosen = local.default or _only_profile(local) or name
        wanted = name if name in local.profiles else chosen
        local_base, chain = _chain(wanted, everything)
        chain = [layer for layer in chain if layer.source.startswith(f"{local.path} ")]
        widens = narrowest(base, local_base) != local_base
        widens |= agent in local.agents
        if not is_trusted and (widens or any(_grants(layer.settings) for layer in chain)):
            notices.append(
                f"{local.path} is not trusted, so only its restrictions apply; read it, "
                "then run `stockade policy trust`."
            )
        if not is_trusted or wanted != name:
            base = narrowest(base, local_base)
            restrictions += chain
        if not is_trusted:
            layers += (Layer(x.source, _emptied_grants(x.settings)) for x in chain)
    ceilings: list[Layer] = []
    for ceiling in filter(None, map(file.load_if_present, host.ceilings)):
        _check(ceiling, [ceiling])
        cap, layer = _ceiling(ceiling)
        base = narrowest(base, cap)
        ceilings.append(layer)
        everything = [*everything, ceiling]
    restrictions += (
        Layer(f.path, Settings(history=True)) for f in everything[len(files) :] if f.history
    )
    merged = keys.merge([*(layer.settings for layer in layers), keywords])
    is_temporary = paths.nearest(workspace, host.runtimes)
    if workdir := merged.workdir or (is_temporary and merged.image and defaults.IMAGE_WORKDIR):
        keywords = spelling.relative_to(keywords, workdir)
        layers, restrictions, ceilings = (
            [Layer(x.source, spelling.relative_to(x.settings, workdir)) for x in group]
            for group in (layers, restrictions, ceilings)
        )
    written = [(x.source, x.settings) for x in (*layers, *restrictions, *ceilings)]
    layers.append(Layer("flags", keywords))

    def expanded(group: list[Layer]) -> tuple[Layer, ...]:
        return tuple(Layer(x.source, spelling.expanded(x.settings, workspace)) for x in group)

    granting, for_agent = expanded(layers), None
    if agent is not None:
        from stockade.policy.loading import agents

        roots = [entry for layer in granting for entry in layer.settings.write or ()]
        for_agent, found = agents.choose(agent, files, host, workspace, [*roots, *also_writable])
        own = spelling.expanded(for_agent.profile.settings, workspace)
        granting = (*granting[:-1], Layer(f"agent {agent}", keys.merge([own, found])), granting[-1])
    return Stack(
        name,
        base,
        granting,
        expanded(restrictions),
        expanded(ceilings),
        files=tuple(
            dict.fromkeys(each.path for each in everything if not piped.identity(each.path))
        ),
        notices=(*notices, *pitfalls.warnings([*written, ("", keywords)], workspace, host.home)),
        agent=for_agent,
        local=local,
    )


def workspace_file(folder: str) -> PolicyFile | None:
    """Read the policy file of a workspace or a seed, if it has one."""
    return file.load_if_present(f"{folder}/{defaults.WORKSPACE_POLICY}")


def _is_trusted(local: PolicyFile, named: PolicyFile | None, host: HostEnvironment) -> bool:
    """Whether the user has trusted this content, on record or by naming a file that has it."""
    from stockade.policy.loading import trust

    return trust.is_trusted(host.state, local) or bool(named and named.digest == local.digest)


def _defines(name: str, files: Sequence[PolicyFile]) -> bool:
    return name in _BUILT_IN or any(name in each.profiles for each in files)


def _only_profile(source: PolicyFile) -> str | None:
    """Return the name of the file's own profile, if it has exactly one that is not built in."""
    own = [name for name in source.profiles if name not in _BUILT_IN]
    return own[0] if len(own) == 1 else None


def _default(
    files: Sequence[PolicyFile], named: PolicyFile | None, *, must_choose: bool
) -> str | None:
    """Return the profile that the files choose, or None.

    A file that was named with `--policy` is never passed over for want of a `default_profile`: its
    only profile is used, and having several is an error if `must_choose` is true.
    """
    if named and not named.default and named.profiles.keys() - _BUILT_IN:
        if only := _only_profile(named):
            return only
        if must_choose:
            raise PolicyError(
                f"{named.path}: default_profile is missing; set it, or use --profile."
            )
    return next((f.default for f in reversed(files) if f.default), None)


def _check(source: PolicyFile, files: Sequence[PolicyFile]) -> None:
    """Raise PolicyError unless every profile of `source` resolves among `files`."""
    if source.default and not _defines(source.default, files):
        raise PolicyError(
            f"{source.path}: default_profile: there is no profile {source.default!r}."
        )
    for name, table in source.profiles.items():
        if name in _BUILT_IN and table.extends not in (None, name):
            raise PolicyError(
                f"{source.path}: profiles.{name}.extends: a built-in profile has none."
            )
        _ancestry(name, files)


def _chain(
    name: str, files: Sequence[PolicyFile], implied: Profile = Profile.WORKSPACE_WRITE
) -> tuple[Profile, list[Layer]]:
    """Return a profile's built-in base, and its tables from the most distant parent on.

    A profile without `extends` is based on `implied`.
    """
    names = _ancestry(name, files, implied)
    return Profile(names[-1]), [
        Layer(f"{each.path} [{name}]", each.profiles[name].settings)
        for name in reversed(names)
        for each in files
        if name in each.profiles
    ]


def _ancestry(
    name: str, files: Sequence[PolicyFile], implied: Profile = Profile.WORKSPACE_WRITE
) -> list[str]:
    """Return a profile's name and those that it extends, of which the last is built in.

    Raise PolicyError for a cycle, a missing profile or too long a chain.
    """
    seen: dict[str, None] = {}
    place = "The profile"
    while True:
        if name in seen:
            raise PolicyError(f"{place}: {' -> '.join([*seen, name])} is a cycle.")
        if not _defines(name, files):
            known = ", ".join(
                [*Profile, *(n for f in files for n in f.profiles if n not in _BUILT_IN)]
            )
            where = "".join(f" or in {each.path}" for each in files)
            raise PolicyError(f"{place} {name!r} is not built in{where}; there are {known}.")
        seen[name] = None
        if name in _BUILT_IN:
            return list(seen)
        if len(seen) > MAX_EXTENDS:
            raise PolicyError(f"{place}: a chain may have at most {MAX_EXTENDS} profiles.")
        holders = [each for each in files if name in each.profiles]
        holder = next((f for f in reversed(holders) if f.profiles[name].extends), holders[-1])
        place = f"{holder.path}: profiles.{name}.extends"
        name = holder.profiles[name].extends or implied


def _ceiling(source: PolicyFile) -> tuple[Profile, Layer]:
    """Return the widest profile that an administrator's file permits, and its merged settings.

    A ceiling limits only what it mentions, so one without `extends` starts from full-access.
    """
    name = source.default or (next(iter(source.profiles)) if len(source.profiles) == 1 else None)
    if name is None and source.profiles:
        raise PolicyError(f"{source.path}: default_profile is missing; it names the ceiling.")
    base, chain = _chain(name or Profile.FULL_ACCESS, [source], implied=Profile.FULL_ACCESS)
    settings = keys.merge(layer.settings for layer in chain)
    if any(KEYS[key].confines for key in given(settings)):
        base = narrowest(base, Profile.WORKSPACE_WRITE)
    return base, Layer(f"{source.path} (ceiling)", settings)


def _grants(settings: Settings) -> bool:
    return any(KEYS[key].grants(value) for key, value in given(settings).items())


def _emptied_grants(settings: Settings) -> Settings:
    """Keep only the grants that are cleared, by an empty list or by false."""
    emptied = {key: value for key, value in given(settings).items() if not value}
    return Settings(**{key: v for key, v in emptied.items() if KEYS[key].grants is keys.if_set})


def _prohibitions(settings: Settings) -> Settings:
    """Keep only the lists to which a restriction can add."""
    adding = (keys.add, keys.add_bans)
    return Settings(**{k: v for k, v in given(settings).items() if KEYS[k].restriction in adding})
