"""No test here looks up a name, or dials anything but a server that it started."""

import contextlib
import functools
import os

import pytest

from support import web
from support.processes import HANG_LIMIT
from support.workload import assert_ok

_CA_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("GIT_SSL_CAINFO", "PIP_CERT"),
)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return web.make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(autouse=True)
def network_settings(scratch, monkeypatch, certificates):
    """No upstream proxy, and the tests' own authority as the user's CA bundle."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    bundle = scratch.root / "ca.pem"
    bundle.write_bytes((certificates / "ca.pem").read_bytes())
    for name in _CA_VARIABLES:
        monkeypatch.setenv(name, str(bundle))


@pytest.fixture
def distrust(monkeypatch):
    for name in _CA_VARIABLES:
        monkeypatch.delenv(name)


@pytest.fixture
def names():
    return web.Names()


@pytest.fixture
def open_session(open_session, names):
    return functools.partial(open_session, resolver=names, limits={"timeout": HANG_LIMIT})


@pytest.fixture
def serve(scratch, certificates):
    """Starts a server, which lasts for the test."""
    with contextlib.ExitStack() as stack:
        yield lambda tls=False: stack.enter_context(
            web.serving(scratch.outside, certificates if tls else None)
        )


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def client(scratch):
    return functools.partial(web.client, scratch.workspace)


@pytest.fixture
def speak(open_session, client, server):
    """Run a script that must succeed, where `ok.test` is allowed at the server's port."""

    async def speak(source, **settings):
        async with open_session(**{"hosts": server.rules("ok.test")} | settings) as session:
            result = await session.run(client(source))
        assert_ok(result)
        return result

    return speak
