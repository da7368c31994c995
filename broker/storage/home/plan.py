"""Works out what a policy's commands find in their private home.

Toolchains and granted paths appear as links to the real ones, so the sandbox's own rules decide
what can be done through them. Tools' settings appear as copies that hold no secret.
"""

import contextlib
import os
import re
from collections.abc import Callable, Container, Iterator

from msgspec import Struct

from stockade.policy import git_config, paths
from stockade.policy.access import Widening
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.scan.git import config
from stockade.policy.scan.tools.settings import ToolSettings

_SHARED = frozenset({".", ".cache", ".config", ".local", ".local/share", ".local/state", ".m2"})
"""The folders in which every tool writes. A read-only link in their place would stop those tools,
so a grant to read one is shown entry by entry."""
_ONLY_IF_NAMED = (".cache", ".local/state", ".m2/repository", "Library/Caches")
"""These caches stay private when a folder above them is granted for reading."""


class HomePlan(Struct, frozen=True):
    """What Stockade puts in a home, by places relative to it. No place lies beneath another."""

    links: dict[str, str]
    files: dict[str, bytes]
    pinned: frozenset[str]
    """The links to files that may be written. A tool that saved one by renaming a new file over
    the link would seem to succeed, and leave the real file unchanged."""


def plan(
    host: HostEnvironment, policy: Policy, widening: Widening, tools: ToolSettings
) -> HomePlan:
    """Return what the commands of a policy, with those grants, find in their home."""
    files = dict(_git_settings(host, policy)) | dict(tools.files)
    links = {place: to for place, to in _toolchains(host, policy) if place not in files}
    links |= tools.links
    # Where systemd runs gpg's agent, gpg looks in ~/.gnupg if it finds no such folder.
    agents = (path for path in policy.sockets if re.fullmatch(r"/run/user/\d+/gnupg/[^/]+", path))
    links |= {f".gnupg/{os.path.basename(path)}": path for path in agents}
    writable = {*policy.write, *policy.lifted_to_write, *policy.sockets, *widening.write}
    named = {*policy.read, *policy.lifted, *widening.read, *writable}
    if policy.agent:  # its roots appear where the agent looks for them, and entry by entry
        named -= {*policy.agent.roots}
        links |= {p: to for p, to in policy.agent.shown if not _is_withheld(to, policy, ())}
    # A root that was named through a link appears under that name too.
    aliases = {link: filesystem.canonical(link) for link, _ in policy.links}
    named |= {link for link, real in aliases.items() if _overlaps(real, named)}
    granted = {*policy.lifted, *widening.read, *widening.write}
    pinned, roots = set(), {*policy.readable, *widening.read, *widening.write}

    def may_list(folder: str) -> bool:
        real = filesystem.canonical(folder)
        return bool(paths.nearest(real, roots)) and not _is_withheld(real, policy, granted)

    for path in named:
        if paths.within(host.home, path):
            path = host.home
        elif not paths.within(path, host.home) or paths.nearest(path, policy.own):
            continue
        place = os.path.relpath(path, host.home)
        if place != "." and paths.nearest(aliases.get(path, path), writable):
            links[place] = path
            if not os.path.isdir(path):
                pinned.add(place)
        else:
            links |= dict(_read_only(place, host.home, {*files, *links}, files, may_list))
        if place in links:
            files.pop(place, None)
    links = {place: to for place, to in links.items() if not holder(place, links)}
    files = {p: content for p, content in files.items() if not (p in links or holder(p, links))}
    return HomePlan(links, files, frozenset(pinned & links.keys()))


def above(place: str) -> Iterator[str]:
    """Yield the folders that hold a relative place, from the nearest up."""
    while place := place.rpartition("/")[0]:
        yield place


def holder(place: str, places: dict[str, str]) -> str | None:
    """Return the nearest of the places that lies strictly above this one, or None."""
    return next((folder for folder in above(place) if folder in places), None)


def _overlaps(path: str, roots: set[str]) -> bool:
    return any(paths.within(path, root) or paths.within(root, path) for root in roots)


def _is_withheld(real: str, policy: Policy, lifted: Container[str]) -> bool:
    """Return whether `deny` or `hide` covers a canonical path. Naming it lifts only `hide`."""
    patterns = policy.deny + (() if real in lifted else policy.hide)
    return any(pattern.covers(real) for pattern in patterns)


def _read_only(
    place: str,
    home: str,
    planned: set[str],
    files: dict[str, bytes],
    may_list: Callable[[str], bool],
) -> Iterator[tuple[str, str]]:
    """Yield the links for a place that may be read. The copies of settings beneath it stay."""
    real = os.path.normpath(f"{home}/{place}")
    if place not in _SHARED and not any(place in above(file) for file in files):
        yield place, real
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(real) if may_list(real) else ():
            child = os.path.normpath(f"{place}/{name}")
            if child not in _ONLY_IF_NAMED and child not in planned:
                yield from _read_only(child, home, planned, files, may_list)


def _toolchains(host: HostEnvironment, policy: Policy) -> Iterator[tuple[str, str]]:
    """Yield the place and real path of each system root in the home, and of git's other files."""
    if policy.image:  # it has none of the host's
        return
    for entry in dict.fromkeys(map(os.path.normpath, (*policy.system, *host.home_entries()))):
        if entry in (f"{host.git_folder}/config", f"{host.home}/.gitconfig"):
            continue  # it is copied, or GIT_CONFIG_GLOBAL replaces it
        if paths.within(entry, host.git_folder) and entry != host.git_folder:
            place = f".config/git{entry.removeprefix(host.git_folder)}"
        elif paths.within(entry, host.home):
            place = os.path.relpath(entry, host.home)
        else:
            continue
        # Installs in a cache come from `ToolSettings`, which leaves room for more beside them.
        is_cached = not {place, *above(place)}.isdisjoint(_ONLY_IF_NAMED)
        if place in _SHARED or is_cached or not os.path.exists(entry):
            continue
        if paths.nearest(real := filesystem.canonical(entry), policy.system):
            yield place, real


def _git_settings(host: HostEnvironment, policy: Policy) -> Iterator[tuple[str, bytes]]:
    """Yield copies of the user's files, so that `git config --global` works on the copy.

    A file in a writable root may be a command's link to a secret. It is only included, so that git
    reads it with the command's own access.
    """
    for place, path in host.user_git_configs.items():
        if not os.path.isabs(path) or not os.path.isfile(path):
            continue
        if _is_withheld(filesystem.canonical(path), policy, policy.lifted):
            continue
        if host.trusted(path, (policy.anchor, *policy.write)):
            yield place, config.relocated(path, host.git_sources())
        else:
            yield place, git_config.render([git_config.Entry.of("include.path", path)])
