"""The certificate authority with which the proxy stands in for the hosts that have rules.

Each session makes its own. Its keys exist only in the broker's memory, and only that session's
commands trust it. Most are never used, so only the part of `cryptography` that signs is loaded
until a host needs a certificate.
"""

import datetime
import functools
import hashlib
import importlib
import os
import ssl

import trio
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from stockade.broker.network import der

MAX_CONTEXTS = 256
_CLOCK_SKEW = datetime.timedelta(days=1)
_LIFETIME = datetime.timedelta(days=3650)

_ECDSA_WITH_SHA256 = der.sequence(der.identifier("1.2.840.10045.4.3.2"))
_P256_KEY = der.sequence(der.identifier("1.2.840.10045.2.1"), der.identifier("1.2.840.10045.3.1.7"))
_COMMON_NAME = der.identifier("2.5.4.3")
_OWN_KEY_ID, _ISSUERS_KEY_ID = der.identifier("2.5.29.14"), der.identifier("2.5.29.35")
_CONSTRAINTS, _KEY_USAGE = der.identifier("2.5.29.19"), der.identifier("2.5.29.15")
_NO_AUTHORITY_BENEATH = der.sequence(der.TRUE, der.integer(0))
_SIGNS_DATA_CERTIFICATES_AND_CRLS = der.bits(bytes([0b1000_0110]), unused=1)


class Authority:
    """Signs a certificate for each host whose TLS the proxy terminates."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.certificate = ssl.DER_cert_to_PEM_cert(_self_signed(self._key)).encode()
        """The authority's own certificate, in PEM."""
        self._contexts = functools.lru_cache(MAX_CONTEXTS)(self._make_context)
        self._is_ready = False

    async def prepare_to_sign(self) -> None:
        """Load in a thread what `context_for` would otherwise hold up the event loop for."""
        if not self._is_ready:
            module = "stockade.broker.network.host_certificates"
            await trio.to_thread.run_sync(importlib.import_module, module)
            self._is_ready = True

    def context_for(self, host: str) -> ssl.SSLContext:
        """Return a server's context for a canonical host name or address.

        It offers HTTP/1.1 only, and fails the handshake of a client that names another host.
        """
        return self._contexts(host, datetime.date.today())  # so that none is kept until it expires

    def _make_context(self, host: str, _day: datetime.date) -> ssl.SSLContext:
        from stockade.broker.network.host_certificates import server_context

        since = datetime.datetime.now(datetime.UTC) - _CLOCK_SKEW
        return server_context(host, self.certificate, self._key, since)


def _self_signed(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return an authority's certificate in DER, with its fields in the order of RFC 5280, 4.1."""
    numbers, now = key.public_key().public_numbers(), datetime.datetime.now(datetime.UTC)
    point = b"\x04" + numbers.x.to_bytes(32) + numbers.y.to_bytes(32)
    key_id = hashlib.sha1(point, usedforsecurity=False).digest()
    text = der.utf8(f"Stockade session {os.urandom(8).hex()}")
    name = der.sequence(der.set_of(der.sequence(_COMMON_NAME, text)))
    extensions = der.sequence(
        der.sequence(_OWN_KEY_ID, der.octets(der.octets(key_id))),
        der.sequence(_ISSUERS_KEY_ID, der.octets(der.sequence(der.implicit_octets(0, key_id)))),
        der.sequence(_CONSTRAINTS, der.TRUE, der.octets(_NO_AUTHORITY_BENEATH)),
        der.sequence(_KEY_USAGE, der.TRUE, der.octets(_SIGNS_DATA_CERTIFICATES_AND_CRLS)),
    )
    signed = der.sequence(
        der.explicit(0, der.integer(2)),  # which means version 3
        der.integer(int.from_bytes(os.urandom(19)) + 1),  # the serial number
        _ECDSA_WITH_SHA256,
        name,
        der.sequence(der.time(now - _CLOCK_SKEW), der.time(now + _LIFETIME)),
        name,
        der.sequence(_P256_KEY, der.bits(point)),
        der.explicit(3, extensions),
    )
    signature = key.sign(signed, ec.ECDSA(hashes.SHA256()))
    return der.sequence(signed, _ECDSA_WITH_SHA256, der.bits(signature))
