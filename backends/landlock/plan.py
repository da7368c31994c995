"""Turns a Confinement into two Landlock rulesets and the mediator's rules.

Landlock cannot take a path out of a folder that it grants. In a read-only root it is granted the
hidden path's neighbours one by one. In a writable root new names appear, so there the whole root is
granted, and the mediator has to carry out every read.

Planning therefore reads the disk: it lists those folders, and looks for hidden programs.
"""

import contextlib
import ipaddress
import os
import stat
from collections.abc import Iterator

from stockade.backends.landlock import calls
from stockade.backends.launcher.host import path_rules, ruleset
from stockade.backends.launcher.host import plan as shared
from stockade.backends.launcher.host.seccomp import Reads
from stockade.backends.launcher.path_table import PathKind, StandIns
from stockade.backends.launcher.plans import FilePlan, LauncherPlan, MediatorPlan, MediatorRules
from stockade.policy import paths
from stockade.policy.confinement import Access, Confinement, Network
from stockade.policy.defaults import DEVICES

_DEVICES = tuple(f"/dev/{name}" for name in DEVICES if name != "tty")


def table(confinement: Confinement) -> dict[str, Access]:
    """Return the access to each path. What `linux` would replace with its own is closed here."""
    found = dict.fromkeys(("/dev/pts", *shared.shadows(confinement)), Access.NONE)
    if private := confinement.private:
        found |= {"/dev": Access.NONE} | dict.fromkeys(private.shadows.values(), Access.WRITE)
    return found | shared.visible(confinement) | {"/proc": Access.READ}


def closed(confinement: Confinement) -> dict[str, list[str]]:
    """Map each closed path that lies in a root to the roots that hold it."""
    access = table(confinement)

    def roots_above(path: str) -> list[str]:
        return [
            step for step in paths.lineage(path) if access.get(step, Access.NONE) != Access.NONE
        ]

    found = {path: roots_above(path) for path, each in access.items() if each is Access.NONE}
    return {path: roots for path, roots in found.items() if roots}


def reads(confinement: Confinement) -> Reads:
    """Return which reads the mediator must make itself to keep the hidden paths closed.

    The system's own secrets in /etc do not count, or every command would pay for them.
    """
    if confinement.observe_reads or any(most is Access.NONE for _, _, most in confinement.globs):
        return Reads.ALL
    system = {*confinement.system} - {*confinement.writable}
    theirs = [path for path, roots in closed(confinement).items() if not system.issuperset(roots)]
    if any(map(os.path.isdir, theirs)):
        return Reads.ALL
    return Reads.FILES if theirs else Reads.NONE


def in_writable_roots(confinement: Confinement) -> list[str]:
    """Return the hidden paths that Landlock would let a command execute."""
    return [path for path in closed(confinement) if paths.holder(path, confinement.writable)]


def program_in(path: str) -> str | None:
    """Return a compiled program at or under the path. The kernel runs one with no trapped open."""
    beneath = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in beneath if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            mode = os.lstat(file).st_mode
            if stat.S_ISREG(mode) and mode & 0o111:
                with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as content:
                    if content.read(4) == b"\x7fELF":
                        return file
    return None


def split_folders(confinement: Confinement) -> set[str]:
    """Return the folders that hold a closed path, and so are granted entry by entry."""
    avoided = closed(confinement).keys() - in_writable_roots(confinement)
    steps = {step for path in avoided for step in paths.lineage(path) if step != path}
    access = table(confinement)
    return {step for step in steps if access.get(paths.nearest(step, access) or "") is Access.READ}


def inner_rules(confinement: Confinement) -> dict[str, int]:
    """Return the Landlock rights of commands, which write nothing themselves."""
    access, split = table(confinement), split_folders(confinement)
    roots = (path for path, each in access.items() if each is not Access.NONE)
    rules = {root: _reading(root) for root in roots if not paths.holder(root, confinement.writable)}
    for folder in split:
        rules |= {path: _reading(path) for path in _entries(folder) if path not in access}
    rules |= dict.fromkeys(split, ruleset.LIST)
    return rules | {path: _reading(path) for path in (*_DEVICES, "/dev/tty")}


