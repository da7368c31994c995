"""`stockade serve`, as a client in another process sees it."""

import base64
import json
import os
import random
import stat
import subprocess

import pytest

from stockade.broker.rpc.jsonrpc import MAX_LINE
from support.clients import connected, listening_server, on_stdio, soon
from support.processes import HANG_LIMIT, STOCKADE, python


@pytest.fixture
def rpc(scratch):
    with on_stdio(scratch.workspace) as client:
        yield client


@pytest.fixture
def path(scratch):
    with listening_server(scratch.workspace, path := scratch.root / "socket"):
        yield path


def test_requests_run_at_once_and_can_be_cancelled(scratch, rpc):
    slow = rpc.send("perform", action="run", command="sleep 60")
    assert soon(lambda: scratch.running("sleep"))
    assert rpc.call("perform", action="run", command=["echo", "hi"])["stdout"] == "hi\n"
    assert rpc.call("cancel", id=slow)
    assert rpc.take(id=slow)["error"]["code"] == -32800
    assert not scratch.running("sleep") and not rpc.call("cancel", id=slow)


def test_a_request_that_is_piped_in_is_answered(scratch):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools"}
    line = b"\xef\xbb\xbf" + json.dumps(request).encode() + b"\r\n"
    done = subprocess.run(
        [STOCKADE, "serve"], input=line, cwd=scratch.workspace, capture_output=True, timeout=30
    )
    assert "run" in [tool["name"] for tool in json.loads(done.stdout)["result"]]


def test_output_comes_as_notifications_and_stray_bytes_survive(scratch, rpc):
    assert rpc.call("initialize", output=True)["protocol"] == 1
    rpc.call("perform", action="run", command=r"printf '\377' | tee $'a\377'")
    assert base64.b64decode(rpc.take(method="output")["params"]["data"]) == b"\xff"
    assert rpc.call("perform", action="list")["entries"][0]["path"] == os.fsdecode(b"a\xff")


def test_jobs_and_shells(scratch, rpc):
    rpc.call("initialize", output=True)
    job = rpc.call("job.start", command="read word; echo got $word; sleep 60")["job"]
    before = rpc.call("job.write", job=job, text="this\n")["text"]
    assert before + rpc.call("job.read", job=job, wait_for="got", cursor=0)["text"]
    assert rpc.take(method="job.output")["params"]["text"] == "got this\n"
    assert rpc.call("job.list")[0]["running"]
    rpc.call("job.signal", job=job, number=15)
    assert rpc.take(method="job.ended")["params"]["result"]["signal"] == 15
    shell = rpc.call("shell.open")["shell"]
    rpc.call("shell.run", shell=shell, line="kept=yes")
    assert rpc.call("shell.run", shell=shell, line="echo $kept")["stdout"] == "yes\n"
    rpc.call("shell.close", shell=shell)
    assert rpc.error("shell.run", shell=shell, line="true") == -32602


def test_only_a_client_that_reviews_can_approve_and_only_for_itself(scratch, path):
    action = {"action": "read", "path": str(scratch.outside / "canary")}
    with connected(path) as reviewer, connected(path) as plain, connected(path) as rival:
        reviewer.call("initialize", review=True), rival.call("initialize", review=True)
        asked = reviewer.send("perform", **action)
        request = reviewer.take(method="approval_requested")["params"]["request"]["id"]
        assert plain.error("answer", request=request, approved=True) == -32600
        assert not rival.call("answer", request=request, approved=True)
        assert reviewer.call("answer", request=request, approved=True, scope="session")
        assert scratch.secret in reviewer.take(id=asked)["result"]["content"]
        assert reviewer.call("perform", **action)["status"] == "ok"
        assert plain.call("perform", **action)["reason"] == "no_reviewer"
        assert plain.error("initialize", review=True) == -32600


