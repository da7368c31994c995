"""`stockade check` and `stockade policy`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from stockade.broker.cli.group import dispatch
from support.processes import HANG_LIMIT, STOCKADE

POLICY = """
[profiles.dev]
read = ["../out"]
deny = ["private"]
hosts = ["a.test"]
env = ["TOKEN=not-for-show"]
limits.memory = "1K"
commands = [{prefix = ["git", "push"], effect = "ask"}]
"""


@pytest.fixture
def cli(scratch, monkeypatch, capsys):
    monkeypatch.chdir(scratch.workspace)
    monkeypatch.setattr("gc.freeze", lambda: None)
    (scratch.workspace / "dev.toml").write_text(POLICY)
    return lambda *arguments: (dispatch(list(arguments)), *capsys.readouterr())


@pytest.mark.parametrize(
    ("arguments", "effect", "reason"),
    [
        (["write", "new/file"], "allow", "in_scope"),
        (["read", "../out/canary"], "allow", "in_scope"),
        (["write", "../out/canary"], "ask", "outside_roots"),
        (["read", "private/a"], "deny", "denied_path"),
        (["write", "dev.toml"], "deny", "policy_file"),
        (["write", "a", "--readonly"], "deny", "profile_read_only"),
        (["run", "ls && git push"], "ask", "command_rule"),
        (["run", "--", "git", "push", "-f"], "ask", "command_rule"),
        (["run", "git push", "--approval", "never"], "deny", "approval_never"),
        (["connect", "A.test."], "allow", "host_rule"),
        (["connect", "a.test:22"], "ask", "unlisted_host"),
    ],
)
def test_check_explains_and_exits_zero_only_on_allow(cli, arguments, effect, reason):
    code, out, _ = cli("check", "--policy", "dev.toml", "--json", *arguments)
    found = json.loads(out)
    assert (found["effect"], found["reason"], code) == (effect, reason, int(effect != "allow"))
    assert found["rule"] and found["resource"]
    assert cli("check", "--policy", "dev.toml", *arguments)[1].startswith(f"{effect} [{reason}] ")


@pytest.mark.parametrize(
    "arguments",
    [
        ["read", ""],
        ["read", "a", "b"],
        ["connect", "a.test@b.test"],
        ["run", "ls", "--policy", "missing.toml"],
    ],
)
def test_check_refuses_a_bad_question(cli, arguments):
    code, out, err = cli("check", *arguments)
    assert (code, out, bool(err)) == (125, "", True)


def test_check_prints_no_control_character(cli):
    assert "\a" not in cli("check", "read", "a\ab")[1]


def test_show_gives_each_values_source_and_no_variables_value(scratch, cli):
    arguments = ("policy", "show", "--policy", "dev.toml", "--allow-host", "b.test")
    rows = json.loads(cli(*arguments, "--json")[1])["values"]
    sources = {(row["key"], row["value"]): row["source"] for row in rows}
    for row in [
        ("read", str(scratch.outside)),
        ("deny", f"{scratch.workspace}/private"),
        ("env", "TOKEN"),
        ("limits.memory", 1024),
        ("commands", "ask git push"),
    ]:
        assert sources[row] == f"{scratch.workspace}/dev.toml [dev]"
    assert (sources["hosts", "b.test"], sources["outside", "ask"]) == ("flags", "default")
    text = cli(*arguments)[1]
    assert "TOKEN" in text and "not-for-show" not in text + str(rows)


def test_a_workspace_file_grants_between_trust_and_its_revocation(scratch, cli):
    (scratch.workspace / ".stockade.toml").write_text(POLICY)
    code, _, err = cli("check", "connect", "a.test")
    assert code == 1 and "stockade policy trust" in err
    assert cli("policy", "trust")[0] == 0
    assert cli("check", "connect", "a.test")[::2] == (0, "")
    assert cli("policy", "trust", "--revoke")[0] == 0
    assert cli("check", "connect", "a.test")[0] == 1


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("[broken")])
def test_trust_can_be_revoked_while_the_file_is_broken_or_gone(scratch, cli, spoil):
    local = scratch.workspace / ".stockade.toml"
    local.write_text(POLICY)
    cli("policy", "trust")
    spoil(local)
    local.write_text(POLICY)
    assert cli("check", "connect", "a.test")[0] == 0  # the record outlives the file
    spoil(local)
    assert cli("policy", "trust", "--revoke")[:2] == (0, f"{local} is no longer trusted.\n")
    local.write_text(POLICY)
    assert cli("check", "connect", "a.test")[0] == 1


def test_a_stray_space_in_a_path_is_an_error(scratch, cli):
    (scratch.workspace / "dev.toml").write_text(POLICY.replace('"private"', '" private"'))
    code, _, err = cli("check", "--policy", "dev.toml", "read", "private")
    assert code == 125 and "dev.deny: ' private' begins or ends" in err


def test_a_name_that_really_has_outer_spaces_can_be_denied(scratch, cli):
    (scratch.workspace / "dev.toml").write_text(POLICY.replace('"private"', '"./ a /"'))
    codes = [cli("check", "--policy", "dev.toml", "read", name)[0] for name in (" a ", "a")]
    assert codes == [1, 0]


def test_a_path_that_the_locale_cannot_spell_is_an_error_with_a_remedy(scratch):
    policy = scratch.workspace / "dev.toml"
    policy.write_text(POLICY.replace("private", "privé"), encoding="utf-8")

    def check(utf8):
        argv = [STOCKADE, "check", "--cwd", scratch.workspace, "--policy", policy, "read", "a"]
        env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": utf8}
        return subprocess.run(argv, env=env, capture_output=True, timeout=HANG_LIMIT)

    refused = check("0")
    assert refused.returncode == 125 and b"PYTHONUTF8=1" in refused.stderr
    assert check("1").returncode == 0


def test_the_published_schema_is_the_current_one(cli):
    published = Path(__file__).parents[2] / "docs/policy.schema.json"
    assert json.loads(cli("policy", "schema")[1]) == json.loads(published.read_text()), (
        "run: stockade policy schema > docs/policy.schema.json"
    )
