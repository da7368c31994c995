"""Expands braces and `$HOME` in a layer's paths, before they are resolved against the disk.

The rules:

1. `$HOME` or `${HOME}` at the start of an entry means `~`, in roots and restrictions alike.
2. Braces are expanded only in restrictions. A root is one path, so that a name which a command made
   up, and which a person then granted on Stockade's advice, cannot stand for several.
3. A restriction also stays as it was written, so a name that really holds braces is protected, and
   creating such a name takes nothing away from the alternatives.
"""

import os
import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stockade.policy import keys, paths
from stockade.policy.errors import PolicyError
from stockade.policy.settings import Settings

MAX_ALTERNATIVES = 256
"""The most paths that the braces of one entry may stand for."""
MAX_ADDED = 10_000
"""The most paths that braces may add to one list."""
MAX_LENGTH = 4096  # PATH_MAX
_HOME = re.compile(r"\$(?:HOME|\{HOME\})(?=/|\Z)")


def with_tilde(entry: str) -> str:
    """Return the entry with `~` in place of a leading `$HOME` or `${HOME}`."""
    variable = _HOME.match(entry)
    return "~" + entry[variable.end() :] if variable else entry


def alternatives(entry: str) -> list[str]:
    """Return what an entry's braces stand for, but no empty one, which would name the workspace."""
    return [text for text in _expansions(entry) if text]


def _expansions(entry: str) -> list[str]:
    """Return what an entry's braces stand for, or the entry alone if they offer no choice.

    Raise PolicyError, without expanding them all, if there are too many.
    """
    if "{" not in entry or not ("," in entry or ".." in entry):
        return [entry]
    import bracex

    try:
        if len(entry) <= MAX_LENGTH:
            found = bracex.expand(entry, keep_escapes=True, limit=MAX_ALTERNATIVES)
            return list(found)
    except (bracex.ExpansionLimitException, RecursionError):
        pass
    raise PolicyError(
        f"the braces of {shown(entry)} stand for more than {MAX_ALTERNATIVES} paths, or are too "
        "long or too deeply nested; use * in place of some, or split the entry."
    )


def added_by_braces(entries: Iterable[str]) -> int:
    """Return how many paths braces add to a list, with repeats. Raise PolicyError if too many."""
    count = 0
    for entry in entries:
        count += sum(text != entry for text in _expansions(entry))
        if count > MAX_ADDED:
            raise PolicyError(f"braces add more than {MAX_ADDED} paths; use * in place of some.")
    return count


def restrictions(entries: Sequence[str]) -> tuple[str, ...]:
    """Return the entries of `read_only`, `hide` or `deny`, each followed by its alternatives."""
    added_by_braces(entries)
    return tuple(dict.fromkeys(text for entry in entries for text in (entry, *alternatives(entry))))


def expanded(settings: Settings, workspace: str) -> Settings:
    """Return the settings with their paths expanded. Raise PolicyError if braces give too many."""
    changed = {}
    for key in keys.of_kind(keys.ROOTS, keys.GLOBS, keys.SOCKETS):
        if not (entries := getattr(settings, key)):
            continue
        literal: list[str] = []
        if keys.KEYS[key].kind is keys.GLOBS:
            try:
                entries = restrictions(entries)
            except PolicyError as error:
                raise PolicyError(f"`{key}`: {error}") from None
            literal = [entry for entry in entries if _names_folder_called_home(entry, workspace)]
        changed[key] = (*map(with_tilde, entries), *literal)
    return replace(settings, **changed)


def relative_to(settings: Settings, workdir: str) -> Settings:
    """Return the settings with each path in `workdir` written as one in the workspace."""
    workdir = os.path.normpath(workdir)
    changed = {
        key: tuple("." + e[len(workdir) :] if paths.within(e, workdir) else e for e in entries)
        for key in keys.of_kind(keys.ROOTS, keys.GLOBS)
        if (entries := getattr(settings, key))
    }
    return replace(settings, **changed)


def _names_folder_called_home(entry: str, workspace: str) -> bool:
    variable = _HOME.match(entry)
    return variable is not None and os.path.lexists(f"{workspace}/{variable[0]}")


def shown(entry: str) -> str:
    """Quote an entry for a message, and cut it short if it is long."""
    return repr(entry if len(entry) <= 200 else entry[:200] + "...")
