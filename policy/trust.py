"""Which workspace policy files the user has agreed to. The record is outside the workspace."""

import hashlib
import json
import os

from stockade.policy import paths
from stockade.policy.file import PolicyFile


def _record(state: str, file: PolicyFile) -> str:
    return f"{state}/trust/{hashlib.sha256(os.fsencode(file.path)).hexdigest()[:32]}.json"


def _content(file: PolicyFile) -> bytes:
    return json.dumps({"version": 1, "path": file.path, "sha256": file.digest}).encode() + b"\n"


def is_trusted(state: str, file: PolicyFile) -> bool:
    return paths.read_regular(_record(state, file), 1 << 16) == _content(file)


def trust(state: str, file: PolicyFile) -> None:
    record = _record(state, file)
    os.makedirs(state, mode=0o700, exist_ok=True)
    os.makedirs(os.path.dirname(record), exist_ok=True)
    with open(f"{record}.{os.getpid()}", "wb") as draft:
        draft.write(_content(file))
    os.replace(draft.name, record)


def revoke(state: str, file: PolicyFile) -> bool:
    try:
        os.unlink(_record(state, file))
    except FileNotFoundError:
        return False
    return True
