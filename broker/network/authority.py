"""The certificate authority with which the proxy stands in for the hosts that have rules.

Each session makes its own. Its keys exist only in the broker's memory, and only that session's
commands trust it. Importing this module takes `cryptography`, and a noticeable time.
"""

import contextlib
import datetime
import functools
import ipaddress
import os
import ssl
from collections.abc import Iterator

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

MAX_CONTEXTS = 256
_CLOCK_SKEW = datetime.timedelta(days=1)
_AUTHORITY_LIFETIME = datetime.timedelta(days=3650)
_HOST_LIFETIME = datetime.timedelta(days=365)
"""Some clients refuse a server's certificate that lasts much longer than a year."""


class Authority:
    """Signs a certificate for each host whose TLS the proxy terminates."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"Stockade session {os.urandom(8).hex()}")
        own = (
            self._draft(self._name, self._key, _AUTHORITY_LIFETIME)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
            .sign(self._key, hashes.SHA256())
        )
        self.certificate: bytes = own.public_bytes(serialization.Encoding.PEM)
        """The authority's own certificate, in PEM."""
        self._contexts = functools.lru_cache(MAX_CONTEXTS)(self._make_context)

    def context_for(self, host: str) -> ssl.SSLContext:
        """Return a server's context for a canonical host name or address.

        It offers HTTP/1.1 only, and fails the handshake of a client that names another host.
        """
        return self._contexts(host, datetime.date.today())  # so that none is kept until it expires

    def _make_context(self, host: str, _day: datetime.date) -> ssl.SSLContext:
        names = (host, "localhost") if host == "127.0.0.1" else (host,)
        key = ec.generate_private_key(ec.SECP256R1())
        # A common name holds at most 64 characters, and clients go by the alternative names.
        certificate = (
            self._draft(_name(host[-64:]), key, _HOST_LIFETIME)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

        def check_name(_client: object, named: str | None, _context: object) -> int | None:
            if named is None or named.lower().removesuffix(".").strip("[]") in names:
                return None
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.sni_callback = check_name
        with _in_memory(certificate.public_bytes(pem)) as chain, _in_memory(secret) as key_file:
            context.load_cert_chain(chain, key_file)
        return context

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, lifetime: datetime.timedelta
    ) -> x509.CertificateBuilder:
        """Begin a certificate, with the key identifiers that strict clients insist on."""
        now = datetime.datetime.now(datetime.UTC)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        own = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + lifetime)
            .add_extension(own, critical=False)
            .add_extension(issuer, critical=False)
        )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )


@contextlib.contextmanager
def _in_memory(data: bytes) -> Iterator[str]:
    """Yield a path from which a little data can be read once. `ssl` loads keys only by path."""
    if hasattr(os, "memfd_create"):
        readable = os.memfd_create("stockade-tls")
        writable, folder = os.dup(readable), "/proc/self/fd"
    else:
        (readable, writable), folder = os.pipe(), "/dev/fd"
    try:
        with open(writable, "wb") as file:
            file.write(data)
        yield f"{folder}/{readable}"
    finally:
        os.close(readable)
