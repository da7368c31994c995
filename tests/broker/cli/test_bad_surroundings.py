"""A fault in the command line's surroundings gets a message with its cause, and no traceback."""

import json
import os
import pwd
import subprocess
import sys

import pytest

import stockade
from stockade.broker.audit import log
from stockade.broker.cli.group import dispatch
from stockade.policy.scan.environment import HostEnvironment
from support.processes import HANG_LIMIT, STOCKADE

# Sends itself SIGINT when a module is first imported, from where Python wraps or drops the error.
INTERRUPTED_AT = """
import os, signal, sys
from stockade.broker.cli.entry import main

module, how, *sys.argv[1:] = sys.argv[1:]

class Interrupting:
    def __set_name__(self, *_):
        signal.raise_signal(signal.SIGINT)

class Dropped:
    __del__ = Interrupting.__set_name__

def hook(event, arguments):
    if event == "import" and arguments[0] == module:
        Dropped() if how == "dropped" else type("Wrapped", (), {"name": Interrupting()})

sys.addaudithook(hook)
main()
"""


@pytest.mark.parametrize("home", [None, "", "relative"])
def test_a_home_that_is_not_absolute_is_passed_over(scratch, monkeypatch, capfd, home):
    monkeypatch.chdir(scratch.workspace)
    monkeypatch.delenv("HOME") if home is None else monkeypatch.setenv("HOME", home)
    entry = pwd.struct_passwd(("user", "", 1, 1, "", str(scratch.outside), ""))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: entry)
    assert HostEnvironment.current().home == str(scratch.outside)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for arguments in (["run", "true"], ["audit"], ["probe"], ["history"], ["clean"]):
        assert dispatch(arguments) == 125
        assert "set HOME" in capfd.readouterr().err, arguments
    with pytest.raises(stockade.PolicyError, match="set HOME"):
        stockade.open_session(".")


def test_a_damaged_audit_log_is_read_as_far_as_it_is_sound(scratch, monkeypatch, capfd):
    monkeypatch.chdir(scratch.workspace)
    sound = {"time": 1.0, "event": "decision", "id": "a", "workspace": str(scratch.workspace)}
    sound |= {"capability": "read", "resource": f"{scratch.outside}/sound", "denials": []}
    odd = [1, [1], [[]], {"a": []}, None, "", "/\0", "/\ud800", 1e300, 1e17, float("nan")]
    odd += [[{"kind": [], "resource": "/a"}], [{"kind": "network", "resource": "GET ["}]]
    lines = [json.dumps(sound | {key: value}).encode() for key in sound for value in odd]
    lines += [b"[" * 100_000, b"\xff\xfe\0", b'{"time": ' + b"9" * 5000 + b"}", lines[0][:30]]
    lines += [b'{"id": %s}' % (b"[" * depth + b"]" * depth) for depth in range(800, 1000, 3)]
    os.makedirs(state := HostEnvironment.current().state)
    with open(log.segment_path(state, 1), "wb") as file:
        file.write(b"\n".join([*lines, json.dumps(sound).encode(), b'{"time": 1']))
    with open(f"{state}/{log.HEAD}", "wb") as file:
        file.write(b"\xff" * 40)
    (scratch.root / "old.toml").write_text("")
    (scratch.root / "new.toml").write_text(f"[profiles.p]\nread = ['{scratch.outside}']")
    policies = [str(scratch.root / name) for name in ("old.toml", "new.toml")]
    for arguments in (["audit", "--last=0"], ["audit", "--json"], ["policy", "diff", *policies]):
        dispatch(arguments)
        assert f"{scratch.outside}/sound" in capfd.readouterr().out, arguments
    assert dispatch(["audit", "verify"]) == 1 and "altered" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("module", "how"),
    [("click", "wrapped"), ("trio", "dropped"), ("stockade.backends.launcher.protocol", "wrapped")],
)
def test_ctrl_c_during_start_up_ends_it_quietly(scratch, module, how):
    command = [sys.executable, "-I", "-c", INTERRUPTED_AT, module, how, "run", "sleep", "20"]
    done = subprocess.run(
        command,
        cwd=scratch.workspace,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=HANG_LIMIT,
    )
    assert done.returncode == 130 and b"Traceback" not in done.stderr, done.stderr


def test_a_policy_can_come_from_a_pipe(scratch):
    scratch.host("echo $SECRET > notes")
    policy = "printf '[profiles.p]\\ndeny = [\"notes\"]'"
    line = f"{STOCKADE} run --suggest --policy <({policy}) -c 'echo ran; cat notes'"
    done = subprocess.run(
        ["bash", "-c", line],
        cwd=scratch.workspace,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=HANG_LIMIT,
    )
    assert done.stdout == b"ran\n" and b"blocked read" in done.stderr, done.stderr
    os.mkfifo(scratch.workspace / "fifo")
    with pytest.raises(stockade.PolicyError, match="not a regular file"):
        stockade.sync.open_session(scratch.workspace, policy=scratch.workspace / "fifo").__enter__()
