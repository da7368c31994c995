"""What the command line says about `http` and `git` rules, and whether its advice works."""

import json
import shlex
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

import stockade
from stockade.broker.audit.log import AuditLog
from stockade.broker.cli import advice, check, policy, suggestion
from stockade.broker.events import Request
from stockade.broker.result import Denial, DenialKind, Evidence
from stockade.broker.terminal.reviewer import question
from support import advised
from support.clients import on_stdio
from support.loopback_names import named_server, requests_at
from support.processes import STOCKADE
from support.reviewers import Scripted

REMOTE = "https://code.test/me/app.git"
RULES = f"""
http = [
    {{ host = "api.test", methods = ["POST"], path = "/pulls", effect = "allow" }},
    {{ host = "api.test", path = "/admin/**", effect = "deny" }},
    {{ host = "api.test", path = "/billing", effect = "ask" }},
]
git = [{{ remote = "{REMOTE}", push = ["agent/*"] }}]
"""


def write_policy(path, keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"version = 1\n[profiles.dev]\n{keys}")
    return str(path)


@pytest.fixture
def rules(scratch, monkeypatch):
    monkeypatch.chdir(scratch.workspace)
    return write_policy(scratch.outside / "rules.toml", RULES)


@pytest.fixture
def server(scratch, monkeypatch):
    with named_server(scratch, monkeypatch) as server:
        yield server


@pytest.fixture
def no_look_ups(monkeypatch):
    async def glance(*arguments):
        return []

    monkeypatch.setattr("stockade.broker.network.dialler.Dialler.glance", glance)


def invoke(command, *arguments):
    return CliRunner().invoke(command, arguments, standalone_mode=False)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("http post https://api.test/pulls?a=b", "allow [http_rule] The request POST https://api"),
        ("http GET https://api.test/admin/keys", "deny [http_rule]"),
        ("--allow-host api.test http GET https://api.test/", "ask [unlisted_request]"),
        ("--download-host a.test --download-host b.test http GET https://b.test/", "allow ["),
        ("--download-host a.test http PUT https://a.test/x", "ask [unlisted_request]"),
        ("connect api.test", "allow [inspected_host] Connecting to api.test:443 is allowed: each"),
        ("fetch git@code.test:me/app", "allow [git_rule]"),
        ("fetch https://code.test/me/other", "ask [unlisted_remote]"),
        (f"push {REMOTE} agent/fix", "allow [git_rule]"),
        (f"push {REMOTE} main", "ask [unlisted_ref] Git's request to push refs/heads/main to"),
        (f"push {REMOTE} refs/tags/agent/v1", "ask [unlisted_ref]"),
        (f"push {REMOTE} agent/fix --delete", "ask [unlisted_ref] Git's request to delete"),
    ],
)
def test_check_judges_requests_fetches_and_pushes(rules, no_look_ups, line, said):
    done = invoke(check.command, "--policy", rules, *line.split())
    assert done.stdout.startswith(said)
    assert done.return_value == (0 if said.startswith("allow") else 1)


def test_check_knows_that_an_http_rule_can_stop_a_fetch(scratch, rules, no_look_ups):
    keys = f'git = [{{remote = "{REMOTE}"}}]\nhttp = [{{host = "code.test", effect = "deny"}}]'
    file = write_policy(scratch.outside / "both.toml", keys)
    assert invoke(check.command, "--policy", file, "fetch", REMOTE).stdout.startswith("deny [")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("http https://a.test/", "takes METHOD URL"),
        ("http GET a.test", "no http:// or https:// URL"),
        ("http GET https://a.test/%2e%2e/x", "dot segment"),
        ("fetch origin", "nor HOST:PATH"),
        (f"push {REMOTE}", "takes REMOTE BRANCH"),
        (f"push {REMOTE} a..b", "is no branch"),
        (f"fetch {REMOTE} --delete", "only with `check push`"),
        ("--download-host https://a.test connect a.test", "is no host rule"),
    ],
)
def test_check_names_what_is_wrong_with_its_arguments(rules, line, problem):
    assert problem in str(invoke(check.command, *line.split()).exception)


def test_a_json_rpc_client_can_check_them(scratch, rules):
    with on_stdio(scratch.workspace, "--policy", rules, "--download-host", "a.test") as rpc:
        for capability, resource, effect in (
            ("http", "GET https://a.test/x", "allow"),
            ("http", "GET https://api.test/admin", "deny"),
            ("git", f"fetch {REMOTE}", "allow"),
            ("git", f"push refs/heads/agent/a to {REMOTE}", "allow"),
            ("git", f"delete refs/heads/agent/a from {REMOTE}", "ask"),
        ):
            assert rpc.call("check", capability=capability, resource=resource)["effect"] == effect
        for capability, resource in (
            ("http", f"fetch {REMOTE} now"),
            ("http", ["GET", "https://a.test/"]),
            ("git", "GET https://a.test/"),
            ("git", "a.test:443"),
            ("git", f"push main to {REMOTE}"),
        ):
            assert rpc.error("check", capability=capability, resource=resource) == -32602


