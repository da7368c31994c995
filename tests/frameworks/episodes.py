"""What the fleet's tests send to workers, which import it by name."""

import functools
import os
import uuid
from pathlib import Path

from stockade.broker.selftest import checks, trial

PROVE = trial.prove
proofs = []


def count_proofs(breach_on=None):
    """Note each self-test. In the process `breach_on`, try only a read that the policy allows."""
    allowed = checks.Forbidden("leak", 'show "$T"', checks.Sign.SECRET, target="work/*/source")

    async def prove(backend, **keywords):
        proofs.append(backend)
        if os.getpid() == breach_on:
            keywords["checks"] = [allowed]
        return await PROVE(backend, **keywords)

    trial.prove = prove


def proved():
    return proofs


def blocking(session, line):
    result = session.run(line)
    return result.stdout, result.backend, result.policy_version, session.workspace


async def awaiting(session, line):
    return (await session.run(line)).stdout


def failing_once(session, marker):
    found = session.run("ls; touch left").stdout
    if not marker.exists():
        marker.touch()
        raise RuntimeError("once")
    return found


def held(folder, session, task):
    """Leave a file and a server, say so in `folder`, and wait in a command until told to go on."""
    found = session.run("ls; touch left; sleep 777 > /dev/null 2>&1 &").stdout
    note = Path(folder, f"{task}.{os.getpid()}.{uuid.uuid4().hex}")
    note.with_name("." + note.name).write_text(session.workspace)
    note.with_name("." + note.name).rename(note)
    assert session.run(f"until test -e {folder}/.go; do sleep 0.05; done", timeout=200).ok
    return task, found


def held_in(folder):
    return functools.partial(held, str(folder))
