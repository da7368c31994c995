"""Files in the workspace and in the session's private folders behave as they do anywhere."""

import os
import pwd
from pathlib import Path

import pytest

import stockade
from support.processes import eventually, python, started, through_cli
from support.scratch import listing
from support.workload import Workload, assert_ok, each


@each(
    Workload(
        "rename-and-link",
        "put a/file x; mkdir b; rename a/file b/file; ln b/file a/link; rename b a/b",
        done="test a/link -ef a/b/file",
    ),
    Workload(
        "beside-protected-files",
        """
        rename app/code lib/code; ln lib/code app/link
        rename .vscode/notes notes; mv notes .git/notes
        """,
        setup="repo; mkdir lib; put app/.env x; touch app/code; put .vscode/tasks.json {}\n"
        "touch .vscode/notes",
        done="test lib/code -ef app/link; test -e .git/notes",
    ),
    Workload("name-starting-with-dots", "put ..notes x", done="test -s ..notes"),
    Workload(
        "tar",
        "tar czf tree.tgz tree; mkdir copy; tar xpzf tree.tgz -C copy",
        setup="put tree/run x; chmod 751 tree/run; touch -d @86400 tree/run; ln -s run tree/link",
        done="test \"$(stat -Lc '%a %Y' copy/tree/link)\" = '751 86400'",
    ),
    Workload(
        "sqlite-with-a-write-ahead-log",
        python("""
            import sqlite3
            writer = sqlite3.connect("data.db", isolation_level=None)
            assert writer.execute("pragma journal_mode = wal").fetchone() == ("wal",)
            writer.execute("create table numbers as select 7")
            assert sqlite3.connect("data.db").execute("select * from numbers").fetchone() == (7,)
        """),
    ),
    Workload(
        "home-and-temp-last-for-the-session",
        'put ~/.toolrc x; put "$TMPDIR/file" x',
        then='test -s ~/.toolrc; mv "$TMPDIR/file" kept',
        done="test -s kept; test ! -e ~/.toolrc",
    ),
)
async def test_ordinary_file_work_succeeds(scratch, backend, workload):
    await workload.check(scratch, backend)


@each(
    Workload(
        "dotenv-templates",
        "cat .env.example .env.sample .env.template",
        setup="touch .env.example .env.sample .env.template",
    ),
    Workload("folder-named-dotenv", "cat .env/pyvenv.cfg", setup="put .env/pyvenv.cfg x"),
    Workload(
        "tracked-dotenv",
        "grep -q DEBUG .env; git diff --exit-code",
        setup="repo; put .env DEBUG=1; git add .env",
    ),
    Workload("own-dotenv", "put .env DEBUG=1", then="grep -q DEBUG .env; echo PORT=1 >> .env"),
    Workload("reading-settings", "grep -q x .envrc", setup="put .envrc x"),
    Workload(
        "other-editor-files",
        "put .vscode/notes.md x; put .claude/notes.md x",
        done="test -s .vscode/notes.md; test -s .claude/notes.md",
    ),
)
async def test_protections_stop_short_of_harmless_files(scratch, backend, workload):
    await workload.check(scratch, backend)


@pytest.mark.parametrize("name", [".envrc", ".vscode/tasks.json", ".git/hooks/pre-commit"])
async def test_a_file_that_the_user_makes_between_commands_is_left_alone(
    scratch, open_session, name
):
    async with open_session() as session:
        assert_ok(await session.run("true"))
        scratch.host(f"repo; put {name} mine; chmod +x {name}")
        result = await session.run(["cat", name])
    assert (result.stdout, list(result.notices)) == ("mine\n", [])
    assert (scratch.workspace / name).read_text() == "mine\n"


@pytest.mark.needs("private_tmp")
async def test_the_literal_tmp_is_writable_and_private(scratch, open_session):
    path = Path("/tmp", scratch.root.name)
    async with open_session() as session:
        assert_ok(await session.run(f"echo kept > {path}"))
        assert (await session.run(f"cat {path}")).stdout == "kept\n"
        assert not path.exists()


async def test_no_placeholder_appears_even_when_the_broker_is_killed(scratch, backend):
    scratch.host("repo; put file x; git add file; git commit -qm file")
    original = listing(scratch.workspace)
    script = "git add . && find . -mindepth 1 -printf '%P\\n' && echo listed && sleep 30"
    seen = scratch.outside / "seen"
    command = through_cli(backend, scratch.bash(script))
    with seen.open("w") as output, started(command, cwd=scratch.workspace, stdout=output):
        assert await eventually(lambda: seen.read_text().endswith("listed\n"))
        assert sorted(seen.read_text().splitlines()[:-1]) == original
        assert listing(scratch.workspace) == original
    assert listing(scratch.workspace) == original
    assert scratch.host("git status --porcelain") == ""


@pytest.mark.parametrize("spelling", ["link", "ws"])
async def test_a_workspace_behind_a_symlink_works_by_both_names(scratch, backend, spelling):
    link, folder = scratch.projects / "link", scratch.projects / spelling
    link.symlink_to(scratch.workspace)
    scratch.host('put private "$SECRET"')
    async with stockade.open_session(link, backend=backend, deny=[f"{link}/private"]) as session:
        assert_ok(await session.run(scratch.bash(f"put {folder}/a/b/new x")))
        assert_ok(await session.run("touch here", cwd=f"{folder}/a"))
        denied = await session.run(f"cat {folder}/private")
    assert listing(scratch.workspace / "a") == ["b", "b/new", "here"]
    assert denied.status in {"failed", "blocked"}
    assert scratch.secret not in denied.stdout


async def test_a_workspace_may_have_any_name(scratch, backend):
    workspace = scratch.projects / "süß, [1]: a\\b *?"
    workspace.mkdir()
    (workspace / ".env").write_text(scratch.secret)
    async with stockade.open_session(workspace, backend=backend) as session:
        assert_ok(await session.run("touch made && ! cat .env"))
    assert (workspace / "made").exists()


async def test_a_huge_denied_folder_does_not_stop_commands(scratch, open_session):
    scratch.host('put data/sample "$SECRET"; cd data; seq 20000 | xargs touch')
    async with open_session(deny=["data"]) as session:
        assert_ok(await session.run(["true"]))
        result = await session.run(["cat", "data/sample"])
    assert result.status in {"failed", "blocked"}
    assert scratch.secret not in result.stdout


async def test_the_user_is_known_and_owns_new_files(scratch, run):
    result = await run("id -un && mkdir folder && touch folder/file")
    assert_ok(result)
    assert result.stdout.strip() == pwd.getpwuid(os.getuid()).pw_name
    assert {path.stat().st_uid for path in scratch.workspace.rglob("*")} == {os.getuid()}
    scratch.host("rm -r folder")


async def test_granted_roots_can_be_used(scratch, open_session):
    scratch.host("mkdir ../build")
    build = scratch.projects / "build"
    async with open_session(read=[str(scratch.outside)], write=[str(build)]) as session:
        assert_ok(await session.run("cp ../out/canary ../build"))
    assert (build / "canary").read_text().strip() == scratch.secret


async def test_other_agents_instructions_and_worktrees_are_writable(scratch, backend):
    names = (
        "AGENTS.md .cursor/rules/a.mdc .claude/worktrees/a/file .claude/skills/a/SKILL.md"
        " .gemini/GEMINI.md .opencode/agents/a.md .github/workflows/a.yml .vscode/extensions.json"
    )
    work = f"for name in {names}; do put $name text; done"
    await Workload("", work, f"ls {names}").check(scratch, backend)
