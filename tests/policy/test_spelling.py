"""Paths and globs as people spell them, and the warnings for spellings that mislead."""

import json
import re
import subprocess
import sys

import pytest

from stockade.policy.errors import PolicyError
from stockade.policy.loading.source import RootSource
from stockade.policy.scan.environment import HostEnvironment
from support.policies import decision, load
from support.processes import HANG_LIMIT, STOCKADE


def warnings(scratch, **settings):
    source = RootSource(
        HostEnvironment.current(), str(scratch.workspace), None, settings, None, False
    )
    return source.load(None).warnings


def is_denied(scratch, entry, path):
    where = scratch.home / path[2:] if path.startswith("~/") else scratch.workspace / path
    return decision(load(scratch, deny=[entry]), "read", where).reason == "denied_path"


@pytest.mark.parametrize(
    ("entry", "covered", "spared"),
    [
        ("**/*.{pem,key}", "a.pem certs/b.key", "a.crt"),
        ("{secrets,certs}", "secrets/a certs/a", "src/a"),
        ("{a/{b,c},d/*.e}", "a/b a/c d/x.e", "a/d d/x.f"),
        ("key{1..3}", "key1 key3", "key4"),
        ("{,data}", "data", "src"),
        ("$HOME/private", "~/private/a", "~/public private"),
        ("${HOME}/{a,b}/*.key", "~/a/x.key ~/b/x.key", "~/c/x.key"),
        ("{$HOME,.}/private", "~/private private", "public"),
        ("*/../secrets", "secrets/a", "src/secrets"),
        ("*/*/../b", "a/b", "b a/c/b"),
        ("**/./a.pem", "a.pem certs/a.pem", "b.pem"),
        ("src/**/../a.pem", "a.pem src/a.pem src/b/a.pem", "b.pem"),
        ("src/**/**/*.key", "src/a.key src/b/c/a.key", "a.key"),
        ("{{project.name}}/secret", "{{project.name}}/secret", "project.name/secret"),
        ("**/{a,b}.txt", "src/{a,b}.txt src/a.txt", "src/c.txt"),
    ],
)
def test_an_entry_covers_what_it_seems_to(scratch, entry, covered, spared):
    paths = [*covered.split(), *spared.split()]
    assert [path for path in paths if is_denied(scratch, entry, path)] == covered.split()
    assert not warnings(scratch, deny=[entry])


def test_a_name_that_looks_expandable_is_protected_and_disarms_nothing(scratch):
    scratch.host("mkdir '{a,b}' '$HOME'")
    assert is_denied(scratch, "{a,b}", "{a,b}/x")
    assert is_denied(scratch, "{a,b}", "a/x")
    assert is_denied(scratch, "$HOME/x", "$HOME/x")
    assert is_denied(scratch, "$HOME/x", "~/x")
    assert not is_denied(scratch, "$HOMEWORK", "~/WORK")


def test_roots_take_home_but_no_braces(scratch):
    scratch.host("mkdir ~/docs ~/data ~/a")
    policy = load(scratch, read=["$HOME/docs", "~/{a,b}"], write=["${HOME}/data"])
    assert decision(policy, "read", scratch.home / "docs/x").effect == "allow"
    assert decision(policy, "write", scratch.home / "data/x").effect == "allow"
    assert decision(policy, "read", scratch.home / "a/x").effect == "ask"


@pytest.mark.parametrize(
    "entries",
    [
        ["{a,b}" * 200],
        ["{1..99999999999}"],
        ["{a," * 1000 + "}" * 1000],
        ["{a,b}" + "x" * 100_000],
        [f"{number}-{{1..256}}" for number in range(10_000)],
    ],
    ids=["product", "range", "nested", "long", "many"],
)
def test_braces_past_the_limit_are_refused(scratch, entries):
    with pytest.raises(PolicyError, match=r"`hide`: .*more than (256|10000) paths") as error:
        load(scratch, hide=entries)
    assert len(str(error.value)) < 500
    file = scratch.outside / "policy.toml"
    file.write_text(f"[profiles.unused]\nhide = {json.dumps(entries)}")
    with pytest.raises(PolicyError, match=r"policy.toml: profiles.unused.hide: "):
        load(scratch, "read-only", file)


