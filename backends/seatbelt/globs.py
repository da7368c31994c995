"""Turns the policy's globs into Seatbelt's regular expressions.

It knows only the basic syntax, and a rule with more, even `(?:`, silently matches nothing.
"""

import re

from stockade.backends.interface import Unavailable

_TOKEN = re.compile(r"\\.|\*+|\[[!^]?+\]?+[^\]]*\]|.", re.DOTALL)
_PLAIN_CLASS = re.compile(r"\[([!^]?)((?:[a-z]-[a-z]|[A-Z]-[A-Z]|\d-\d|[\w.])+)\]", re.ASCII)


def expression(base: str, glob: str) -> str:
    """Matches the paths that the glob names, and all that is beneath them."""
    text = "^" + _quoted(base.rstrip("/"))
    for name in glob.split("/"):
        if name == "**":
            text += "(/[^/]+)*"
        else:
            text += "/" + "".join(_translated(token, glob) for token in _TOKEN.findall(name))
    return text + "(/|$)"


def _quoted(text: str) -> str:
    return re.sub(r"[][\\.+*?(){}|^$]", r"\\\g<0>", text)


def _translated(token: str, glob: str) -> str:
    if token[0] == "*":
        return "[^/]*"
    if token == "?":
        return "[^/]"
    if token[0] != "[" or len(token) == 1:
        return _quoted(token[-1])
    if plain := _PLAIN_CLASS.fullmatch(token):
        negation, members = plain.groups()
        if all(low <= high for low, high in re.findall(r"(.)-(.)", members)):
            return f"[^/{members}]" if negation else f"[{members}]"
    raise Unavailable(
        f"Seatbelt cannot match {token!r} in the glob {glob!r}",
        "keep to letters, digits, `.`, `_` and their ranges between brackets",
    )
