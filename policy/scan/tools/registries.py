"""Finds the logins to private registries in the user's npm, pip and uv settings.

Each login becomes a transparent credential route, and commands get its dummy where the secret was.

- Only the user's own files and variables are read, never those in or above the workspace.
- A route leads to the host that is written next to the secret. It covers all of that host, since
  both npm and pip send a registry's login along for files that lie outside its path.
- A route's name is a digest of where its login was found. So a file that appears later, or that
  was not trusted when the policy was loaded, cannot supply its secret.
"""

import base64
import contextlib
import hashlib
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stockade.policy.errors import PolicyError
from stockade.policy.model import Policy
from stockade.policy.rules.logins import LoginRoute
from stockade.policy.rules.routes import Route
from stockade.policy.scan import filesystem
from stockade.policy.scan.tools import formats, reading, scrubbing, visibility
from stockade.policy.scan.tools.allowlist import REGISTRY_FILES, REGISTRY_VARIABLES, Tool
from stockade.policy.scan.tools.filtering import KeyPath, key_name
from stockade.policy.scan.tools.formats import Tree
from stockade.policy.scan.tools.host import Host, User

NPM_VARIABLES = "npm_config_"
"""The place of the logins that variables such as `npm_config_//HOST/:_authToken` hold."""

_URL_KEY = r"(?i)(?:.*:)?registry|(?:extra.?)?index.?url|(?:default.?)?index|find.?links|url"
_URL = r"https?://\S+"
_NPM_KEY = r"(//[^/]+(?:/.*)?):(_authToken|_auth|_password)"
# These follow a token that is given as the user's name.
_NO_PASSWORD = ("", "x", "x-oauth-basic")


class Login(Struct, frozen=True):
    """One secret in the user's settings, with what commands get instead."""

    route: LoginRoute
    place: str
    """The file's place in the private home, or the variable's name."""
    key: str
    """The npm setting that holds it, or "" if a URL does."""
    stand_in: Mapping[str, str]
    """The settings that commands get instead, or the new URL by the one that has no login."""
    secret: str
    settings: tuple[str, ...]
    """The settings that make up the login, as notices name them."""

    def __repr__(self) -> str:
        return f"Login({self.route.upstream})"


def secret_for(route: Route, environ: Mapping[str, str]) -> str | None:
    """Return the secret that the user's settings now hold for a route with `secret_from`.

    Return None if they hold none for the route's upstream.
    """
    home = environ.get("HOME") or os.path.expanduser("~")
    for login in logins(User(home, environ), filesystem.canonical):
        found = login.route
        is_there = (found.is_tls, found.endpoint) == (route.is_tls, route.endpoint)
        is_same = found.name == route.name or not isinstance(route, LoginRoute)
        if is_there and is_same and found.secret_from == route.secret_from:
            return login.secret
    return None


def usable(host: Host, policy: Policy) -> list[Login]:
    """Return the logins that are withheld from a policy's commands, and that a route could carry.

    Left out are those that commands could have written, and those that the policy hides or passes.
    """
    writable = (policy.anchor, *policy.write, *policy.approved_write)

    def trusted(path: str) -> str | None:
        trail = host.trusted(path, writable)
        if not trail or trail.real in writable or visibility.is_withheld(policy, trail.real):
            return None
        return None if visibility.is_readable(host, policy, trail.real) else trail.real

    passed = dict(policy.env)
    found = logins(User(host.home, host.environ), trusted)
    return [login for login in found if login.place not in passed]


def installed_from(host: Host, workspace: str, found: Iterable[Login]) -> list[Route]:
    """Return the routes of the logins whose registry a setting names, the user's or the project's.

    A command can write the project's, but that only decides whether the user is asked.
    """
    user, urls = User(host.home, host.environ), []
    for row, _ in REGISTRY_FILES:
        paths = [reading.own_path(user, row)]
        paths += [f"{workspace}/.npmrc"] if row.format is formats.NPMRC else []
        for path in paths:
            with contextlib.suppress(ValueError, RecursionError):
                tree = reading.parsed(row, filesystem.read_regular(path, reading.LARGEST) or b"")
                tree = _expanded(tree, host.environ) if row.format is formats.NPMRC else tree
                urls += [str(url) for key, url in tree.items() if "registr" in str(key).lower()]
    urls += [url for name, url in host.environ.items() if name.lower().endswith("registry")]
    return [
        login.route
        for login in found
        if not login.key or any(login.route.authority in url for url in urls)
    ]


