"""What the proxy costs in throughput and memory, and how it bears many connections."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor

import trio

import stockade
from benchmarks.harness import (
    Bench,
    CommandFailed,
    Contender,
    Row,
    compare,
    measurement,
    require_ok,
)
from benchmarks.memory import memory

PARALLEL = 200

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

    async def resolver(name: str, port: int) -> list[str]:
        return ["127.0.0.1"]

    with subprocess.Popen([sys.executable, "-ISc", SERVER], stdout=subprocess.PIPE) as server:
        try:
            if not (port := int(server.stdout.readline() or 0)):
                raise CommandFailed("The server did not start.")
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                del os.environ[name]
            async with stockade.open_session(
                bench.new_workspace(),
                backend=bench.backend,
                resolver=resolver,
                hosts=[f"ok.test:{port}", f"127.0.0.1:{port}"],
                read=[sys.prefix, sys.base_prefix],
            ) as session:
                yield session, port
        finally:
            server.kill()
