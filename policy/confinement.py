"""Defines the Confinement, which is all that a backend is told, and compiles a policy to one.

This module is released: backends outside Stockade import it, so its names must keep working.
"""

import posixpath
import re
from collections.abc import Iterable, Set
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy import git_paths, keys, paths, variables
from stockade.policy.access import Widening, judge
from stockade.policy.decision import decide, judge_special_file
from stockade.policy.git_paths import GitRules
from stockade.policy.limits import Limits
from stockade.policy.model import Policy
from stockade.policy.needs import HostNeed
from stockade.policy.private_folders import PrivateFolders as PrivateFolders
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts
from stockade.policy.survey import Rule, Survey


class Network(StrEnum):
    """Which network a command can reach."""

    PRIVATE = "private"
    """It reaches the session's own servers, the proxy and the local services, and nothing else."""
    OPEN = "open"


class Access(StrEnum):
    """The most that may be done with a path."""

    READ = "read"
    WRITE = "write"
    NONE = "none"


class Confinement(Struct, frozen=True, cache_hash=True, kw_only=True):
    """What a backend must enforce for one command. A backend enforces all of it, or refuses.

    Every path is canonical and exists, except those in `reserved`. The deepest entry that holds a
    path says what may be done with it, and a path that no entry holds is out of reach.
    """

    readable: tuple[str, ...]
    writable: tuple[str, ...]
    read_only: tuple[str, ...]
    """Paths in a writable root that can be read, but not changed, renamed or removed."""
    hidden: tuple[str, ...]
    """Paths in a root that can be neither read nor changed."""
    pinned: tuple[str, ...] = ()
    """Folders and links that must stay where they are. What is in them is not affected."""
    reserved: tuple[str, ...] = ()
    """Names that do not exist and should not be created. If a backend cannot prevent that, the
    broker renames any that is."""
    reserved_patterns: tuple[str, ...] = ()
    """Regular expressions over whole paths, for more names that should not be created. The paths
    that match today are in the lists above."""
    globs: tuple[tuple[str, str, Access], ...] = ()
    """For a backend that matches names as they are used: a folder, a glob beneath it, and the most
    that may be done with a match. What matches today is listed above."""
    has_unlisted_matches: bool = False
    """Whether some roots were too large to search, so that `globs` has matches that are not listed
    above. A backend must then match names as they are used."""
    hidden_patterns: tuple[str, ...] = ()
    """Regular expressions over whole paths, for the unlisted matches of `hide` globs, which can be
    neither read nor changed. `globs` covers them too, and more."""
    sockets: tuple[str, ...] = ()
    """Unix sockets that commands may connect to. They are in `writable` too."""
    devices: tuple[str, ...] = ()
    """Device nodes that commands may open and control. They are in `writable` too."""
    links: tuple[tuple[str, str], ...] = ()
    """Links outside the roots, with their targets, through which roots can be named."""
    private: PrivateFolders | None = None
    """The session's own folders, or None if the host's home, /tmp and /dev are to be used."""
    network: Network = Network.PRIVATE
    local_services: tuple[tuple[str, int], ...] = ()
    """Addresses and ports on the host's loopback. Where the session has a loopback of its own, the
    broker stands in for them there."""
    redirects: tuple[tuple[str, int, int], ...] = ()
    """Addresses and ports on the host's loopback whose requests the broker judges, each with the
    port at that address to which a connection goes instead. Only a backend that shares the host's
    loopback, and names this in `enforces`, is given any."""
    local_servers: bool = False
    """Whether commands may listen on the loopback, and reach all of it, where it is the host's."""
    environment: tuple[tuple[str, str], ...] = ()
    limits: Limits = Limits()
    image: str | None = None
    """The container image to run in. Its files take the place of the roots in `system`."""
    sources: tuple[tuple[str, str], ...] = ()
    """Folders that commands find at another path than the host's, each with where it really is.
    All other fields name them as commands do. The one at `/`, if any, is an image's root."""
    root: bool = False
    """Whether commands are user 0, and may ignore the modes of this user's files in their roots."""
    keep_processes: bool = False
    """Whether the processes that a command leaves behind go on until the sandbox is closed."""
    system: tuple[str, ...] = ()
    observe: bool = True
    observe_reads: bool = False
    """Whether every read is to be judged by its path, so that a hidden file stays hidden at the
    very moment that the host replaces it."""
    git: GitRules | None = None
    """For a backend that prevents the creation of protected names. Any other may ignore it: the
    lists above are then stricter, and the broker repairs what they cannot cover."""
    require: tuple[str, ...] = ()
    """The optional protections without which a backend is not to be used."""
    stamp: int = 0
    """A number that changes when the host replaces one of the paths, so that a sandbox built on the
    old file is not used again."""

    def access(self) -> dict[str, Access]:
        """Return the four lists of paths as one table, from each path to its access."""
        return (
            dict.fromkeys(self.readable, Access.READ)
            | dict.fromkeys(self.writable, Access.WRITE)
            | dict.fromkeys(self.read_only, Access.READ)
            | dict.fromkeys(self.hidden, Access.NONE)
        )

    def exceeds(self, other: "Confinement") -> bool:
        """Whether a command in this one could do anything that it could not in the other.

        The paths are compared as one table, and every other field by its rule in `FIELD_RULES`.
        A field that has no rule exceeds whenever it differs.
        """
        ours, theirs = self.access(), other.access()
        order = [Access.NONE, Access.READ, Access.WRITE]
        writing = order.index(Access.WRITE)

        def level(path: str, table: dict[str, Access]) -> int:
            return order.index(table.get(paths.nearest(path, table) or "", Access.NONE))

        return (
            any(level(path, ours) > level(path, theirs) for path in ours.keys() | theirs.keys())
            or any(level(p, ours) == writing for p in {*other.reserved} - {*self.reserved})
            or any(
                FIELD_RULES.get(name, keys.differs)(getattr(self, name), getattr(other, name))
                for name in self.__struct_fields__
            )
        )


