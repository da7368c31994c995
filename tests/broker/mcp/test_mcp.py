"""`stockade mcp`, through the official client, on both versions of the protocol."""

import json
import subprocess

import jsonschema
import mcp_types as types
import pytest
import trio
from mcp.shared.exceptions import MCPError

from support.clients import Rpc, mcp_client
from support.processes import STOCKADE, eventually, started

MODES = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])


@MODES
async def test_a_client_works_and_its_user_approves_and_declines(scratch, mode):
    asked, replies = [], ["accept", "decline", "decline"]

    async def user(context, params):
        asked.append(params.message)
        action = replies.pop(0)
        return types.ElicitResult(action=action, content={} if action == "accept" else None)

    (scratch.workspace / "a.txt").write_text("one\n")
    async with mcp_client(scratch.workspace, mode=mode, elicitation_callback=user) as client:
        assert (client.protocol_version == "2026-07-28") == (mode != "legacy")
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["read"].annotations.read_only_hint and tools["run"].output_schema
        assert not tools["edit"].annotations.read_only_hint

        async def call(name, **arguments):
            return await client.call_tool(name, arguments)

        assert not (await call("edit", path="a.txt", old="one", new="two")).is_error
        assert (await call("run", command="cat a.txt")).structured_content["stdout"] == "two\n"
        log = str(scratch.outside / "log")
        assert not (await call("run", command=f"echo ran >> {log} #\x1b", write=[log])).is_error
        declined = await call("write", path=log, content="")
        assert declined.is_error and declined.structured_content["reason"] == "declined"
        # It is asked while the command runs. As it is declined, the name is never looked up.
        await call("run", command="echo ran >> count; curl -s http://api.example.test")
        assert (scratch.workspace / "count").read_text() == "ran\n"
        assert (scratch.outside / "log").read_text() == "ran\n"
        assert log in asked[0] and "\x1b" not in asked[0] and "api.example.test" in asked[2]

        await call("shell", line="kept=yes; touch $'\\377'")
        assert "yes" in (await call("shell", line="echo $kept")).content[0].text
        listed = (await call("list")).structured_content["entries"][-1]["path"]
        assert not (await call("write", path=listed, content="stray")).is_error
        assert (scratch.workspace / "\udcff").read_text() == "stray"
        job = (await call("job_start", command="read a; echo got $a; cat")).structured_content[
            "job"
        ]
        await call("job_write", job=job, text="this\n")
        assert (
            "got this"
            in (await call("job_read", job=job, wait_for="got", cursor=0)).content[0].text
        )
        assert (await call("job_stop", job=job)).structured_content["result"]["reason"] == "stopped"
        assert (await call("job_list")).structured_content["jobs"][0]["job"] == job
        assert (await call("job_read", job="none")).structured_content["status"] == "invalid"
        for name in ("external", "answer"):
            with pytest.raises(MCPError, match="no tool") as refusal:
                await call(name)
            assert refusal.value.code == -32602

        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: call("run", command="sleep 60"))
            assert await eventually(lambda: scratch.running("sleep"))
            nursery.cancel_scope.cancel()
        assert await eventually(lambda: not scratch.running("sleep"))


async def test_an_answer_that_is_sent_again_runs_nothing_again(scratch):
    async def never(context, params):
        raise AssertionError

    log = str(scratch.outside / "log")
    arguments = {"command": f"echo ran >> {log}", "write": [log]}
    async with mcp_client(scratch.workspace, mode="2026-07-28", elicitation_callback=never) as mcp:
        question = await mcp.session.call_tool("run", arguments, allow_input_required=True)
        assert not (scratch.outside / "log").exists()
        yes = dict.fromkeys(question.input_requests, types.ElicitResult(action="accept"))
        again = {"input_responses": yes, "request_state": question.request_state}
        assert (await mcp.session.call_tool("list", {}, **again)).is_error
        assert not (scratch.outside / "log").exists()
        replies = [await mcp.session.call_tool("run", arguments, **again) for _ in range(2)]
    assert [reply.is_error for reply in replies] == [False, True]
    assert (scratch.outside / "log").read_text() == "ran\n"


