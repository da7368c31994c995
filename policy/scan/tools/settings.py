"""Collects what a session's private home and variables take from the user's tools.

Each of the user's settings files is treated in one of three ways:

- If commands may read it anyway, as after `--read`, its place in the private home is a link to it.
- If the policy's `hide` or `deny` covers it, nothing of it comes along.
- Otherwise its place gets a copy, with only the keys in `allowlist` and no secret in their URLs.
  Where the policy has a route for a registry's login, the copy holds that route's dummy.
"""

import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy import paths
from stockade.policy.escaping import printable
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem
from stockade.policy.scan.tools import (
    installs,
    maven,
    mise,
    pnpm,
    programs,
    reading,
    registries,
    variables,
    visibility,
)
from stockade.policy.scan.tools.allowlist import (
    FILES,
    GRANTED_ELSEWHERE,
    MAVEN_SETTINGS,
    NPMRC,
    PNPM_RC,
    PNPM_YAML,
)
from stockade.policy.scan.tools.filtering import merged
from stockade.policy.scan.tools.formats import Tree
from stockade.policy.scan.tools.host import Host

_NAMES_SHOWN = 4
_FORMATS = {row.place: row.format for row in FILES}


class ToolSettings(Struct, frozen=True):
    """What makes the user's tools behave in a sandbox as they do outside. It holds no secret."""

    files: Mapping[str, bytes] = {}
    """The content of each settings file, by its place relative to the private home."""
    links: Mapping[str, str] = {}
    """The real path to which each place in the private home leads. Commands may read it."""
    variables: Mapping[str, str] = {}
    """The variables to set for commands. The policy's `env` overrides them."""
    stores: Mapping[str, str] = {}
    """The host's folders that a tool must find at the same path, each with the name of the
    workspace's private folder that takes its place."""
    notices: tuple[str, ...] = ()
    """A line for each file, and one for the variables, of which something could not come along."""


def collect(host: Host, policy: Policy, *, has_stores: bool) -> ToolSettings:
    """Read the user's settings, and return the part of them that commands may have.

    `has_stores` says whether the backend can put a private folder in the place of a host's folder.
    A file that is unreadable or malformed gives a notice, and never an error.
    """
    collector = _Collector(host, policy)
    collector.add_files()
    collector.add_variables()
    collector.add_installs()
    collector.add_maven_repository()
    collector.add_pnpm_store(has_stores)
    return collector.result()