FIELD_RULES: dict[str, keys.Compare] = {
    **{
        "environment" if name == "env" else name: key.exceeds
        for name, key in keys.KEYS.items()
        if not isinstance(key.exceeds, keys.Via)
    },
    "reserved_patterns": keys.fewer,
    "hidden_patterns": keys.fewer,
    "network": lambda ours, theirs: ours is Network.OPEN and theirs is not Network.OPEN,
    # `exceeds` compares these path by path.
    **dict.fromkeys(("readable", "writable", "read_only", "hidden", "reserved"), keys.never),
    # These restate those paths, or keep them in place.
    **dict.fromkeys(("pinned", "globs", "links", "sources", "system", "stamp"), keys.never),
    "has_unlisted_matches": keys.never,
    # Patterns differ with the repositories that exist. What grants lift, the broker decides again.
    **dict.fromkeys(("git", "observe_reads"), keys.never),
    # The broker checks these itself: the session's folders, and each connection to a service.
    **dict.fromkeys(("private", "local_services", "redirects"), keys.never),
}
"""For each field of Confinement, whether our value exceeds theirs. A field that is named after a
policy key has its rule in that key's row."""


def compile_policy(
    policy: Policy, survey: Survey, private: PrivateFolders | None, widening: Widening
) -> Confinement:
    """Return what a backend must enforce for one command. This is a pure function.

    Each root and each protected path is judged as a file action on it would be, so the two can
    never disagree. A path is listed only if its access differs from that of the entry above it.
    A protected name that is missing from a writable folder is reserved, and every folder or link
    on the way to a listed path is pinned, or a command could move the protection aside.
    """
    roots = {*policy.readable, *policy.write, *survey.read, *widening.read, *widening.write}
    missing = set(survey.missing.values())
    # An unlisted match at or above a granted path is listed now, so that the grant can lift it.
    granted = {*widening.read, *widening.write, *policy.approved_read, *policy.approved_write}
    met = {step for path in granted for step in paths.lineage(path) if survey.hides_unlisted(step)}
    table: dict[str, Access] = {}
    for path in sorted(roots | survey.protected.keys() | policy.lifted | met):
        is_private = private and path not in roots and not paths.holder(path, roots)
        if path in missing or is_private:
            continue
        if path in survey.protected or not (path in survey.absent or path in widening.absent):
            table[path] = _access(policy, survey, path, widening)

    def above(path: str) -> Access:
        holder = paths.holder(path, table)
        if not private and path != "/":
            holder = paths.nearest(posixpath.dirname(path), table)
        return table[holder] if holder else Access.NONE

    def usable(granted: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            path
            for path in granted
            if path not in survey.absent
            and judge_special_file(policy, survey, path).effect is Effect.ALLOW
        )

    sockets, devices = usable(policy.sockets), usable(policy.devices)
    changes = {path: access for path, access in table.items() if access is not above(path)}
    changes |= dict.fromkeys((*sockets, *devices), Access.WRITE)

    def of(access: Access) -> list[str]:
        return [path for path, other in changes.items() if other is access]

    reserved = {
        path
        for path in missing
        if above(path) is Access.WRITE and survey.reserves(path, widening.write)
    }

    def pinned_for(protected: Set[str], listed: Set[str]) -> set[str]:
        steps = {step for path in (policy.workspace, *listed) for step in paths.lineage(path)}
        for path in protected:  # one outside the roots may be named by a link inside them
            if path in reserved or table.get(path, above(path)) is not Access.WRITE:
                steps |= survey.steps[path]
        return {step for step in steps if step not in changes and above(step) is Access.WRITE}

    opened = opened_hooks(policy, survey, widening)
    sibling_hooks = [
        hook for folder in opened for hook in survey.hooks[folder] if hook not in changes
    ]
    pinned, git = pinned_for(survey.protected.keys(), changes.keys()), survey.git
    if git:
        removable = {path for path in survey.removable if survey.protected[path] == [Rule.GIT]}
        if removable:
            kept = survey.protected.keys() - removable, changes.keys() - removable
            removable |= pinned - pinned_for(*kept)
        git = replace(
            git_paths.with_lifted(git, _lifted(git, policy, survey, widening), policy.workspace),
            removable=tuple(sorted(removable)),
            opened=opened,
            indexed=tuple(sorted(survey.indexed.intersection(of(Access.NONE)))),
        )
    return Confinement(
        readable=(
            *(p for p in of(Access.READ) if above(p) is Access.NONE),
            *(private.readable if private else ()),
        ),
        writable=(*of(Access.WRITE), *(private.writable if private else ())),
        read_only=(*(p for p in of(Access.READ) if above(p) is Access.WRITE), *sibling_hooks),
        hidden=tuple(of(Access.NONE)),
        pinned=tuple(sorted({*pinned, *(private.pinned if private else ())})),
        reserved=tuple(sorted(reserved)),
        reserved_patterns=tuple(p.expression for p in policy.deny + policy.read_only if p.glob),
        globs=_globs(policy, survey, granted),
        hidden_patterns=_hidden_patterns(survey, private, roots, met),
        has_unlisted_matches=survey.has_unlisted_matches,
        sockets=sockets,
        devices=devices,
        links=tuple(link for link in policy.links if not paths.nearest(link[0], changes)),
        private=private,
        network=Network.OPEN if policy.has_open_network else Network.PRIVATE,
        local_services=tuple(s for s in policy.local_services if _may_reach(policy, survey, *s)),
        local_servers=policy.local_servers and not _guards_the_loopback(policy),
        environment=variables.for_commands(
            policy, survey, private, _git_variables(policy, survey, table)
        ),
        limits=policy.limits,
        image=policy.image,
        root=policy.root,
        keep_processes=policy.keep_processes,
        system=policy.system,
        observe=bool(policy.observe),
        observe_reads=policy.observe == "reads",
        git=git,
        require=policy.require,
        stamp=survey.stamp,
    )


