"""What the history records, and what an undo does and leaves alone."""

import json
import os

import pytest
import trio

import stockade
from stockade.broker.history.recorder import Recorder
from support.clients import mcp_client, on_stdio
from support.processes import HANG_LIMIT, eventually
from support.trees import changes_of, state_of


async def test_a_result_lists_its_changes_and_not_the_persons(scratch, open_session):
    scratch.host("put kept 1; put edited 1; put gone 1; put touched 1")
    async with open_session(history=True) as session:
        assert (await session.run("true")).changes == []
        scratch.host("put mine 1")
        result = await session.run("echo 2 > edited; rm gone; mkdir new; touch touched; exit 1")
        assert (await session.perform(stockade.Read("kept"))).changes == []
    assert changes_of(result) == {"edited": "modified", "gone": "deleted", "new": "created"}
    assert "changed: created new; modified edited; deleted gone\n" in result.for_model()


async def test_with_the_history_off_nothing_is_kept_and_it_says_so(scratch):
    async with stockade.open_session(scratch.workspace) as session:
        assert (await session.run("touch new")).changes is None
        assert "history, which is off" in (await session.undo()).message
        assert "undo" not in [tool.name for tool in session.tools()]
        with pytest.raises(stockade.HistoryError, match="off"):
            await session.checkpoint()
    assert not (scratch.xdg / "state/stockade/history").exists()


async def test_a_path_that_the_person_changed_since_is_a_conflict(scratch, recorded):
    scratch.host("put a old; put b old")
    async with recorded() as session:
        await session.run("echo new | tee a b; mkdir made; touch made/own")
        scratch.host("put a theirs; put made/theirs 1")
        result = await session.undo()
        assert (result.status, [each.path for each in result.conflicts]) == ("failed", ["a"])
        assert scratch.host("cat a b; ls made") == "theirs\nold\ntheirs\n"
        forced = await session.undo(force=True)
        assert scratch.host("cat a; ls made") == "old\ntheirs\n"
        assert (await session.undo(forced.change_id)).ok
    assert scratch.host("cat a") == "theirs\n"


async def test_some_paths_of_a_named_change_and_an_undo_of_an_undo(scratch, recorded):
    scratch.host("put src/a 1; put src/b 2")
    async with recorded() as session:
        first, _ = await session.run("rm -r src"), await session.run("touch later")
        await session.undo(first.change_id, ["src/a"])
        assert scratch.host("ls . src") == ".:\nlater\nsrc\n\nsrc:\na\n"
        undone = await session.undo()
        await session.undo(undone.change_id)
        assert scratch.holds("test -e later")
        await session.undo()
        assert not scratch.holds("test -e later")
        assert (await session.undo(paths=["../out"])).status == "invalid"
        for wrong in ("99", "1.9", "@99", "x", ""):
            assert (await session.undo(wrong)).reason == "no_history"


async def test_restore_takes_back_every_action_and_keeps_the_persons_work(scratch, recorded):
    scratch.host("put a 1")
    before = state_of(scratch.workspace)
    async with recorded() as session:
        point = await session.checkpoint()
        await session.run("echo 2 > a; touch b")
        scratch.host("put mine 1")
        await session.perform(stockade.Move("a", "c"))
        assert "+++ b/mine" in await session.diff(point)
        assert (await session.restore(point)).ok
        assert scratch.host("ls; cat a") == "a\nmine\n1\n"
        assert (await session.restore(point, force=True)).ok
        assert await session.diff(point) == ""
    assert state_of(scratch.workspace) == before


async def test_hidden_files_are_neither_kept_nor_touched(scratch, recorded, store):
    scratch.host("put .env $SECRET; put private/key $SECRET; put code 1")
    async with recorded(hide=["private"]) as session:
        point = await session.checkpoint()
        scratch.host("put sub/.env $SECRET-2; put private/more $SECRET")
        await session.run("rm -rf code .env private")
        await session.restore(point, force=True)
        assert (await session.history()).left_out.keys() == {".env", "private", "sub/.env"}
    assert scratch.holds("test -e code -a -e .env -a -e sub/.env -a -e private/more")
    assert not scratch.holds(f"grep -rq $SECRET {store()}")


async def test_a_diff_shows_nothing_that_its_own_policy_hides(scratch, recorded):
    scratch.host("put notes/key $SECRET")
    async with recorded() as session:
        change = (await session.run("rm -r notes")).change_id
        assert scratch.secret in await session.diff(change)
    for settings in ({"hide": ["notes"]}, {"hide": ["**/key"]}, {"deny": ["notes/*"]}):
        async with recorded(**settings) as session:
            assert await session.diff(change) == ""


