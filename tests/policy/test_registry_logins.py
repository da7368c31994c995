"""Which logins in the user's npm and pip settings get a route, and what that route allows."""

import base64
import importlib.util
import os

import pytest
from msgspec.structs import replace

from stockade.policy.decision import decide
from stockade.policy.loading.remembered import Entry, Kind, Store
from stockade.policy.needs import HttpNeed
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.scan.tools.registries import secret_for
from stockade.policy.scan.tools.settings import collect
from stockade.policy.survey import Survey
from support.policies import load

SECRET = "hunter/2"
QUOTED = "hunter%2F2"
TOKEN = f"//r.test/npm/:_authToken={SECRET}\n"
PIP = ".config/pip/pip.conf"


def encoded(text):
    return base64.b64encode(text.encode()).decode()


@pytest.fixture(autouse=True)
def plain_environment(scratch, monkeypatch):
    for name in set(os.environ) - {"HOME"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    (scratch.workspace / ".npmrc").write_text("@corp:registry=https://r.test/npm/\n")


@pytest.fixture
def put(scratch, monkeypatch):
    """Write a file in the home folder, or set a variable."""

    def put(place, text, encode=str.encode):
        if place[0] != ".":
            monkeypatch.setenv(place, text)
            return
        (path := scratch.home / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(text))

    return put


@pytest.fixture
def remember(scratch):
    store = Store(HostEnvironment.current().state, str(scratch.workspace))
    return lambda kind, resource: store.add([Entry(Kind(kind), resource)])


def given_to_commands(policy):
    return collect(HostEnvironment.current(), policy, has_stores=True)


@pytest.mark.parametrize(
    ("place", "text", "held"),
    [
        (".npmrc", TOKEN, "//r.test/npm/:_authToken=DUMMY"),
        (".npmrc", '"//r.test/:_authToken" = "${KEY}" ; mine', "//r.test/:_authToken=DUMMY"),
        (".npmrc", f"//r.test/:_auth={encoded(f'me:{SECRET}')}", "//r.test/:_auth=BASIC"),
        (
            ".npmrc",
            f"//r.test/:username=me\n//r.test/:_password={encoded(SECRET)}",
            "//r.test/:_auth=BASIC",
        ),
        (".npmrc", f"@a:registry=https://me:{QUOTED}@r.test/", "=https://me:DUMMY@r.test/"),
        (".config/pnpm/auth.ini", TOKEN, "//r.test/npm/:_authToken=DUMMY"),
        ("npm_config_//r.test/:_authToken", SECRET, "//r.test/:_authToken=DUMMY"),
        (PIP, f"[global]\nindex-url = https://me:{QUOTED}@r.test/s", "https://me:DUMMY@r.test/s"),
        (
            PIP,
            f"[install]\nextra_index_url =\n  https://a.test\n  https://{QUOTED}:x@R.test:443/s",
            "https://DUMMY:x@R.test:443/s",
        ),
        (".config/uv/uv.toml", f'[[index]]\nurl="https://me:{QUOTED}@r.test"', "me:DUMMY@r.test"),
        ("PIP_INDEX_URL", f"https://me%40a.test:{QUOTED}@r.test/s", "me%40a.test:DUMMY@r.test/s"),
        ("UV_INDEX", f"corp=https://me:{QUOTED}@r.test/s", "corp=https://me:DUMMY@r.test/s"),
    ],
)
def test_commands_get_a_dummy_and_the_broker_the_secret(scratch, put, remember, place, text, held):
    put("KEY", SECRET)
    put(place, text, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"))
    policy = load(scratch)
    [route] = policy.credentials
    assert (route.upstream, route.effect) == ("https://r.test", "ask")
    assert secret_for(route, os.environ) == SECRET
    given = given_to_commands(policy)
    held = held.replace("DUMMY", route.dummy).replace("BASIC", encoded(f"me:{route.dummy}"))
    assert held in repr(given)
    assert not any(part in repr((given, policy)) for part in ("hunter", encoded(SECRET)))
    assert "`stockade allow registry r.test`" in given.notices[0]

    remember("registry", "r.test")
    policy = load(scratch)
    assert policy.credentials == (replace(route, effect="allow"),)
    assert "allow registry" not in repr(given_to_commands(policy).notices)


@pytest.mark.parametrize(
    ("place", "text", "settings"),
    [
        (".npmrc", "//r.test/:_authToken=${UNSET}", {}),
        (".npmrc", f"registry=http://r.test/npm/\n{TOKEN}", {}),
        (".npmrc", f"https-proxy=https://me:{QUOTED}@r.test", {}),
        (".npmrc", TOKEN, {"hide": ["~/.npmrc"]}),
        (".npmrc", TOKEN, {"read": ["~/.npmrc"], "unprotect": ["~/.npmrc"]}),
        (".npmrc", TOKEN, {"profile": "full-access"}),
        (".npmrc", TOKEN, {"credentials": []}),
        (PIP, f"[global]\nindex-url=https://me:{QUOTED}@r.test", {"write": ["~/.config"]}),
        (PIP, "[global]\nindex-url=https://Ab3dEfGh1jKlMnOp:none@r.test", {}),
        (PIP, "[global]\nindex-url=https://deploy@r.test", {}),
        ("PIP_INDEX_URL", f"https://me:{QUOTED}@r.test", {"env": ["PIP_INDEX_URL"]}),
    ],
)
def test_some_logins_get_no_route_even_if_approved(scratch, put, remember, place, text, settings):
    put(place, text)
    remember("registry", "r.test")
    assert load(scratch, **settings).credentials == ()


def test_a_lone_name_that_looks_generated_is_a_token(scratch, put):
    put("PIP_INDEX_URL", "https://Ab3dEfGh1jKlMnOp@r.test/s")
    [route] = load(scratch).credentials
    assert secret_for(route, os.environ) == "Ab3dEfGh1jKlMnOp"


def test_no_file_in_or_above_the_workspace_supplies_a_login(scratch, put):
    put(".npmrc", TOKEN)
    [route] = load(scratch).credentials
    put("OTHER", "another secret")
    scratch.host("echo '//r.test/npm/:_authToken=${OTHER}' >>.npmrc; cp .npmrc ..")
    assert load(scratch).credentials == (route,)
    put("NPM_CONFIG_USERCONFIG", f"{scratch.workspace}/.npmrc")
    assert load(scratch).credentials == ()
    assert secret_for(route, os.environ) is None


def test_a_secret_is_read_anew_and_only_for_its_own_host(scratch, put):
    put(".npmrc", TOKEN)
    [route] = load(scratch).credentials
    put(".npmrc", TOKEN.replace(SECRET, "renewed"))
    assert secret_for(route, os.environ) == "renewed"
    assert secret_for(replace(route, upstream="https://other.test"), os.environ) is None


@pytest.mark.parametrize(
    ("host", "settings"),
    [
        ("r.test", {"hosts": ["r.test"]}),
        ("r.test", {"approval": "never"}),
        ("only-published-to.test", {}),
    ],
)
def test_a_login_adds_no_question_where_there_was_none(scratch, put, remember, host, settings):
    put(".npmrc", TOKEN.replace("r.test", host))
    policy = load(scratch, **settings)
    assert not policy.inspects_any
    assert f"allow registry {host}" in given_to_commands(policy).notices[0]
    remember("registry", host)
    assert [route.effect for route in load(scratch, **settings).credentials] == ["allow"]


def test_a_session_starts_without_the_https_extra(scratch, put, remember, monkeypatch):
    put(".npmrc", TOKEN)
    remember("download", "a.test")
    remember("git", "git@a.test:app")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    policy = load(scratch)
    assert (policy.needs_tls, len(policy.git)) == (False, 1)
    assert load(scratch, hosts=["a.test"]).git == ()


@pytest.mark.parametrize("hosts", [[], ["r.test"]])
def test_a_login_only_downloads_unless_a_rule_says_more(scratch, put, remember, hosts):
    def effects(*requests):
        policy = load(scratch, hosts=hosts)
        needs = (HttpNeed.parse(method, f"https://r.test{path}") for method, path in requests)
        return [decide(policy, Survey(), replace(n, is_for_route=True)).effect for n in needs]

    put(".npmrc", TOKEN)
    remember("registry", "r.test")
    audit = "/-/npm/v1/security/advisories/bulk"
    requests = (
        ("GET", "/a"),
        ("POST", f"/npm{audit}"),
        ("POST", f"/files{audit}"),
        ("PUT", "/npm/a"),
    )
    assert effects(*requests) == ["allow", "allow", "ask", "ask"]
    remember("http", "PUT https://r.test/npm/a")
    assert effects(*requests) == ["allow", "allow", "ask", "allow"]
