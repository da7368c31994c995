"""Follows a page of the manual as its reader would: saves its files, and types its commands.

A block whose first line is a comment with a file's name, such as `# agent.py`, is that file. In a
`console` block, each `$ ` line is a command, and what follows is all that it prints.

- A line `...` in the output stands for any lines, and `[...]` for a part of one.
- A command that ends in `# fails` must fail, and any other must succeed.
- One that ends in `# leave it running` is stopped at the end of the page.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from support.processes import HANG_LIMIT, started

_OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?"


@dataclass(frozen=True)
class Step:
    line: str
    shown: str

    def check(self, output: str) -> None:
        pattern = re.escape(re.sub(_TIME, "TIME", self.shown))
        pattern = re.sub(r"(?m)^\\\.\\\.\\\.\\\n", r"(?:.*\\n)*?", pattern)
        pattern = pattern.replace(re.escape("[...]"), ".*")
        actual = re.sub(r"(?m) +$", "", re.sub(_TIME, "TIME", output))
        assert re.fullmatch(pattern, actual), f"$ {self.line}\n{output}\nShown:\n{self.shown}"


def _steps(text: str) -> Iterator[Step]:
    """Save each file when the reader gets to it, and yield the commands in between."""
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if name := re.match(r"# (\S*\.\w+)\n", block):
            Path(name[1]).write_text(block)
        elif language == "console":
            for step in re.split(r"(?m)^\$ ", block)[1:]:
                yield Step(*step.split("\n", 1))


def follow(page: Path, real: dict[str, str]) -> None:
    """Follow a page from the current folder. `real` gives this test's paths for the page's."""
    text = page.read_text()
    if real:
        text = re.sub("|".join(map(re.escape, real)), lambda found: real[found[0]], text)
    count = 0
    with contextlib.ExitStack() as stack:
        for step in _steps(text):
            count += 1
            command = ["bash", "-c", step.line]
            if step.line.startswith("cd "):
                os.chdir(step.line.split()[1])
            elif step.line.endswith("# leave it running"):
                process = stack.enter_context(started(command, **_OUTPUT))
                stack.callback(process.wait, HANG_LIMIT)
                stack.callback(process.terminate)
                step.check("".join(process.stdout.readline() for _ in step.shown.splitlines()))
            else:
                with started(command, **_OUTPUT) as process:
                    output, _ = process.communicate(timeout=3 * HANG_LIMIT)
                step.check(output)
                assert bool(process.returncode) == step.line.endswith("# fails"), step.line
    assert count, f"{page.name} has no commands"