async def test_what_can_be_rebuilt_is_left_out_and_never_deleted(scratch, recorded):
    scratch.host("put node_modules/a/index.js 1; put env/pyvenv.cfg 1; put .gitignore '*'")
    async with recorded() as session:
        result = await session.run(scratch.bash("rm -r env; put made/__pycache__/a.pyc 1"))
        assert (await session.history()).left_out == dict.fromkeys(
            ("made/__pycache__", "node_modules"), "rebuildable"
        )
        undone = await session.undo()
    assert changes_of(result)["env"] == "deleted"
    assert undone.ok and "env stays as it is: it is not in the history" in "".join(undone.notices)
    assert scratch.holds("test -e made/__pycache__/a.pyc -a -e node_modules/a/index.js")


@pytest.mark.parametrize(
    "steps",
    [
        ["touch data/CACHEDIR.TAG data/pyvenv.cfg", "rm data/work"],
        ["mv data old; mkdir data; touch data/CACHEDIR.TAG; mv old/* data", "rm data/work"],
        ["mv data old", "mkdir data; touch data/CACHEDIR.TAG; mv old/* data", "rm data/work"],
        ["mv data node_modules", "rm node_modules/work"],
        ["rm data/work; chmod 0 data"],
        ["echo lost > data/work; chmod 400 data/work", "chmod 0 data/work data"],
        ["rm data/work; mkdir -p data/work/in; touch data/work/in/f; chmod 0 data/work/in"],
        ["rm data/work; chmod 555 data"],
    ],
)
def test_a_command_cannot_put_a_folder_out_of_the_historys_sight(scratch, cli, steps):
    scratch.host("put data/work precious")
    for line in steps:
        cli("run", "--history", "-c", line)
    undone = cli("undo", "1", "--and-later")
    assert scratch.host("cat data/work") == "precious\n", undone


async def test_no_link_that_a_command_planted_is_followed(scratch, recorded):
    scratch.host("put dir/canary own; put file own")
    outside = state_of(scratch.outside)
    async with recorded() as session:
        first = await session.run("rm dir/canary file")
        await session.run(scratch.bash("rmdir dir; ln -s $OUT dir; ln -s $OUT/canary file"))
        result = await session.undo(first.change_id, force=True)
    assert [each.path for each in result.conflicts] == ["dir/canary"]
    assert state_of(scratch.outside) == outside
    assert scratch.holds("test ! -L file && grep -q own file")


async def test_an_undo_writes_nothing_that_its_policy_protects(scratch, recorded):
    scratch.host("put docs/a 1; put .envrc 1")
    async with recorded(unprotect=[".envrc"]) as session:
        await session.run("rm docs/a; echo 2 > .envrc")
    async with recorded(profile="read-only") as session:
        assert (await session.undo()).status == "denied"
    async with recorded(read_only=["docs"]) as session:
        result = await session.undo(force=True)
    assert ([each.path for each in result.conflicts], result.changes) == ([".envrc", "docs/a"], [])


async def test_a_job_gets_a_step_whenever_the_workspace_goes_quiet(scratch, recorded):
    async def steps():
        return [entry.steps or [entry] for entry in (await session.history()).entries]

    async with recorded() as session:
        job = await session.start("echo 1 > a; read; echo 2 > a; echo 2 > b")
        journal = session._recorder.journal  # `history` would take the checkpoint itself
        assert await eventually(lambda: journal.latest == 1)
        job.close_stdin()
        assert changes_of(await job.wait()) == {"a": "created", "b": "created"}
        assert [[step.id for step in each] for each in await steps()] == [["1.1", "1.2"]]
        await session.undo("1.2")
        assert scratch.host("ls; cat a") == "a\n1\n"
        assert (await session.undo()).ok
    assert state_of(scratch.workspace) == {}


async def idle_job(session):
    """Start a job, and return it once the history has seen it wait for input."""
    job = await session.start("cat")
    await job.write("ready")
    assert await job.wait_for("ready", HANG_LIMIT)
    journal = session._recorder.journal
    assert await eventually(lambda: any(rest.lasts() for rest in journal._resting.values()))
    return job


async def test_what_the_person_does_beside_an_idle_job_is_theirs(scratch, recorded):
    async with recorded() as session:
        job = await idle_job(session)
        scratch.host("put mine 1")
        await session.run("touch made")
        assert (await job.stop()).changes == []
        assert [(await session.undo()).ok for _ in range(2)] == [True, False]
    assert scratch.host("ls") == "mine\n"


async def test_a_cancelled_command_is_on_record(scratch, recorded):
    async with recorded() as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.run, "touch made; sleep 60")
            assert await eventually((scratch.workspace / "made").exists)
            nursery.cancel_scope.cancel()
        assert changes_of(await session.undo()) == {"made": "deleted"}


async def test_a_child_sees_its_own_folder_and_its_parent_can_undo_it(scratch, recorded):
    scratch.host("put sub/a 1")
    async with recorded() as session:
        async with session.child("sub", history=False) as child:
            assert changes_of(await child.run("rm a")) == {"a": "deleted"}
            assert "--- a/a\n" in await child.diff()
        assert changes_of(await session.undo()) == {"sub/a": "created"}


