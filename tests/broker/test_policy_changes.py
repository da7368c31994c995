"""Child sessions, `set_policy` and temporary workspaces."""

from pathlib import Path

import pytest
import trio

import stockade
from support.processes import eventually
from support.reviewers import FOR_SESSION, Scripted, next_request
from support.scratch import listing
from support.workload import assert_ok

EXPORT = stockade.External("data_export", "report")


async def test_a_child_cannot_exceed_its_parent(open_session, scratch):
    scratch.host("mkdir sub")
    async with open_session() as parent:
        async with parent.child("sub", "full-access", write=[scratch.outside]) as child:
            await child.run(scratch.bash('touch mine ../above "$OUT/outside"'))
        with pytest.raises(stockade.PolicyError):
            async with parent.child(scratch.outside):
                pass
    assert listing(scratch.workspace) == ["sub", "sub/mine"]
    assert listing(scratch.outside) == ["canary"]


async def test_grants_pass_neither_to_a_child_nor_to_a_new_policy(scratch):
    async with stockade.open_session(scratch.workspace, reviewer=Scripted(FOR_SESSION)) as session:
        assert (await session.perform(EXPORT)).ok
        async with session.child() as child:
            assert not (await child.perform(EXPORT)).ok
        await session.set_policy(deny=["private"])
        assert not (await session.perform(EXPORT)).ok


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("narrows", [False, True])
async def test_a_new_policy_ends_only_commands_that_exceed_it(
    open_session, scratch, in_child, narrows
):
    async def work(session):
        result = await session.run(scratch.bash("touch started; await_file go"))
        assert result.reason == ("policy_narrowed" if narrows else "exited")

    async with open_session(read=[scratch.outside]) as parent, parent.child() as child:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(work, child if in_child else parent)
            assert await eventually((scratch.workspace / "started").exists)
            await parent.set_policy(**{"read": []} if narrows else {"write": [scratch.outside]})
            if not narrows:
                (scratch.workspace / "go").touch()
        assert (await child.run(["cat", scratch.outside / "canary"])).ok is not narrows


async def test_a_waiting_action_is_decided_again_under_a_new_policy(scratch):
    async def work():
        assert (await session.run("touch marker")).reason == "profile_commands"

    async with (
        stockade.open_session(scratch.workspace, "workspace-edit") as session,
        trio.open_nursery() as tasks,
    ):
        events = session.events()
        tasks.start_soon(work)
        request = await next_request(events)
        await session.set_policy("read-only")
        assert not session.answer(request.id, True)
    assert listing(scratch.workspace) == []


async def test_a_bad_reload_keeps_the_last_policy(scratch):
    file = scratch.root / "policy.toml"
    file.write_text('[profiles.dev]\ndeny = ["private"]\n')
    async with stockade.open_session(scratch.workspace, policy=file) as session:
        version = session.policy_version
        file.write_text("[profiles.dev]\ndney = []\n")
        with pytest.raises(stockade.PolicyError, match="dney"):
            await session.set_policy()
        assert session.policy_version == version
        assert (await session.check("read", "private")).effect == "deny"


async def test_a_temporary_workspace_is_hidden_from_siblings_and_removed(backend, scratch):
    async with (
        stockade.open_session(temporary=True, backend=backend) as first,
        stockade.open_session(temporary=True, backend=backend, reviewer=Scripted(True)) as second,
    ):
        note = Path(first.workspace, "note")
        assert_ok(await first.run(f"echo {scratch.secret} > note"))
        assert scratch.secret not in (await second.run(["cat", note])).stdout
        assert (await second.run(["cat", note], read=[note])).reason == "stockade_files"
    assert not note.parent.exists()


async def test_editing_building_and_committing_in_a_temporary_workspace_never_asks(backend):
    reviewer = Scripted()
    async with stockade.open_session(temporary=True, backend=backend, reviewer=reviewer) as session:
        for line in (
            "git init -q && echo 'int main(void) { return 1; }' > main.c",
            "sed -i s/1/0/ main.c && cc main.c -o main && ./main",
            "git add main.c && git commit -qm first",
        ):
            assert_ok(await session.run(line))
    assert reviewer.requests == []
