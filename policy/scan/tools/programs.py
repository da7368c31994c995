"""Finds what the programs on PATH need, so that each is the same program in a sandbox as outside.

A shell passes over a link that leads nowhere, and runs the next program of that name. So the target
of each link and of each shim script becomes a system root, together with the install that it is a
part of. Only an executable file counts as a target, which a secret is not. What holds a credential
or a writable root, or is reached through one, is never added. Nor is what a shim names, if commands
may write the shim.
"""

import functools
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence

from stockade.policy import defaults, paths
from stockade.policy.scan import filesystem
from stockade.policy.scan.tools.host import Host

_LARGEST_SHIM = 8 << 10
_MOST_SHIMS = 4
"""How many shims in a row are followed."""
_PARTS = ("bin", "lib", "lib64", "libexec", "share", "include")
"""What is taken of a prefix that may also be a project, with files that are not the program's."""
_VERSIONED = r".*\d\.\d.*|(?:v|.*[a-z]-)?\d{1,3}"
_STARTS = r"""\$\{?HOME\}?|~|\$\{?basedir\w*\}?|\$\(dirname (?:-- )?\$0\)|"""
_PATH_IN_SHIM = rf"(?<![^\s=])({_STARTS})(/[^\s$;&|<>()`]+)"
_PNPM_GLOBALS = r"(.*/v\d+/links)/.*/node_modules/"
"""From version 11, pnpm keeps global packages in this part of its store, linked to each other."""
_ALTERNATIVES = "/etc/alternatives"
"""Where Debian's links in /usr/bin lead, and are sent on to a version that may lie anywhere."""
_WINDOWS = r"/mnt/[a-z]/"
"""The Windows drives of WSL, which are slow to list, and whose programs cannot run in a sandbox."""
_TICK_NS = 3 * 10**9
"""A folder that changed longer ago than this cannot change again and keep its ctime."""

_Entries = list[tuple[str, str | None]]
_listed: dict[tuple[str, bool], tuple[tuple[int, ...], _Entries]] = {}


def roots(
    host: Host, writable: Sequence[str], known: Sequence[filesystem.Trail]
) -> list[filesystem.Trail]:
    """Return the folders on PATH, and what their programs need beyond the `known` roots."""
    search = _Search(host, writable, known)
    trails = (host.trusted(entry, writable) for entry in host.environ.get("PATH", "").split(":"))
    folders = {_ALTERNATIVES: False}
    for trail in filter(None, trails):
        # A toolchain's own scripts stay within it, and a conda environment has hundreds.
        is_whole = search.add_environment(trail.real) or search.has(os.path.dirname(trail.real))
        is_local = trail.real == "/usr/local/bin" or trail.real.endswith("/.local/bin")
        folders.setdefault(trail.real, is_local or not is_whole)
        search.keep(trail)
        if not is_whole:
            search.add_install(trail.real)
    for folder, has_shims in folders.items():
        if not re.match(_WINDOWS, folder):
            search.add_programs(folder, has_shims)
    return search.found


def out_of_reach(
    host: Host, writable: Sequence[str], readable: frozenset[str]
) -> Iterator[tuple[str, str]]:
    """Yield each link in a writable folder on PATH that leads to a program outside the roots.

    A command may have made the link, so it grants nothing. Each comes with where it leads.
    """
    for folder in dict.fromkeys(host.environ.get("PATH", "").split(":")):
        if folder.startswith("/") and paths.nearest(filesystem.canonical(folder), writable):
            for entry in _scan(folder):
                if entry.is_symlink() and _is_program(entry.path):
                    real = filesystem.canonical(entry.path)
                    if not (paths.nearest(real, readable) or paths.nearest(real, _secrets(host))):
                        yield entry.path, real


