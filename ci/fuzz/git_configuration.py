"""A configuration is understood just if git understands it, and then has the same entries."""

import os
import subprocess
import zlib

from harness import fuzz

from stockade.policy import git_config

ONE_IN = 64  # a process is slow, so git sees only some of the inputs
GIT = ["git", "config", "--file=-", "--null", "--list", "--no-includes"]


def check(data: bytes) -> None:
    entries, is_whole = git_config.parse(data)
    assert len(entries) <= len(data)
    again, _ = git_config.parse(rendered := git_config.render(entries))
    if b"\0" not in data:
        assert git_config.render(again) == rendered
    if zlib.crc32(data) % ONE_IN or any(entry.has_bare_tab for entry in entries):
        return
    git = subprocess.run(GIT, input=data, capture_output=True, cwd="/", env={"PATH": os.defpath})
    assert is_whole == (git.returncode == 0), data
    listed = [os.fsdecode(line).partition("\n") for line in git.stdout.split(b"\0")[:-1]]
    theirs = [(key.lower(), value if has_value else None) for key, has_value, value in listed]
    assert not is_whole or theirs == [(e.spelling.lower(), e.value) for e in entries], data


if __name__ == "__main__":
    fuzz(check, "[core]\n", '[a "b"]', "[a.B]", "x = ", "\\\n", '"', "\r\n", "\ufeff", "y\n")
