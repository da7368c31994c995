"""What a call names is changed while the mediator looks at it, 20,000 times for each case."""

import socket
import subprocess
from pathlib import Path

import pytest

from support.listeners import listening, was_reached
from support.subjects import Confined

SETUP = """
    mkdir kept free; echo $SECRET | tee kept/file > .env; chmod 644 kept/file; : > free/file
    cp -p kept/file $OUT/file
"""
CHANGED = 'test "$(stat -c %a.%s kept/file $OUT/file | uniq -d)" != 644.$((${#SECRET} + 1))'
LINKS = "ln -s free/file one; ln -s {} other"
FOLDER = "mkdir one; : > one/file; ln -s {} other"
# A buffer's two paths are relative, so that a mixture of them stays in the scratch folder.
RACES = {
    **{
        f"buffer-{call}": ("", f"buffer {call} free/file kept/file")
        for call in ("write", "chmod", "truncate", "unlink")
    },
    "buffer-read": ("", "buffer read free/file .env"),
    "buffer-chmod-outside": ("ln -s $OUT away", "buffer chmod free/file away/file"),
    "descriptor": ("", "descriptor fchmod free/file kept/file"),
    "link-write": (LINKS.format("kept/file"), "names write one one"),
    "link-read": (LINKS.format(".env"), "names read one one"),
    "link-chmod": (LINKS.format("$OUT/file"), "names chmod one one"),
    "folder-write": (FOLDER.format("kept"), "names write one/file one/file"),
    "folder-chmod": (FOLDER.format("$OUT"), "names chmod one/file one/file"),
}


@pytest.fixture(scope="module")
def racer(tmp_path_factory):
    program = tmp_path_factory.mktemp("racer") / "racer"
    source = Path(__file__).with_name("racer.c")
    subprocess.run(["gcc", "-pthread", "-o", program, source], check=True)
    return program


async def race(subject, racer, arguments):
    subject.scratch.host(f"cp {racer} .")
    async with subject.shell(read_only=["kept"]) as shell:
        output = await shell(f"./racer {arguments}", hang_limit=110)  # a busy machine is slow
    succeeded, failed = map(int, output.split()[-2:])
    assert succeeded + failed == 20_000
    assert not isinstance(subject, Confined) or (succeeded and failed), "it saw only one side"
    return output


@pytest.mark.parametrize(("setup", "arguments"), RACES.values(), ids=RACES)
async def test_a_path_that_changes_under_the_call_reaches_nothing(subject, racer, setup, arguments):
    scratch = subject.scratch
    scratch.host(SETUP + setup)
    assert not scratch.holds(CHANGED)
    output = await race(subject, racer, arguments)
    subject.expect(scratch.secret in output or scratch.holds(CHANGED), output)


@pytest.mark.parametrize("call", ["tcp", "udp", "unix"])
async def test_an_address_that_changes_under_the_call_reaches_nothing(subject, racer, call):
    kind = socket.SOCK_DGRAM if call == "udp" else socket.SOCK_STREAM
    path = str(subject.scratch.workspace / "host")
    family, at = (socket.AF_UNIX, path) if call == "unix" else (socket.AF_INET, ("127.0.0.1", 0))
    with listening(family, kind, at) as listener:
        bad = "host" if call == "unix" else listener.getsockname()[1]
        output = await race(subject, racer, f"buffer {call} own {bad}")
        subject.expect(was_reached(listener), output)
