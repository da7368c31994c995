"""The refs that the parser reports are the refs that git's own server acts on."""

import random
import re
import subprocess

import pytest

from stockade.broker.network.git import pkt_lines
from stockade.broker.network.git.pkt_lines import FLUSH, Malformed
from stockade.broker.network.git.push_parser import Push, PushParser, Update

ZERO, ONE = b"0" * 40, b"1" * 40
MAIN = b"%s %s refs/heads/main" % (ZERO, ONE)
CERTIFICATE = [b"push-cert\0report-status", b"certificate version 0.1\n", b"\n"]
SIGNATURE = [b"-----BEGIN PGP SIGNATURE-----\n", b"\n", b"AAAA\n", b"-----END PGP SIGNATURE-----\n"]
END = [b"push-cert-end\n"]


def section(lines):
    return b"".join(map(pkt_lines.encode, lines)) + FLUSH


def random_push(rng, size=40):
    """Return the sections of a well-formed head, and what it means."""
    names = rng.sample(["heads/main", "heads/agent/a", "tags/v1", "heads/é", "notes/x"], 3)
    updates = [Update(f"refs/{name}", rng.random() < 0.3) for name in names[: rng.randint(1, 3)]]
    ids = {True: b"0" * size, False: b"1" * size}
    lines = [b"%s %s %s" % (b"2" * size, ids[u.is_deletion], u.ref.encode()) for u in updates]
    options = rng.choice([(), (), ("ci.skip", "a=b c")])
    capabilities = ["report-status", *(["push-options"] if options else [])]
    listed = b"\0 " + " ".join(capabilities).encode()
    if rng.random() < 0.4:
        lines = [b"push-cert" + listed, *CERTIFICATE[1:], *(line + b"\n" for line in lines)]
        lines += SIGNATURE + END
    else:
        lines = [line + rng.choice([b"", b"\n"]) for line in (lines[0] + listed, *lines[1:])]
    sections = [[b"shallow " + b"3" * size] * rng.randint(0, 2) + lines]
    sections += [[option.encode() for option in options]] if options else []
    return sections, Push(tuple(updates), frozenset(capabilities), options)


def test_a_head_means_the_same_however_it_is_cut():
    rng = random.Random(1)
    for _ in range(500):
        sections, meaning = random_push(rng, rng.choice([40, 64]))
        head = b"".join(map(section, sections))
        data, parser, push, at = head + b"PACK" + rng.randbytes(40), PushParser(), None, 0
        while push is None:
            assert at < len(head)
            push = parser.feed(data[at : (at := at + rng.choice([1, 3, 50, 1000]))])
        assert (push, parser.head, parser.head + parser.rest) == (meaning, head, data[:at])


def mutated(rng):
    sections, _ = random_push(rng)
    lines, extras = sections[0], [MAIN, MAIN + b"\n", b"\n", b"\0", b" ", *SIGNATURE, *END]
    for _ in range(rng.randint(1, 2)):
        at, extra = rng.randrange(len(lines)), rng.choice(extras)
        line, cut = lines[at], rng.randint(0, len(lines[at]))
        lines[at : at + 1] = rng.choice(
            [[extra, line], [line + extra], [line[:cut] + extra + line[cut:]], [line[:-1], extra]]
        )
    return b"".join(map(section, sections))


def test_git_finds_the_same_refs_in_any_damaged_head_that_is_accepted(scratch):
    scratch.host("git init -q --bare; git config receive.advertisePushOptions true")
    rng, compared, refused = random.Random(2), 0, 0
    while compared < 80:
        try:
            push = (parser := PushParser()).feed(mutated(rng))
        except Malformed:
            refused += 1
            continue
        if push and "report-status" in push.capabilities:
            command = ["git", "receive-pack", "--stateless-rpc", scratch.workspace]
            report = subprocess.run(command, input=parser.head, capture_output=True).stdout
            refs = re.findall(rb"(?m)^[0-9a-f]{4}(?:ok|ng) (\S+)", report)
            assert refs == [update.ref.encode() for update in push.updates], parser.head
            compared += 1
    assert refused > compared


@pytest.mark.parametrize(
    "data",
    [
        *(b"0001", b"0002", b"0004", b"fff1", b"006A", b"+06a", b"PACK"),
        section([MAIN, MAIN + b"\0side-band-64k"]),
        section([MAIN + b"\n\0report-status"]),
        section([MAIN + b"\0report-status\tpush-options"]),
        section([MAIN, b"shallow " + ONE]),
        section([MAIN.replace(ONE, b"1" * 64)]),
        *(section([MAIN + end]) for end in (b"/../x", b"\xff", "\xa0".encode(), b"\r\n", b" x")),
        section([MAIN.replace(b"refs/heads/main", b"HEAD")]),
        section([*CERTIFICATE, MAIN + b"\n", *SIGNATURE, MAIN + b"\n", *SIGNATURE, *END]),
        section([*CERTIFICATE, MAIN, MAIN + b"\n", *SIGNATURE, *END]),
        section([*CERTIFICATE, MAIN + b"\n", *SIGNATURE, *END, MAIN]),
        section([*CERTIFICATE, MAIN + b"\n"]),
    ],
    ids=lambda data: f"{len(data)}-bytes",
)
def test_what_servers_could_read_differently_is_refused(data):
    with pytest.raises(Malformed):
        PushParser().feed(data)
