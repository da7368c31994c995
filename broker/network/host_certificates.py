"""Issues the certificate with which the proxy stands in for one host.

Importing this module takes a noticeable time.
"""

import contextlib
import datetime
import ipaddress
import os
import ssl
from collections.abc import Iterator

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_LIFETIME = datetime.timedelta(days=365)
"""Some clients refuse a server's certificate that lasts much longer than a year."""
_SIGNS_ONLY = x509.KeyUsage(
    digital_signature=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=False,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def server_context(
    host: str, issuer: bytes, issuers_key: ec.EllipticCurvePrivateKey, since: datetime.datetime
) -> ssl.SSLContext:
    """Return a context with a new certificate, signed by the authority whose PEM is `issuer`."""
    names = (host, "localhost") if host == "127.0.0.1" else (host,)
    key = ec.generate_private_key(ec.SECP256R1())
    # Strict clients insist on both key identifiers.
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuers_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuers_key.public_key())
    certificate = (
        x509.CertificateBuilder()
        # A common name holds at most 64 characters, and clients go by the alternative names.
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[-64:])]))
        .issuer_name(x509.load_pem_x509_certificate(issuer).subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(since)
        .not_valid_after(datetime.datetime.now(datetime.UTC) + _LIFETIME)
        .add_extension(own_id, critical=False)
        .add_extension(issuers_id, critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_SIGNS_ONLY, critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
        .sign(issuers_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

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


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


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
