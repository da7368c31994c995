"""A push is refused, or it means the same however it is cut and hides no ref from the broker."""

import re

from harness import fuzz

from stockade.broker.network.git import pkt_lines, pushes
from stockade.broker.network.git.pkt_lines import FLUSH, Malformed
from stockade.broker.network.git.push_parser import Push, PushParser

ZERO, ONE = b"0" * 40, b"1" * 40
# A fuzzer would take long to find two ids and the right length, so single bytes stand for these.
WORDS = {
    0xF0: b"%s %s refs/heads/" % (ZERO, ONE),
    0xF1: b"%s %s refs/tags/" % (ONE, ZERO),
    0xF2: b"%s %s refs/" % (b"2" * 64, b"0" * 64),
    0xF3: b"shallow " + ONE,
    0xF4: b"\0report-status",
    0xF5: b" push-options",
    0xF6: b" side-band-64k",
    0xF7: b"push-cert\0 report-status\xffcertificate version 0.1\n\xff",
    0xF8: b"push-option ",
    0xF9: b"\n\xff",
    0xFA: b"-----BEGIN PGP SIGNATURE-----\n\xff",
    0xFB: b"push-cert-end\n\xff",
    0xFC: ONE,
    0xFD: b"%s %s refs/heads/a\0 push-options report-status\xff\xff" % (ZERO, ONE),
}


def check(data: bytes) -> None:
    check_line(data)
    for stream in (data, framed(data)):
        whole = parsed(stream, len(stream) or 1)
        assert whole == parsed(stream, 1 + sum(data) % 61)
        if isinstance(whole, tuple):
            push, head = whole
            assert parsed(head, len(head)) == whole and parsed(head[:-1], len(head)) is None
            check_refs(push, head)
            check_report(push, data.decode(errors="surrogateescape"))


def framed(data: bytes) -> bytes:
    """Return the input as pkt-lines. The byte 0xff ends a line, and an empty line is a flush."""
    lines = b"".join(WORDS.get(byte, bytes([byte])) for byte in data).split(b"\xff")
    return b"".join(pkt_lines.encode(line[:65000]) if line else FLUSH for line in lines) + FLUSH * 2


def check_line(data: bytes) -> None:
    try:
        found = pkt_lines.decode(data, 0)
    except Malformed:
        return
    if found:
        line, end = found
        assert data[:end] == (FLUSH if line is None else pkt_lines.encode(line))
        assert line != b"" and end <= pkt_lines.MAX_LINE


def parsed(stream: bytes, step: int) -> tuple[Push, bytes] | str | None:
    """Return the push and its head, or why it is refused, or None if it is unfinished."""
    parser = PushParser()
    try:
        for at in range(0, len(stream), step):
            if push := parser.feed(stream[at : at + step]):
                assert parser.head + parser.rest == stream[: at + step]
                return push, parser.head
    except Malformed as error:
        return str(error)
    return None


def section(data: bytes) -> list[bytes]:
    """Return the lines before the first flush, without the product's decoder."""
    lines = []
    while size := int(data[:4], 16):
        lines.append(data[4:size])
        data = data[size:]
    return lines


def check_refs(push: Push, head: bytes) -> None:
    """Check that a lenient server finds the same updates. It joins the lines of a certificate."""
    lines = [line.partition(b"\0")[0] for line in section(head)]
    text = (b"" if b"push-cert" in lines else b"\n").join(lines)
    found = re.findall(rb"(?mi)^[0-9a-f]{40,} ([0-9a-f]{40,}) (.*)", text)
    assert [(ref, int(new, 16) == 0) for new, ref in found] == [
        (update.ref.encode(), update.is_deletion) for update in push.updates
    ]
    for update in push.updates:
        assert update.ref.startswith("refs/") and not re.search(r"\s|\.\.", update.ref)


def check_report(push: Push, reason: str) -> None:
    """Check that a refusal has one line for each ref, whatever its reason holds."""
    if report := pushes.report(push, {update.ref: reason for update in push.updates}):
        if "side-band-64k" in push.capabilities:
            report = b"".join(line.removeprefix(b"\1") for line in section(report))
        lines = section(report)[1:]
        assert [line.split(b" ")[:2] for line in lines] == [
            [b"ng", update.ref.encode()] for update in push.updates
        ]
        assert all(line.index(b"\n") == len(line) - 1 for line in lines)


if __name__ == "__main__":
    fuzz(check)
