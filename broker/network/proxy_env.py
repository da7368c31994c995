"""Sets the environment variables that send programs through the proxy."""

import hashlib

from msgspec.structs import replace

from stockade.broker.network.git import ssh_variables
from stockade.broker.storage.folders import NODE_SHIM, NODE_SHIM_SOURCE
from stockade.policy.confinement import Confinement, Network
from stockade.policy.rules import routes

_OWN = "localhost,127.0.0.1,127.0.0.0/8,::1,0.0.0.0"


def route_token(token: str) -> str:
    """Return the secret part of a route's URL, from which the proxy's password cannot be told."""
    return hashlib.sha256(token.encode()).hexdigest()[:32]


def with_proxy(confinement: Confinement, port: int, token: str) -> Confinement:
    """Return the confinement with the proxy's variables, and with each route's real local URL."""
    base = f"http://127.0.0.1:{port}/{route_token(token)}/"
    values = {
        name: base + value.removeprefix(routes.BASE) if value.startswith(routes.BASE) else value
        for name, value in confinement.environment
    }
    if confinement.network is not Network.OPEN:
        values |= _proxy_variables(confinement, port, token)
        values |= ssh_variables.for_sandbox(confinement, port, token)
    return replace(confinement, environment=tuple(values.items()))


def _proxy_variables(confinement: Confinement, port: int, token: str) -> dict[str, str]:
    # Git would otherwise wait for a 407 to send the password, and inside TLS none can be given.
    values = {"GIT_HTTP_PROXY_AUTHMETHOD": "basic"}
    # ALL_PROXY names HTTP too: some clients fail at start-up on a SOCKS URL that they cannot use.
    url = f"http://stockade:{token}@127.0.0.1:{port}"
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        values[name] = values[name.upper()] = _OWN if name == "no_proxy" else url
    values["NODE_USE_ENV_PROXY"] = "1"
    java = [f"-D{s}.proxyHost=127.0.0.1 -D{s}.proxyPort={port}" for s in ("http", "https")]
    added = {"JAVA_TOOL_OPTIONS": " ".join(java)}
    private = confinement.private
    shim = f"{private.settings}/{NODE_SHIM}" if private else NODE_SHIM_SOURCE
    added["NODE_OPTIONS"] = '--require="{}"'.format(shim.replace("\\", "\\\\").replace('"', '\\"'))
    passed = dict(confinement.environment)
    return values | {name: f"{passed.get(name, '')} {v}".lstrip() for name, v in added.items()}
