"""Writes the trust store for Java, which is a PKCS #12 file without a password."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterable, Sequence

from stockade.broker.network import der
from stockade.broker.storage import folders

_VERDICTS = "valid-roots"
"""A file in Stockade's cache folder, which no command can write. It holds the version, a digest of
the roots that were last checked, and a byte for each that says whether it is a certificate."""
_VERSION = b"1\n"

_DATA = der.identifier("1.2.840.113549.1.7.1")
_CERTIFICATE_BAG = der.identifier("1.2.840.113549.1.12.10.1.3")
_X509 = der.identifier("1.2.840.113549.1.9.22.1")
_NAME = der.identifier("1.2.840.113549.1.9.20")
# Java trusts only the entries that have this attribute of its own. The value means any purpose.
_TRUSTED = der.sequence(
    der.identifier("2.16.840.1.113894.746875.1.1"), der.set_of(der.identifier("2.5.29.37.0"))
)


def encode(authority: bytes, roots: Iterable[bytes], cache: str) -> bytes:
    """Return a store of the authority and of the roots that are valid. All are given in DER."""
    certificates = (authority, *_valid(list(dict.fromkeys(roots)), f"{cache}/{_VERDICTS}"))
    bags = (_bag(each, f"root-{number}") for number, each in enumerate(certificates))
    return der.sequence(der.integer(3), _data(_data(*bags)))


def _data(*values: bytes) -> bytes:
    return der.sequence(_DATA, der.explicit(0, der.octets(der.sequence(*values))))


def _bag(certificate: bytes, name: str) -> bytes:
    content = der.sequence(_X509, der.explicit(0, der.octets(certificate)))
    attributes = der.set_of(der.sequence(_NAME, der.set_of(der.bmp(name))), _TRUSTED)
    return der.sequence(_CERTIFICATE_BAG, der.explicit(0, content), attributes)


def _valid(roots: Sequence[bytes], file: str) -> list[bytes]:
    """Return the roots that are certificates, since one that is not would spoil the store.

    The parser is slow to load, so the verdicts are kept in `file` for the next session.
    """
    head = _VERSION + hashlib.sha256(der.sequence(*map(der.octets, roots))).digest()
    kept = folders.get(file)
    if not (kept.startswith(head) and len(kept) == len(head) + len(roots)):
        kept = head + bytes(map(_is_certificate, roots))
        with contextlib.suppress(OSError):
            folders.put(file, kept)
    return [root for root, is_valid in zip(roots, kept[len(head) :], strict=True) if is_valid]


def _is_certificate(root: bytes) -> bool:
    from cryptography import x509

    try:
        with warnings.catch_warnings(action="ignore"):  # some old roots have a serial number of 0
            x509.load_der_x509_certificate(root)
    except (ValueError, x509.InvalidVersion):
        return False
    return True
