"""This module turns a Confinement into a container's mounts and settings, without the engine."""

import os
import resource
import stat
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stockade.backends.docker.python_runtime import HOME
from stockade.backends.interface import Unavailable
from stockade.backends.launcher.host import plan as shared
from stockade.backends.launcher.host import ruleset
from stockade.backends.launcher.host.cgroups import MAX_PIDS
from stockade.backends.launcher.host.seccomp import Reads
from stockade.backends.launcher.plans import LauncherPlan
from stockade.policy import paths
from stockade.policy.confinement import Access, Confinement
from stockade.policy.relocation import rebased

RACK = f"{HOME}/pins"
CGROUPS = "/sys/fs/cgroup"
_OWN_TASKS = 2  # the launcher, and its thread for the mediator
_THE_ENGINES = ("/proc", "/dev", CGROUPS)
_UNSEEN = (None, Access.NONE)
_LAUNCHER_MEMORY, _FEWEST_PROCESSES = 16 << 20, 16  # the runtime starts with several threads


class Bind(Struct, frozen=True):
    source: str
    is_writable: bool = False


class Mounts(Struct, frozen=True):
    binds: dict[str, Bind]
    closed: dict[str, int]
    """Those of the binds that hold only the mounts beneath them, each with its mode."""
    pins: dict[str, str]
    """Each pinned folder, with the place on the rack at which it is a mount point."""
    rack: dict[str, Bind] = {}


class HostFacts(Struct, frozen=True):
    """What the plan needs to know of the host."""

    mount_points: Collection[str]
    folders: Collection[str]
    """Which of the hidden and pinned paths are folders."""
    own: str
    """A new folder for what the container needs made."""

    @property
    def closed_folder(self) -> str:
        return f"{self.own}/closed"

    @property
    def closed_file(self) -> str:
        return f"{self.own}/closed-file"


def without_sockets(confinement: Confinement, sockets: Sequence[str]) -> Confinement:
    """Return the Confinement with the engines' sockets hidden wherever a root would show them."""
    table, sources = confinement.access(), dict(confinement.sources)
    moved = {source: seen for seen, source in sources.items()}
    places = {rebased(path, moved) for path in sockets if paths.nearest(path, moved)}
    # What lies at a socket's own path in an image or a moved workspace is another file.
    for path in sockets:
        root = paths.nearest(path, {*confinement.readable, *confinement.writable}) or "/"
        if root not in sources and paths.nearest(root, sources) in (None, "/"):
            places.add(path)
    for path in places.intersection(confinement.sockets):
        raise Unavailable(
            f"{path} is a container engine's socket, which no container is given",
            "remove it from `sockets`, or use another backend",
        )
    shown = (p for p in places if table.get(paths.nearest(p, table) or "") not in _UNSEEN)
    return replace(confinement, hidden=(*confinement.hidden, *sorted(shown)))


def in_container(
    confinement: Confinement, top_level: Sequence[str], sockets: Sequence[str]
) -> Confinement:
    """Return the Confinement less what a container replaces, with the engine's sockets hidden."""
    confinement = without_sockets(confinement, sockets)
    readable, writable, hidden = confinement.readable, confinement.writable, confinement.hidden
    if "/" in readable:
        readable = (*(path for path in readable if path != "/"), *top_level)
    if "/" in writable:
        protected = (*confinement.read_only, *hidden)
        writable = tuple(p for p in (*writable, *top_level) if p != "/" and p not in protected)
    if confinement.image:
        readable = tuple(path for path in readable if path not in confinement.system)
    roots = (*readable, *writable)
    hidden = tuple(p for p in hidden if paths.nearest(p, roots) or p in top_level)
    return replace(confinement, readable=readable, writable=writable, hidden=hidden)


def layout(confinement: Confinement, disk: HostFacts) -> Mounts:
    """Return the bind mounts that enforce the Confinement, or raise Unavailable."""
    table = {
        path: access
        for path, access in (shared.visible(confinement) | _top_level(confinement)).items()
        if not (path == "/dev" or paths.nearest(path, ("/proc", CGROUPS)))
    }
    own = shared.own_folders(confinement)
    binds = {at: Bind(source, at in own) for at, source in shared.stand_ins(confinement).items()}
    closed = {RACK: 0} | ({"/sys": 0o755} if confinement.private else {})
    closed |= dict.fromkeys(shared.runtime_folders(confinement), 0o700)
    granted = (path for path, access in table.items() if access is not Access.NONE)
    leading_to_grants = {step for path in granted for step in paths.lineage(path)}
    for path, access in table.items():
        if access is not Access.NONE:
            is_special = path in shared.special_files(confinement)
            binds[path] = Bind(path, access is Access.WRITE and not is_special)
        elif path in leading_to_grants:
            closed[path] = 0o111
        else:
            binds[path] = Bind(disk.closed_folder if path in disk.folders else disk.closed_file)
    # The engine would make a repository's top as root, and git trusts only its user's own.
    for top in (os.path.dirname(path) for path in table if path.endswith("/.git")):
        has_links = any(paths.within(link, top) for link, _ in confinement.links)
        if top != "/" and not has_links and not paths.nearest(top, {*binds, *closed}):
            closed[top] = 0o755
    # Before version 25, a read-only bind left the mounts in it writable. So each is bound alone.
    for point in disk.mount_points:
        holder = paths.nearest(point, table)
        if holder and table[holder] is Access.READ and not paths.nearest(point, _THE_ENGINES):
            binds.setdefault(point, Bind(point))
    pins, rack = _pins(confinement, disk, binds), {}
    for path, place in pins.items():
        rack[os.path.dirname(place)] = Bind(os.path.dirname(path))
        rack[place] = Bind(disk.closed_folder)
    binds |= {path: Bind(f"{disk.own}/{number}") for number, path in enumerate(closed)}
    return Mounts(binds, closed, pins, rack)


