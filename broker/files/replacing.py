"""Replaces exact text in a file's bytes."""

import io

import trio

from stockade.broker import piecewise
from stockade.broker.files.failure import Failure
from stockade.broker.files.reading import MAX_FILE_BYTES
from stockade.policy.actions import Replacement

_LISTED = 10


def apply(content: bytes, replacement: Replacement, label: str) -> bytes:
    """Return the content with one replacement made, or raise Failure, naming it by `label`.

    Unless `old` holds a carriage return, its line ends match both LF and CRLF, and `new` takes the
    line ends of the place where it goes.
    """
    old, new = (t.encode(errors="surrogateescape") for t in (replacement.old, replacement.new))
    is_exact = b"\r" in old
    plain = content if is_exact else piecewise.with_lf(content)
    if (found := plain.find(old)) < 0:
        raise Failure("no_match", f"has 0 matches of {label}; {_advice(plain, old)}")
    if not replacement.replace_all and plain.find(old, found + 1) >= 0:
        raise _ambiguous(plain, old, label)

    def advance(at: int, count: int) -> int:
        """Return the offset in `content` that lies `count` bytes of `plain` beyond `at`."""
        while count and plain is not content:
            step = min(count, piecewise.PIECE)
            at, count = at + step, count - step + content.count(b"\r\n", at, at + step + 1)
        return at + count

    with_lf = new.replace(b"\r\n", b"\n")
    with_crlf, last_end = with_lf.replace(b"\n", b"\r\n"), content.rfind(b"\n")
    output, done, plain_done, line_end = io.BytesIO(), 0, 0, -1
    while found >= 0:
        trio.from_thread.check_cancelled()
        start = advance(done, found - plain_done)
        if not is_exact and line_end < min(start, last_end):
            line_end = content.find(b"\n", min(start, last_end))
            new = with_crlf if content[line_end - 1 : line_end] == b"\r" else with_lf
        output.writelines(piecewise.pieces(content, done, start))
        output.write(new)
        done, plain_done = advance(start, len(old)), found + len(old)
        if output.tell() + len(content) - done > 2 * MAX_FILE_BYTES:
            raise Failure("too_large", f"would grow beyond {2 * MAX_FILE_BYTES >> 20} MiB")
        found = plain.find(old, plain_done)
    output.writelines(piecewise.pieces(content, done))
    return output.getvalue()


def _ambiguous(plain: bytes, old: bytes, label: str) -> Failure:
    """Return the Failure that says on which lines `old` matches."""
    lines, line, at = list[int](), 1, -1
    while len(lines) < _LISTED and (found := plain.find(old, at + 1)) >= 0:
        lines.append(line := line + piecewise.count_lines(plain, max(at, 0), found))
        at = found
    count = max(plain.count(old), len(lines))  # `count` leaves out those that overlap
    where = ", ".join(map(str, lines)) + " and on" * (count > len(lines))
    return Failure(
        "several_matches",
        f"has {count} matches of {label}, at lines {where}; give more text, or set `replace_all`",
    )


def _advice(content: bytes, old: bytes) -> str:
    """Return the likeliest reason why `old` did not match, as advice to the model."""
    line = next((line.strip() for line in old.splitlines() if line.strip()), b"")
    if b"\0" in content:
        return "it is binary or UTF-16, and `old` is matched as UTF-8"
    if "\ufffd".encode() in old:
        return "U+FFFD stands for a byte that is not UTF-8, so match the text on one side of it"
    if b"\n" in old and b"\r" in content and b"\n" not in content:
        return "its lines end with a carriage return alone, so write that in `old`"
    if not line or (at := content.find(line)) < 0:
        return "read the file again"
    number = piecewise.count_lines(content, 0, at) + 1
    return f"its first line is at line {number}, so check the spacing and the lines after it"
