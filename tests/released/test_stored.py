"""What the first release stored opens whole, and a program that was written against it runs.

That release wrote all of `stored/` but the policy file, for a project at /srv/projects/ws. It
trusted the file, printed its `values`, and ran `program.py`, which gave the log and the output.
"""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import HANG_LIMIT, STOCKADE

HERE = Path(__file__).parent
STORED = HERE / "stored"
THEN = "/srv/projects"


def record_name(policy_file):
    return f"{hashlib.sha256(str(policy_file).encode()).hexdigest()[:32]}.json"


@pytest.fixture
def printed(scratch):
    """Put the stored files in place, and return a function that runs a program in the project."""
    scratch.host("mkdir vendor ../cache; put notes mine; put customer-data $SECRET")
    shutil.copy(STORED / "policy.toml", policy_file := scratch.workspace / ".stockade.toml")
    state = Path(shutil.copytree(STORED / "state", scratch.xdg / "state/stockade"))
    # A record is for one path, and a test's project has another each time.
    record = (state / "trust" / record_name(f"{THEN}/ws/.stockade.toml")).read_text()
    moved = record.replace(THEN, str(scratch.projects))
    (state / "trust" / record_name(policy_file)).write_text(moved)
    options = {"cwd": scratch.workspace, "text": True, "timeout": HANG_LIMIT}
    return lambda *command: subprocess.check_output(command, **options)


def test_the_policy_file_is_still_trusted_and_has_every_value(scratch, printed):
    shown = json.loads(printed(STOCKADE, "policy", "show", "--json"))["values"]
    now = [[row["key"], row["value"]] for row in shown if ".stockade.toml" in row["source"]]
    then = json.loads((STORED / "values.json").read_text().replace(THEN, str(scratch.projects)))
    assert sorted(now, key=str) == sorted(then, key=str)
    printed(STOCKADE, "policy", "trust", "--revoke")
    assert "*.example.test" not in printed(STOCKADE, "policy", "show")


def test_the_program_prints_the_same_and_its_log_goes_on_from_the_old_one(printed):
    def records():
        return printed(STOCKADE, "audit", "--last", "0", "--json").splitlines()

    old = (STORED / "state/audit-000001.jsonl").read_text().splitlines()
    assert list(map(json.loads, records())) == list(map(json.loads, old))
    assert printed(sys.executable, HERE / "program.py") == (STORED / "output.txt").read_text()
    assert len(now := records()) >= 2 * len(old)
    assert printed(STOCKADE, "audit", "verify") == f"{len(now)} records, all sound.\n"
