"""What the proxy costs in throughput and memory, and how it bears many connections."""

import contextlib
import multiprocessing
import os
import ssl
import subprocess
import sys
import zipfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from unittest import mock

import trio

import stockade
from benchmarks.harness import (
    Bench,
    CommandFailed,
    Contender,
    Row,
    compare,
    confined,
    measurement,
    require_ok,
)
from benchmarks.memory import memory

PARALLEL = 200
PACKAGES = [f"package{number}" for number in range(30)]

Rules = Sequence[Mapping[str, object]]

# Sends each client as many bytes as it asks for.
SERVER = """
import socket, threading

def serve(connection):
    with connection:
        left, block = int(connection.recv(20)), memoryview(bytes(1 << 20))
        while left:
            left -= connection.send(block[:left])

listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()
"""

# Opens all of its connections before it reads any, so that the others stall. Prints its seconds.
CLIENT = r"""
import base64, socket, sys, os, time, urllib.parse

way, port, count, size = sys.argv[1], *map(int, sys.argv[2:])
proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"]) if way == "tunnel" else None
started, block = time.perf_counter(), bytearray(1 << 20)
connections = [
    socket.create_connection(("127.0.0.1", proxy.port if proxy else port)) for _ in range(count)
]
for each in connections if proxy else ():
    login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
    request = b"CONNECT ok.test:%d HTTP/1.0\r\nProxy-Authorization: Basic %b\r\n\r\n"
    each.sendall(request % (port, login))
for each in connections:
    assert not proxy or each.recv(1000).startswith(b"HTTP/1.1 200")
    each.sendall(b"%d" % size)
for each in connections:
    assert sum(iter(lambda: each.recv_into(block), 0)) == size
print(time.perf_counter() - started)
"""

# Serves its working folder over TLS. The listing of a folder is a valid index for pip.
WEB_SERVER = """
import http.server, socketserver, ssl

class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.crt", "server.key")
server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_address[1], flush=True)
server.serve_forever()
"""
CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
    "-subj /CN=ok.test -addext subjectAltName=DNS:ok.test -keyout server.key -out server.crt"
)
BUNDLE_VARIABLES = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT")


@measurement
async def http_rules(bench: Bench) -> list[Row]:
    """A 200 MB download and a pip install through rules and a tunnel; a command's start."""
    _publish(folder := bench.new_workspace())
    # The tunnel's clients load the system's roots too, as they do in real use.
    bundle, system = folder / "roots.crt", Path(ssl.get_default_verify_paths().openssl_cafile)
    roots = [file.read_bytes() for file in (folder / "server.crt", system) if file.exists()]
    bundle.write_bytes(b"".join(roots))
    variables = dict.fromkeys(BUNDLE_VARIABLES, str(bundle))
    with _serving(WEB_SERVER, folder) as port, mock.patch.dict(os.environ, variables):
        url, workspace = f"https://ok.test:{port}", bench.new_workspace()
        rules = [{"host": f"ok.test:{port}", "methods": ["GET", "HEAD"], "effect": "allow"}]
        download = ["curl", "-fsS", "-o", "/dev/null", f"{url}/large"]
        install = (
            "PIP_CONFIG_FILE=/dev/null pip install -q --disable-pip-version-check --no-cache-dir "
            f"--index-url {url}/simple --target $(mktemp -d) {' '.join(PACKAGES)}"
        )
        rows = []
        async with (
            _open(bench, workspace, port) as plain,
            _open(bench, workspace, port, rules) as ruled,
        ):
            for work, argv, rounds, target in [
                ("200 MB", download, 7, 2),
                (f"pip, {len(PACKAGES)} packages", ["sh", "-c", install], 5, 2),
                ("warm start", ["true"], 200, None),
            ]:
                rows += await compare(
                    Contender(f"{work}, no rule", confined(plain, argv)),
                    Contender(f"{work}, with rules", confined(ruled, argv), target),
                    rounds=rounds,
                )

        async def first_command(http: Rules = ()) -> float:
            started = perf_counter()
            async with _open(bench, workspace, port, http) as session:
                require_ok(await session.run(["true"]))
                return perf_counter() - started

        return rows + await compare(
            Contender("first command, no rule", first_command),
            Contender("first command, with rules", lambda: first_command(rules)),
            rounds=10,
        )


