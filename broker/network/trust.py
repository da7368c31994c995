"""Makes a sandbox's programs trust the session's authority, beside the roots that they had.

Most programs take one file in place of their own roots. So that tunnels keep working, that file
holds the system's roots and the user's too. Only certificates are copied, and only from files that
commands may read anyway.
"""

import binascii
import collections
import contextlib
import ctypes
import itertools
import os
import re
import shlex
import shutil
import ssl
import subprocess
import warnings
from collections.abc import Iterable, Iterator

import cryptography
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from stockade.backends import interpreter
from stockade.broker.storage import folders
from stockade.policy import paths
from stockade.policy.confinement import Access, Confinement
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.scan.tools import reading
from stockade.policy.scan.tools.allowlist import FILES

_ALL, _ADDED, _NPM, _JAVA, _WGET = "all.crt", "added.crt", "npm.crt", "java-roots", "wgetrc"
_VARIABLES = {
    "SSL_CERT_FILE": _ALL,  # OpenSSL, and so Python, and also uv and Go
    "CURL_CA_BUNDLE": _ALL,
    "GIT_SSL_CAINFO": _ALL,
    "REQUESTS_CA_BUNDLE": _ALL,
    # These four outrank the file that the tool's own settings may name.
    "PIP_CERT": _ALL,
    "CARGO_HTTP_CAINFO": _ALL,
    "npm_config_cafile": _NPM,
    "pnpm_config_cafile": _NPM,
    # These two add to the program's own roots. Node reads the file at each start, so it is short.
    "NODE_EXTRA_CA_CERTS": _ADDED,
    "DENO_CERT": _ADDED,
    "SYSTEM_WGETRC": _WGET,
}
_IF_SET = dict.fromkeys(
    (
        # Each version of Yarn refuses to start with the variables of the others.
        *("YARN_CAFILE", "YARN_CA_FILE_PATH", "YARN_HTTPS_CA_FILE_PATH"),
        *("AWS_CA_BUNDLE", "NIX_SSL_CERT_FILE", "HTTPLIB2_CA_CERTS"),
    ),
    _ALL,
)
_FILE_FOR = {name.upper(): file for name, file in (_VARIABLES | _IF_SET).items()}
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Arch and Alpine
    "/etc/pki/tls/certs/ca-bundle.crt",  # Fedora
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS
)
_JAVA_STORES = ("lib/security/jssecacerts", "lib/security/cacerts", "jre/lib/security/cacerts")
_MAX_BYTES = 8 << 20
_MAX_IN_A_STORE = 1000  # each is up to 64 KiB, and in a forged store they overlap
_MAX_CA_FILES = 8  # npm takes the last
_ENCRYPTED_DATA = bytes.fromhex("06092a864886f70d010706")  # its identifier in PKCS #7
_DECRYPTING_SECONDS = 2
_DECRYPT = """
import resource, sys
seconds, folder = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_CPU, (int(seconds),) * 2)
sys.path.append(folder)
from cryptography.hazmat.primitives.serialization import Encoding, pkcs12
password, _, store = sys.stdin.buffer.read().partition(b"\\0")
for each in pkcs12.load_pkcs12(store, password).additional_certs:
    sys.stdout.buffer.write(each.certificate.public_bytes(Encoding.PEM))
"""
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_DER_START = re.compile(rb"(?s)\x30\x82(..)\x30\x82")


def install(
    folder: str, authority: bytes, confinement: Confinement, policy: Policy, host: HostEnvironment
) -> dict[str, str]:
    """Write the files in `folder` unless they are there, and return the variables that name them.

    This blocks. The folder must be one that commands can read and not write.
    """
    passed = dict(confinement.environment)
    if not all(os.path.exists(f"{folder}/{name}") for name in (_ALL, _ADDED, _NPM, _JAVA, _WGET)):
        _write(folder, authority, _Roots(confinement, policy, host))
        # glibc would keep the megabytes that this took, once for each thread that ever does it.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(ctypes.c_size_t(0))
    named = (*_VARIABLES, *(name for name in passed if name.upper() in _FILE_FOR))
    values = {name: f"{folder}/{_FILE_FOR[name.upper()]}" for name in named}
    values["JAVA_TOOL_OPTIONS"] = (
        f'{passed.get("JAVA_TOOL_OPTIONS", "")} -Djavax.net.ssl.trustStore="{folder}/{_JAVA}" '
        "-Djavax.net.ssl.trustStoreType=PKCS12"
    ).lstrip()
    return values


