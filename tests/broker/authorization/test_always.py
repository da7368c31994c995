"""What is allowed for a workspace lasts, stays out of commands' reach, and lifts no hard denial."""

import json
import subprocess

import pytest

import stockade
from stockade.policy.loading import remembered
from support.clients import mcp_client, on_stdio
from support.processes import HANG_LIMIT, STOCKADE
from support.reviewers import Scripted

ALWAYS = stockade.Answer(True, stockade.Scope.ALWAYS)


@pytest.fixture
def allow(scratch):
    def allow(*arguments):
        command = [STOCKADE, "allow", *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": HANG_LIMIT}
        return subprocess.run(command, cwd=scratch.workspace, **options)

    return allow


@pytest.fixture
def listed(allow):
    return lambda: [tuple(each.values()) for each in json.loads(allow("--list", "--json").stdout)]


@pytest.fixture
def store(scratch):
    return remembered.Store(str(scratch.xdg / "state/stockade"), str(scratch.workspace))


async def effect(workspace, capability, resource, **settings):
    async with stockade.open_session(workspace, **settings) as session:
        return (await session.check(capability, str(resource))).effect


async def test_always_serves_later_sessions_of_this_workspace_alone(open_session, scratch, listed):
    reviewer, line = Scripted(ALWAYS), "echo x >> ../out/log"
    async with open_session(reviewer=reviewer) as session:
        assert (await session.run(line, write=["../out"])).ok
        assert (await session.perform(stockade.Write("../out/file", "x"))).ok
    assert [request.scopes for request in reviewer.requests] == [("once", "session", "always")]
    assert listed() == [("write", str(scratch.outside))]
    async with open_session() as session:
        assert (await session.run(line)).ok
    assert (scratch.outside / "log").read_text() == "x\nx\n"
    (other := scratch.projects / "other").mkdir()
    assert await effect(other, "write", scratch.outside) == "ask"


def test_a_json_rpc_client_can_answer_always_and_hears_of_denials(scratch, listed):
    with on_stdio(scratch.workspace) as rpc:
        rpc.call("initialize", review=True, denials=True)
        for approved in (False, True):
            asked = rpc.send("perform", action="read", path="../out/canary")
            request = rpc.take(method="approval_requested")["params"]["request"]["id"]
            rpc.call("answer", request=request, approved=approved, scope="always")
            rpc.take(id=asked)
        denial = rpc.take(method="denied")["params"]["denial"]
    assert listed() == [(denial["kind"], denial["resource"])]


async def test_an_mcp_server_goes_by_the_entries(scratch, allow):
    allow("read", "../out")
    async with mcp_client(scratch.workspace) as client:
        reply = await client.call_tool("read", {"path": "../out/canary"})
    assert scratch.secret in reply.content[0].text


async def test_a_new_entry_does_not_answer_for_a_child(scratch, allow):
    async with stockade.open_session(scratch.workspace) as session, session.child() as child:
        allow("read", "../out/canary")
        results = [await each.perform(stockade.Read("../out/canary")) for each in (child, session)]
    assert [result.status for result in results] == ["denied", "ok"]


async def test_revoking_forgets(scratch, listed):
    async with stockade.open_session(scratch.workspace, reviewer=Scripted(ALWAYS)) as session:
        assert (await session.perform(stockade.Read("../out/canary"))).ok
        assert session.revoke(session.grants[0].id)
        assert not (await session.perform(stockade.Read("../out/canary"))).ok
    assert listed() == []


async def test_what_cannot_be_remembered_lasts_for_the_session(scratch, listed):
    reviewer = Scripted(ALWAYS, ALWAYS)
    (scratch.workspace / "sub").mkdir()
    async with stockade.open_session(scratch.workspace, reviewer=reviewer) as session:
        assert (await session.perform(stockade.External("mail", "a.test"))).ok
        async with session.child("sub") as child:
            assert (await child.perform(stockade.Read("../../out/canary"))).ok
            assert [grant.scope for grant in session.grants + child.grants] == ["session"] * 2
    assert {request.scopes for request in reviewer.requests} == {("once", "session")}
    assert listed() == []


async def test_allow_adds_lists_and_removes_what_policy_show_cites(scratch, allow, listed):
    scratch.host("put .env A=1")
    assert allow("host", "a.test", "b.test:8443").returncode == 0
    assert allow("read", ".env").returncode == 0
    assert listed() == [
        *(("host", "a.test"), ("host", "b.test:8443")),
        ("read", f"{scratch.workspace}/.env"),
    ]
    rows = json.loads(scratch.host("stockade policy show --json"))["values"]
    cited = {row["value"] for row in rows if row["source"] == "stockade allow"}
    assert cited == {resource for _, resource in listed()}
    assert scratch.host("stockade run cat .env") == "A=1\n"
    assert await effect(scratch.workspace, "connect", "b.test:8443") == "allow"
    assert [allow("--remove", "host", "b.test").returncode for _ in range(2)] == [0, 1]
    assert await effect(scratch.workspace, "connect", "b.test:8443") == "ask"
    assert allow("--list").stdout == f"host a.test\nread {scratch.workspace}/.env\n"


@pytest.mark.parametrize(
    "arguments",
    [(), ("host",), ("host", "https://a.test"), ("socket", "."), ("read", ""), ("--list", "host")],
)
def test_a_wrong_entry_is_refused(allow, listed, arguments):
    refused = allow(*arguments)
    assert (refused.returncode, listed()) == (125, [])
    assert "Traceback" not in refused.stderr


async def test_no_entry_lifts_a_hard_denial_or_the_ceiling(scratch, allow, monkeypatch):
    workspace, out = scratch.workspace, scratch.outside
    allow("write", out), allow("host", "a.test")
    assert "still denies" in allow("read", scratch.xdg / "state/stockade").stderr
    assert await effect(workspace, "read", scratch.xdg / "state/stockade") == "deny"
    assert await effect(workspace, "write", out) == "allow"
    for settings in ({"deny": [out]}, {"outside": "deny"}, {"profile": "read-only"}):
        assert await effect(workspace, "read", out, **settings) == "deny"
    assert await effect(workspace, "connect", "a.test", deny_hosts=["a.test"]) == "deny"
    ceiling = '[profiles.all]\nwrite = []\nhosts = ["b.test"]'
    scratch.host(f"put $XDG/admin/stockade/policy.toml '{ceiling}'")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(scratch.xdg / "admin"))
    assert await effect(workspace, "write", out) == "deny"
    assert await effect(workspace, "connect", "a.test") == "deny"