def test_show_cites_the_layer_from_which_each_rule_counts(scratch, rules, monkeypatch):
    download = '{ host = "a.test", methods = ["GET", "HEAD"], effect = "allow" }'
    bounds = f'http = [{download}]\ngit = [{{ remote = "{REMOTE}", push = ["*"] }}]'
    ceiling = write_policy(scratch.outside / "admin/stockade/policy.toml", bounds)
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(scratch.outside / "admin"))
    untrusted = f'http = [{download}, {{ host = "127.0.0.1:9", effect = "ask" }}]'
    local = write_policy(scratch.workspace / ".stockade.toml", untrusted)
    route = '{ name = "api", upstream = "https://api.test", transparent = true, secret_command = '
    write_policy(
        scratch.outside / "rules.toml", f'{RULES}credentials = [{route}["echo", "a b"] }}]'
    )
    flags = "--policy", rules, "--download-host", "a.test", "--json"
    done = subprocess.run([STOCKADE, "policy", "show", *flags], capture_output=True, text=True)
    rows = [tuple(row.values()) for row in json.loads(done.stdout)["values"]]
    for row in (
        ("http", "allow GET,HEAD a.test/**", "flags"),
        ("http", "deny * api.test/admin/**", f"{rules} [dev]"),
        ("http", "deny * 127.0.0.1:9/**", f"{local} [dev]"),
        ("git", f"{REMOTE} push agent/*", f"{rules} [dev]"),
        ("at most: http", ["allow GET,HEAD a.test/**"], f"{ceiling} (ceiling)"),
        ("at most: git", [f"{REMOTE} push *"], f"{ceiling} (ceiling)"),
    ):
        assert row in rows
    routes = [value for key, value, _ in rows if key == "credentials"]
    assert routes == ["ask api https://api.test, transparent, secret from `echo 'a b'`"]
    assert f"{local} is not trusted" in done.stderr


def test_an_untrusted_files_git_rule_gives_the_notice_and_nothing_else(scratch, rules):
    write_policy(scratch.workspace / ".stockade.toml", f'git = [{{ remote = "{REMOTE}" }}]')
    done = subprocess.run([STOCKADE, "check", "fetch", REMOTE], capture_output=True, text=True)
    assert "is not trusted" in done.stderr and done.stdout.startswith("ask [unlisted_remote]")


def test_following_the_advice_allows_that_request_and_no_other(scratch, server):
    keys = f'hosts = ["{server.address}"]\nhttp = [{{ host = "{server.at()}", effect = "allow", '
    file = write_policy(scratch.outside / "p.toml", keys + 'methods = ["GET"], path = "/pub" }]')
    server.pages["/a*?q=1"] = server.pages["/ab"] = lambda handler: handler.answer(b"")

    def run(line, *flags):
        return advised.run(scratch.workspace, "--policy", file, *flags, "-c", f"curl -fsS {line}")

    flags = advised.flags_in(advised.said(run(server.url())))
    assert flags == ["--download-host", server.at()]
    assert run(server.url(), *flags).stdout == "hello"

    upload = f"-d data '{server.url()}/a*?q=1'"
    refused = run(upload, "--suggest")
    (suggested := scratch.outside / "s.toml").write_text(
        refused.stderr[refused.stderr.index("# ") :]
    )
    assert run(upload, "--policy", suggested).returncode == 0
    compared = invoke(policy.diff, "--cwd", str(scratch.workspace), file, str(suggested)).stdout
    assert compared.splitlines() == [
        f"newly allowed: http POST {server.url()}/a* (was ask)",
        f"added http: allow POST {server.at()}/a%2A",
    ]

    [line] = [each for each in advised.said(refused) if each.startswith("blocked")]
    _, *words = shlex.split(line.partition("from now on: ")[2])
    subprocess.run([STOCKADE, *words], cwd=scratch.workspace, check=True)
    assert run(f"{upload} && curl -fsS -d data {server.url()}/ab").returncode == 22
    assert requests_at(server) == ["GET /", "POST /a*?q=1", "POST /a*?q=1"]

    wider = write_policy(scratch.outside / "w.toml", keys + 'methods = ["POST"] }]')
    compared = invoke(policy.diff, "--cwd", str(scratch.workspace), file, wider).stdout
    assert f"newly allowed: http POST {server.url()}/ab (was ask)" in compared


def advice_for(rules, resource, *flags):
    given = check.command.make_context("check", ["--policy", rules, *flags, "read", "."]).params
    [remedy] = advice.remedies(
        [Denial(DenialKind.NETWORK, resource, Evidence.OBSERVED, True)], given
    )
    return remedy.line().partition("; ")[2]