def _lifted(git: GitRules, policy: Policy, survey: Survey, widening: Widening) -> tuple[str, ...]:
    """Return the control files, hooks and folders of hooks that were granted or unprotected."""
    return tuple(
        path
        for path in sorted(widening.write | policy.lifted_to_write)
        if (re.search(git.judged, path) or re.search(git.hooks, f"{path}/"))
        and _access(policy, survey, path, widening) is Access.WRITE
    )


def opened_hooks(policy: Policy, survey: Survey, widening: Widening) -> tuple[str, ...]:
    """Return the read-only hooks folders of writable repositories in which a hook is lifted."""
    lifted = _lifted(survey.git, policy, survey, widening) if survey.git else ()
    return tuple(
        folder
        for folder in sorted(survey.hooks.keys() & set(map(posixpath.dirname, lifted)))
        if _access(policy, survey, folder, widening) is Access.READ
        and _access(policy, survey, posixpath.dirname(folder), widening) is Access.WRITE
    )


def _hidden_patterns(
    survey: Survey, private: PrivateFolders | None, roots: Set[str], listed: Set[str]
) -> tuple[str, ...]:
    """Return the unlisted `hide` globs as expressions that spare the `listed` paths, the roots that
    were searched, and the session's own folders."""
    if not survey.unlisted_hiding:
        return ()

    def within(folders: Iterable[str]) -> list[str]:
        return [rf"{re.escape(folder)}(?:/|\Z)" for folder in sorted(folders)]

    own = (*private.readable, *private.writable, private.tmp, private.shm) if private else ()
    spared = within({*survey.listed, *own})
    if private:  # /tmp and /dev/shm are the session's, except where a root lies in the host's
        hosts_own = within(root for root in roots if paths.nearest(root, paths.SHADOWED))
        unless = "".join(f"(?!{root})" for root in hosts_own)
        spared += (unless + folder for folder in within(paths.SHADOWED))
    spared += (rf"{re.escape(path)}\Z" for path in sorted(listed))
    return tuple(f"(?!{'|'.join(spared)}){p.expression}" for p in survey.unlisted_hiding)