class _Collector:
    def __init__(self, host: Host, policy: Policy) -> None:
        self._host, self._policy = host, policy
        self._writable = (policy.anchor, *policy.write, *policy.approved_write)
        self._formats = dict(_FORMATS)
        self._trees: dict[str, Tree] = {}
        self._links: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._stores: dict[str, str] = {}
        self._notices: list[str] = []
        self._logins = registries.usable(host, policy)
        self._routes = {route.name: route for route in policy.credentials}

    def add_files(self) -> None:
        host, workspace = self._host, self._policy.anchor
        for source in reading.sources(host, workspace, (*FILES, *GRANTED_ELSEWHERE)):
            real = filesystem.canonical(source.path)
            if self._is_readable(real):
                if not source.is_above:  # the tool finds that one by itself
                    self._links[source.place] = real
            elif source.row.keys.carried and not visibility.is_withheld(self._policy, real):
                found = reading.read(source, host, self._writable)
                self._formats[source.place] = source.row.format
                logins = [] if source.is_above else self._logins_in({source.place})
                found = self._with_dummies(found, logins)
                self._trees[source.place] = merged(self._trees.get(source.place, {}), found.tree)
                if lacking := _lacking(found):
                    path = self._short(source.path)
                    # The flag would be refused, or would grant whatever a planted link leads to.
                    is_safe = found.problem != reading.UNTRUSTED
                    way = f" To pass all of it, secrets too, use --read {path}." * is_safe
                    self._notices.append(
                        f"Commands get {path} {lacking}.{self._how_to_use(logins)}{way}"
                    )

    def add_variables(self) -> None:
        policy = self._policy
        skipped = {*dict(policy.env), *(route.secret_env or "" for route in policy.credentials)}
        found = variables.read(self._host, self._writable, skipped)
        self._variables |= found.tree
        logins = self._logins_in({*found.tree, registries.NPM_VARIABLES})
        for login in filter(self._is_routed, logins):
            if login.key:  # a shell would drop a variable with such a name
                self._trees[NPMRC] = registries.with_dummy(self._trees.get(NPMRC, {}), login)
            else:
                self._variables[login.place] = registries.with_dummy(
                    self._variables[login.place], login
                )
        approved = {login.place for login in logins if self._is_approved(login)}
        found = replace(found, scrubbed=[name for name in found.scrubbed if name not in approved])
        if lacking := _lacking(found):
            way = f"{self._how_to_use(logins)} To pass one as it is, use --env NAME."
            self._notices.append(f"Commands get your tools' variables {lacking}.{way}")

    def _logins_in(self, places: Container[str]) -> list[registries.Login]:
        return [login for login in self._logins if login.place in places]

    def _is_routed(self, login: registries.Login) -> bool:
        return login.route.name in self._routes

    def _is_approved(self, login: registries.Login) -> bool:
        return self._is_routed(login) and self._routes[login.route.name].effect == "allow"

    def _with_dummies(
        self, found: reading.Reading, logins: Sequence[registries.Login]
    ) -> reading.Reading:
        """Put in the dummies of a file's logins. Those that are approved need no notice."""
        tree, left_out, scrubbed = found.tree, list(found.left_out), list(found.scrubbed)
        for login in () if found.problem else filter(self._is_routed, logins):
            tree = registries.with_dummy(tree, login)
            lacking = left_out if login.key else scrubbed
            for name in login.settings if self._is_approved(login) else ():
                if name in lacking:
                    lacking.remove(name)
        return replace(found, tree=tree, left_out=left_out, scrubbed=scrubbed)

    def _how_to_use(self, logins: Iterable[registries.Login]) -> str:
        """Return the sentence that says how to approve these logins, or "" if none is waiting."""
        waiting = (login.route.authority for login in logins if not self._is_approved(login))
        if not (names := " ".join(dict.fromkeys(waiting))):
            return ""
        command = f"stockade allow registry {names}"
        return f" To download with your login, and not show it to commands, run `{command}`."

    def add_installs(self) -> None:
        host, policy = self._host, self._policy
        for place, path in installs.places(host):
            trail = host.trusted(path, self._writable)
            if trail and paths.nearest(trail.real, policy.system):
                self._links[place] = trail.real
        for link, real in programs.out_of_reach(host, self._writable, policy.readable):
            self._notices.append(
                f"{self._short(link)} is on PATH, but leads to {self._short(real)}, which commands "
                "cannot read, so another of that name may run. Grant its install with --read."
            )
            break  # an environment's other links lead to the same place

    def add_maven_repository(self) -> None:
        settings = self._trees.get(MAVEN_SETTINGS, {})
        trail = self._host.trusted(maven.local_repository(self._host, settings), ())
        if trail and paths.nearest(trail.real, self._policy.writable):
            return  # the user has let commands write it
        settings.pop("localRepository", None)
        if trail and self._is_readable(trail.real):
            self._variables["MAVEN_OPTS"] = maven.options(trail.real)
            self._trees[MAVEN_SETTINGS] = maven.with_repository(settings, trail.real)

    def add_pnpm_store(self, has_stores: bool) -> None:
        policy = self._policy
        spelled = pnpm.store(self._host, policy.anchor, self._trees, self._variables)
        if not spelled or not spelled.startswith("/"):
            return
        trail = filesystem.resolve(spelled)
        # A link that a sandbox lacks is a plain folder there.
        path = trail.real if set(trail.links) <= set(policy.links) else spelled
        is_writable = paths.nearest(trail.real, policy.writable) is not None
        stores = {} if is_writable else pnpm.stand_ins(path, policy)
        is_shared = is_writable or (
            has_stores and bool(stores) and all(map(self._can_stand_in, stores))
        )
        for place, key in pnpm.STORE_KEYS.items():
            self._trees.get(place, {}).pop(key, None)
        for place in (PNPM_RC, PNPM_YAML):
            tree = self._trees.setdefault(place, {})
            tree[pnpm.STORE_KEYS[place]] = spelled if is_shared else pnpm.PRIVATE_STORE
        for name in pnpm.store_variables(self._variables):
            del self._variables[name]
        if is_shared:
            self._stores |= stores
            if len(stores) > 1:  # commands cannot write the part in which pnpm would link them
                self._trees[PNPM_YAML]["enableGlobalVirtualStore"] = False
        elif os.path.exists(f"{policy.workspace}/pnpm-lock.yaml"):
            self._notices.append(
                "pnpm has another store in this sandbox, so it will want to reinstall what it "
                "installed outside. To share one, set store-dir to a folder in the workspace."
            )

    def _can_stand_in(self, path: str) -> bool:
        """Whether a private folder can take the place of this one without contradicting a rule."""
        policy = self._policy
        return not (
            any(paths.within(root, path) for root in (*policy.read, self._host.home))
            or visibility.is_withheld(policy, path)
            # Nothing can be mounted at a missing path of a read-only root.
            or (paths.nearest(path, policy.readable) and not os.path.isdir(path))
        )

    def result(self) -> ToolSettings:
        files = {
            place: self._formats[place].render(tree).encode(errors="replace")
            for place, tree in self._trees.items()
            if tree and place not in self._links
        }
        files |= mise.trust_records(self._host, self._policy, self._writable)
        notices = tuple(dict.fromkeys(map(printable, self._notices)))
        return ToolSettings(files, self._links, self._variables, self._stores, notices)

    def _is_readable(self, real: str) -> bool:
        return visibility.is_readable(self._host, self._policy, real)

    def _short(self, path: str) -> str:
        home = self._host.home
        return "~" + path[len(home) :] if home != "/" and paths.within(path, home) else path


def _lacking(found: reading.Reading) -> str:
    """Say what did not come along, as the end of a sentence. Return "" if everything did."""
    if found.problem:
        return f"without any of its settings, as {found.problem}"
    return " and ".join(_parts(found.left_out, found.scrubbed))


def _parts(left_out: Sequence[str], scrubbed: Sequence[str]) -> Iterator[str]:
    if left_out:
        yield f"without {_listed(left_out)}"
    if scrubbed:
        yield f"without what may be a secret in the URL of {_listed(scrubbed)}"


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _NAMES_SHOWN} more" * (len(unique) > _NAMES_SHOWN)
    return ", ".join(unique[:_NAMES_SHOWN]) + more
