"""Checks and combines roots."""

import os
from collections.abc import Sequence
from typing import Any

from stockade.policy import keys, paths
from stockade.policy.errors import PolicyError
from stockade.policy.rules.globs import Pattern
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment


def workspace_trail(
    workspace: str, host: HostEnvironment, temporary: str | None = None
) -> filesystem.Trail:
    """`temporary` is the one folder of Stockade's own that may be, or hold, the workspace."""
    if not workspace or "\0" in workspace:
        raise PolicyError("The workspace's path is empty or holds a NUL character.")
    try:
        trail = filesystem.resolve(
            workspace if workspace[0] == "/" else f"{os.getcwd()}/{workspace}"
        )
    except FileNotFoundError:
        raise PolicyError("The current folder no longer exists; change to one that does.") from None
    top = trail.real
    if not os.path.isdir(top):
        problem = "is not a folder" if trail.exists else "does not exist"
        raise PolicyError(f"The workspace {workspace} {problem}.")
    if paths.within(host.home, top):
        what = "your home folder" if top == host.home else "a folder above your home folder"
        raise PolicyError(
            f"The workspace {top} is {'the root folder' if top == '/' else what}, "
            "which would expose all your files; use a project folder as the workspace."
        )
    if paths.nearest(top, ("/proc", "/sys")) or top == "/dev":
        raise PolicyError(f"The workspace {top} belongs to the kernel; use a project folder.")
    if temporary == workspace != top:
        raise PolicyError("A link has taken the temporary workspace's place.")
    own = paths.nearest(top, host.own_folders)
    if own and not (temporary and paths.within(top, temporary)):
        raise PolicyError(f"The workspace lies in Stockade's own folder {own}; use another.")
    return trail


def refuse_planted_link(trail: filesystem.Trail, writable: Sequence[str]) -> None:
    for link, _ in trail.links:
        root = paths.nearest(os.path.dirname(link), writable)
        if root and not paths.within(trail.real, root):
            raise PolicyError(
                f"The root {link} is a link in the writable folder {root}, so a command could have "
                f"aimed it; if you mean {trail.real}, name that instead."
            )


def resolve_entry(kind: keys.Kind, entry: Any, base: str, home: str) -> Any:
    """Return an entry of a list as a Policy holds it. Only paths and globs change."""
    if kind is keys.ROOTS:
        return filesystem.canonical(paths.absolute(entry, base, home))
    return parse_pattern(entry, base, home) if kind is keys.GLOBS else entry


def parse_pattern(text: str, base: str, home: str) -> Pattern:
    """Split off the fixed prefix. A name that exists as written is no glob, whatever it holds."""
    if text == "~" or text.startswith("~/"):
        base, text = home, text[2:]
    elif text.startswith("/"):
        base = "/"
    names: list[str] = []  # the glob, from its first wildcard on
    for name in text.split("/"):
        if name in ("", ".") or (name == "**" and names[-1:] == ["**"]):
            continue
        if name == ".." and names:
            base, names = _one_folder_up(base, names)
        elif names or _is_glob(name, base):
            names.append(name)
        else:
            base = os.path.join(base, name)
    if names[-1:] == ["**"]:  # the folder itself, which needs no search
        names.pop()
    return Pattern(filesystem.canonical(base), "/".join(names), base)


def _one_folder_up(base: str, names: list[str]) -> tuple[str, list[str]]:
    """Apply `..` to a glob. It cancels the last name, and makes `**` start one folder higher."""
    if names == ["**"]:
        return os.path.join(base, ".."), names
    if names[-1] != "**":
        return base, names[:-1]
    return base, names[:-2] if names[-3:-2] == ["**"] else [*names[:-2], "**"]


def _is_glob(name: str, folder: str) -> bool:
    if "*" in name:
        return True
    return ("?" in name or "[" in name) and not os.path.lexists(os.path.join(folder, name))
