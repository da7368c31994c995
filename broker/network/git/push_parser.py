"""Parses the head of a push, which is all that a client sends before the pack. It does no I/O.

    head        = shallow* (commands | certificate)? FLUSH (option* FLUSH)?
    commands    = update NUL capabilities, update*
    certificate = "push-cert" NUL capabilities, header*, blank, update+, signature, "push-cert-end"
    update      = old-id SP new-id SP ref

The options are there if the capabilities say so. The broker sends on the very bytes that it has
parsed, so this accepts only what no server could read in another way.
"""

import re
from collections.abc import Generator

from msgspec import Struct

from stockade.broker.network.git import pkt_lines
from stockade.broker.network.git.pkt_lines import Malformed
from stockade.policy.rules.git import is_ref

MAX_HEAD_BYTES = 1 << 20

_ID = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_SHALLOW = re.compile(rb"shallow %s\n?" % _ID)
_UPDATE = re.compile(rb"%s %s ([^\0\n]+)\n?" % (_ID, _ID))
_CAPABILITIES = re.compile(rb"[ -~]*\n?")
_OPTION = re.compile(rb"([^\0-\x1f]*)\n?")
_HEADER = re.compile(rb"(certificate|pusher|pushee|nonce|push-option) ([^\0-\x1f]*)\n")
_SIGNATURE_START = re.compile(rb"-----BEGIN (PGP SIGNATURE|SSH SIGNATURE|SIGNED MESSAGE)-----\n")
# Git takes all before the last BEGIN line for updates, so none of these may look like either.
_SIGNATURE_LINE = re.compile(
    rb"([A-Za-z0-9+/=]*|(Version|Comment): [ -~]*|-----END [A-Z ]+-----)\n"
)


class Update(Struct, frozen=True):
    """What a push asks for one ref."""

    ref: str
    is_deletion: bool


class Push(Struct, frozen=True):
    """The head of a push. One without updates is a probe, or has found nothing to send."""

    updates: tuple[Update, ...] = ()
    capabilities: frozenset[str] = frozenset()
    """Their names, without values."""
    options: tuple[str, ...] = ()


class PushParser:
    """Takes a push in pieces of any size, until its head is complete."""

    def __init__(self) -> None:
        self._buffer, self._parsed = bytearray(), 0
        self._grammar = _head()
        next(self._grammar)

    def feed(self, data: bytes) -> Push | None:
        """Return the push, or None if more is needed. Raise Malformed if it cannot be judged.

        Do not call this again once it has returned a push, or has raised.
        """
        self._buffer += data
        while found := pkt_lines.decode(self._buffer, self._parsed):
            line, self._parsed = found
            if self._parsed > MAX_HEAD_BYTES:
                raise Malformed(f"its list of refs is longer than {MAX_HEAD_BYTES >> 20} MiB")
            try:
                self._grammar.send(line)
            except StopIteration as end:
                push: Push = end.value
                return push
        return None

    @property
    def head(self) -> bytes:
        """The bytes from which the push was parsed."""
        return bytes(self._buffer[: self._parsed])

    @property
    def rest(self) -> bytes:
        """What has been fed beyond the head, which is the start of the pack."""
        return bytes(self._buffer[self._parsed :])


def _head() -> Generator[None, bytes | None, Push]:
    """Follow the grammar. Each `yield` receives the next line, or None for a flush."""
    line = yield
    while line and _SHALLOW.fullmatch(line):
        line = yield
    if line is None:
        return Push()
    first, _, listed = line.partition(b"\0")
    if not _CAPABILITIES.fullmatch(listed):
        raise Malformed("its capabilities are not plain text")
    capabilities = frozenset(word.partition("=")[0] for word in listed.decode().split())
    if first == b"push-cert":
        updates, options = yield from _certificate()
    else:
        if first.endswith(b"\n") and first != line:
            raise Malformed("a ref's name ends in a line break")
        updates, options = [_update(first)], []
        while line := (yield):
            updates.append(_update(line))
    if "push-options" in capabilities:
        while line := (yield):
            options.append(_expect(_OPTION, line, "a push option")[1])
    texts = dict.fromkeys(option.decode(errors="replace") for option in options)
    return Push(tuple(updates), capabilities, tuple(texts))


def _certificate() -> Generator[None, bytes | None, tuple[list[Update], list[bytes]]]:
    """Return the updates and the options of a signed push, and take the flush that follows it."""
    headers = [_expect(_HEADER, (yield), "a certificate's header")]
    while (line := (yield)) != b"\n":
        headers.append(_expect(_HEADER, line, "a certificate's header"))
    updates: list[Update] = []
    while not (_SIGNATURE_START.fullmatch((line := (yield)) or b"") and updates):
        if not (line and line.endswith(b"\n")):  # or the server would join it to the next
            raise Malformed("a certificate has an unfinished line")
        updates.append(_update(line))
    while (line := (yield)) != b"push-cert-end\n":
        _expect(_SIGNATURE_LINE, line, "a signature")
    if (yield) is not None:
        raise Malformed("it has updates beside its certificate")
    return updates, [header[2] for header in headers if header[1] == b"push-option"]


def _update(line: bytes) -> Update:
    old, new, name = _expect(_UPDATE, line, "a ref's update").groups()
    ref = name.decode(errors="surrogateescape")
    if len(old) != len(new):
        raise Malformed("it mixes SHA-1 and SHA-256")
    if not (ref.isprintable() and is_ref(ref)):
        raise Malformed("a ref's name is not valid, or is not printable UTF-8")
    return Update(ref, is_deletion=not new.strip(b"0"))


def _expect(pattern: re.Pattern[bytes], line: bytes | None, what: str) -> re.Match[bytes]:
    if line is None or not (match := pattern.fullmatch(line)):
        raise Malformed(f"{what} is not well formed")
    return match
