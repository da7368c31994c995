"""The paths and globs of `read_only`, `hide` and `deny`."""

import functools
import posixpath
import re
from collections.abc import Iterable

from msgspec import Struct

from stockade.policy import paths


class Pattern(Struct, frozen=True):
    """A path, or a glob beneath one. A match covers everything beneath it too."""

    base: str
    glob: str = ""
    spelled: str = ""
    """`base` before its links were resolved."""

    def __str__(self) -> str:
        return posixpath.join(self.base, self.glob) if self.glob else self.base

    @property
    def regex(self) -> re.Pattern[str]:
        """Matches the canonical paths that the pattern names, and not those beneath them."""
        return _compile(self.base, self.glob)

    def covers(self, path: str) -> bool:
        if not paths.within(path, self.base):
            return False
        return not self.glob or any(map(self.regex.match, paths.lineage(path)))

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
        return not level or bool(_compile(self.base, "/".join(names[:level])).match(folder))


def last_names(patterns: Iterable[Pattern]) -> re.Pattern[str]:
    """Return an expression that matches `/NAME` for each name that a glob's match could have."""
    names = dict.fromkeys(pattern.glob.rpartition("/")[2] for pattern in patterns)
    return re.compile(
        "|".join(
            _expression("/", n) if set(n) & set("*?[\\") else f"/{re.escape(n)}$" for n in names
        )
    )


@functools.lru_cache(1 << 16)  # each temporary workspace has a base of its own
def _compile(base: str, glob: str) -> re.Pattern[str]:
    return re.compile(_expression(base, glob) if glob else re.escape(base) + r"\Z")


def _expression(base: str, glob: str) -> str:
    from wcmatch import glob as wcglob

    whole = posixpath.join(wcglob.escape(base), glob)
    (expression,), _ = wcglob.translate(whole, flags=wcglob.GLOBSTAR | wcglob.DOTGLOB)
    return str(expression)
