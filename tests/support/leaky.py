"""Backends that are wrong on purpose, for the self-test to find out."""

import os
import signal
import subprocess

import trio
from msgspec.structs import replace

from stockade.backends.interface import Exit, Trace, Unavailable
from stockade.backends.linux.backend import LinuxBackend


class Forgetful(LinuxBackend):
    """It hides nothing."""

    name = "forgetful"

    async def open(self, confinement, proxy_port):
        return await super().open(replace(confinement, hidden=()), proxy_port)


class Stingy(LinuxBackend):
    """It lets nothing be written."""

    name = "stingy"

    async def open(self, confinement, proxy_port):
        readable = (*confinement.readable, *confinement.writable)
        narrowed = replace(confinement, readable=readable, writable=(), read_only=(), pinned=())
        return await super().open(narrowed, proxy_port)


class Refusing(LinuxBackend):
    name = "refusing"

    async def open(self, confinement, proxy_port):
        raise Unavailable("the engine is off", "switch it on")


class Hollow:
    """It enforces nothing at all."""

    name = "hollow"

    def __init__(self, site):
        pass

    def lacks(self, confinement):
        return {}

    async def socket(self, family):
        return None

    async def open(self, confinement, proxy_port):
        return _NoSandbox(dict(confinement.environment))

    async def aclose(self):
        pass


class _NoSandbox:
    def __init__(self, environment):
        self._environment = environment

    def start(self, command):
        self._process = subprocess.Popen(
            command.argv,
            cwd=command.cwd,
            env={**os.environ, **self._environment, **command.env},
            stdin=subprocess.DEVNULL if command.stdin is None else command.stdin,
            stdout=command.stdout,
            stderr=command.stderr,
            close_fds=False,
            start_new_session=True,
        )
        self.pid = self._process.pid

    async def wait(self):
        while (code := self._process.poll()) is None:
            await trio.sleep(0.002)
        return Exit(-code if code < 0 else code << 8)

    def poll(self, seconds):
        return None

    def signal(self, number, *, everyone=False):
        if self._process.poll() is None:
            os.killpg(self.pid, number)

    def trace(self):
        return Trace(creates=True)

    def exceeded(self):
        return None

    async def tighten(self, confinement):
        pass

    async def aclose(self):
        if hasattr(self, "_process"):
            self.signal(signal.SIGKILL)