class _Search:
    def __init__(
        self, host: Host, writable: Sequence[str], known: Sequence[filesystem.Trail]
    ) -> None:
        self._host, self._writable = host, writable
        self._roots = {trail.real for trail in known}
        self._seen: set[str] = set()
        self.found: list[filesystem.Trail] = []

    @functools.cached_property
    def _secrets(self) -> frozenset[str]:
        return _secrets(self._host)

    @functools.cached_property
    def _too_wide(self) -> set[str]:
        return {up for path in (*self._secrets, *self._writable) for up in paths.lineage(path)}

    def has(self, path: str) -> bool:
        return paths.nearest(path, self._roots) is not None

    def keep(self, trail: filesystem.Trail) -> None:
        self.found.append(trail)
        self._roots.add(trail.real)

    def add_environment(self, programs: str) -> bool:
        """Add the toolchain or environment of a folder of programs. Return whether it has one."""
        owners = (*_toolchain_of(programs), *_environment_of(programs))
        trails = list(filter(None, (self._host.trusted(path, self._writable) for path in owners)))
        for trail in trails:
            self.keep(trail)
        return bool(trails)

    def add_install(self, programs: str) -> None:
        """Add the rest of the install that a folder of programs belongs to, if that is clear."""
        above, inside, _ = f"{programs}/".partition("/node_modules/")
        prefix, name = os.path.split(programs)
        is_bin = name in ("bin", "sbin", "libexec")
        top = prefix if is_bin else programs
        if of_pnpm := re.match(_PNPM_GLOBALS, programs):
            self._add(of_pnpm[1])
        elif inside:
            self._add(f"{above}/node_modules")
        elif _is_one_version(top):
            self._add(top)
        elif is_bin and not self._is_shared(prefix):
            for part in _PARTS:
                if not os.path.islink(f"{prefix}/{part}"):
                    self._add(f"{prefix}/{part}")

    def add_programs(self, folder: str, has_shims: bool) -> None:
        for path, target in _entries(folder, has_shims):
            if target is None:
                for named in self._named_by(path):
                    self._add_program(named, _MOST_SHIMS)
            elif has_shims or not self.has(target):
                self._add_program(path, _MOST_SHIMS)

    def _add_program(self, path: str, shims_left: int) -> None:
        if path in self._seen:
            return
        self._seen.add(path)
        if self.has(os.path.normpath(path)) and not os.path.islink(path):
            return
        trail = self._host.trusted(path, self._writable)
        if not trail:
            return
        is_script = "/node_modules/" in trail.real and os.path.isfile(trail.real)
        if not (is_script or _is_program(trail.real)) or self._is_secret(trail):
            return
        # A virtual environment's interpreter is a link out of it.
        for link, _ in trail.links:
            if link.rpartition("/")[2].startswith("python") and not self.has(link):
                self.add_environment(os.path.dirname(link))
        is_new = not self.has(trail.real)
        self.keep(trail)  # for its links, even if it ends in a root
        if is_new:
            if not self.add_environment(folder := os.path.dirname(trail.real)):
                self.add_install(folder)
            for named in self._named_by(trail.real) if shims_left else ():
                self._add_program(named, shims_left - 1)

    def _named_by(self, shim: str) -> Iterator[str]:
        # `trusted` accepts a writable root itself, which may be a folder on PATH or a single file.
        if not paths.nearest(shim, self._writable):
            yield from _named_by_shim(shim, self._host.home)

    def _add(self, path: str) -> None:
        trail = self._host.trusted(path, self._writable)
        if trail and trail.real not in self._too_wide and not self._is_secret(trail):
            self.keep(trail)

    def _is_secret(self, trail: filesystem.Trail) -> bool:
        is_dotenv = defaults.is_dotenv(os.path.basename(trail.real))
        return is_dotenv or any(step in self._secrets for step in trail.steps)

    def _is_shared(self, prefix: str) -> bool:
        """Whether many programs, and the user's own data, live under this prefix."""
        return paths.within(self._host.home, prefix) or prefix.endswith("/.local")