@pytest.mark.parametrize(
    ("entry", "missed"),
    [
        ("*.pem", "certs/a.pem"),
        ("*.{pem,key}", "certs/a.key"),
        (".env*", "app/.env.local"),
        ("*secret*/**", "app/secrets/a"),
        ("**.pem", "certs/a.pem"),
        ("certs/**.pem", "certs/old/a.pem"),
        ("certs**/a.pem", "certs/old/a.pem"),
        ("**/*.{pem, key}", "a.key"),
        ("/secrets", "secrets/a"),
        ("/secrets/**/*.key", "secrets/a/b.key"),
        ("/*.pem", "a.pem"),
        ("/etc", "etc/a"),
    ],
)
def test_a_misleading_entry_keeps_its_meaning_and_the_advised_one_works(scratch, entry, missed):
    scratch.host("mkdir etc")
    assert not is_denied(scratch, entry, missed)
    (warning,) = warnings(scratch, deny=[entry])
    advised = re.findall(r"'([^']+)'", warning.partition("; write ")[2])
    assert is_denied(scratch, advised[0], missed)
    assert not warnings(scratch, deny=advised)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"deny": ["!public.pem"]}, "no exception"),
        ({"hide": ["$XDG_DATA_HOME/keys"]}, "'$XDG_DATA_HOME' as plain text"),
        ({"read_only": ["~alice/keys"]}, "'~alice' as plain text"),
        ({"read": ["/home/${USER}/docs"]}, "'${USER}' as plain text"),
        ({"read": ["~/docs/**"]}, "write '~/docs'"),
        ({"write": ["../{a,b}"]}, "name each path"),
    ],
)
def test_what_is_not_expanded_gives_a_warning(scratch, settings, said):
    (warning,) = warnings(scratch, **settings)
    assert said in warning


def test_plain_entries_give_no_warning(scratch):
    scratch.host("mkdir '[id]' '$LOCALE'")
    entries = ["secrets/", ".env", "*", "[id]", "$LOCALE", "/etc/ssl", "/**/.env", "/", "a/*.pem"]
    assert not warnings(scratch, read_only=entries, read=["~/missing"])


def test_many_warnings_are_summed_up(scratch):
    said = warnings(scratch, deny=[f"*.{number}" for number in range(50)])
    assert len(said) == 11
    assert said[-1].startswith("40 more")


@pytest.mark.parametrize(
    "prefix", [["git push"], ["git", "push origin"], ["git", "push", "*"], ["git push:*"]]
)
def test_a_prefix_that_is_not_split_into_words_gives_the_one_that_works(scratch, prefix):
    def effect(words):
        policy = load(scratch, commands=[{"prefix": words, "effect": "deny"}])
        return decision(policy, "run", "git push origin main").effect

    (warning,) = warnings(scratch, commands=[{"prefix": prefix, "effect": "deny"}])
    assert effect(prefix) == "allow"
    assert effect(json.loads(warning.partition("; write ")[2][:-1])) == "deny"


def test_a_word_may_rightly_hold_a_space(scratch):
    scratch.host("touch 'my tool'")
    prefixes = [["sh", "-c", "make all"], [f"{scratch.workspace}/my tool"]]
    assert not warnings(scratch, commands=[{"prefix": p, "effect": "ask"} for p in prefixes])


@pytest.mark.parametrize("words", ["run -- true", "check read a", "policy show"])
def test_the_command_line_warns_and_names_the_file(scratch, words):
    (scratch.workspace / ".stockade.toml").write_text(
        '[profiles.dev]\ndeny = ["*.pem\\u001b[2J"]\n'
        'commands = [{ prefix = ["git push"], effect = "ask" }]'
    )
    process = subprocess.run(
        [STOCKADE, *words.split()],
        cwd=scratch.workspace,
        capture_output=True,
        text=True,
        timeout=HANG_LIMIT,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count(".stockade.toml [dev]: In `") == 2
    assert "'**/*.pem" in process.stderr
    assert '["git", "push"]' in process.stderr
    assert "\x1b" not in process.stderr


async def test_sessions_and_their_children_enforce_braces_and_warn(scratch, open_session):
    scratch.host("put certs/a.key a; put ~/docs/b b; put c.crt c; put certs/d.p12 d")
    line = scratch.bash("cat certs/a.key $HOST_HOME/docs/b c.crt certs/d.p12")
    settings = {"read": ["$HOME/docs"], "deny": ["**/*.{pem,key}", "*.p12"]}
    async with open_session(**settings) as session:
        result = await session.run(line)
        assert result.stdout.split() == ["b", "c", "d"]
        assert any("'**/*.p12'" in notice for notice in result.notices)
        async with session.child(deny=["*.{crt,der}", "${HOME}/docs/b"]) as child:
            result = await child.run(line)
        assert result.stdout.split() == ["d"]
        assert any("'**/*.{crt,der}'" in notice for notice in result.notices)


def test_a_virtual_environment_in_the_workspace_is_warned_of(scratch, monkeypatch):
    assert not warnings(scratch)
    monkeypatch.setattr(sys, "prefix", f"{scratch.workspace}/.venv")
    (warning,) = warnings(scratch)
    assert f"installed in the writable folder {scratch.workspace}," in warning
