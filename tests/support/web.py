"""A small web on the loopback: servers, their certificates, and the only names that resolve."""

import contextlib
import functools
import http.server
import select
import shutil
import socket
import ssl
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from support.processes import HANG_LIMIT, python

_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
_NAMES = "DNS:ok.test,DNS:other.test,DNS:proxy.test,DNS:localhost,DNS:*.example.test"
_CERTIFY = f"""
    openssl req -x509 {_KEY} -subj /CN=authority -keyout ca.key -out ca.pem \
        -addext keyUsage=keyCertSign
    openssl req -x509 {_KEY} -subj /CN=server -keyout server.key -out server.pem \
        -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE \
        -addext subjectAltName={_NAMES},IP:127.0.0.1
"""


def make_certificates(folder: Path) -> Path:
    subprocess.run(["sh", "-ec", _CERTIFY], cwd=folder, check=True, capture_output=True)
    return folder


class Names:
    """A resolver that knows only `.test` names, all at 127.0.0.1, and keeps what it was asked."""

    def __init__(self) -> None:
        self.asked: list[str] = []
        self.answers: dict[str, list[str]] = {"outside.test": []}

    async def __call__(self, name: str, port: int) -> list[str]:
        self.asked.append(name)
        return self.answers.get(name, ["127.0.0.1"] if name.endswith(".test") else [])


@dataclass(frozen=True)
class Seen:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves files, the server's `pages`, and `hello` at /. As a proxy it leads to `onward`."""

    protocol_version = "HTTP/1.1"
    timeout = HANG_LIMIT
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        target = self.requestline.split(" ")[1]  # `path` has lost a doubled slash at its start
        self.server.seen.append(Seen(self.command, target, headers, self._body()))
        if page := self.server.pages.get(self.path):
            page(self)
        elif self.command == "CONNECT":
            self._tunnel()
        elif self.path == "/" or self.path.startswith("http://"):
            self.answer(b"hello")
        else:
            super().do_GET()

    do_POST = do_PUT = do_CONNECT = do_TRACE = do_GET

    def answer(self, body: bytes, status: int = 200, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def _body(self) -> bytes:
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        sizes = iter(lambda: int(self.rfile.readline(), 16), 0)
        body = b"".join(self.rfile.read(size + 2)[:-2] for size in sizes)
        self.rfile.readline()
        return body

    def _tunnel(self) -> None:
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.onward.port)) as far:
            self.answer(b"")
            other = {far: self.connection, self.connection: far}
            while ready := select.select(list(other), [], [], HANG_LIMIT)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                other[ready[0]].sendall(data)

    def log_message(self, *arguments) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder: Path, certificates: Path | None) -> None:
        handler = functools.partial(Handler, directory=folder)
        super().__init__(("127.0.0.1", 0), handler, bind_and_activate=False)
        self.socket.bind(self.server_address)  # the usual way would look up the machine's name
        self.server_activate()
        self.folder, self.port = folder, self.socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.connections, self.seen, self.pages = 0, [], {}
        self.onward: Server | None = None
        self._tls = certificates and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if certificates:
            self._tls.load_cert_chain(certificates / "server.pem", certificates / "server.key")

    def at(self, name: str = "ok.test") -> str:
        return f"{name}:{self.port}"

    def url(self, name: str = "ok.test") -> str:
        return f"{'https' if self._tls else 'http'}://{self.at(name)}"

    def rules(self, *names: str) -> list[str]:
        """The `hosts` that allow these names, and the address that all names have."""
        return [self.address, *map(self.at, names)]

    def process_request(self, request, address) -> None:
        self.connections += 1
        super().process_request(request, address)

    def finish_request(self, request, address) -> None:
        with (
            contextlib.suppress(OSError),  # many tests make a client hang up
            self._tls.wrap_socket(request, True) if self._tls else request as connection,
        ):
            super().finish_request(connection, address)


@contextlib.contextmanager
def serving(folder: Path, certificates: Path | None = None) -> Iterator[Server]:
    with Server(folder, certificates) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def curl(url: str, options: str = "") -> str:
    return f"curl -sS --fail-with-body {options} {url}"


def client(workspace: Path, source: str) -> str:
    """The shell line that runs some Python with the functions of `proxy_client`."""
    if not (workspace / "proxy_client.py").exists():
        shutil.copy(Path(__file__).with_name("proxy_client.py"), workspace)
    return python(f"from proxy_client import *\nif True:\n {source}")


def denials(result) -> list[tuple[str, bool]]:
    """The resource of each, and whether it can be approved."""
    assert all((d.kind, d.evidence) == ("network", "observed") for d in result.denials), result
    return [(denial.resource, denial.grantable) for denial in result.denials]
