"""`unprotect` and the path flags lift a protection from one path, and from nothing else."""

import json
import subprocess

import pytest

import stockade
from support.clients import listening_server, mcp_client, on_stdio
from support.processes import HANG_LIMIT, STOCKADE
from support.reviewers import Scripted

KEY = ".git/config/core.hooksPath"


def cli(scratch, *arguments):
    return subprocess.run(
        [STOCKADE, *map(str, arguments)],
        cwd=scratch.workspace,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=HANG_LIMIT,
        start_new_session=True,
    )


async def effects(session, capability, *names):
    return [(await session.check(capability, name)).effect for name in names]


def profile(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["version = 1", "[profiles.p]", *lines]))


@pytest.fixture
def ceiling(scratch, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(scratch.root / "admin"))
    return lambda *lines: profile(scratch.root / "admin/stockade/policy.toml", *lines)


async def test_it_lifts_one_path_for_commands_and_file_actions(open_session, scratch):
    scratch.host("put .env open; put .env.prod $SECRET; put sub/.env $SECRET")
    async with open_session(unprotect=[".env", "sub"]) as session:
        result = await session.run("cat .env .env.prod sub/.env; echo more >> .env")
        assert result.stdout == "open\n"
        assert (await session.perform(stockade.Read(".env"))).ok
        assert (await session.perform(stockade.Read("sub/.env"))).status == "denied"
    assert scratch.holds("grep -q more .env")


@pytest.mark.parametrize(
    ("path", "neighbour"),
    [
        (".envrc", ".mcp.json"),
        (".codex/config.toml", ".codex/other.toml"),
        (".git/hooks/pre-commit", ".git/hooks/pre-push"),
    ],
)
async def test_it_lifts_a_path_that_does_not_exist_yet(open_session, scratch, path, neighbour):
    scratch.host("repo")
    async with open_session(unprotect=[path]) as session:
        assert (await session.run("true")).ok
        assert not (scratch.workspace / path).exists()
        await session.run(["sh", "-c", 'for f; do echo made > "$f"; done', "-", path, neighbour])
    assert scratch.holds(f"grep -q made {path} && test ! -e {neighbour}")


async def test_it_lifts_only_default_protections_and_makes_no_root(open_session, scratch):
    scratch.host("put .env.a 1; put .env.b 1; put .env.c 1; put ~/.npmrc 1; put ~/.netrc 1")
    names = [".env.a", ".env.b", ".env.c", ".stockade.toml", "~/.npmrc", "~/.netrc"]
    names.append(str(scratch.xdg / "state/stockade"))
    limits = {"deny": [".env.a"], "read_only": [".env.b"], "hide": [".env.c"], "read": ["~/.netrc"]}
    async with open_session(unprotect=names, **limits) as session:
        assert "allow" not in await effects(session, "write", *names)
        expected = ["deny", "allow", "ask", "allow", "ask", "allow", "deny"]
        assert await effects(session, "read", *names) == expected
        told = " ".join((await session.run("true")).notices)
    for name in (".env.a", ".env.b", ".env.c", ".stockade.toml", ".npmrc"):
        assert f"{name} in `unprotect` does nothing" in told
    assert ".netrc" not in told


async def test_it_lifts_nothing_through_a_link(open_session, scratch):
    scratch.host("repo; put .env.prod $SECRET; ln -s .env.prod .env; ln -s .git/hooks build")
    async with open_session(unprotect=[".env", "build/pre-commit", ".env.local"]) as session:
        result = await session.run("ln -s .env.prod .env.local; cat .env; echo > build/pre-commit")
        assert "leads through a link" in result.notices[0]
        later = await session.run("cat .env.local")
        assert scratch.secret not in result.stdout + later.stdout and later.backend
    assert scratch.holds("test ! -e .git/hooks/pre-commit")


async def test_a_glob_is_an_error(scratch):
    with pytest.raises(stockade.PolicyError, match="no glob"):
        async with stockade.open_session(scratch.workspace, unprotect=[".env.*"]):
            pass


def test_an_untrusted_file_lifts_nothing(scratch):
    scratch.host("put .env A=1")
    profile(scratch.workspace / ".stockade.toml", 'unprotect = [".env"]')
    checked = cli(scratch, "check", "read", ".env")
    assert checked.returncode == 1 and "not trusted" in checked.stderr
    cli(scratch, "policy", "trust")
    assert cli(scratch, "check", "read", ".env").returncode == 0
    shown = cli(scratch, "policy", "show").stdout.splitlines()
    assert any(line.startswith("unprotect") and ".stockade.toml" in line for line in shown)


