"""Checks the settings of an environment: its image, its seed and its `workdir`."""

import os
import re
from collections.abc import Sequence

from stockade.policy import paths
from stockade.policy.errors import PolicyError
from stockade.policy.loading import roots
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment

_NAME = r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,511}"
_TAKEN = ("/proc", "/dev", "/sys", "/tmp", "/var/tmp")


def image(written: str | None, base: str, writable: Sequence[str], home: str) -> str | None:
    """Return an image's name, or its canonical path if it is spelt as one or exists in `base`."""
    if written is None:
        return None
    path = paths.absolute(written, base, home)
    if not (re.match(r"/|\.\.?/|~/", written) or os.path.lexists(path)):
        if not re.fullmatch(_NAME, written):
            raise PolicyError(f"`image` is {written!r}, which is no file, folder or image's name.")
        return written
    roots.refuse_planted_link(trail := filesystem.resolve(path), writable)
    return trail.real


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
