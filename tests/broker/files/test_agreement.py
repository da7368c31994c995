"""Over random trees, the decision, the file action and a sandboxed command say the same."""

import collections
import os
import random

import pytest

import stockade
from stockade import Read, Write

FOLDERS = ("ws", "ws/a", "ws/a/b", "ws/c", "ws/c/d", "ws/e", "docs", "lib", "lib/f", "ws-other")
ROOTS = ("ws", "docs", "lib")
NAMES = ("one", "two", ".env", "x.pem", "..notes")


def grow(base, rng):
    """A tree, and the arguments of a session in it. Each file holds its own path."""
    for folder in FOLDERS:
        (base / folder).mkdir(parents=True)
        for name in rng.sample(NAMES, 3):
            (base / folder / name).write_text(f"{folder}/{name}")
    subtrees = rng.sample(["a", "a/b", "c", "c/d", "e", "one", "a/two", "../lib/f"], 3)
    for number in range(24):
        link = base / rng.choice(FOLDERS[:-1]) / f"link{number}"
        target = base / rng.choice(FOLDERS) / rng.choice(["", "", "missing", *NAMES])
        link.symlink_to(rng.choice([target, os.path.relpath(target, link.parent)]))
    for root in ROOTS:
        (base / f"alias-{root}").symlink_to(root)
    workspace, docs, lib = (str(base / f"{rng.choice(['', 'alias-'])}{root}") for root in ROOTS)
    settings = {"read": [docs], "write": [lib], "read_only": subtrees[:1], "deny": subtrees[2:]}
    return workspace, settings | {"hide": [subtrees[1], "**/*.pem"]}


def wander(workspace, rng):
    """The folders that a random walk passes, and then its path."""
    path, base = rng.choice([".", workspace]), os.path.dirname(workspace)
    for _ in range(rng.randrange(5)):
        here = os.path.realpath(os.path.join(workspace, path))
        steps = [n for n in sorted(os.listdir(here)) if os.path.isdir(f"{here}/{n}")]
        if here == base:
            steps = [*ROOTS, "ws-other", os.path.basename(workspace)]
        path += "/" + rng.choice(steps if here == base else [*steps, ".."])
        yield os.path.realpath(os.path.join(workspace, path))
    here = os.path.join(workspace, path)
    files = [n for n in sorted(os.listdir(here)) if not os.path.isdir(f"{here}/{n}")]
    yield f"{path}/{rng.choice([*files, 'new'])}"


async def is_open(session, folder, base):
    return folder == str(base) or (await session.check("read", folder)).effect == "allow"


@pytest.mark.parametrize("seed", range(4))
async def test_the_decision_the_action_and_a_command_agree(scratch, backend, seed):
    rng, seen = random.Random(seed), collections.Counter()
    base = scratch.projects / "tree"
    workspace, settings = grow(base, rng)
    async with stockade.open_session(workspace, backend=backend, **settings) as session:
        for _ in range(40):
            *folders, path = wander(workspace, rng)
            real = os.path.realpath(os.path.join(workspace, path))
            # Where mounts close a folder, a command cannot even go through it to come out again.
            is_passable = backend == "linux-landlock" or all(
                [await is_open(session, folder, base) for folder in folders]
            )

            def held(real=real):
                if os.path.exists(real):
                    with open(real) as file:
                        return file.read()
                return None

            if (content := held()) is not None:
                allowed = (await session.check("read", path)).effect == "allow"
                read, cat = await session.perform(Read(path)), await session.run(["cat", path])
                assert (read.content == content) == allowed, (path, read.message)
                assert (cat.stdout == content) == (allowed and is_passable), (path, cat.stderr)
                seen["read", allowed] += 1
            elif real.endswith((".pem", "/.env")):
                continue  # making it would change what is hidden
            allowed = (await session.check("write", path)).effect == "allow"
            await session.run(["sh", "-c", 'printf shell > "$1"', "sh", path])
            assert (held() == "shell") == (allowed and is_passable), path
            written = await session.perform(Write(path, "action"))
            assert (held() == "action") == written.ok == allowed, (path, written.message)
            seen["write", allowed] += 1
    assert len(seen) == 4, seen