def _write(folder: str, authority: bytes, roots: "_Roots") -> None:
    """Write the certificate bundles, Java's store and wget's settings in `folder`."""
    usual = [authority.strip(), *roots.of_system(), *roots.of_tools()]
    usual += roots.in_variables(_ALL, _ADDED, _NPM)
    files = {
        _ALL: _bundle(usual),
        _ADDED: _bundle([authority.strip(), *roots.in_variables(_ADDED)]),
        _NPM: _bundle([*usual, *roots.of_npm_project()]),
        _JAVA: _java_store([*map(_as_der, dict.fromkeys(usual)), *roots.of_java()]),
        _WGET: roots.wget_settings() + os.fsencode(f"\nca_certificate = {folder}/{_ALL}\n"),
    }
    for name, content in files.items():
        folders.put(f"{folder}/{name}", content)


class _Roots:
    """Finds the certificates that a sandbox's programs would trust without the authority."""

    def __init__(self, confinement: Confinement, policy: Policy, host: HostEnvironment) -> None:
        self._access, self._passed = confinement.access(), dict(confinement.environment)
        self._policy, self._host = policy, host

    def _read(self, path: str) -> bytes:
        """Return a file's content, or nothing if commands may not read it."""
        real = filesystem.canonical(os.path.join(self._policy.workspace, path))
        access = self._access.get(paths.nearest(real, self._access) or "", Access.NONE)
        is_public = self._policy.image and path in _SYSTEM_BUNDLES  # an image hides the host's
        return b"" if access is Access.NONE and not is_public else folders.get(real, _MAX_BYTES)

    def _in_files(self, files: Iterable[str]) -> list[bytes]:
        found = (pem for file in dict.fromkeys(files) for pem in _PEM.findall(self._read(file)))
        return [pem for pem in dict.fromkeys(found) if _as_der(pem)]

    def of_system(self) -> list[bytes]:
        files = [*_SYSTEM_BUNDLES, ssl.get_default_verify_paths().openssl_cafile]
        for folder in filter(None, self._passed.get("SSL_CERT_DIR", "").split(":")):
            names = (name for name in reading.entries(folder) if re.fullmatch(r"\w{8}\.\d+", name))
            files += (f"{folder}/{name}" for name in names)
        return self._in_files(files)

    def in_variables(self, *kinds: str) -> list[bytes]:
        """Return those in the files whose variables will name one of these files of ours."""
        passed = self._passed.items()
        return self._in_files(file for name, file in passed if _FILE_FOR.get(name.upper()) in kinds)

    def of_tools(self) -> list[bytes]:
        """Return those that the user's settings for npm, pip, cargo and the like name."""
        host, policy = self._host, self._policy
        rows = [row for row in FILES if row.keys.certificates]
        return self._in_files(
            file
            for source in reading.sources(host, policy.anchor, rows)
            for file in reading.read(source, host, (policy.anchor, *policy.write)).certificates
        )

    def of_npm_project(self) -> list[bytes]:
        """Return those that the workspace's own settings name, which only npm is to trust."""
        settings = os.fsdecode(self._read(".npmrc"))
        named = re.finditer(r"""(?m)^[ \t]*+cafile[ \t]*+=[ \t]*+["']?([^"'\0\r\n]+)""", settings)
        return self._in_files(each[1] for each in collections.deque(named, _MAX_CA_FILES))

    def of_java(self) -> Iterator[bytes]:
        """Yield, in DER, those of the store that the user names, or else of Java's own."""
        options = {}
        with contextlib.suppress(ValueError):
            words = shlex.split(self._passed.get("JAVA_TOOL_OPTIONS", ""))
            options = {word.partition("=")[0]: word.partition("=")[2] for word in words}
        homes = [self._passed.get("JAVA_HOME")]
        if program := shutil.which("java", path=self._passed.get("PATH", os.defpath)):
            homes.append(os.path.dirname(os.path.dirname(os.path.realpath(program))))
        stores = [f"{home}/{place}" for home in homes if home for place in _JAVA_STORES]
        named = options.get("-Djavax.net.ssl.trustStore")
        password = os.fsencode(options.get("-Djavax.net.ssl.trustStorePassword", "changeit"))
        for store in [named] if named else stores:
            yield from _in_java_store(self._read(store), password)

    def wget_settings(self) -> bytes:
        return self._read(self._passed.get("SYSTEM_WGETRC", "/etc/wgetrc"))