async def test_an_agent_sees_and_undoes_its_own_changes_alone(scratch, cli, store):
    cli("run", "--history", "touch", "earlier")
    async with mcp_client(scratch.workspace) as client:

        async def call(name, **arguments):
            return (await client.call_tool(name, arguments)).structured_content

        assert (await call("undo"))["reason"] == "no_history"
        made = await call("run", command=f"echo hello > a; rm -rf {store()}; ls {store()}")
        assert made["changes"] == [{"path": "a", "kind": "created"}]
        assert "+hello" in (await call("diff", id=made["change_id"]))["diff"]
        for name in ("undo", "diff"):
            assert "not a change of this session" in (await call(name, id="1"))["message"]
        assert (await call("undo", force=True))["status"] == "invalid"
        assert (await call("undo"))["status"] == "ok"
        many = await call("run", command="touch {1..3000}")
    assert "changed: created 1, 10," in many["notices"][0] and len(json.dumps(many)) < 600
    assert len(json.loads(cli("history", "--json").stdout)) == 4


def test_json_rpc_and_blocking_code_have_the_same(scratch):
    with on_stdio(scratch.workspace, "--history") as rpc:
        point = rpc.call("checkpoint")["id"]
        rpc.call("perform", action="run", command=r"printf '\377\n' > a")
        assert "+\udcff\n" in rpc.call("diff", id=point)
        assert rpc.call("undo")["changes"] == [{"path": "a", "kind": "deleted"}]
        rpc.call("perform", action="write", path="b", content="1")
        assert rpc.call("restore", id=point)["status"] == "ok"
        assert rpc.error("diff", id="99") == -32602
    with stockade.sync.open_session(scratch.workspace, history=True) as session:
        point = session.checkpoint()
        session.run("touch c", timeout=HANG_LIMIT)
        assert "b/c" in session.diff(point) and session.restore(point).ok
    assert os.listdir(scratch.workspace) == []


@pytest.mark.parametrize("moving", ["mv src lib", "mkdir lib; mv src/* lib"])
async def test_files_that_are_moved_into_a_cache_keep_their_folder_covered(
    scratch, recorded, moving
):
    scratch.host("put src/a 1")
    async with recorded() as session:
        await session.run(f"{moving}; touch lib/CACHEDIR.TAG")
        scratch.host("put lib/new 1")
        assert changes_of(await session.run("rm lib/new")) == {"lib/new": "deleted"}
        await session.restore("1")
    assert scratch.host("ls lib src") == "lib:\nnew\n\nsrc:\na\n"


@pytest.mark.parametrize("folder", ["src", "."])
def test_what_shows_when_the_person_reopens_a_folder_is_the_commands(scratch, cli, folder):
    scratch.host("put src/a 1")
    cli("run", "--history", "-c", f"rm src/a; chmod 0 {folder}")
    (scratch.workspace / folder).chmod(0o755)
    cli("undo")
    assert scratch.host("cat src/a") == "1\n"


async def test_a_secret_that_another_policy_recorded_comes_back_hidden(scratch, recorded):
    scratch.host("put .env $SECRET")
    async with recorded(unprotect=[".env"]) as session:
        await session.run("rm .env")
    async with recorded() as session:
        assert (await session.undo()).ok
        assert (await session.run("cat .env")).stdout == ""
    assert scratch.holds("grep -q $SECRET .env")


async def test_another_session_too_leaves_an_idle_job_out_of_it(scratch, recorded):
    async with recorded() as session, recorded() as other:
        await idle_job(session)
        scratch.host("put mine 1")
        assert [entry.kind for entry in (await other.history()).entries] == ["outside"]


def test_opening_a_closed_folder_brings_no_secret_into_the_store(scratch, cli, store):
    scratch.host("put app/.env $SECRET; put app/code 1")
    cli("run", "--history", "-c", "rm app/code; chmod 0 app")
    assert cli("undo").returncode == 0
    assert scratch.holds(f"test -e app/code && ! grep -rq $SECRET {store()}")


async def test_a_file_action_keeps_its_change_when_a_command_ends_first(
    scratch, recorded, monkeypatch
):
    async def after(recorder, operation, real=Recorder.after):
        if operation.for_history()[0] == "file":
            await command_ended.wait()
        return await real(recorder, operation)

    async def write():
        assert await eventually((scratch.workspace / "built").exists)
        written.append(await session.perform(stockade.Write("written", "")))

    command_ended, written = trio.Event(), []
    monkeypatch.setattr(Recorder, "after", after)
    async with recorded() as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            ran = await session.run(scratch.bash("touch built; await_file written"))
            command_ended.set()
        assert changes_of(await session.undo(ran.change_id)) == {"built": "deleted"}
        assert changes_of(await session.undo(written[0].change_id)) == {"written": "deleted"}