async def test_a_path_is_taken_as_it_is_and_never_through_a_link(scratch, allow):
    allow("read", "../{out,x}"), allow("read", "data")
    (scratch.workspace / "data").symlink_to(scratch.outside)
    async with stockade.open_session(scratch.workspace) as session:
        result = await session.perform(stockade.Read("../out/canary"))
    assert result.status == "denied"
    assert any("now leads through a link" in notice for notice in result.notices)
    assert allow("--remove", "read", "data").returncode == 0
    assert f"if you mean {scratch.outside}" in allow("read", "data").stderr
    assert str(scratch.outside) not in allow("--list").stdout


async def test_no_command_can_read_or_change_the_entries(open_session, allow, listed, store):
    allow("host", "a.test")
    async with open_session() as session:
        result = await session.run(f"cat {store.path}; echo > {store.path}; rm {store.path}")
    assert ("a.test" in result.stdout, listed()) == (False, [("host", "a.test")])


async def test_a_running_command_gets_a_host_that_is_allowed_meanwhile(scratch, allow):
    fetch = "curl -s -o /dev/null -w '%{http_connect} ' https://a.test"
    async with stockade.open_session(scratch.workspace) as session:
        job = await session.start(scratch.bash(f"{fetch}; await_file go; {fetch}"))
        assert await job.wait_for("403", HANG_LIMIT)
        allow("host", "a.test")
        (scratch.workspace / "go").touch()
        assert (await job.wait(HANG_LIMIT)).stdout == "403 502 "


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "damaged"), ("[]", "damaged"), ('{"version": 99}', "newer release")],
)
def test_a_file_that_cannot_be_used_is_named_and_kept(scratch, allow, store, content, cause):
    scratch.host(f"put {store.path} '{content}'")
    refused = allow("host", "a.test")
    assert refused.returncode == 125 and cause in refused.stderr and store.path in refused.stderr
    assert scratch.host(f"cat {store.path}") == f"{content}\n"


def test_entries_that_are_added_at_once_are_all_kept(scratch, listed):
    scratch.host("for n in 1 2 3 4 5 6; do stockade allow host h$n.test & done; wait")
    assert len(listed()) == 6
