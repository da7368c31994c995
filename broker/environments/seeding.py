"""Fills a temporary workspace from a folder of the user's, and leaves that folder's secrets out."""

import functools
import os
import stat

from msgspec.structs import replace

from stockade.broker.environments.copying import copy_tree
from stockade.policy import paths
from stockade.policy.errors import PolicyError
from stockade.policy.escaping import printable
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem
from stockade.policy.scan.disk import Disk
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.scan.git.layout import Layout
from stockade.policy.survey import covers_dotenv

_MAX_DOTENV_BYTES = 1 << 20
_NAMES_SHOWN = 5


def fill(policy: Policy, seed: str, host: HostEnvironment) -> list[str]:
    """Copy the canonical folder `seed` into the workspace, and return the notices. This blocks.

    What commands could not read in the folder itself is left out: credentials, the matches of
    `hide` and `deny`, and dotenv files whose content git does not have. Raises PolicyError.
    """
    hiding = replace(policy, hides_dotenvs=True)
    closed = {*policy.own, *(host.credentials() if policy.has_defaults else ())}
    patterns = [each for each in policy.hide + policy.deny if each.base != policy.anchor]
    layout = functools.cache(lambda: Layout(seed, (), host.git_sources(), Disk()))
    left_out = []

    def is_secret(source: str, target: str, status: os.stat_result) -> bool:
        if source in closed or any(pattern.covers(source) for pattern in patterns):
            return True
        if "/.env" not in target or not stat.S_ISREG(status.st_mode):
            return False
        if not covers_dotenv(hiding, target) or paths.nearest(target, policy.lifted):
            return False
        content = filesystem.read_regular(source, _MAX_DOTENV_BYTES)
        return content is None or not layout().in_index(source, content)

    def wanted(relative: str, status: os.stat_result) -> bool:
        if is_left_out := is_secret(f"{seed}/{relative}", f"{policy.anchor}/{relative}", status):
            left_out.append(relative)
        return not is_left_out

    try:
        copy_tree(seed, policy.anchor, is_own=False, wanted=wanted)
    except OSError as error:
        where = printable(os.path.join(seed, error.filename or ""))
        raise PolicyError(f"The seed could not be copied: {error.strerror} ({where}).") from None
    notices = left_out_notice("the seed", left_out)
    if os.path.isfile(f"{seed}/.git"):
        notices.append(
            "The seed is a linked worktree or a submodule, so its repository was not copied; "
            "for git to work, use a clone as the seed."
        )
    return notices


def left_out_notice(whose: str, names: list[str]) -> list[str]:
    """Return a notice that names the hidden files which were not copied, if there are any."""
    shown = ", ".join(map(printable, sorted(names)[:_NAMES_SHOWN]))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    remedy = "To copy a dotenv file, name it in `unprotect`."
    return [f"Hidden in {whose}, and so left out: {shown}{more}. {remedy}"] if names else []