def _secrets(host: Host) -> frozenset[str]:
    """Return the paths of credentials, also where a link such as a moved ~/.ssh leads."""
    named = [*host.credentials(), *host.own_folders]
    return frozenset((*named, *(filesystem.canonical(p) for p in named if os.access(p, os.F_OK))))


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        if error.errno in filesystem.EXHAUSTED:
            raise
        return []


def _entries(folder: str, is_whole: bool) -> _Entries:
    """Return the path of each entry, with the path in its text if it is a link.

    Unless `is_whole`, this leaves out all but the links that seem to lead out of the system's
    folders. A package manager makes thousands of others, and resolving each would slow every start.
    A link's text never changes, so the list is true for as long as the folder has the same ctime.
    """
    try:
        status = os.stat(folder)
    except OSError:
        return []
    state = status.st_dev, status.st_ino, status.st_ctime_ns, os.geteuid()
    if (known := _listed.get((folder, is_whole))) and known[0] == state:
        return known[1]
    is_settled, found = time.time_ns() - status.st_ctime_ns > _TICK_NS, _Entries()
    for entry in (entries := _scan(folder)):
        try:
            text = os.readlink(entry.path) if entry.is_symlink() else None
        except OSError:  # it was removed meanwhile
            is_settled = False
            continue
        if is_whole or (text and "/" in text and not text.startswith(("/usr/", "/etc/", "/nix/"))):
            found.append((entry.path, text and os.path.normpath(os.path.join(folder, text))))
    if is_settled and entries:
        _listed[folder, is_whole] = state, found
    return found


def _is_program(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISREG(mode) and bool(mode & 0o111)


def _is_one_version(folder: str) -> bool:
    """Whether a folder is named as an installer names one version, and is no checkout."""
    above, name = os.path.split(folder)
    is_named = above.endswith("/versions") or re.fullmatch(_VERSIONED, name)
    return bool(is_named) and not os.path.lexists(f"{folder}/.git")


def _named_by_shim(path: str, home: str) -> Iterator[str]:
    """Yield a small script's interpreter, and the paths in the commands that start a program."""
    content = filesystem.read_regular(path, _LARGEST_SHIM) if _is_program(path) else None
    if not content or not content.startswith(b"#!"):
        return
    first, *lines = os.fsdecode(content[2:]).splitlines() or [""]
    yield from (word for word in first.split() if word.startswith("/"))
    code = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    for command in re.split("[\n;&|]", code):
        if "exec" in command or "$@" in command:
            for start, rest in re.findall(_PATH_IN_SHIM, re.sub("[\"']", "", command)):
                is_home = start == "~" or "HOME" in start
                yield (home if is_home else os.path.dirname(path) if start else "") + rest


def _toolchain_of(programs: str) -> Iterator[str]:
    """Yield each known toolchain that holds this folder of programs, in whichever home it lies."""
    for name in defaults.TOOLCHAINS:
        above, found, _ = f"{programs}/".partition(f"/{name}/")
        if found and name.startswith("."):
            yield f"{above}/{name}"


def _environment_of(programs: str) -> Iterator[str]:
    """Yield the conda or virtual environment of a folder of programs, and its base interpreter."""
    prefix = os.path.dirname(programs)
    if os.path.isdir(f"{prefix}/conda-meta"):
        yield prefix
    content = filesystem.read_regular(f"{prefix}/pyvenv.cfg", 1 << 16)
    if content is None:
        return
    yield prefix
    lines = (line.partition("=") for line in os.fsdecode(content).splitlines())
    values = {key.strip(): value.strip() for key, _, value in lines}
    if base := values.get("home"):
        version = ".".join(values.get("version", values.get("version_info", "")).split(".")[:2])
        library = f"{os.path.dirname(base)}/lib"
        # A command of an earlier session may have written this file, so it must name a real Python.
        if version.replace(".", "").isdigit() and os.path.isfile(
            f"{library}/python{version}/os.py"
        ):
            yield from (f"{base}/python{suffix}" for suffix in ("", "3", version))
            yield from (f"{library}/python{version}", f"{library}/libpython{version}.so.1.0")
