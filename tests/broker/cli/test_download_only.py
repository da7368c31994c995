"""The answer "download only", in each front end, with a real download and a refused upload."""

import json
import subprocess

import mcp_types as types
import pytest

from support import advised
from support.clients import mcp_client, on_stdio
from support.loopback_names import named_server, requests_at
from support.processes import HANG_LIMIT, STOCKADE, Screen, started, terminal
from support.tmux import QUESTION, tmux


@pytest.fixture
def server(scratch, monkeypatch):
    with named_server(scratch, monkeypatch) as server:
        yield server


def down_and_up(server):
    return f"curl -sS {server.url()}/ > got; curl -fsS -d data '{server.url()}/up?key=hush'"


def remembered(scratch):
    listing = subprocess.check_output(
        [STOCKADE, "allow", "--list", "--json"], cwd=scratch.workspace
    )
    return [(entry["kind"], entry["resource"]) for entry in json.loads(listing)]


def assert_only_downloaded(scratch, server):
    assert (scratch.workspace / "got").read_text() == "hello"
    assert requests_at(server) == ["GET /"]


def test_at_the_terminal_the_download_goes_on_and_the_upload_asks(scratch, server):
    flags = "--allow-host", server.address, "-c", down_and_up(server)
    command = ["setsid", "--ctty", STOCKADE, "run", *flags]
    with terminal() as (emulator, device):
        screen, streams = Screen(emulator), dict.fromkeys(("stdin", "stdout", "stderr"), device)
        with started(command, cwd=scratch.workspace, start_new_session=False, **streams) as broker:
            screen.expect("Or download only: [d] for this session  [dd] always in this workspace")
            screen.expect(QUESTION)
            screen.type("do it\r")
            screen.expect("That is no answer")
            screen.expect(QUESTION)
            screen.type("d\r")
            screen.expect("allowed session, download only")
            screen.expect(f"any query and any body\r\n  http: POST {server.url()}/up\r\n")
            screen.expect("[n] no\r\n\r\x1b[K" + QUESTION)
            screen.type("d\r")  # which is not offered for a request
            screen.expect("That is no answer")
            screen.expect(QUESTION)
            screen.type("n\r")
            screen.expect(f"stockade allow http POST {server.url()}/up")
            assert broker.wait(HANG_LIMIT) == 22
    assert_only_downloaded(scratch, server)
    assert remembered(scratch) == []
    log = subprocess.check_output([STOCKADE, "audit"], text=True)
    assert f"session connect {server.at()} (download only)" in log
    assert f"ask http POST {server.url()}/up unlisted_request" in log and "hush" not in log


def test_approve_can_remember_it_for_later_runs(scratch, server):
    flags = "--allow-host", server.address
    with on_stdio(scratch.workspace, *flags) as rpc, tmux(scratch, [STOCKADE, "approve"]) as person:
        person.expect("answering for")
        call = rpc.send("perform", action="run", command=f"curl -sS {server.url()}/")
        person.expect(QUESTION)
        person.type("dd\n", pause=0)
        assert rpc.take(id=call)["result"]["stdout"] == "hello"
    assert remembered(scratch) == [("download", server.at())]
    server.seen.clear()
    assert advised.run(scratch.workspace, *flags, "-c", down_and_up(server)).returncode == 22
    assert_only_downloaded(scratch, server)


def test_a_run_with_nobody_to_ask_makes_no_authority(scratch, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    plain = advised.run(scratch.workspace, "true")
    with_a_rule = advised.run(scratch.workspace, "--download-host", "ok.test", "true")
    assert (plain.returncode, with_a_rule.returncode) == (0, 0)
    assert "cryptography" in with_a_rule.stderr and "cryptography" not in plain.stderr


def test_a_run_at_a_terminal_makes_none_if_it_never_asks(scratch):
    command = ["setsid", "--ctty", STOCKADE, "run", "--approval", "never", "-c"]
    with terminal() as (_, device):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
        line = "case $JAVA_TOOL_OPTIONS in *trustStore*) exit 1; esac"
        subprocess.run([*command, line], cwd=scratch.workspace, check=True, **streams)


def test_a_json_rpc_client_can_give_it(scratch, server):
    with on_stdio(scratch.workspace, "--allow-host", server.address) as rpc:
        rpc.call("initialize", review=True)
        call = rpc.send("perform", action="run", command=down_and_up(server))
        host = rpc.take(method="approval_requested")["params"]["request"]
        assert (host["resource"], host["offers_download"]) == (server.at(), True)
        rpc.call("answer", request=host["id"], approved=True, scope="session", download_only=True)
        upload = rpc.take(method="approval_requested")["params"]["request"]
        assert (upload["capability"], upload["offers_download"]) == ("http", False)
        rpc.call("answer", request=upload["id"], approved=True, download_only=True)
        result = rpc.take(id=call)["result"]
    assert result["status"] == "blocked"
    assert f"making the request 'POST {server.url()}/up'" in result["message"]
    assert_only_downloaded(scratch, server)


async def test_an_mcp_client_can_give_it_where_the_form_has_it(scratch, server):
    forms = []

    async def user(context, params):
        forms.append(params.requested_schema["properties"])
        return types.ElicitResult(action="accept", content={"download_only": True})

    flags = "--allow-host", server.address
    async with mcp_client(scratch.workspace, *flags, elicitation_callback=user) as client:
        await client.call_tool("run", {"command": down_and_up(server)})
    assert ["download_only" in form for form in forms] == [True, False]
    assert_only_downloaded(scratch, server)
