"""Gives a fork what its origin has besides the files of its Environment."""

import contextlib
import os
import stat
from collections.abc import Iterable

from stockade.broker.environments.copying import copy_tree
from stockade.broker.environments.seeding import left_out_notice
from stockade.broker.storage import folders
from stockade.policy.private_folders import PrivateFolders


def copy_home(origin: PrivateFolders | None, fork: PrivateFolders | None) -> None:
    """Copy a private home and cache, unless the image holds them.

    This blocks, and raises OSError. The links that lead to toolchains and granted paths are the
    fork's own already.
    """
    if origin and fork and not origin.writes_image:

        def wanted(relative: str, status: os.stat_result) -> bool:
            return not (stat.S_ISLNK(status.st_mode) and os.path.islink(f"{fork.home}/{relative}"))

        copy_tree(origin.home, fork.home, is_own=True, wanted=wanted)
        copy_tree(origin.cache, fork.cache, is_own=True)


def remove_hidden(dotenvs: Iterable[str], origin: str, fork: str) -> list[str]:
    """Remove the origin's hidden dotenv files from the fork's workspace, and return the notices.

    Raises OSError.
    """
    names = [path.removeprefix(f"{origin}/") for path in dotenvs]
    for name in names:
        with (
            contextlib.suppress(FileNotFoundError),
            folders.parent_of(f"{fork}/{name}") as (folder, last),
        ):
            os.unlink(last, dir_fd=folder)
    return left_out_notice("the session that this was forked from", names)
