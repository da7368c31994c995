"""Reads TOML that anyone may have written, in time and memory that are in proportion to its size.

`tomllib` takes both in the square of a dotted key's length, and about a kilobyte for each table. So
the text is measured first, by a scan that agrees with `tomllib` on where strings and comments are.
"""

import re
from typing import Any

MAX_DEPTH = 16
"""The most parts of one dotted key, and the deepest nesting of arrays and inline tables."""
MAX_KEYS = 1_000_000
MAX_DIFFERENT_KEYS = 50_000
"""Each part of a dotted key counts. The keys that an array of tables repeats count once here."""
MAX_WORD = 4096
"""The longest number, or key without quotes."""

_PART = r"""(?:[\w-]++|"(?>(?:[^"\\\n]++|\\.)*)"?|'[^'\n]*+'?)"""
_TOKEN = rf"""(?x)
      \#[^\n]*+
    | \"\"\" (?>(?: [^"\\]++ | \\[\s\S] | "(?!"") )*) "{{0,5}}
    | ''' (?>(?: [^']++ | '(?!'') )*) '{{0,5}}
    | (?P<word> {_PART} (?>(?: [ \t]*+ \. [ \t]*+ {_PART} ){{0,{MAX_DEPTH}}}) )
      (?P<equals> [ \t]*+ = )?
    | (?P<bracket> [][{{}}] )
"""


class TooLarge(ValueError):
    """The text is past a limit. The message names the limit and the line."""


def loads(text: str) -> dict[str, Any]:
    """Parse a document. Raise TooLarge past a limit, and another ValueError if it is no TOML."""
    import tomllib

    _measure(text)
    return tomllib.loads(text)


def _measure(text: str) -> None:
    depth = keys = different = 0
    header, is_value, seen = "", False, set[tuple[str, str]]()
    for token in re.finditer(_TOKEN, text):
        word, equals, bracket = token.groups()
        problem = ""
        if bracket:
            depth += 1 if bracket in "[{" else -1
            if depth > MAX_DEPTH:
                problem = f"arrays and tables may be nested at most {MAX_DEPTH} deep"
        elif word:
            parts = re.findall(_PART, word) if "." in word else [word]
            is_header = depth > 0 and not is_value
            if equals or is_header:
                header = word if is_header else header
                keys += len(parts)
                different += 0 if (header, word) in seen else len(parts)
                seen.add((header, word))
            if len(parts) > MAX_DEPTH:
                problem = f"a dotted key may have at most {MAX_DEPTH} parts"
            elif keys > MAX_KEYS or different > MAX_DIFFERENT_KEYS:
                problem = f"there may be at most {MAX_KEYS} keys, {MAX_DIFFERENT_KEYS} different"
            elif len(word) > MAX_WORD and any(p[MAX_WORD:] and p[0] not in "'\"" for p in parts):
                problem = f"a number or a bare key may have at most {MAX_WORD} characters"
        if problem:
            line = text.count("\n", 0, token.start()) + 1
            raise TooLarge(f"line {line}: {problem}")
        if depth == 0 and token[0][0] != "#":
            is_value = bool(equals)
