"""Files that a command can write cannot make the search for certificates take long."""

import ssl
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives.serialization import PrivateFormat, pkcs12

from stockade.broker.network import trust


def test_a_java_store_is_decrypted_unless_that_takes_too_long(monkeypatch):
    root = ssl.create_default_context().get_ca_certs(binary_form=True)[0]
    encryption = PrivateFormat.PKCS12.encryption_builder().kdf_rounds(0x7F7F).build(b"changeit")
    certificates = [x509.load_der_x509_certificate(root)]
    store = pkcs12.serialize_key_and_certificates(None, None, None, certificates, encryption)
    assert root in trust._in_java_store(store, b"changeit")
    assert root not in trust._in_java_store(store, b"wrong")

    # The last field says how often to hash for the check. It grows by as much as its salt shrinks.
    at = store.rindex(b"\x02\x02\x08\x00")
    size = next(n for n in (8, 16, 20, 32) if store[at - n - 2 : at - n] == bytes([4, n]))
    salt = bytes([4, size - 2]) + bytes(size - 2)
    monkeypatch.setattr(trust, "_DECRYPTING_SECONDS", 1)
    endless = store[: at - size - 2] + salt + b"\x02\x04\x7f\xff\xff\xff"
    assert root not in trust._in_java_store(endless, b"changeit")


def test_only_the_last_few_certificate_files_of_a_project_are_read():
    settings = b"\n" * 500_000 + b"".join(b"cafile=%d\n" % n for n in range(10_000))
    roots = SimpleNamespace(_read=lambda path: settings, _in_files=list)
    assert trust._Roots.of_npm_project(roots) == [str(n) for n in range(9992, 10_000)]
