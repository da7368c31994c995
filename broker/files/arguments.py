"""Checks a file action's arguments."""

import re
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from stockade.broker import piecewise, validation
from stockade.broker.files import globs
from stockade.broker.files.reading import MAX_FILE_BYTES
from stockade.broker.validation import Invalid
from stockade.policy.actions import Edit, FileAction, Replacement, Search, Write

A = TypeVar("A", bound=FileAction)

_PATHS = ("path", "source", "destination")
_RAW = ("content", "data", "old", "new", "edits")  # which need not be Unicode


def is_bulky(action: FileAction) -> bool:
    """Return whether the action may have so much text that it must be checked in a thread."""
    texts = (getattr(action, name, None) for name in ("content", "old", "new"))
    is_long = any(isinstance(text, str) and len(text) > piecewise.PIECE for text in texts)
    return is_long or bool(getattr(action, "edits", None))


def checked(action: A) -> A:
    """Return a validated copy of the action, or raise Invalid.

    In the copy, paths are text, a Write has its `data`, and an Edit has its `edits`.
    """
    fields = msgspec.structs.asdict(action)
    exact: dict[str, object] = {n: validation.path(n, fields[n]) for n in _PATHS if n in fields}
    plain = {n: "." if n in exact else value for n, value in fields.items() if n not in _RAW}
    typed = validation.convert(plain, type(action))
    if isinstance(action, Write):
        if str(exact["path"]).endswith("/"):
            raise Invalid("path", "ends with a slash, and must name a file")
        if (action.content is None) == (action.data is None):
            raise Invalid("content", "or else `data` must be given")
        data = validation.data("content", action.data if action.content is None else action.content)
        if len(data) > 8 * MAX_FILE_BYTES:
            raise Invalid("content", f"is longer than {8 * MAX_FILE_BYTES} bytes")
        exact["data"] = data
    elif isinstance(action, Edit):
        exact["edits"] = _replacements(action)
    elif isinstance(action, Search):
        validation.text("pattern", action.pattern, 1 << 14)
        if "\n" in action.pattern:
            raise Invalid("pattern", "holds a line break, and a match lies within one line")
    if glob := fields.get("glob"):
        if validation.text("glob", glob, 512).startswith(("/", "../")):
            raise Invalid("glob", "must lie beneath `path`, and be relative to it")
        try:
            globs.matcher(glob)
        except ValueError:
            raise Invalid("glob", f"has more than {globs.MAX_ALTERNATIVES} alternatives") from None
    digest = fields.get("expected_digest")
    if digest is not None and not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise Invalid("expected_digest", "must be the `digest` of a result, or be left out")
    return msgspec.structs.replace(typed, **exact)


def _replacements(action: Edit) -> tuple[Replacement, ...]:
    """Return an Edit's replacements in order, with its own `old` and `new` first."""
    if not isinstance(action.edits, Sequence) or len(action.edits) > 1000:
        raise Invalid("edits", "must be a list of at most 1000 replacements")
    found = [validation.convert(e, Replacement) if isinstance(e, dict) else e for e in action.edits]
    if action.old is not None or action.new is not None or not found:
        found.insert(0, Replacement(action.old, action.new, action.replace_all))  # type: ignore[arg-type]
    for replacement in found:
        if not isinstance(replacement, Replacement):
            raise Invalid("edits", "must hold replacements with `old` and `new`")
        for name in ("old", "new"):
            if not isinstance(value := getattr(replacement, name), str):
                raise Invalid(name, "must be given, as text")
            validation.data(name, value)
        if not isinstance(replacement.replace_all, bool):
            raise Invalid("replace_all", "must be true or false")
        if not replacement.old:
            raise Invalid("old", "is empty")
    return tuple(found)
