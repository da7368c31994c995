"""This module computes the parts of a plan that the Linux backends share.

The Landlock rights are computed purely. The rest looks at the disk, and asks libseccomp.
"""

import os
import resource
from collections.abc import Mapping

from msgspec.structs import replace

from stockade.backends.launcher.host import cgroups, path_rules, ruleset, seccomp
from stockade.backends.launcher.path_table import PathKind
from stockade.backends.launcher.plans import FilePlan, LauncherPlan, PathRules
from stockade.policy import paths
from stockade.policy.confinement import Access, Confinement
from stockade.policy.defaults import DEVICES


def shadows(confinement: Confinement) -> dict[str, str]:
    """Map /tmp and the like to the private folders that replace them, unless the host's are
    granted.
    """
    found = confinement.private.shadows if confinement.private else {}
    granted = (*confinement.readable, *confinement.writable)
    return {path: source for path, source in found.items() if path not in granted}


def stand_ins(confinement: Confinement) -> dict[str, str]:
    """Map each path that shows something of the session's own to that: the shadows, and more."""
    return shadows(confinement) | dict(confinement.private.stand_ins if confinement.private else ())


def own_folders(confinement: Confinement) -> list[str]:
    """Return the paths at which commands find the writable folders of the session's own."""
    if not (private := confinement.private):
        return []
    stores = (seen for seen, source in private.stand_ins if source in private.writable)
    return [*shadows(confinement), *stores, *private.writable]


def special_files(confinement: Confinement) -> set[str]:
    """Return the granted sockets and devices.

    Both work on a read-only mount, where their modes and times cannot be changed.
    """
    return {*confinement.sockets, *confinement.devices}


def runtime_folders(confinement: Confinement) -> list[str]:
    """Return the folders of /run/user/UID that exist only as the way to a granted socket.

    They must be the user's own and have mode 700, or gpg looks for its agent somewhere else.
    """
    table = confinement.access()
    steps = {s for path in confinement.sockets for s in paths.lineage(os.path.dirname(path))}
    return sorted(
        s for s in steps if paths.holder(s, {"/run/user"}) and not paths.nearest(s, table)
    )


def homes(confinement: Confinement) -> tuple[bytes, ...]:
    """Return the private folders whose paths stand for the same places in the real home."""
    private = confinement.private
    return path_rules.as_folders([private.home, private.cache] if private else [])


def visible(confinement: Confinement) -> dict[str, Access]:
    """Return the Confinement's paths, less those under a folder that the sandbox replaces."""
    replaced = {"/proc", *shadows(confinement), *(["/dev"] if confinement.private else [])}
    granted = {*confinement.readable, *confinement.writable}
    return {
        path: access
        for path, access in confinement.access().items()
        if not paths.within(path, "/proc") and paths.nearest(path, granted | replaced) in granted
    }


def landlock_rules(confinement: Confinement) -> dict[str, int]:
    """Return the Landlock rights for each path, in a sandbox that has mounts of its own."""
    if not confinement.private:
        return {"/": ruleset.EVERYTHING}
    rules = {"/": ruleset.LIST, "/proc": ruleset.READ, "/dev/pts": ruleset.DEVICE}
    rules |= {f"/dev/{name}": ruleset.DEVICE for name in DEVICES}
    table = visible(confinement)
    rules |= {path: ruleset.READ for path in confinement.readable if path in table}
    for path in filter(table.__contains__, confinement.writable):
        rules[path] = ruleset.WRITE | (ruleset.DEVICE if paths.within(path, "/dev") else 0)
    # The session's commands can reach each other's sockets in its own folders, unless that right
    # would pass down to a root of the host's that is mounted there.
    own, sources = own_folders(confinement), dict(confinement.sources)
    session = [os.path.dirname(confinement.private.shm)] if confinement.private.var_tmp else []
    mine = {*sources, *(root for root in table if paths.nearest(root, session))}
    hosts = [root for root in table if root not in mine and not paths.within(root, "/sys")]
    for path in (*own, *mine.intersection(confinement.writable)):
        holds_root = any(root != path and paths.within(root, path) for root in hosts)
        rules[path] = ruleset.WRITE | (0 if holds_root else ruleset.RESOLVE_UNIX)
    return rules


def narrowed_for_commands(
    confinement: Confinement, rules: Mapping[str, int]
) -> tuple[dict[str, int], list[str]]:
    """Return the Landlock rights of mediated commands, and the folders that they write directly.

    They keep the right to write only in the private folders and the devices, and only where no
    root or protected name lies beneath. A trapped call may then continue there, since Landlock
    refuses it if its path has been swapped for any other.
    """
    private, own = confinement.private, [*own_folders(confinement), *confinement.devices]
    listed = (
        *visible(confinement),
        *confinement.reserved,
        *(base for base, _, _ in confinement.globs),
    )
    inner = {path: rights & ruleset.WITHOUT_WRITING for path, rights in rules.items()}
    rules = {"/dev": ruleset.EVERYTHING} if not private else rules
    direct = [
        folder
        for folder in rules
        if (folder in own or paths.within(folder, "/dev"))
        and not any(paths.within(path, folder) and path not in own for path in listed)
    ]
    return inner | {folder: rules[folder] for folder in direct}, direct


