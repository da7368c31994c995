"""Parses git's configuration format exactly as git's own `config.c` does.

A file that a command wrote is installed byte for byte once its keys have been judged. So the parser
accepts all that git accepts, however odd, reads it in the same way, and accepts nothing else.
"""

import re
import sys
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

_TOKEN = rb"""(?xs)
      [ \t\r\n]+ | [#;][^\n]*
    | \[ (?!\]) (?P<section>[A-Za-z0-9.-]*)
         (?: [ \t\r]+ "(?P<subsection>(?>(?:[^"\\\n]++|\\[^\n])*))" )? \]
    | (?P<name>[A-Za-z][A-Za-z0-9-]*) [ \t]*
      (?: = (?P<value> (?>(?: [^"\\\n#;]++ | \\[\nntb"\\] | "(?>(?:[^"\\\n]++|\\[\nntb"\\])*)" )*) )
            (?=[\n#;]|\Z)
        | (?=\n) )
"""
_ESCAPES = {b"\n": b"", b"n": b"\n", b"t": b"\t", b"b": b"\b"}
_MAX_KEY_BYTES = 1 << 23
_CODEC = (sys.getfilesystemencoding(), "surrogateescape")  # many values are paths


class Entry(Struct, frozen=True, gc=False):
    """One line that sets a key. `section` and `name` are in lower case, as git compares them."""

    section: str
    subsection: str | None
    name: str
    value: str | None
    """None if the line has no `=`, which git takes for true."""
    spelling: str
    """The whole key, in the letter case of the file."""
    has_bare_tab: bool = False
    """Whether the value holds an unquoted tab or carriage return, which older git makes a space."""

    @classmethod
    def of(cls, key: str, value: str | None, *, has_bare_tab: bool = False) -> "Entry":
        """Return the entry for a key that is spelt `section.name` or `section.subsection.name`."""
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        return cls(
            section.lower(), subsection if dot else None, name.lower(), value, key, has_bare_tab
        )

    @property
    def key(self) -> tuple[str, str | None, str]:
        return (self.section, self.subsection, self.name)


def parse(content: bytes) -> tuple[list[Entry], bool]:
    """Return the entries before the first thing that is not understood, and whether that was all.

    Every entry repeats its header, so a small file could fill the memory. What follows the first
    8 MiB of keys therefore counts as not understood.
    """
    text = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") + b"\n"
    token = re.compile(_TOKEN)
    entries: list[Entry] = []
    prefix, position, key_bytes = b"", 0, 0
    while (match := token.match(text, position)) and key_bytes <= _MAX_KEY_BYTES:
        position = match.end()
        if match["section"] is not None:
            section, dot, old_style = match["section"].partition(b".")
            prefix = section + dot + old_style.lower() + b"."
            if match["subsection"] is not None:
                prefix += re.sub(rb"\\(.)", rb"\1", match["subsection"]) + b"."
        elif match["name"]:
            entries.append(_entry(prefix + match["name"], match["value"]))
            key_bytes += len(prefix) + 100  # each entry has a cost of its own too
    return entries, position == len(text)


def _entry(key: bytes, written: bytes | None) -> Entry:
    value, has_bare_tab = (None, False) if written is None else _unquote(written)
    # Git's strings end at a NUL, so `[core "pager\0"] x` sets core.pager.
    spelling, nul, _ = key.decode(*_CODEC).partition("\0")
    entry = Entry.of(spelling, value, has_bare_tab=has_bare_tab)
    # Such a name was in a subsection, so git did not put it in lower case.
    return replace(entry, name=spelling.rpartition(".")[2]) if nul else entry


def _unquote(written: bytes) -> tuple[str, bool]:
    """Return a value as git reads it, and whether it holds an unquoted tab or carriage return."""
    value, blanks = bytearray(), b""
    is_quoted = has_bare_tab = False
    for match in re.finditer(rb'(?s)\\.|"|[ \t\r]+|[^\\" \t\r]+', written):
        piece = match[0]
        if piece[0] in b" \t\r" and not is_quoted:
            blanks = piece if value else b""  # they count only between two other pieces
            continue
        has_bare_tab |= bool(blanks.strip(b" "))
        value += blanks
        blanks = b""
        if piece == b'"':
            is_quoted = not is_quoted
        else:
            value += _ESCAPES.get(piece[1:], piece[1:]) if piece.startswith(b"\\") else piece
    return value.partition(b"\0")[0].decode(*_CODEC), has_bare_tab


def render(entries: Iterable[Entry]) -> bytes:
    """Return a file that holds these entries, but for any that lacks a section or a plain name."""

    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines, current = [], ""
    for entry in entries:
        if not (entry.section and re.fullmatch(r"[a-z][a-z0-9-]*", entry.name)):
            continue
        header = entry.section
        if entry.subsection is not None:
            header += " " + quoted(entry.subsection)
        if header != current:
            lines.append(f"[{header}]\n")
            current = header
        if entry.value is None:
            lines.append(f"\t{entry.name}\n")
        else:
            plain = re.fullmatch(r"[\w@+*:/.-]+", entry.value)
            lines.append(f"\t{entry.name} = {entry.value if plain else quoted(entry.value)}\n")
    return "".join(lines).encode(*_CODEC)
