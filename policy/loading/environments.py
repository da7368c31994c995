"""Checks the settings of an environment: its image, its seed and its `workdir`."""

import os
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stockade.policy import keys, paths
from stockade.policy.errors import PolicyError
from stockade.policy.loading import roots
from stockade.policy.model import Policy
from stockade.policy.rules.globs import Pattern
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment

_NAME = r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,511}"
_PATH = r"\A(?:/|\.\.?/|~/)|\.(?:tar|tgz|tar\.\w+)\Z"
_IN_AN_IMAGE = ("oci-layout", "manifest.json", "bin/sh", "etc/passwd")
_TAKEN = ("/proc", "/dev", "/sys", "/tmp", "/var/tmp")


def image(
    written: str | None, workspace: str, writable: Sequence[str], host: HostEnvironment
) -> str | None:
    """Return an image's name, or its canonical path if it is spelt as a path or as an archive.

    A temporary workspace is new, so there a path starts at the current folder, and a bare word is a
    path too if an image lies there. In any other workspace a command could have put one there.
    """
    if written is None:
        return None
    is_temporary = paths.nearest(workspace, host.runtimes)
    path = os.path.abspath(paths.absolute(written, "" if is_temporary else workspace, host.home))
    is_there = is_temporary and any(os.path.lexists(f"{path}/{name}") for name in _IN_AN_IMAGE)
    if not (is_there or re.search(_PATH, written)):
        if not re.fullmatch(_NAME, written):
            raise PolicyError(f"`image` is {written!r}, which is no file, folder or image's name.")
        return written
    roots.refuse_planted_link(trail := filesystem.resolve(path), writable)
    return trail.real


def with_twins(policy: Policy, seed: str | None = None) -> Policy:
    """Return the policy with a twin, in the workspace, of each restriction that names it by another
    path: one of `seen_at`, or the seed's."""

    def twins(pattern: Pattern) -> Iterator[Pattern]:
        yield pattern
        for base in dict.fromkeys(
            (os.path.normpath(pattern.spelled or pattern.base), pattern.base)
        ):
            for alias in (*policy.seen_at, *filter(None, [seed])):
                if paths.within(base, alias):
                    spelled = policy.anchor + base.removeprefix(alias)
                    yield Pattern(filesystem.canonical(spelled), pattern.glob, spelled)
                elif paths.within(alias, base) and alias != seed:
                    names = alias.removeprefix(base).strip("/").split("/")
                    for glob in _globs_beneath(pattern.glob, names):
                        yield Pattern(policy.anchor, glob, policy.anchor)

    if not (policy.seen_at or seed):
        return policy
    changed = {
        key: tuple(dict.fromkeys(twin for each in getattr(policy, key) for twin in twins(each)))
        for key in keys.of_kind(keys.GLOBS)
    }
    return replace(policy, **changed)


def _globs_beneath(glob: str, folders: Sequence[str]) -> list[str]:
    """Return the globs that match in the last of some nested folders what `glob` does above them.

    An empty one means that it matches one of those folders, and so covers all that is in it.
    """
    rests = {tuple(filter(None, glob.split("/")))}
    for name in folders:
        rests |= {rest[1:] for rest in rests if rest[:1] == ("**",)}
        rests = {
            rest if rest[:1] in ((), ("**",)) else rest[1:]
            for rest in rests
            if not rest or rest[0] == "**" or Pattern("/", rest[0]).matches(f"/{name}")
        }
    return sorted("/".join(rest) for rest in rests)


def seed(written: str, host: HostEnvironment) -> str:
    """Return a seed's canonical path. It is held to the same rules as a workspace."""
    try:
        return roots.workspace_trail(paths.absolute(written, "", host.home), host).real
    except PolicyError as error:
        raise PolicyError(re.sub(r"([Tt]he) workspace", r"\1 seed", str(error))) from None


def check(policy: Policy, seed: str | None, home: str) -> None:
    """Raise PolicyError if the environment cannot be made, or would show what is ruled out."""
    for key, path in (("image", policy.image or ""), ("seed", seed or "")):
        if not path.startswith("/"):
            continue
        if paths.within(home, path) or paths.nearest(path, policy.own):
            raise PolicyError(f"`{key}` is {path}, which holds your home or Stockade's own files.")
        for ceiling in policy.ceilings:
            if ceiling.read is not None and not paths.nearest(path, ceiling.read):
                raise PolicyError(f"`{key}` is {path}, which {ceiling.source} lets nothing read.")
    if (image := policy.image or "").startswith("/"):
        for pattern in policy.hide + policy.deny:
            if paths.within(pattern.base, image):
                raise PolicyError(
                    f"{pattern} is to be hidden, but lies in the `image`, all of which commands "
                    "can read; remove it from the image."
                )
    if (workdir := policy.workdir) is None:
        return
    if not (policy.is_temporary and policy.has_defaults):
        raise PolicyError(
            "`workdir` is for a temporary session, in any profile but full-access; remove it."
        )
    if any(paths.within(taken, workdir) for taken in _TAKEN) or paths.nearest(workdir, _TAKEN[:3]):
        raise PolicyError(f"`workdir` is {workdir}, which each sandbox needs for itself.")
    for root in sorted({*policy.readable, *dict(policy.links)} - {policy.anchor}):
        if paths.within(root, workdir) or paths.within(workdir, root):
            raise PolicyError(
                f"`workdir` is {workdir}, which overlaps the host's {root}; choose another, such "
                "as /testbed."
            )