async def test_a_ceiling_bounds_the_key_the_flags_and_approvals(open_session, scratch, ceiling):
    scratch.host("put .env 1; put .env.prod 1")
    ceiling('unprotect = [".", ".env"]')
    async with open_session(unprotect=[".env", ".env.prod"]) as session:
        assert await effects(session, "read", ".env", ".env.prod") == ["allow", "deny"]
    assert "[ceiling]" in cli(scratch, "check", "--read", ".env.prod", "read", ".env.prod").stdout
    ceiling('approval = "never"')
    async with open_session(unprotect=[".env"]) as session:
        assert await effects(session, "read", ".env") == ["deny"]


async def test_a_child_has_at_most_its_parents_entries(open_session, scratch):
    scratch.host("put .env 1; put .env.prod 1")
    async with open_session(unprotect=[".", ".env"]) as parent:
        for settings, expected in (
            ({}, ["allow", "ask"]),
            ({"unprotect": [".env", ".env.prod"]}, ["allow", "ask"]),
            ({"unprotect": []}, ["ask", "ask"]),
        ):
            async with parent.child(**settings) as child:
                assert await effects(child, "read", ".env", ".env.prod") == expected


async def test_taking_an_entry_away_ends_the_commands_that_had_it(open_session):
    async with open_session(unprotect=[".env"]) as session:
        job = await session.start("sleep 60")
        await session.set_policy(unprotect=[])
        assert (await job.wait()).reason == "policy_narrowed"


@pytest.mark.parametrize("setup", ["repo", "true"])
async def test_a_key_of_gits_configuration_is_allowed_and_never_made(open_session, scratch, setup):
    scratch.host(setup)
    look = f"test ! -e {KEY} -a ! -d .git/config"
    async with open_session(unprotect=[KEY]) as session:
        others = ".git/config", ".git/config/core.pager"
        assert await effects(session, "write", KEY, *others) == ["allow", "ask", "ask"]
        assert (await session.run(look)).ok
    async with open_session(reviewer=Scripted(True)) as session:
        assert (await session.run(look, write=[KEY])).ok
    assert cli(scratch, "run", "--write", KEY, "-c", look).returncode == 0
    assert cli(scratch, "check", "--write", KEY, "write", KEY).returncode == 0


async def test_naming_a_protected_path_as_a_root_points_to_unprotect(open_session, scratch):
    scratch.host("repo; put .env $SECRET; mkdir src")
    async with open_session(read=[".env", ".git/config"], write=[".git/hooks", "src"]) as session:
        result = await session.run("cat .env")
    told = [notice for notice in result.notices if "does nothing" in notice]
    assert scratch.secret not in result.stdout and all("`unprotect`" in each for each in told)
    assert [each.split()[1] for each in told] == [
        f"{scratch.workspace}/{name}" for name in (".env", ".git/hooks")
    ]


def test_the_flags_mean_the_same_for_a_server_and_for_check(scratch):
    scratch.host("repo; put .env open; put notes open")
    profile(policy := scratch.root / "p.toml", 'hide = ["notes"]')
    flags = ["--policy", str(policy), "--read", ".env", "--read", "notes", "--write", ".git/config"]
    line = "cat .env notes; echo no >> .env; git config alias.a status"
    assert cli(scratch, "run", *flags, "-c", line).stdout == "open\nopen\n"
    assert scratch.holds("git config --unset alias.a")
    with on_stdio(scratch.workspace, *flags) as rpc:
        rpc.call("initialize")
        assert rpc.call("perform", action="run", command=line)["stdout"] == "open\nopen\n"
        assert rpc.call("perform", action="read", path=".env")["status"] == "ok"
    assert scratch.holds("git config alias.a && ! grep no .env")
    codes = [cli(scratch, "check", *flags, each, ".env").returncode for each in ("read", "write")]
    assert codes == [0, 1]


async def test_a_flag_of_the_mcp_server_lifts_reading_only(scratch):
    scratch.host("put .env open; put .env.prod $SECRET")
    async with mcp_client(scratch.workspace, "--read", ".env") as client:
        ran = await client.call_tool("run", {"command": "cat .env .env.prod; echo no >> .env"})
        assert not (await client.call_tool("read", {"path": ".env"})).is_error
    assert ran.structured_content["stdout"] == "open\n"
    assert "workspace: .env.prod." in ran.content[0].text and scratch.host("cat .env") == "open\n"