@MODES
async def test_a_profile_limits_the_tools(scratch, mode):
    async with mcp_client(scratch.workspace, "--readonly", mode=mode) as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        refusal = await client.call_tool("job_start", {"command": "touch marker"})
    assert names == {"list", "read", "search", "diff"}
    assert refusal.is_error and "[denied]" in refusal.content[0].text


@pytest.mark.parametrize(("flags", "limit"), [((), 10_000), (("--reply-limit", 50_000), 50_000)])
async def test_both_forms_of_a_long_reply_fit_the_limit(scratch, flags, limit):
    async with mcp_client(scratch.workspace, *flags) as client:
        reply = await client.call_tool("run", {"command": "seq 200000"})
    for form in (reply.content[0].text, json.dumps(reply.structured_content, separators=",:")):
        assert limit * 0.7 < len(form) <= limit and "200000" in form[-1000:]


async def test_the_output_schemas_are_small_and_fit_replies_and_errors(scratch):
    async with mcp_client(scratch.workspace) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert len(json.dumps([tool.output_schema for tool in tools.values()])) < 5000

        async def call(name, **arguments):
            reply = (await client.call_tool(name, arguments)).structured_content
            jsonschema.validate(reply, tools[name].output_schema)
            return reply

        for name in tools:
            assert (await call(name, wrong=1))["status"] == "invalid"
        await call("write", path="a", content="one")
        await call("edit", path="a", old="one", new="two")
        await call("read", path="a")
        await call("search", pattern="two")
        await call("list")
        assert (await call("run", command="kill -9 $$"))["status"] == "failed"
        await call("job_stop", job=(await call("job_start", command="cat"))["job"])
        await call("job_list")


@MODES
async def test_a_quiet_command_sends_progress_until_it_ends(scratch, mode):
    reported = []

    async def on_progress(progress, total, message):
        reported.append(progress)
        if len(reported) == 2:
            (scratch.workspace / "go").touch()

    arguments = {"command": "until [ -e go ]; do sleep 0.05; done"}
    async with mcp_client(scratch.workspace, mode=mode) as client:
        reply = await client.call_tool("run", arguments, progress_callback=on_progress)
    assert not reply.is_error and reported[0] < reported[1]


@pytest.mark.parametrize("mode", ["legacy", "auto"])  # which greet with a request of their own
@pytest.mark.parametrize("can_ask", [True, False])
async def test_approval_is_offered_only_to_a_client_that_can_ask(scratch, mode, can_ask):
    async def user(context, params):
        return types.ElicitResult(action="decline")

    options = {"mode": mode, "elicitation_callback": user if can_ask else None}
    async with mcp_client(scratch.workspace, "--workspace-edit", **options) as client:
        assert (client.protocol_version == "2026-07-28") == (mode == "auto")
        assert "in a sandbox" in client.instructions
        assert ("needs approval" in client.instructions) == can_ask
        assert ("run" in [tool.name for tool in (await client.list_tools()).tools]) == can_ask


def test_a_name_that_is_not_utf_8_can_be_given_as_a_surrogate(scratch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started([STOCKADE, "mcp"], cwd=scratch.workspace, **pipes) as server:
        rpc, client = Rpc(server.stdout, server.stdin), {"name": "test", "version": "1"}
        rpc.call("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        rpc.send_line(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}')
        content = "\\udcff \U0001f4a9"  # neither an escaped backslash nor a pair is a stray byte
        rpc.call("tools/call", name="write", arguments={"path": "a\udcff", "content": content})
        assert (scratch.workspace / "a\udcff").read_text() == content
        server.stdin.close()
        assert server.wait() == 0
