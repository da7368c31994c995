"""Writes the few values of ASN.1's DER that the authority's certificate and Java's store need.

Nothing is ever parsed here. `cryptography.x509` could write both, but loading it takes longer than
building a sandbox, and every run at a terminal needs them before its command starts.
"""

import datetime

TRUE = b"\x01\x01\xff"


def _value(tag: int, content: bytes) -> bytes:
    if len(content) < 0x80:
        return bytes([tag, len(content)]) + content
    length = len(content).to_bytes(4).lstrip(b"\0")
    return bytes([tag, 0x80 | len(length)]) + length + content


def integer(number: int) -> bytes:
    """Encode a number that is not negative."""
    return _value(0x02, number.to_bytes(number.bit_length() // 8 + 1))


def bits(content: bytes, unused: int = 0) -> bytes:
    return _value(0x03, bytes([unused]) + content)


def octets(content: bytes) -> bytes:
    return _value(0x04, content)


def identifier(dotted: str) -> bytes:
    first, second, *rest = map(int, dotted.split("."))
    content = bytearray()
    for number in (40 * first + second, *rest):
        shifts = range((max(number.bit_length(), 1) - 1) // 7 * 7, -1, -7)
        content += bytes(number >> shift & 0x7F | (0x80 if shift else 0) for shift in shifts)
    return _value(0x06, bytes(content))


def utf8(text: str) -> bytes:
    return _value(0x0C, text.encode())


def bmp(text: str) -> bytes:
    return _value(0x1E, text.encode("utf-16-be"))


def time(moment: datetime.datetime) -> bytes:
    """Encode a time in UTC, in the form that RFC 5280 asks for in its year."""
    tag, year = (0x17, "%y") if moment.year < 2050 else (0x18, "%Y")
    return _value(tag, moment.strftime(f"{year}%m%d%H%M%SZ").encode())


def sequence(*values: bytes) -> bytes:
    return _value(0x30, b"".join(values))


def set_of(*values: bytes) -> bytes:
    return _value(0x31, b"".join(sorted(values)))


def explicit(number: int, value: bytes) -> bytes:
    return _value(0xA0 | number, value)


def implicit_octets(number: int, content: bytes) -> bytes:
    return _value(0x80 | number, content)