@pytest.mark.parametrize("settings", [{"hide": [".env"]}, {"unprotect": []}])
def test_a_client_can_give_up_what_the_servers_flag_lifts(scratch, settings):
    scratch.host("put .env $SECRET")
    with on_stdio(scratch.workspace, "--read", ".env") as rpc:
        rpc.call("initialize", settings=settings)
        result = rpc.call("perform", action="run", command="cat .env")
    assert result["backend"] and scratch.secret not in result["stdout"]


def test_a_flag_is_no_reviewer(scratch):
    scratch.host("put ~/.npmrc 1")
    done = cli(scratch, "run", "--json", "--workspace-edit", "--read", "~/.npmrc", "true")
    assert json.loads(done.stdout)["reason"] == "no_reviewer"


async def test_the_first_result_names_the_hidden_files(open_session, scratch):
    async with open_session() as session:
        assert (await session.run("true")).notices == []
    scratch.host("for name in a/.env .env .env.b .env.c .env.d .env.example; do put $name 1; done")
    async with open_session(unprotect=[".env.b"]) as session:
        (notice,) = (await session.perform(stockade.Read(".env.b"))).notices
        assert ": .env, .env.c, .env.d and 1 more." in notice and "`unprotect`" in notice
        assert (await session.run("true")).notices == []


def test_run_prints_the_hidden_files_also_through_a_server(scratch):
    scratch.host("put .env 1")
    assert "Hidden in this workspace: .env." in cli(scratch, "run", "true").stderr
    with listening_server(scratch.workspace, path := scratch.root / "socket"):
        assert "workspace: .env." in cli(scratch, "run", "--connect", path, "true").stderr


INSTALL = """set -e; hook=.git/hooks/pre-commit
if test -e $hook && ! grep -q ours $hook; then mv $hook $hook.legacy; fi
echo ours > $hook; chmod +x $hook"""


@pytest.mark.needs("prevents_creation")
def test_a_hook_is_installed_with_the_advised_flag_and_no_other_is_touched(scratch, backend):
    scratch.host("repo; put .git/hooks/pre-push theirs")
    run = ["run", "--backend", backend]
    advised = cli(scratch, *run, "-c", INSTALL).stderr.rpartition("allow it with ")[2].split()
    assert advised == ["--write", f"{scratch.workspace}/.git/hooks/pre-commit"]
    others = """cd .git; echo x > hooks/post-merge; echo x >> hooks/pre-push; rm hooks/pre-push
    chmod +x hooks/pre-push; mv hooks/pre-commit hooks/post-commit; mv hooks away; true"""
    for _ in ("missing", "present"):
        assert cli(scratch, *run, *advised, "-c", INSTALL).returncode == 0
        assert cli(scratch, *run, *advised, "-c", others).returncode == 0
        hooks = scratch.host("cd .git/hooks; grep '' $(ls | grep -v sample)")
        assert hooks == "pre-commit:ours\npre-push:theirs\n"
        assert scratch.holds("test -x .git/hooks/pre-commit -a ! -x .git/hooks/pre-push")
    assert cli(scratch, *run, *advised, "rm", ".git/hooks/pre-commit").returncode == 0


@pytest.mark.needs("prevents_creation")
@pytest.mark.parametrize("top", [".", "new"])
async def test_one_key_or_hook_can_be_set_even_in_a_new_repository(open_session, scratch, top):
    scratch.host("repo")
    async with open_session(unprotect=[f"{top}/{KEY}", f"{top}/.git/hooks/pre-push"]) as session:
        line = f"test -d {top} || git init -q {top}; cd {top}; git config core.pager x"
        await session.run(f"{line}; echo 1 > .git/hooks/pre-push; git config core.hooksPath h")
    assert scratch.holds(f"cd {top}; git config core.hooksPath && ! git config core.pager")
    assert scratch.holds(f"test -s {top}/.git/hooks/pre-push")


@pytest.mark.needs("prevents_creation")
async def test_a_hooks_folder_that_a_command_has_just_named_can_be_filled(open_session, scratch):
    """Husky sets the key first, and a scan may then protect the folder before it has been made."""
    scratch.host("repo")
    fill = "mkdir -p .husky/_ && echo : > .husky/_/post-merge"
    async with open_session(unprotect=[KEY, ".husky", ".husky/_"]) as session:
        assert (await session.run("git config core.hooksPath .husky/_")).ok
        assert (await session.run(fill)).ok
    async with open_session() as session:
        assert (await session.run(fill)).status == "blocked"
