"""Any glob compiles, matches what wcmatch does, and is found by the search's shortcuts."""

import os
import re

from harness import fuzz
from wcmatch import glob as wcglob

from stockade.policy import paths
from stockade.policy.rules import globs


def tidy(text: str) -> str:
    return "/".join(name for name in text.split("/") if name.strip(".\\"))


def check(data: bytes) -> None:
    glob, _, path = map(tidy, os.fsdecode(data).replace("\n", "").partition(" "))
    if not glob or not path or glob.rpartition("/")[2] == "**":
        return
    pattern, path = globs.Pattern("/w", glob), f"/w/{path}"
    is_match = pattern.matches(path)
    assert is_match == bool(re.match(pattern.expression, path))
    assert pattern.covers(path) == any(map(pattern.matches, paths.lineage(path)))
    if is_match:
        assert globs.last_names([pattern])(path[path.rfind("/") :])
        assert pattern.may_match_beneath(os.path.dirname(path))
    if len(data) < 40 and "\\/" not in glob and not re.search(r"\[.*/", glob):
        flags = wcglob.GLOBSTAR | wcglob.DOTGLOB
        assert is_match == wcglob.globmatch(path, f"/w/{glob}", flags=flags), (glob, path)


if __name__ == "__main__":
    fuzz(check, "**/", "*a", "[a-c]", "[!a]", "[[:alpha:]]", "[:digit:]", "a/", " a", "[", "]", "-")
