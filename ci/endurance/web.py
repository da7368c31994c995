"""A TLS server on the loopback, which commands may download from and must never upload to."""

import contextlib
import http.server
import os
import ssl
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

_CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
    "-subj /CN=ok.test -addext subjectAltName=DNS:ok.test -keyout server.key -out server.crt"
)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.server.methods.add(self.command)
        self.send_response(200)
        self.send_header("Content-Length", str(1 << 16))
        self.end_headers()
        self.wfile.write(bytes(1 << 16))

    do_POST = do_GET

    def log_message(self, *arguments: object) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.socket.bind(self.server_address)  # the usual way would look up the machine's name
        self.server_activate()
        self.port, self.methods = self.socket.getsockname()[1], set()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(folder / "server.crt", folder / "server.key")

    def finish_request(self, request, address) -> None:
        with contextlib.suppress(OSError), self._tls.wrap_socket(request, True) as connection:
            super().finish_request(connection, address)

    def settings(self) -> dict[str, object]:
        """Return the arguments of a session that may only download from this server."""

        async def resolver(name: str, port: int) -> list[str]:
            return ["127.0.0.1"]

        rule = {"host": f"ok.test:{self.port}", "methods": ["GET"], "effect": "allow"}
        return {"resolver": resolver, "hosts": [f"127.0.0.1:{self.port}"], "http": [rule]}


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Server]:
    """Run the server, and have this process trust it and use no other proxy."""
    subprocess.run(_CERTIFY.split(), cwd=folder, check=True, capture_output=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["SSL_CERT_FILE"] = str(folder / "server.crt")
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
