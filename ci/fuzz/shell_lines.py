"""Any line is split in bounded time. If all its parts are known, they name all that bash runs."""

import os
import subprocess
import zlib

from harness import fuzz

from stockade.policy.rules import shell_parser

ONE_IN = 8  # a process is slow, so bash sees only some of the inputs
SAFE = frozenset(b"ab \n;&|(){}$`'\"\\#!=[]*~,:-")
"""With only these, no PATH and no slash, a line can name no program and redirect nothing."""
RECORDING = """command_not_found_handle() { printf '%s\\0' "$1" >&3; }; exec 3>&1 >/dev/null
PATH=/nonexistent; readonly PATH; ulimit -t 1; eval "$0"; wait"""


def check(data: bytes) -> None:
    line = os.fsdecode(data.replace(b"\0", b""))
    parts = shell_parser.parts.__wrapped__(line)
    shell_parser.parts.__wrapped__(tuple(line.split(" ")))
    # A line past the bound is denied by the words in its text, so that must hold every word.
    text = shell_parser.without_quoting(line)
    for word in (word for part in parts for word in part.words):
        assert all(piece in text for piece in shell_parser.without_quoting(word).split()), line
    if zlib.crc32(data) % ONE_IN == 0:
        compare_with_bash(bytes(byte for byte in data[:80] if byte in SAFE).decode())


def compare_with_bash(line: str) -> None:
    parts = shell_parser.parts.__wrapped__(line)
    if not all(part.words and part.is_plain for part in parts) or "()" in line.replace(" ", ""):
        return  # a function could call itself without end
    bash = subprocess.run(
        ["/bin/bash", "--norc", "-c", RECORDING, line],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        cwd="/",
        env={},
    )
    assert set(bash.stdout.decode().split("\0")[:-1]) <= {part.words[0] for part in parts}, line


if __name__ == "__main__":
    shell_parser.parts("$(a)")  # which loads the grammar
    fuzz(
        check,
        *("$(", "${a:-", "$((", " && ", "a ", "b ", "<<E\n", "\nE\n", "[[ ", " ]]", "a=(", "\\\n"),
        *("find ", "-exec ", "env ", "xargs ", "eval ", "sh -c ", "timeout 1 ", "if a; then "),
        *("; fi", "case a in ", ";; esac", "2>&1", "a|" * 50, "$(" * 50, "-exec find " * 20),
    )