def logins(user: User, trusted: Callable[[str], str | None]) -> Iterator[Login]:
    """Yield every login that a route can carry. An unreadable or malformed file has none.

    `trusted` is given a file's path, and returns its real path, or None if it must not be read.
    """
    npm_variables = {}
    for name, value in user.environ.items():
        if name.lower().startswith(f"{NPM_VARIABLES}//"):
            npm_variables[name[len(NPM_VARIABLES) :]] = value
        elif "@" in value:
            for prefix, tool in REGISTRY_VARIABLES.items():
                if name.upper().startswith(prefix):
                    yield from _in_urls({name[len(prefix) :]: value}, tool, name, name)
    for row, tool in REGISTRY_FILES:
        path = reading.own_path(user, row)
        if not (os.path.isabs(path) and os.path.isfile(path) and (real := trusted(path))):
            continue
        content = filesystem.read_regular(real, reading.LARGEST) or b""
        if not re.search(rb"@|_\0?a\0?u\0?t\0?h|_\0?p\0?a\0?s\0?s", content):
            continue  # some parsers are slow to import
        with contextlib.suppress(ValueError, RecursionError):
            tree = reading.parsed(row, content)
            if row.format is formats.NPMRC:
                tree = _expanded(tree, user.environ)
                yield from _in_npm_keys(tree, row.place, path)
            yield from _in_urls(tree, tool, row.place, path)
    yield from _in_npm_keys(npm_variables, NPM_VARIABLES, NPM_VARIABLES)


def with_dummy(settings: Any, login: Login) -> Any:
    """Return the settings that commands get, with the login's dummy where its secret was."""
    if login.key:
        return {**settings, **login.stand_in}
    if isinstance(settings, dict):
        return {key: with_dummy(value, login) for key, value in settings.items()}
    if isinstance(settings, list):
        return [with_dummy(value, login) for value in settings]
    if isinstance(settings, str):
        return re.sub(_URL, lambda url: login.stand_in.get(url[0], url[0]), settings)
    return settings


def _expanded(tree: Tree, environ: Mapping[str, str]) -> Tree:
    """Fill in `${NAME}` as npm does, and leave out the settings whose variable is not set."""

    def filled(text: str) -> str:
        return re.sub(r"\$\{([^${}?]+)\??\}", lambda named: environ[named[1]], text)

    expanded = {}
    for key, value in tree.items():
        with contextlib.suppress(KeyError):
            if isinstance(value, str):
                expanded[filled(key)] = filled(value)
    return expanded


def _in_npm_keys(tree: Tree, place: str, source: str) -> Iterator[Login]:
    """Yield the logins of settings such as `//HOST/PATH/:_authToken`."""
    for key, value in tree.items():
        if not (parts := re.fullmatch(_NPM_KEY, key)):
            continue
        registry, kind = parts.groups()
        authority = registry.split("/")[2]
        # The key has no scheme, and a registry on this machine often has no TLS.
        is_plain = any(f"{url}/".startswith(f"http://{authority}/") for url in tree.values())
        scheme = "http:" if is_plain else "https:"
        urls = (scheme + registry, tree.get("registry", ""))
        route = _route("npm", f"{scheme}//{authority}", source, key, urls)
        if route is None or scrubbing.scrubbed(registry) != registry:
            continue
        try:
            secret, stand_in = _npm_login(tree, registry, kind, value, route.dummy)
        except (ValueError, KeyError):
            continue
        if _fits_a_header(secret):
            names = (kind, "username") if kind == "_password" else (kind,)
            yield Login(route, place, key, stand_in, secret, names)


