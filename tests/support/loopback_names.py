"""A TLS server that the `stockade` program, in a process of its own, finds as `ok.test`."""

import contextlib
import os

from support import web

_RESOLVER = """
import socket
real = socket.getaddrinfo
def getaddrinfo(host, *arguments, **keywords):
    name = host.decode() if isinstance(host, bytes) else host or ""
    return real("127.0.0.1" if name.endswith(".test") else host, *arguments, **keywords)
socket.getaddrinfo = getaddrinfo
"""


@contextlib.contextmanager
def named_server(scratch, monkeypatch):
    """Yield the server. Brokers that start meanwhile trust it, and find `.test` names there."""
    (folder := scratch.root / "names").mkdir()
    (folder / "sitecustomize.py").write_text(_RESOLVER)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("SSL_CERT_FILE", str(web.make_certificates(folder) / "ca.pem"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with web.serving(scratch.outside, folder) as server:
        yield server


def requests_at(server) -> list[str]:
    return [f"{seen.method} {seen.target}" for seen in server.seen]
