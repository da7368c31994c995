"""Works out the environment variables of a policy's commands."""

from stockade.policy import defaults
from stockade.policy.model import Policy
from stockade.policy.private_folders import PrivateFolders
from stockade.policy.rules import routes
from stockade.policy.survey import Survey


def for_commands(
    policy: Policy, survey: Survey, private: PrivateFolders | None, git: dict[str, str]
) -> tuple[tuple[str, str], ...]:
    """Return a command's variables. The policy's override Stockade's own, and a credential route's
    URL and dummy secret override both."""
    values = dict(git)
    if survey.user_is_root:  # without capabilities, root cannot give files away
        values["TAR_OPTIONS"] = "--no-same-owner"
    if policy.image:
        values["PATH"] = defaults.IMAGE_PATH
    if private:
        values["HOME"] = private.home
        if not (private.writes_image and policy.is_temporary):  # its home has the image's caches
            values["XDG_CACHE_HOME"] = private.cache
            for name, folder in defaults.CACHE_VARIABLES.items():
                values[name] = f"{private.cache}/{folder}"
        values |= dict(private.variables)
    values |= dict(policy.env)
    passed = values.get("GIT_CONFIG_PARAMETERS", "")
    if private:
        passed = (
            f"'include.path={private.settings or private.home}/{defaults.GIT_INCLUDE}' {passed}"
        )
    if survey.has_worktrees_elsewhere:  # `git gc` would fail, as it cannot lock their reflogs
        passed = f"'gc.reflogExpire=never' 'gc.reflogExpireUnreachable=never' {passed}"
    values["GIT_CONFIG_PARAMETERS"] = f"{defaults.GIT_PARAMETERS} {passed}".strip()
    for route in policy.credentials:
        if route.url_env or not route.transparent:
            values[route.url_variable] = routes.BASE + route.name
        if dummy := route.dummy_env or route.secret_env:
            values[dummy] = route.dummy
    return tuple(values.items())