def _npm_login(
    tree: Tree, registry: str, kind: str, value: str, dummy: str
) -> tuple[str, dict[str, str]]:
    """Return the secret, and the settings that stand in. Raise ValueError or KeyError for none."""
    if kind == "_authToken":
        return value, {f"{registry}:{kind}": dummy}
    decoded = base64.b64decode(value + "==").decode()
    if kind == "_auth":
        user, _, password = decoded.partition(":")
    else:
        user, password = tree[f"{registry}:username"], decoded
    secret, pair = _split(user, password, dummy)
    return secret, {f"{registry}:_auth": base64.b64encode(":".join(pair).encode()).decode()}


def _in_urls(
    settings: Any, tool: Tool, place: str, source: str, path: KeyPath = ()
) -> Iterator[Login]:
    """Yield the logins in the URLs of registries. A proxy's URL is none of these."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            yield from _in_urls(value, tool, place, source, (*path, str(name)))
    elif isinstance(settings, list):
        for value in settings:
            yield from _in_urls(value, tool, place, source, path)
    elif isinstance(settings, str) and re.fullmatch(_URL_KEY, path[-1]):
        for url in re.findall(_URL, settings):
            with contextlib.suppress(ValueError):
                yield _in_url(url, tool, place, source, path)


def _in_url(url: str, tool: Tool, place: str, source: str, path: KeyPath) -> Login:
    """Return the login in a URL, or raise ValueError if it has none that a route can carry."""
    parts = re.fullmatch(r"(https?://)([^/?#]+)@([^/?#@]+)(.*)", url)
    if not parts or scrubbing.scrubbed(url) != (bare := parts[1] + parts[3] + parts[4]):
        raise ValueError
    if not (route := _route(tool, parts[1] + parts[3], source, bare, [bare])):
        raise ValueError
    user, _, password = map(urllib.parse.unquote, parts[2].partition(":"))
    secret, pair = _split(user, password, route.dummy)
    if not _fits_a_header(secret):
        raise ValueError
    login = ":".join(urllib.parse.quote(part, safe="") for part in pair)
    stand_in = {bare: f"{parts[1]}{login}@{parts[3]}{parts[4]}"}
    return Login(route, place, "", stand_in, secret, (key_name(path),))


def _split(user: str, password: str, dummy: str) -> tuple[str, tuple[str, str]]:
    """Return the secret half of a Basic login, and the login with the dummy in its place.

    Commands see the other half. Raise ValueError if the user's name could be the real secret,
    or is a plain name with no password, which is no secret at all.
    """
    if not password and not scrubbing.looks_generated(user):
        raise ValueError
    if password in _NO_PASSWORD:
        return user, (dummy, password)
    if scrubbing.looks_generated(user) and not scrubbing.looks_generated(password):
        raise ValueError
    return password, (user, dummy)


def _fits_a_header(secret: str) -> bool:
    return re.fullmatch(r"[!-~]([ -~]*[!-~])?", secret) is not None


def _route(
    tool: Tool, origin: str, source: str, key: str, urls: Iterable[str]
) -> LoginRoute | None:
    """Return the route to an origin, or None if that is malformed or would get it unencrypted.

    `urls` are those of the registries that may be used with the login.
    """
    digest = hashlib.sha256(os.fsencode(f"{source}\0{key}")).hexdigest()[:12]
    route = LoginRoute(f"{tool}-{digest}", origin, transparent=True, secret_from=tool)
    try:
        route.check()
    except PolicyError:
        return None
    there = (url for url in map(scrubbing.scrubbed, urls) if f"{url}/".startswith(f"{origin}/"))
    paths = {url.removeprefix(origin).rstrip("/") for url in there if tool == "npm"}
    upstream = f"{origin.partition('//')[0]}//{route.authority}"  # routes share approvals by this
    return replace(route, upstream=upstream, npm_paths=tuple(sorted(paths)))
