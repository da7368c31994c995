"""The paths and globs of `read_only`, `hide` and `deny`.

A glob becomes a regular expression for Python's own engine, since the mediator has no other. Each
wildcard but the last of its kind takes the earliest match and never gives it back, so the time
grows with the length of the path times that of the glob, however many wildcards there are.
"""

import functools
import posixpath
import re
from collections.abc import Callable, Iterable

from msgspec import Struct

from stockade.policy import paths

_CLASSES = {
    "alnum": "A-Za-z0-9",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "A-Za-z0-9_",
    "xdigit": "0-9A-Fa-f",
}
_CLASS = rf"\[:(?:{'|'.join(_CLASSES)}):\]"
_TOKEN = rf"(?s)\*+|\[[!^]?+(?>{_CLASS}|\\.|.)(?>(?:{_CLASS}|\\.|[^]]){{0,255}})\]|\\.?|[^*?[\\]+|."
_MEMBER = rf"(?s)({_CLASS})|\\?+(.)(?:-(?!{_CLASS})\\?+(.))?"
_END_OF_NAME, _END_OF_PATH = "(?![^/])", r"/*+\Z"
_GROUP = 64


class Pattern(Struct, frozen=True):
    """A path, or a glob beneath one. A match covers everything beneath it too."""

    base: str
    glob: str = ""
    spelled: str = ""
    """`base` before its links were resolved."""

    def __str__(self) -> str:
        return posixpath.join(self.base, self.glob) if self.glob else self.base

    @property
    def expression(self) -> str:
        """A regular expression for the paths that `matches` accepts."""
        return _expression(self.base, self.glob) + _END_OF_PATH

    def matches(self, path: str) -> bool:
        """Whether the pattern names a canonical path. Those beneath it do not count."""
        return _fixed_text(self.glob) in path and bool(
            _compile(self.base, self.glob, _END_OF_PATH).match(path)
        )

    def covers(self, path: str) -> bool:
        """Whether the pattern names a canonical path, or a folder above it."""
        if _fixed_text(self.glob) not in path or not paths.within(path, self.base):
            return False
        return not self.glob or bool(_compile(self.base, self.glob, _END_OF_NAME).match(path))

    @property
    def depth(self) -> int | None:
        """How many folders below `base` a match can lie, or None for any number."""
        return None if "**" in self.glob else self.glob.count("/")

    def may_match_beneath(self, folder: str) -> bool:
        """Whether a match could lie strictly beneath a canonical folder that is in `base`."""
        level = folder.removeprefix(self.base.rstrip("/")).rstrip("/").count("/")
        names = self.glob.split("/")
        if "**" in names:
            if not (fixed := names[: min(level, names.index("**"))]):
                return True
            return Pattern(self.base, "/".join(fixed)).covers(folder)
        if level >= len(names):
            return False
        return not level or Pattern(self.base, "/".join(names[:level])).matches(folder)


def last_names(patterns: Iterable[Pattern]) -> Callable[[str], object]:
    """Return a test that `/NAME` passes for each name that a glob's match could have.

    Compiling thousands of names at once would keep so many objects alive that the garbage collector
    held up the event loop, so they are compiled in groups.
    """
    names = list(dict.fromkeys(pattern.glob.rpartition("/")[2] for pattern in patterns))
    tests = [
        re.compile(rf"/(?:{'|'.join(map(_name, names[at : at + _GROUP]))})\Z").match
        for at in range(0, len(names), _GROUP)
    ]
    return tests[0] if len(tests) == 1 else lambda name: any(test(name) for test in tests)


@functools.lru_cache(1 << 17)
def _fixed_text(glob: str) -> str:
    """Return text that every match holds. It spares most paths the expression, and its making."""
    pieces: list[str] = re.split(r"[*?/\\]", glob.partition("[")[0])
    return max(pieces, key=len)


@functools.lru_cache(1 << 16)  # each temporary workspace has a base of its own
def _compile(base: str, glob: str, end: str) -> re.Pattern[str]:
    return re.compile(_expression(base, glob) + end)


def _expression(base: str, glob: str) -> str:
    runs = ["".join(f"/++{re.escape(name)}" for name in base.split("/") if name)]
    for name in glob.split("/"):
        if name == "**":
            runs.append("")
        elif name:
            runs[-1] += f"/++(?=[^/])(?>{_name(name)}{_END_OF_NAME})"
    return "^" + _joined(runs, "(?:/++[^/]++)*?")


@functools.lru_cache(1 << 17)
def _name(glob: str) -> str:
    """Return the expression for one name of a glob."""
    runs = [""]
    for token in re.findall(_TOKEN, glob):
        if token[0] == "*":
            runs.append("")
        elif token == "?":
            runs[-1] += "[^/]"
        elif token[0] == "[" and token != "[":
            runs[-1] += _one_of(token[1:-1])
        else:
            runs[-1] += re.escape(token.removeprefix("\\"))
    return _joined(runs, "[^/]*?")


def _joined(runs: list[str], wildcard: str) -> str:
    """Put a wildcard between the runs. Only the last run is tried in more than one place."""
    first, *others = runs
    middle = "".join(f"(?>{wildcard}{run})" for run in others[:-1])
    return first + middle + "".join(wildcard + run for run in others[-1:])


def _one_of(members: str) -> str:
    """Return the expression for what a pair of square brackets holds."""
    is_negated, inside = members[0] in "!^", ""
    for named, low, high in re.findall(_MEMBER, members[is_negated:]):
        if named:
            inside += _CLASSES[named[2:-2]]
        elif low <= (high or low):
            inside += f"{re.escape(low)}-{re.escape(high or low)}"
    if is_negated:
        return f"[^/{inside}]"
    return f"(?!/)[{inside}]" if inside else "(?!)"