def _bundle(certificates: Iterable[bytes]) -> bytes:
    return b"".join(pem + b"\n" for pem in dict.fromkeys(certificates))


def _as_der(pem: bytes) -> bytes:
    """Return a certificate in DER, or nothing if it is damaged and would spoil a whole bundle."""
    try:
        return binascii.a2b_base64(pem.split(b"-----")[2])
    except ValueError:
        return b""


def _in_java_store(store: bytes, password: bytes) -> list[bytes]:
    """Return what looks like a certificate in a store. Unless it is encrypted, each lies there as
    plain DER, whatever the store's format."""
    spans = ((each.start(), 4 + int.from_bytes(each[1])) for each in _DER_START.finditer(store))
    spans_kept = itertools.islice(spans, _MAX_IN_A_STORE)
    found = [store[start : start + size] for start, size in spans_kept]
    return found + (_decrypted(store, password) if _ENCRYPTED_DATA in store else [])


def _decrypted(store: bytes, password: bytes) -> list[bytes]:
    """Return the certificates of a PKCS #12 store, or none if it cannot be opened in time.

    A store says how often its password is to be hashed, also in its encrypted parts, and that
    cannot be interrupted. So it is done in a process with a limit on CPU time.
    """
    folder = os.path.dirname(os.path.dirname(cryptography.__file__))
    try:
        pems = subprocess.run(
            [interpreter.python(), "-ISB", "-c", _DECRYPT, str(_DECRYPTING_SECONDS), folder],
            input=password + b"\0" + store,
            capture_output=True,
            cwd="/",
            env={},
            timeout=30 * _DECRYPTING_SECONDS,
        ).stdout
    except (subprocess.TimeoutExpired, OSError):
        return []
    return [_as_der(pem) for pem in _PEM.findall(pems)]


def _java_store(certificates: Iterable[bytes]) -> bytes:
    """Return a trust store that needs no password, of those that are valid certificates."""
    entries = []
    with warnings.catch_warnings(action="ignore"):  # some old roots have a serial number of 0
        for number, der in enumerate(dict.fromkeys(certificates)):
            with contextlib.suppress(ValueError, x509.InvalidVersion):
                certificate = x509.load_der_x509_certificate(der)
                entries.append(pkcs12.PKCS12Certificate(certificate, b"root-%d" % number))
    return _without_mac(pkcs12.serialize_java_truststore(entries, serialization.NoEncryption()))


def _without_mac(store: bytes) -> bytes:
    """Cut a PKCS #12 store down to its version and content, so that it opens with any password.

    Java checks a store's MAC against `trustStorePassword`, which a project may set for its own.
    """

    def span(at: int) -> tuple[int, int]:
        """Return where the content of the DER value at that offset starts and ends."""
        start = at + 2 + (store[at + 1] & 0x7F if store[at + 1] & 0x80 else 0)
        return start, start + int.from_bytes(store[at + 2 : start] or store[at + 1 : start])

    version = span(0)[0]
    kept = store[version : span(span(version)[1])[1]]
    size = len(kept).to_bytes((len(kept).bit_length() + 7) // 8)
    return bytes([0x30, 0x80 | len(size)]) + size + kept
