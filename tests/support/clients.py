"""Clients of `stockade serve` and `stockade mcp`."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import time

from support.processes import HANG_LIMIT, STOCKADE, started


class Rpc:
    def __init__(self, reader, writer) -> None:
        self.reader, self.writer = reader, writer
        self.heard: list[dict] = []
        self._ids = itertools.count(1)

    def send_line(self, line: bytes) -> None:
        self.writer.write(line + b"\n")
        self.writer.flush()

    def send(self, method: str, /, **params) -> int:
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        self.send_line(json.dumps(message).encode())
        return message["id"]

    def take(self, **wanted) -> dict:
        """The first message with those fields, whenever it came."""
        for place in range(100_000):
            if place == len(self.heard):
                self.heard.append(json.loads(self.reader.readline()))
            if wanted.items() <= self.heard[place].items():
                return self.heard.pop(place)
        raise AssertionError(f"no message had {wanted}")

    def call(self, method: str, /, **params):
        reply = self.take(id=self.send(method, **params))
        assert "result" in reply, reply
        return reply["result"]

    def error(self, method: str, /, **params) -> int:
        return self.take(id=self.send(method, **params))["error"]["code"]


@contextlib.contextmanager
def on_stdio(workspace, *flags):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started([STOCKADE, "serve", *flags], cwd=workspace, **pipes) as server:
        yield Rpc(server.stdout, server.stdin)
        server.stdin.close()
        assert server.wait(HANG_LIMIT) == 0


@contextlib.contextmanager
def listening_server(workspace, path, *flags):
    with started([STOCKADE, "serve", "--socket", path, *flags], cwd=workspace) as server:
        assert soon(lambda: os.path.exists(path) or server.poll() is not None)
        yield server
        server.terminate()
        server.wait(HANG_LIMIT)


@contextlib.contextmanager
def connected(path):
    with socket.socket(socket.AF_UNIX) as end:
        end.settimeout(HANG_LIMIT)
        end.connect(str(path))
        with end.makefile("rb") as reader, end.makefile("wb") as writer:
            yield Rpc(reader, writer)


def soon(condition) -> bool:
    for _ in range(HANG_LIMIT * 100):
        if condition():
            return True
        time.sleep(0.01)
    return False


def mcp_client(workspace, *flags, **options):
    import mcp

    server = mcp.StdioServerParameters(
        command=STOCKADE, args=["mcp", *map(str, flags)], cwd=workspace, env=dict(os.environ)
    )
    return mcp.Client(server, **options)
