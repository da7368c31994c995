"""The credential routes that are made from the user's logins to package registries."""

from stockade.policy.rules import http
from stockade.policy.rules.routes import Route

# `npm install` looks up what it has installed at these paths, which store nothing.
_NPM_AUDITS = ("/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick")


class LoginRoute(Route, frozen=True):
    """A route that was found in the user's npm or pip settings, and not written in a policy."""

    npm_paths: tuple[str, ...] = ()
    """The paths of the npm registries on the upstream's host, without a final slash."""


def is_download(route: Route, method: str, path: str) -> bool:
    """Return whether a request is one that an install makes, which a registry's login may serve."""
    bases = route.npm_paths if isinstance(route, LoginRoute) else (route.path,)
    is_audit = any(path == base + audit for base in bases for audit in _NPM_AUDITS)
    return method in http.DOWNLOADS or (method == "POST" and is_audit)
