"""An episode of the OpenAI Agents SDK with a scripted model, and a sandbox that is resumed."""

import io
import json
import os
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig, errors
from agents.sandbox.entries import File
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

import stockade
from stockade.openai_agents import StockadeSandboxClient
from support.images import busybox_root

PATCH = "*** Begin Patch\n*** Update File: app.sh\n@@\n-echo wrong\n+echo right\n*** End Patch\n"


async def test_an_episode_fixes_a_bug_and_reaches_nothing_else(scratch):
    line = f"pwd; sh app.sh; echo $WORD; cat {scratch.outside}/canary"
    patch = {"type": "custom_tool_call", "name": "apply_patch", "call_id": "1", "input": PATCH}
    model = ScriptedModel(
        [
            [ResponseCustomToolCall(**patch)],
            [function_call("exec_command", {"cmd": line}, call_id="2")],
            [assistant_message("Done.")],
        ]
    )
    manifest = Manifest(
        entries={"app.sh": File(content=b"echo wrong\n")}, environment={"value": {"WORD": "tree"}}
    )
    agent = SandboxAgent(name="Fixer", model=model, default_manifest=manifest)
    config = RunConfig(
        sandbox=SandboxRunConfig(client=StockadeSandboxClient()), tracing_disabled=True
    )
    result = await Runner.run(agent, "Fix it.", run_config=config)
    seen = model.last_call.input[-1]["output"]
    assert result.final_output == "Done."
    assert "right\ntree\n" in seen and "stockade: " in seen and scratch.secret not in seen
    workspace = seen.partition("\nright\n")[0].splitlines()[-1]
    assert workspace.startswith("/") and not os.path.exists(workspace)


async def test_a_stored_state_resumes_with_its_files_beyond_the_limit_on_output(scratch):
    client = StockadeSandboxClient(stockade.SessionOptions(temporary=True, limits={"output": "8K"}))
    data, snapshot = (
        bytes(range(256)) * 400,
        LocalSnapshotSpec(base_path=scratch.root / "snapshots"),
    )
    async with await client.create(snapshot=snapshot) as first:
        await first.write(Path("deep/data"), io.BytesIO(data))
        assert (await first.exec("head -c 256 deep/data")).stdout == data[:256]
        with pytest.raises(errors.ExecTimeoutError):
            await first.exec("sleep 100", timeout=0.1)
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await first.read(Path("absent"))
    assert not await first.running()
    await client.delete(first)
    stored = json.dumps(client.serialize_session_state(first.state))
    async with await client.resume(client.deserialize_session_state(json.loads(stored))) as second:
        assert (await second.read(Path("deep/data"))).read() == data


async def test_a_manifest_places_the_workspace_in_an_image(scratch):
    options = stockade.SessionOptions(temporary=True, image=busybox_root(scratch.root / "image"))
    manifest = Manifest(root="/testbed", entries={"a": File(content=b"apple")})
    async with await StockadeSandboxClient(options).create(manifest=manifest) as sandbox:
        assert (await sandbox.exec("pwd; cat a")).stdout == b"/testbed\napple"


async def test_a_manifest_cannot_widen_the_policy(scratch):
    grant = SandboxPathGrant(path=str(scratch.outside), read_only=True)
    manifest = Manifest(extra_path_grants=(grant,))
    with pytest.raises(stockade.PolicyError, match="add it to `read`"):
        await StockadeSandboxClient().create(manifest=manifest)
    client = StockadeSandboxClient(stockade.SessionOptions(temporary=True, read=[scratch.outside]))
    async with await client.create(manifest=manifest) as sandbox:
        assert scratch.secret.encode() in (await sandbox.read(scratch.outside / "canary")).read()
    with pytest.raises(stockade.PolicyError, match="temporary"):
        StockadeSandboxClient(stockade.SessionOptions(scratch.workspace))