def _top_level(confinement: Confinement) -> dict[str, Access]:
    protected = (*confinement.read_only, *confinement.hidden)
    access = confinement.access()
    return {path: access[path] for path in protected if os.path.dirname(path) == "/"}


def _pins(confinement: Confinement, disk: HostFacts, binds: Mapping[str, Bind]) -> dict[str, str]:
    """A folder that is a mount point anywhere cannot be renamed. Bound on itself, it would stop
    renames across it, so the mount goes on a second view of its parent that nobody can enter."""
    views: dict[str, str] = {}
    pins = {}
    for path in confinement.pinned:
        if path in binds or os.path.dirname(path) == "/" or not paths.nearest(path, binds):
            continue
        if path not in disk.folders:
            raise Unavailable(
                f"a container cannot keep the link {path} from being replaced",
                "put what it leads to in its place, or use another backend",
            )
        parent, name = os.path.split(path)
        pins[path] = f"{views.setdefault(parent, f'{RACK}/{len(views)}')}/{name}"
    return pins


def _mounts(binds: Mapping[str, Bind]) -> list[dict[str, object]]:
    return [
        {
            "Type": "bind",
            "Target": target,
            "Source": bind.source,
            "ReadOnly": not bind.is_writable,
            "BindOptions": {"NonRecursive": not bind.is_writable},
        }
        for target, bind in binds.items()
    ]


def host_settings(binds: Mapping[str, Bind]) -> dict[str, Any]:
    """As the engine's API names them."""
    return {
        "AutoRemove": True,
        "CapDrop": ["ALL"],
        "Init": False,
        "IpcMode": "private",
        "LogConfig": {"Type": "none"},
        "Mounts": _mounts(binds),
        "ReadonlyRootfs": True,
        "SecurityOpt": ["no-new-privileges"],
        "UsernsMode": "host",
    }


def lending_settings(user: int) -> dict[str, Any]:
    """Return what the container of a session process is given. No command has any of it."""
    return {
        "CapAdd": [
            "DAC_OVERRIDE",  # to load Stockade's code as user 0, whatever its modes
            "SETUID" if user else "SETFCAP",  # to become the user, or else to map user 0
            "SYS_CHROOT",  # to join the broker's mount namespace
            "SYS_ADMIN",  # for that too, and to make a user namespace where users may not
        ],
        # The engine's profiles forbid mounts. Each sandbox loads a filter of its own.
        "SecurityOpt": ["no-new-privileges", "seccomp=unconfined", "apparmor=unconfined"],
        "PidMode": "host",  # the broker finds and samples a sandbox by its process id
        "DeviceCgroupRules": ["c *:* rw", "b *:* rw"],  # a sandbox shows only those granted
        "NetworkMode": "none",
    }


def device_settings(confinement: Confinement) -> dict[str, Any]:
    """Return the rules that let the container open the granted devices, which are bound into it."""
    rules = []
    for node in map(os.stat, confinement.devices):
        kind = "b" if stat.S_ISBLK(node.st_mode) else "c"
        rules.append(f"{kind} {os.major(node.st_rdev)}:{os.minor(node.st_rdev)} rw")
    return {"DeviceCgroupRules": rules}


def limit_settings(confinement: Confinement) -> dict[str, Any]:
    """Return the engine's limits, with room for the launcher. The broker samples the exact ones."""
    memory = confinement.limits.memory + _LAUNCHER_MEMORY
    processes = min(max(confinement.limits.processes + _OWN_TASKS, _FEWEST_PROCESSES), MAX_PIDS)
    return {"Memory": memory, "MemorySwap": memory, "PidsLimit": processes}


def newly_protected(newer: Confinement, older: Confinement, layout: Mounts) -> str | None:
    """Return a path that the newer Confinement protects and the container does not, if any."""
    added = {*newer.hidden} - {*older.hidden}
    added |= {*newer.read_only} - {*older.read_only, *older.hidden}
    return next((path for path in sorted(added) if paths.nearest(path, layout.binds)), None)


def for_launcher(confinement: Confinement, *, is_mediated: bool) -> LauncherPlan:
    """Plan the launcher. The mounts are the boundary, and Landlock adds to it if the kernel can."""
    rules = shared.landlock_rules(confinement)
    rules.pop(CGROUPS, None)
    if confinement.image:
        rules["/"] = ruleset.READ
    try:
        ruleset.kernel_abi()
    except Unavailable:
        rules = {}
    # Files are always trapped, since a running container can hide one in no other way.
    reads = Reads.ALL if shared.needs_reads_judged(confinement) else Reads.FILES
    launcher = shared.for_launcher(confinement, rules, reads if is_mediated else None)
    # The engine limits processes, and the kernel would count the user's others on the host too.
    return launcher._replace(rlimits={resource.RLIMIT_FSIZE: confinement.limits.file_size})