def _reading(path: str) -> int:
    return ruleset.READ | (ruleset.CONTROL if paths.within(path, "/dev") else 0)


def _entries(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries if not entry.is_symlink())


def outer_rules(confinement: Confinement, registry: str) -> dict[str, int]:
    """Return the Landlock rights of the mediator, which also writes commands' memory in /proc."""
    rules = {}
    for path, access in table(confinement).items():
        if access is not Access.NONE:
            rights = ruleset.WRITE if access is Access.WRITE else 0
            rules[path] = rights | _reading(path) | ruleset.RESOLVE_UNIX
    devices = (*_DEVICES, "/dev/tty", "/dev/pts", os.path.realpath("/dev/ptmx"), "/proc")
    rules |= dict.fromkeys(devices, ruleset.DEVICE) | {registry: ruleset.WRITE}
    return rules if confinement.private else {"/": ruleset.EVERYTHING}


def has_devices(confinement: Confinement) -> bool:
    roots = (*confinement.readable, *confinement.writable)
    return not confinement.private or any(paths.within(root, "/dev") for root in roots)


def mediator_rules(confinement: Confinement, proxy_port: int, judges_reads: bool) -> MediatorRules:
    """Return the rules by which the mediator judges paths and connections."""
    confinement, reading, writing = path_rules.mediated(confinement), {}, {}
    for path, level in table(confinement).items():
        reading[path] = PathKind.OUTSIDE if level is Access.NONE else PathKind.FREE
        writing[path] = PathKind.FREE if level is Access.WRITE else PathKind.PROTECTED
    services = (("127.0.0.1", proxy_port), *confinement.local_services)
    return MediatorRules(
        path_rules.rules_for(confinement, reading, writing, judges_reads=judges_reads),
        services={(ipaddress.ip_address(host).packed, port) for host, port in services},
        redirects={
            (ipaddress.ip_address(host).packed, port): instead
            for host, port, instead in confinement.redirects
        },
    )


def stand_ins(confinement: Confinement) -> StandIns:
    """Return the paths that the mediator leads to the session's own folders and files."""
    sources = shared.stand_ins(confinement)
    roots = (path for path, access in table(confinement).items() if access is not Access.NONE)
    steps = {s for path in (*roots, *dict(confinement.links)) for s in paths.lineage(path)}
    return StandIns(
        {os.fsencode(seen): os.fsencode(sources[seen]) for seen in sorted(sources, reverse=True)},
        frozenset(os.fsencode(step) for step in steps if os.path.dirname(step) in sources),
    )


def environment(confinement: Confinement) -> dict[bytes, bytes]:
    """Return the variables. TMPDIR is the folder's true path, which needs no redirecting."""
    own = {"TMPDIR": confinement.private.tmp} if confinement.private else {}
    return shared.encode_variables(own | dict(confinement.environment))


def for_mediator(
    confinement: Confinement, reads: Reads, proxy_port: int, registry: str, prefix: bytes
) -> MediatorPlan:
    """Return the whole plan of a sandbox. Raises Unavailable if the kernel cannot enforce it."""
    abi, private = ruleset.kernel_abi(), confinement.private
    is_open = confinement.network is Network.OPEN
    # Reads are always trapped, so a file which the host adds is hidden from a running command.
    explains = confinement.observe_reads
    traps, names = calls.trapping_filter(max(reads, Reads.FILES), is_open, explains)
    inner, refusals = ruleset.plan(inner_rules(confinement), abi), calls.refusing_filter(is_open)
    rules = mediator_rules(confinement, proxy_port, judges_reads=bool(reads))
    files = FilePlan(
        traps,
        names,
        rules.paths,
        confinement.observe,
        has_mounts=False,
        has_devices=has_devices(confinement),
        stand_ins=stand_ins(confinement),
        explains=explains,
        homes=shared.homes(confinement),
        names_threads=bool(confinement.devices),
    )
    return MediatorPlan(
        LauncherPlan(shared.rlimits(confinement), inner, refusals, environment(confinement)),
        ruleset=ruleset.plan(outer_rules(confinement, registry), abi),
        files=files,
        services=rules.services,
        redirects=rules.redirects,
        registry=os.fsencode(registry),
        prefix=prefix if private else b"",
        is_open=is_open,
    )