def rules_with_mounts(confinement: Confinement, *, judges_reads: bool) -> PathRules:
    """Return the mediator's rules for a sandbox whose mounts show nothing but its roots."""
    reading = {"/": PathKind.FREE}
    devices = (f"/dev/{name}" for name in (*DEVICES, "pts", "ptmx"))
    writing = dict.fromkeys((*devices, *own_folders(confinement)), PathKind.FREE)
    for path, access in confinement.access().items():
        reading[path] = PathKind.OUTSIDE if access is Access.NONE else PathKind.FREE
        writing[path] = PathKind.FREE if access is Access.WRITE else PathKind.PROTECTED
    writing |= dict.fromkeys({*confinement.readable} - {*confinement.writable}, PathKind.OUTSIDE)
    return path_rules.rules_for(confinement, reading, writing, judges_reads=judges_reads)


def unmasked(confinement: Confinement) -> Confinement:
    """Return what the mounts are to enforce when the mediator judges every read.

    A mask has a size and times of its own, by which git would take a tracked file for changed.
    """
    tracked = (
        {p for p in confinement.git.indexed if os.path.isfile(p)} if confinement.git else set()
    )
    return replace(
        confinement,
        hidden=tuple(path for path in confinement.hidden if path not in tracked),
        read_only=(*confinement.read_only, *sorted(tracked.intersection(confinement.hidden))),
    )


def needs_reads_judged(confinement: Confinement) -> bool:
    hides_by_glob = any(most is Access.NONE for _, _, most in confinement.globs)
    return (
        confinement.observe_reads
        or (confinement.has_unlisted_matches and hides_by_glob)
        or unmasked(confinement).hidden != confinement.hidden
    )


def encode_variables(values: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in values.items()}


def rlimits(confinement: Confinement) -> dict[int, int]:
    """Return the resource limits that the launcher sets.

    The kernel counts the threads of the whole session, so its limit on them is far above the
    policy's. It only keeps a fork bomb small until the broker's next sample.
    """
    limits = confinement.limits
    return {
        resource.RLIMIT_FSIZE: limits.file_size,
        resource.RLIMIT_NPROC: min(2 * limits.processes + 8192, cgroups.MAX_PIDS),
    }


def environment(confinement: Confinement) -> dict[bytes, bytes]:
    values = {"TMPDIR": "/tmp"} if confinement.private else {}
    if confinement.private and "/tmp" in confinement.readable:
        values["TMPDIR"] = confinement.private.home
    return encode_variables(values | dict(confinement.environment))


def for_launcher(
    confinement: Confinement, rules: Mapping[str, int] | None, reads: seccomp.Reads | None
) -> LauncherPlan:
    """Return the plan of a launcher that has mounts. Raises CannotTrap.

    `rules` are the Landlock rights, or None on a kernel without Landlock. `reads` says which reads
    the mediator is sent, and is None for a sandbox that has no mediator.
    """
    abi = ruleset.kernel_abi() if rules else 0
    if rules and reads is not None and confinement.devices:  # commands do not keep this right
        rules = {**rules, "/proc": ruleset.DEVICE & ~ruleset.CONTROL}
    outer, refusals = (
        ruleset.plan(rules, abi) if rules else None,
        seccomp.refusing_filter(reads is not None),
    )
    launcher = LauncherPlan(rlimits(confinement), outer, refusals, environment(confinement))
    if reads is None:
        return launcher
    seccomp.check_memory_is_readable()
    inner, direct = narrowed_for_commands(confinement, rules) if rules else (None, [])
    mediator = FilePlan(
        *seccomp.trapping_filter(
            reads, confinement.observe, confinement.observe_reads, confinement.has_unlisted_matches
        ),
        rules_with_mounts(confinement, judges_reads=needs_reads_judged(confinement)),
        confinement.observe,
        has_mounts=True,
        direct=path_rules.as_folders(direct),
        explains=confinement.observe_reads,
        homes=homes(confinement),
        names_threads=bool(confinement.devices),
        is_root=confinement.root,
    )
    if confinement.root:
        launcher = launcher._replace(filter=seccomp.refusing_filter_for_root(), is_root=True)
    # The mediator binds commands' sockets, so it is the outer domain that knows them as its own.
    narrowed = ruleset.plan(inner, abi, apart_from=ruleset.RESOLVE_UNIX) if inner else None
    return launcher._replace(mediator=mediator, inner=narrowed)