def _publish(folder: Path) -> None:
    """Fill a server's folder with its certificate, a large file and an index of wheels."""
    subprocess.run(CERTIFY.split(), cwd=folder, check=True, capture_output=True)
    with open(folder / "large", "wb") as large:
        large.truncate(200 * 10**6)
    for name in PACKAGES:
        (place := folder / "simple" / name).mkdir(parents=True)
        info = f"{name}-1.dist-info"
        with zipfile.ZipFile(place / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "VALUE = 1\n" * 1000)
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{info}/RECORD", "")


@measurement
async def network(bench: Bench) -> list[Row]:
    """1 GB through a tunnel; 200 tunnels at once; the broker's peak memory during both."""
    async with _network(bench) as (session, port):

        def contenders(work: str, count: int, size: int, target: float | None) -> list[Contender]:
            async def direct() -> float:
                return float(subprocess.check_output(_client("direct", port, count, size)))

            async def tunnelled() -> float:
                return await _through(session, port, count, size)

            return [
                Contender(f"{work}, direct", direct),
                Contender(f"{work}, tunnelled", tunnelled, target),
            ]

        rows = await compare(*contenders("1 GB", 1, 10**9, 3), rounds=7)
        rows += await compare(*contenders(f"{PARALLEL} x 1 MB", PARALLEL, 10**6, None), rounds=5)
    # In a new process, since memory freed by earlier measurements would absorb the growth.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return rows + pool.submit(trio.run, _growth, bench).result()


async def _growth(bench: Bench) -> list[Row]:
    rows = []
    async with _network(bench) as (session, port):
        await _through(session, port, 1, 10**6)
        before = memory("VmRSS")
        for label, count, size in [
            ("4 GB", 1, 4 * 10**9),
            (f"{PARALLEL} x 10 MB", PARALLEL, 10**7),
        ]:
            await _through(session, port, count, size)
            rows.append(Row(f"growth, {label}", (memory("VmHWM") - before) / 1e6, "MB", target=20))
    return rows


def _client(way: str, *numbers: int) -> list[str]:
    return [sys.executable, "-ISc", CLIENT, way, *map(str, numbers)]


async def _through(session: "stockade.Session", port: int, count: int, size: int) -> float:
    result = await session.run(_client("tunnel", port, count, size), timeout=120)
    require_ok(result)
    return float(result.stdout)


@contextlib.asynccontextmanager
async def _network(bench: Bench) -> AsyncIterator[tuple["stockade.Session", int]]:
    """A session in which ok.test is a new server on the loopback, and that server's port."""
    with _serving(SERVER, bench.scratch) as port:
        async with _open(bench, bench.new_workspace(), port) as session:
            yield session, port


@contextlib.contextmanager
def _serving(source: str, folder: Path) -> Iterator[int]:
    """Run a server's source in a folder, and give the port that it prints."""
    argv = [sys.executable, "-ISc", source]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=folder) as server:
        try:
            if not (port := int(server.stdout.readline() or 0)):
                raise CommandFailed("The server did not start.")
            yield port
        finally:
            server.kill()


def _open(
    bench: Bench, workspace: Path, port: int, http: Rules = ()
) -> contextlib.AbstractAsyncContextManager["stockade.Session"]:
    """Open a session in which ok.test is the server at that port of the loopback."""

    async def resolver(name: str, port: int) -> list[str]:
        return ["127.0.0.1"]

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    return stockade.open_session(
        workspace,
        backend=bench.backend,
        resolver=resolver,
        hosts=[f"ok.test:{port}", f"127.0.0.1:{port}"],
        http=http,
        read=[sys.prefix, sys.base_prefix],
    )