@pytest.mark.parametrize(
    ("resource", "said"),
    [
        ("GET https://api.test/admin/x", "no flag allows it (http: deny * api.test/admin/**)"),
        ("GET https://api.test/billing", "only an approval allows it"),
        ("PUT https://api.test/billing", "only an approval allows it"),
        (f"push refs/tags/v1 to {REMOTE}", "only an approval allows it"),
        (f"delete refs/heads/agent/a from {REMOTE}", "only an approval allows it"),
        ("api.test:443", "that host has rules"),
        ("http://127.0.0.1:9/api", 'allow it with effect = "allow"'),
    ],
)
def test_nothing_is_advised_that_would_not_work(rules, resource, said):
    assert advice_for(rules, resource).startswith(said)


def test_the_advice_for_a_registrys_login_approves_it(scratch, rules):
    settings = f"registry=https://npm.test/\n//npm.test/:_authToken={scratch.secret}\n"
    (scratch.home / ".npmrc").write_text(settings)

    def effects():
        shown = invoke(policy.show, "--json").stdout
        return [x["value"].split()[0] for x in json.loads(shown)["values"] if "npm.test," in str(x)]

    assert effects() == ["ask"]
    _, *words = shlex.split(advice_for(rules, "https://npm.test").partition("from now on: ")[2])
    subprocess.run([STOCKADE, *words], cwd=scratch.workspace, check=True)
    assert effects() == ["allow"]


@pytest.mark.parametrize(
    ("resource", "allowed", "refused"),
    [
        (f"push refs/heads/a;b to {REMOTE}", f"push {REMOTE} a;b", f"push {REMOTE} main"),
        ("fetch git@b.test:lib", "fetch git@b.test:lib", "push git@b.test:lib main"),
    ],
)
def test_the_advice_for_git_allows_no_more(scratch, rules, no_look_ups, resource, allowed, refused):
    line = advice_for(rules, resource, "--cwd", str(scratch.workspace))
    _, *words = shlex.split(line.partition("from now on: ")[2])
    subprocess.run([STOCKADE, *words], cwd=scratch.outside, check=True)
    answers = [invoke(check.command, "--policy", rules, *x.split()) for x in (allowed, refused)]
    assert [each.return_value for each in answers] == [0, 1]


def test_a_suggested_file_has_one_git_rule_for_a_remote(rules, no_look_ups):
    given = check.command.make_context("check", ["--policy", rules, "read", "."]).params
    needs = (f"push refs/heads/main to {REMOTE}", "fetch git@b.test:lib")
    needs += ("push refs/heads/a to git@b.test:lib",)
    denials = [Denial(DenialKind.NETWORK, need, Evidence.OBSERVED, True) for need in needs]
    printed = suggestion.policy_file(advice.remedies(denials, given), given)
    assert tomllib.loads(printed)["profiles"]["suggested"]["git"] == [
        {"remote": REMOTE, "push": ["agent/*", "main"]},
        {"remote": "git@b.test:lib", "push": ["a"]},
    ]


def test_diff_replays_fetches_and_pushes(scratch, rules):
    log, about = (
        AuditLog(str(scratch.xdg / "state/stockade")),
        {"workspace": str(scratch.workspace)},
    )
    log.append({"capability": "git", "resource": f"fetch {REMOTE}", **about})
    denied = (f"push refs/heads/agent/a to {REMOTE}", f"push refs/heads/main to {REMOTE}", "x y")
    log.append({"denials": [{"kind": "network", "resource": each} for each in denied], **about})
    log.close()
    said = invoke(policy.diff, write_policy(scratch.outside / "none.toml", ""), rules).stdout
    assert said.splitlines()[:3] == [
        f"newly allowed: git fetch {REMOTE} (was ask)",
        f"newly allowed: git {denied[0]} (was ask)",
        f"added git: {REMOTE} push agent/*",
    ]


def test_a_question_about_a_push_ends_with_the_ref_and_warns_of_force():
    resource = f"push refs/heads/main to {REMOTE}"
    request = Request("1", stockade.Run("git push"), "git", resource, "unlisted_ref", "", "", ())
    *_, warning, last = question(request, "[s]")
    assert "forced" in warning and last == f"  git: {resource}"


async def test_a_model_is_told_of_the_rules_within_bounds(scratch, rules):
    many = [{"host": f"{number}a.test", "effect": "allow"} for number in range(500)]
    async with stockade.open_session(
        scratch.workspace, policy=rules, reviewer=Scripted()
    ) as session:
        told = session.describe()
        await session.set_policy(http=many)
        assert len(session.describe()) < len(told) + 400
    for words in ("allow POST api.test/pulls", f"{REMOTE} push agent/*", "other push needs approv"):
        assert words in told
