"""`stockade policy import`, judged by what the imported policy decides."""

import fnmatch
import json
import random
import tomllib
from pathlib import Path

import pytest

from stockade.broker.cli.group import dispatch
from stockade.policy.profiles import Effect

CODEX = """
sandbox_mode = "workspace-write"
model = "not-for-show"
[sandbox_workspace_write]
writable_roots = ["~/lib"]
network_access = true
"""
PERMISSIONS = """
default_permissions = "dev"
[permissions.base]
extends = ":workspace"
network = { enabled = true, domains = { "**.a.test" = "allow", "up*.x.a.test" = "deny" } }
[permissions.dev]
extends = "base"
filesystem.":workspace_roots" = { vendor = "read", "**/*.{pem,key}" = "deny" }
"""
RULES = """
VERBS = ["push", "fetch"]
prefix_rule(pattern = ["git", VERBS], decision = "prompt")
prefix_rule(["rm"], "forbidden")
prefix_rule(pattern = ["make"])
network_rule(host = "b.test", protocol = "https", decision = "deny")
"""
UNTRUSTED = 'sandbox_mode = "danger-full-access"\napproval_policy = "untrusted"'
SRT = {
    "filesystem": {"allowWrite": ["."], "denyWrite": ["vendor"], "denyRead": ["private"]},
    "network": {"allowedDomains": ["*.a.test"], "deniedDomains": ["up.a.test"]},
}
READ_HOOK = {"hooks": {"PreToolUse": [{"matcher": "Read", "hooks": []}]}}


def claude(mode="acceptEdits", **rules):
    return {"permissions": {"defaultMode": mode, **rules}}


@pytest.fixture
def cli(scratch, monkeypatch, capsys):
    monkeypatch.chdir(scratch.workspace)
    monkeypatch.setattr("gc.freeze", lambda: None)
    return lambda *arguments: (dispatch(list(arguments)), *capsys.readouterr())


def save(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


@pytest.fixture
def imported(cli):
    def imported(*contents):
        names = [save(f"source{index}", content) for index, content in enumerate(contents)]
        code, _, errors = cli("policy", "import", *names, "-o", "new.toml", "--force")
        assert code == 0, errors

        def effect(question):
            out = cli("check", "--policy", "new.toml", "--json", *question.split(" ", 1))[1]
            return Effect(json.loads(out)["effect"])

        return effect

    return imported


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([CODEX], {"write a": "allow", "write .git/x": "deny", "connect a.test": "ask"}),
        (['approval_policy = "never"'], {"write a": "deny", "read a": "allow"}),
        ([PERMISSIONS], {"write a": "allow", "write vendor/a": "deny", "read d/a.key": "deny"}),
        ([PERMISSIONS], {"connect a.test": "allow", "connect up1.x.a.test": "deny"}),
        ([PERMISSIONS.replace("enabled", 'mode = "limited", enabled')], {"connect a.test": "ask"}),
        ([RULES], {"run git fetch": "ask", "run rm x": "deny", "connect b.test": "deny"}),
        ([UNTRUSTED, RULES], {"run make": "ask", "write a": "deny"}),
        ([SRT], {"write a": "allow", "write vendor/a": "deny", "read private/a": "deny"}),
        ([SRT], {"connect x.a.test": "allow", "connect up.a.test": "deny"}),
        ([SRT], {"write d/.git/hooks/x": "deny", "write d/.git/config": "deny"}),
        ([{"filesystem": {"allowWrite": ["."]}}], {"write d/.git/index": "allow"}),
        ([claude(allow=["Read(~/docs/**)"])], {"read ~/docs/a": "allow"}),
        ([claude(allow=["Read(~/docs/**)"]) | READ_HOOK], {"read ~/docs/a": "deny"}),
        ([{"filesystem": {}}], {"write a": "deny", "run ls": "allow", "connect a.test": "deny"}),
        ([claude("default", allow=["Bash(ls:*)"])], {"write a": "deny", "run ls -l": "allow"}),
        ([claude(deny=["Read(*.pem)"])], {"write a": "allow", "read d/e/a.pem": "deny"}),
        ([claude(allow=["Bash"]), claude(deny=["Bash(rm *)"])], {"run ls": "allow"}),
        ([claude("plan", allow=["Edit"])], {"write a": "deny"}),
        ([{"default_access_mode": "workspace-edit"}], {"write a": "allow", "run ls": "ask"}),
        ([SRT, PERMISSIONS], {"connect a.test": "deny", "connect y.a.test": "allow"}),
    ],
)
def test_the_imported_policy_decides_as_the_source_or_more_strictly(imported, sources, expected):
    effect = imported(*sources)
    assert {question: effect(question) for question in expected} == expected