def _globs(
    policy: Policy, survey: Survey, granted: Set[str]
) -> tuple[tuple[str, str, Access], ...]:
    """List the policy's globs. A `hide` glob that covers a granted path is left out, if all of its
    matches are listed."""
    hide = [
        p for p in policy.hide if p in survey.unlisted_hiding or not any(map(p.covers, granted))
    ]
    groups = ((policy.read_only, Access.READ), ((*hide, *policy.deny), Access.NONE))
    return tuple((p.base, p.glob, most) for group, most in groups for p in group if p.glob)


def _may_reach(policy: Policy, survey: Survey, address: str, port: int) -> bool:
    need = HostNeed(hosts.endpoint(address, port), is_tunnel=True)
    return decide(policy, survey, need).effect is Effect.ALLOW


def _guards_the_loopback(policy: Policy) -> bool:
    """Return whether some service on the host's loopback is denied, or may have rules."""
    return (
        policy.denied_hosts.covers_any_loopback()
        or bool(policy.inspected_services)
        or any(policy.has_rules(address, 0) for address in ("127.0.0.1", "::1"))  # by a range
        or len(policy.local_services) < len(policy.allowed_hosts.loopback_services)  # by a name
    )


def _access(policy: Policy, survey: Survey, path: str, widening: Widening) -> Access:
    """Return the most that `judge` allows on the path without asking."""
    for access in (Access.WRITE, Access.READ):
        if judge(policy, survey, path, access is Access.WRITE, widening).effect is Effect.ALLOW:
            return access
    return Access.NONE


def _git_variables(policy: Policy, survey: Survey, table: dict[str, Access]) -> dict[str, str]:
    """Return the variables that tell git how much of its repository it has."""
    # A root can be a mount point, at which git would stop looking for its repository.
    values = {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
    if policy.has_defaults:
        top = policy.workspace
        while (holder := paths.holder(top, table)) and table[holder] is not Access.NONE:
            top = holder
        # Git must not find a repository whose other files it cannot see, and take them for deleted.
        values["GIT_CEILING_DIRECTORIES"] = posixpath.dirname(top)
        data = paths.nearest(survey.git_data, table) if survey.git_data else None
        # Otherwise `git status` tries to refresh the index, which is reported as a denial.
        values["GIT_OPTIONAL_LOCKS"] = "0" if data and table[data] is Access.READ else "1"
    return values
