"""Replaces exact text in a file's bytes, and says what changed."""

import difflib
import itertools
import os
import re

from stockade.broker.files.failure import Failure
from stockade.policy.actions import Replacement

_CONTEXT = 3
_MAX_COMPARED_LINES = 5000  # comparing takes quadratic time
_MAX_DIFF = 1 << 20


def apply(content: bytes, replacement: Replacement, label: str) -> bytes:
    """Unless `old` spells out a carriage return, its line ends match either kind, and `new` takes
    those of the place where it goes."""
    old, new = (t.encode(errors="surrogateescape") for t in (replacement.old, replacement.new))
    is_exact = b"\r" in old
    pattern = re.compile(rb"\r?\n".join(map(re.escape, [old] if is_exact else old.split(b"\n"))))
    first = pattern.search(content)
    if first is None:
        raise Failure("no_match", f"has 0 matches of {label}{_near_miss(content, old)}")
    after = first.start() + (2 if first[0].startswith(b"\r\n") else 1)
    if not replacement.replace_all and (second := pattern.search(content, after)):
        starts = sorted({second.start(), *(match.start() for match in pattern.finditer(content))})
        lines = ", ".join(str(content.count(b"\n", 0, start) + 1) for start in starts[:10])
        problem = f"has {len(starts)} matches of {label}, at lines {lines}"
        more = " and on" if len(starts) > 10 else ""
        raise Failure("several_matches", f"{problem}{more}; give more text, or set `replace_all`")
    with_lf = new.replace(b"\r\n", b"\n")
    with_crlf, last_end = with_lf.replace(b"\n", b"\r\n"), content.rfind(b"\n")

    def replaced(match: re.Match[bytes]) -> bytes:
        if is_exact or last_end < 0 or b"\n" not in new:
            return new
        end = content.find(b"\n", min(match.start(), last_end))
        return with_crlf if content[end - 1 : end] == b"\r" else with_lf

    return pattern.sub(replaced, content)


def _near_miss(content: bytes, old: bytes) -> str:
    line = next((line.strip() for line in old.splitlines() if line.strip()), b"")
    if not line or (at := content.find(line)) < 0:
        return "; read the file again"
    number = content.count(b"\n", 0, at) + 1
    return f"; its first line is at line {number}, so check the spacing and the lines after it"


def diff(before: bytes, after: bytes, name: str) -> str:
    """A unified diff."""
    old, new = (re.findall(rb"[^\n]*\n|[^\n]+", content) for content in (before, after))
    skipped = max(_common(old, new) - _CONTEXT, 0)
    old, new = old[skipped:], new[skipped:]
    if (shared_end := _common(old[::-1], new[::-1]) - 2 * _CONTEXT) > 0:
        old, new = old[:-shared_end], new[:-shared_end]
    label = os.fsencode(name.lstrip("/"))
    if max(len(old), len(new)) <= _MAX_COMPARED_LINES:
        lines = list(
            difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + label, b"b/" + label)
        )
    else:
        lines = [b"--- a/%s\n" % label, b"+++ b/%s\n" % label]
        lines += [b"@@ -1,%d +1,%d @@\n" % (len(old), len(new))]
        lines += [*(b"-" + line for line in old), *(b"+" + line for line in new)]
    for at, line in enumerate(lines):
        if line.startswith(b"@@"):
            lines[at] = re.sub(rb"(?<=[-+])\d+", lambda n: b"%d" % (int(n[0]) + skipped), line)
        elif not line.endswith(b"\n"):
            lines[at] += b"\n\\ No newline at end of file\n"
    text = b"".join(lines).decode(errors="replace")
    return text if len(text) <= _MAX_DIFF else text[:_MAX_DIFF] + "\n[the diff was cut here]\n"


def _common(first: list[bytes], second: list[bytes]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