@pytest.mark.parametrize("seed", range(25))
def test_random_claude_rules_are_never_widened(imported, seed):
    subjects = {
        ("Bash", "run"): ["git", "git push", "git push -f", "gitk", "rm -f"],
        ("WebFetch", "connect"): ["a.test", "x.a.test", "xy.a.test"],
    }
    pool = [
        *(f"Bash({s})" for s in ("git *", "git*", "git push", "git push *", "* -f", "git * -f")),
        *(f"WebFetch(domain:{s})" for s in ("a.test", "*.a.test", "x*.a.test", "x.a.test", "*")),
        "Bash(*)",
    ]
    chance = random.Random(seed)
    rules = {e: chance.sample(pool, chance.randint(0, 6 if e == "allow" else 2)) for e in Effect}
    mode = chance.choice(["default", "acceptEdits", "dontAsk", "bypassPermissions"])
    usual = {"dontAsk": Effect.DENY, "bypassPermissions": Effect.ALLOW}.get(mode, Effect.ASK)
    effect = imported(claude(mode, **rules))
    for (tool, capability), resources in subjects.items():
        for resource in resources:
            call = f"{tool}({'domain:' * (tool == 'WebFetch')}{resource})"
            matching = [
                e.strictness
                for e, listed in rules.items()
                for rule in listed
                if fnmatch.fnmatchcase(call, rule) or call == rule.replace(" *)", ")")
            ]
            least = max(matching, default=usual.strictness)
            assert effect(f"{capability} {resource}").strictness >= least, (call, mode, rules)


@pytest.mark.parametrize("seed", range(25))
def test_random_codex_paths_are_never_widened(imported, scratch, monkeypatch, seed):
    home = scratch.workspace.parent / "person"
    (work := home / "work").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(work)
    places = {":root": Path("/"), "~": home, "~/": home, "~/lib": home / "lib"}
    places |= {":workspace_roots": work, ".": work, "a": work / "a", "a/b": work / "a/b"}
    chance, levels = random.Random(seed), ["write", "read", "deny"]
    entries = {key: chance.choices(levels, [3, 2, 1])[0] for key in chance.sample([*places], 4)}
    lines = (f'"{key}" = "{access}"' for key, access in entries.items())
    effect = imported('default_permissions = "p"\n[permissions.p.filesystem]\n' + "\n".join(lines))
    for folder in (home, home / "lib", work, work / "a", work / "a/b"):
        covering = [
            (len(places[key].parts), levels.index(access))
            for key, access in entries.items()
            if folder.is_relative_to(places[key])
        ]
        _, level = max(covering, default=(0, 2))  # the deepest entry wins, and then the narrowest
        for capability in ["write", "read"][:level]:
            assert effect(f"{capability} {folder}/x") is not Effect.ALLOW, (folder, entries)


def test_a_codex_profile_keeps_the_filter_on_variables(cli):
    content = """
    profile = "p"
    shell_environment_policy.exclude = ["LANG"]
    profiles.p.shell_environment_policy.inherit = "all"
    """
    out = cli("policy", "import", save("config.toml", content))[1]
    assert tomllib.loads(out)["profiles"]["imported"]["env"] == ["LANG="]


def test_an_empty_source_is_pointed_out(cli):
    assert "a.rules: the file is empty" in cli("policy", "import", save("a.rules", "\n"))[2]


@pytest.mark.parametrize("content", [CODEX, RULES, json.dumps(SRT, indent=1)])
def test_the_output_repeats_also_for_a_file_saved_on_windows(cli, content):
    first = cli("policy", "import", save("source", content))
    assert first[0] == 0 and "not-for-show" not in first[1] + first[2]
    Path("source").write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli("policy", "import", "source") == first
    assert json.loads(cli("policy", "import", "source", "--json")[1])["policy"] == first[1]


def test_what_is_left_out_is_listed_and_cannot_become_toml(cli):
    key = "x\n[profiles.more]\r\x1b"
    _, out, errors = cli("policy", "import", save("s", {key: 1}), "--from", "cassady")
    assert tomllib.loads(out)["profiles"] == {"imported": {"extends": "read-only"}}
    assert all(r"x\n[profiles.more]\r\x1b: not carried over" in text for text in (out, errors))


def test_neither_the_source_nor_another_file_is_overwritten(cli):
    Path("link").symlink_to(save("source", CODEX))
    assert cli("policy", "import", "source", "-o", "link", "--force")[0] == 125
    assert cli("policy", "import", "source", "-o", save("other", "mine"))[0] == 125
    assert (Path("source").read_text(), Path("other").read_text()) == (CODEX, "mine")
    assert cli("policy", "import", "source", "-o", "other", "--force")[0] == 0
    assert cli("policy", "import", "source", "-o", "other")[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.toml", 'sandbox_mode = "wide"', "sandbox_mode"),
        ("config.toml", 'default_permissions = "a"\npermissions.a.extends = "a"', "a.extends"),
        ("a.json", claude(deny="Bash"), "permissions.deny"),
        ("a.json", claude(deny=["Bash(rm"]), "permissions.deny[0]"),
        ("a.json", {"filesystem": {"denyRead": ["\ud800"]}}, "filesystem.denyRead[0]"),
        ("a.json", '{"network": {}, "network": {}}', "twice"),
        ("a.json", {"filesystem": {"denyWrite": [" vendor "]}}, "filesystem.denyWrite[0]"),
        ("a.json", '{"network": {},}', "trailing commas"),
        ("a.json", "", "empty"),
        ("a.json", "{}", "--from"),
        ("a.rules", 'open("ran", "w")', "line 1"),
        ("a.rules", '\nprefix_rule(pattern=[open("ran", "w")])', "line 2"),
        ("a.rules", 'prefix_rule(["rm"], decison="forbidden")', "decison"),
    ],
)
def test_bad_input_names_the_file_and_the_key(cli, name, content, cause):
    code, out, errors = cli("policy", "import", save(name, content))
    assert (code, out) == (125, "")
    assert name in errors and cause in errors
    assert not Path("ran").exists()