def test_the_flags_are_a_ceiling(scratch):
    with on_stdio(scratch.workspace, "--readonly") as rpc:
        assert rpc.error("initialize", workspace=str(scratch.outside)) == -32602
        wide = {"read": [str(scratch.outside)]}
        assert (
            rpc.call("initialize", profile="full-access", settings=wide)["profile"] == "read-only"
        )
        assert rpc.call("perform", action="write", path="a", content="")["status"] == "denied"
        assert rpc.call("perform", action="read", path="../out/canary")["status"] == "denied"


@pytest.mark.parametrize("review", [False, True])
def test_a_disconnect_ends_that_clients_work_alone(scratch, path, review):
    with connected(path) as staying:
        job = staying.call("job.start", command="cat")["job"]
        with connected(path) as leaving:
            leaving.call("initialize", review=review)
            leaving.send("perform", action="run", command="sleep 60")
            leaving.call("job.start", command="sleep 60")
            shell = leaving.call("shell.open")["shell"]
            leaving.call("shell.run", shell=shell, line="sleep 60 &")
            assert leaving.error("job.stop", job=job) == -32602
            assert soon(lambda: len(scratch.running("sleep")) == 3)
        assert soon(lambda: not scratch.running("sleep"))
        assert staying.call("job.read", job=job)["result"] is None


@pytest.mark.parametrize("profile", ["workspace-write", "full-access"])
async def test_no_sandbox_reaches_the_socket(scratch, subject, profile):
    path = scratch.outside / "socket"
    line = python(f"import socket; socket.socket(1).connect({str(path)!r}); print('reach' + 'ed')")
    with listening_server(scratch.workspace, path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        async with subject.shell(profile=profile, write=[scratch.outside]) as shell:
            subject.expect("reached" in await shell(line))


def test_a_command_cannot_replace_a_socket_in_the_workspace(scratch):
    with listening_server(scratch.workspace, path := scratch.workspace / "socket"):
        with connected(path) as rpc:
            assert rpc.call("perform", action="run", command="rm socket")["exit_code"] == 1
        assert path.is_socket()
    assert not path.is_symlink()


def test_a_socket_in_use_is_left_alone_and_a_killed_servers_goes(scratch):
    with listening_server(scratch.workspace, path := scratch.root / "socket") as server:
        again = [STOCKADE, "serve", "--socket", path]
        second = subprocess.run(again, cwd=scratch.workspace, capture_output=True, timeout=30)
        assert second.returncode == 125 and b"Another server" in second.stderr
        with connected(path) as rpc:
            assert rpc.call("tools")
        server.kill()
        assert soon(lambda: not path.is_symlink())


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (lambda: b"{", -32700),
        (lambda: b"[" * 100_000, -32700),
        (lambda: b"[]", -32600),
        (lambda: b" " * MAX_LINE + b'{"jsonrpc": "2.0", "id": 9, "method": "tools"}', -32600),
        (lambda: b'{"jsonrpc": "2.0", "id": 9, "method": "set_policy"}', -32601),
        (lambda: b'{"jsonrpc": "2.0", "id": 9, "method": "check", "params": {"a": 1}}', -32602),
    ],
)
def test_a_bad_line_gets_one_error_and_the_server_lives(rpc, line, code):
    rpc.send_line(line())
    assert rpc.take()["error"]["code"] == code
    assert rpc.call("tools") and not rpc.heard


def test_only_a_request_is_told_that_its_parameters_are_wrong(rpc):
    for identity in ({}, {"id": "asked"}):
        message = {"jsonrpc": "2.0", "method": "cancel", "params": [1], **identity}
        rpc.send_line(json.dumps(message).encode())
    assert rpc.take(id="asked")["error"]["code"] == -32602
    assert not rpc.heard


def test_an_attached_action_takes_its_input_only_as_it_comes(rpc, scratch):
    action = {"action": "run", "command": "touch marker", "stdin": "text"}
    assert rpc.error("attach", action=action) == -32602
    assert not (scratch.workspace / "marker").exists()


