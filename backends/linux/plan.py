"""This module turns a Confinement into mounts. It is pure."""

import os

from stockade.backends.launcher.host.plan import (
    own_folders,
    runtime_folders,
    shadows,
    special_files,
    stand_ins,
    visible,
)
from stockade.backends.launcher.plans import MountKind, MountPlan, MountStep
from stockade.backends.linux.mounts import NO_DEVICES, NO_EXEC, NO_SUID, READ_ONLY
from stockade.policy import paths
from stockade.policy.confinement import Access, Confinement
from stockade.policy.defaults import DEVICES
from stockade.policy.relocation import rebased

_INERT = NO_SUID | NO_DEVICES | NO_EXEC
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def _step(kind: MountKind, path: str, text: str = "", attributes: int = 0) -> MountStep:
    return MountStep(kind, os.fsencode(path), os.fsencode(text), attributes)


def mounts(confinement: Confinement) -> MountPlan:
    return MountPlan(mount_steps(confinement), pins(confinement))


def mount_steps(confinement: Confinement) -> list[MountStep]:
    """Return the steps that build the root, with parents before what is in them."""
    table, sources = visible(confinement), dict(confinement.sources)
    moved = {seen: source for seen, source in sources.items() if seen != "/"}
    # Read-only, since root could otherwise set kernel parameters as their owner.
    steps = [
        _step(MountKind.PROC, "/proc", "", READ_ONLY | _INERT),
        _step(MountKind.TERMINALS, "/dev/pts", "", NO_SUID | NO_EXEC),
    ]
    if "/" not in table:
        steps.append(_step(MountKind.FOLDER, "/", "755", _INERT))
    if confinement.private:
        steps.append(_step(MountKind.FOLDER, "/dev", "755", _INERT))
        steps += [_step(MountKind.BIND, f"/dev/{n}", f"/dev/{n}", READ_ONLY) for n in DEVICES]
        steps += [_step(MountKind.LINK, f"/dev/{n}", target) for n, target in _DEVICE_LINKS.items()]
    for path, source in stand_ins(confinement).items():
        attributes = NO_DEVICES | (0 if path in own_folders(confinement) else READ_ONLY)
        steps.append(_step(MountKind.BIND, path, source, attributes))
    steps += [_step(MountKind.FOLDER, path, "700", _INERT) for path in runtime_folders(confinement)]
    granted = {*confinement.readable, *confinement.writable}
    leading_to_grants = {step for path in granted for step in paths.lineage(path)}
    for path, access in table.items():
        if access is Access.NONE and path in leading_to_grants:
            steps.append(_step(MountKind.FOLDER, path, "111", _INERT))
        elif access is Access.NONE:
            steps.append(_step(MountKind.MASK, path))
        elif path not in granted:
            steps.append(_step(MountKind.FREEZE, path))
        else:
            devices = not confinement.private or paths.within(path, "/dev")
            is_frozen = access is Access.READ or path in special_files(confinement)
            attributes = (0 if devices else NO_DEVICES) | (READ_ONLY * is_frozen)
            source = sources["/"] if path == "/" and "/" in sources else rebased(path, moved)
            steps.append(_step(MountKind.BIND, path, source, attributes))
    steps += [_step(MountKind.LINK, path, target) for path, target in confinement.links]
    return sorted(steps, key=lambda step: step.path.rstrip(b"/").count(b"/"))


def pins(confinement: Confinement) -> list[bytes]:
    """Return the pinned paths, and the folders in the private /tmp that lead to a root."""
    shadowed, table = shadows(confinement), visible(confinement)
    found = set(confinement.pinned)
    for root in table:
        if shadow := paths.nearest(root, shadowed):
            above = (step for step in paths.lineage(root) if paths.within(step, shadow))
            found.update(s for s in above if s != shadow and not paths.nearest(s, table))
    return [os.fsencode(path) for path in sorted(found)]