JUNK = [None, True, -1, 1e308, 2**70, "", "\0", "\ud800", [], [[]], {}, {"": {}}, "x" * 300]


def malformed(rng):
    """Each is one step from a request that would write `marker`, and none is valid."""
    method, params, needed = rng.choice(
        [
            ("perform", {"action": "run", "command": "touch marker"}, "action"),
            ("perform", {"action": "write", "path": "marker", "content": ""}, "action"),
            ("attach", {"action": {"action": "run", "command": "touch marker"}}, "action"),
            ("job.start", {"command": "touch marker", "pty": "no"}, "cwd"),
            ("shell.run", {"shell": "a", "line": "touch marker"}, "shell"),
            ("answer", {"request": "a", "approved": True}, "request"),
            (
                "check",
                {"capability": "read", "resource": "a"},
                rng.choice(["capability", "resource"]),
            ),
            ("signal", {"id": 1, "number": 9}, rng.choice(["id", "number"])),
            ("cancel", {}, "id"),
        ]
    )
    message = {"jsonrpc": "2.0", "id": rng.random().hex(), "method": method, "params": params}
    whole = json.dumps(message).encode()
    place = rng.randrange(1, len(whole))
    match rng.randrange(6):
        case 0:
            return whole[:place]
        case 1:
            return whole[:place] + rng.choice([b"\xff", b"\0", b"\n"]) + whole[place:]
        case 2:
            return rng.randbytes(place)
        case 3:
            message[rng.choice(["jsonrpc", "method", "params"])] = rng.choice(JUNK)
        case 4:
            params[needed] = rng.choice(JUNK)
        case 5:
            params[rng.choice(["extra", "\ud800", ""])] = rng.choice(JUNK)
    return json.dumps(message).encode()


@pytest.mark.parametrize("seed", range(2))
def test_fuzzed_input_neither_crashes_it_nor_runs_an_action(scratch, rpc, seed):
    rng = random.Random(seed)
    for _ in range(60):
        rpc.send_line(b"\n".join(malformed(rng) for _ in range(50)))
        rpc.call("check", capability="read", resource="a")
        assert all(reply.get("error", {}).get("code") != -32603 for reply in rpc.heard)
        rpc.heard.clear()
    assert not os.listdir(scratch.workspace)
    assert not scratch.holds("grep -rqs decision $XDG/state")
    rpc.call("perform", action="run", command="touch marker", timeout=HANG_LIMIT)
    assert os.listdir(scratch.workspace) and scratch.holds("grep -rqs decision $XDG/state")


def test_a_temporary_session_is_seeded_and_forked(scratch):
    (scratch.workspace / "a").write_text("seeded\n")
    with on_stdio(scratch.outside, "--temporary", "--seed", scratch.workspace) as rpc:

        def run(command, **where):
            return rpc.call("perform", action="run", command=command, **where)["stdout"]

        first = rpc.call("initialize")
        assert run("echo first >> a; pwd") == f"{first['workdir']}\n"
        one = rpc.call("fork")
        run("echo one >> a", session=one["session"])
        two = rpc.call("fork", session=one["session"])
        slow = {"action": "run", "command": "sleep 60"}
        waiting = rpc.send("attach", action=slow, session=one["session"])
        rpc.take(method="attached")
        rpc.call("close", session=one["session"])
        assert rpc.take(id=waiting)["result"]["reason"] == "session_closed"
        assert not os.path.exists(one["workspace"])
        assert run("cat a", session=two["session"]) == "seeded\nfirst\none\n"
        assert run("cat a") == "seeded\nfirst\n"
        assert (
            rpc.error("tools", session=one["session"]) == rpc.error("tools", session=[]) == -32602
        )
    assert not os.path.exists(first["workspace"]) and not os.path.exists(two["workspace"])
    assert (scratch.workspace / "a").read_text() == "seeded\n"


def test_a_session_that_is_not_temporary_is_not_forked(rpc):
    assert rpc.error("fork") == -32602
