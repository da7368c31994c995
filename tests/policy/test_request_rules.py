"""What `http` and `git` rules decide, alone, under a ceiling and for a child."""

import pytest

from stockade.policy.decision import Consent, decide
from stockade.policy.errors import PolicyError
from stockade.policy.loading import build
from stockade.policy.loading.layers import Layer, Stack
from stockade.policy.needs import HostNeed, HttpNeed, network_need
from stockade.policy.profiles import Profile
from stockade.policy.rules.git import Remote
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import from_keywords
from stockade.policy.survey import Survey


def rule(effect, methods="", path="/**", host="a.test"):
    return {"host": host, "effect": effect, "methods": methods.split(), "path": path}


DOWNLOAD = rule("allow", "GET HEAD")
APP = {"remote": "https://a.test/team/app.git", "push": ["agent/*"]}
BY_SSH = APP | {"remote": "git@a.test:team/app.git"}


@pytest.fixture
def built(scratch):
    def built(ceiling=None, untrusted=None, child=None, profile=Profile.WORKSPACE_WRITE, **keys):
        def layers(keys):
            return (Layer("example", from_keywords(keys)),) if keys else ()

        host, top = HostEnvironment.current(), filesystem.resolve(str(scratch.workspace))
        limits = {"ceilings": layers(ceiling), "restrictions": layers(untrusted)}
        policy = build.build(top, Stack("example", profile, layers(keys), **limits), host)
        if child:
            return build.narrowed(policy, policy.workspace, None, from_keywords(child), host)
        return policy

    return built


def holds(policy, table, *granted):
    """Assert each line of `EFFECT RESOURCE`."""
    wanted = [line.strip().split(maxsplit=1) for line in table.strip().splitlines()]
    consent = Consent(needs=frozenset(granted))

    def need(text):
        return HostNeed(text, is_tunnel=True) if " " not in text else network_need(text)

    found = [[decide(policy, Survey(), need(text), consent).effect, text] for _, text in wanted]
    assert found == wanted


def test_the_strictest_match_wins_and_no_match_asks_even_for_a_listed_host(built):
    rules = [DOWNLOAD, rule("deny", path="/admin/**"), rule("allow", "POST", "/pulls/*")]
    holds(
        built(http=[*rules, rule("ask", "POST", "/pulls/9")], hosts=["a.test", "b.test"]),
        """
        allow GET https://a.test/x/y
        allow HEAD http://a.test/
        ask   POST https://a.test/x
        ask   WEBSOCKET https://a.test/x
        allow POST https://a.test/pulls/1
        ask   POST https://a.test/pulls/1/merge
        ask   POST https://a.test/pulls/9
        ask   POST https://a.test/pulls/1%2fmerge
        ask   POST https://a.test/pulls/1%252fmerge
        ask   POST https://a.test/pulls%2f1
        deny  GET https://a.test/admin
        deny  GET https://a.test/%61dmin/x
        deny  GET https://a.test//ADMIN;x/
        deny  GET https://a.test:8443/admin
        allow GET https://a.test/administrator
        ask   GET https://a.test:8443/
        deny  a.test:443
        deny  a.test:22
        allow b.test:443
        """,
    )


def test_a_scoped_npm_package_is_in_its_scope(built):
    table = "allow GET https://a.test/@a%2fb\nask GET https://a.test/@b%2fa"
    holds(built(http=[rule("allow", "GET", "/@a/**")]), table)


def test_only_a_port_that_hosts_spells_out_and_no_rule_covers_stays_a_tunnel(built):
    listed = ["a.test:5432", "b.test:5432", "b.test:8443", "127.0.0.1:8443", "127.0.0.1:5432"]
    policy = built(http=[DOWNLOAD, rule("allow", host="b.test:8443")], hosts=listed)
    holds(policy, "deny a.test:5432\nallow b.test:5432\ndeny b.test:8443\ndeny b.test:443")
    assert policy.local_services == (("127.0.0.1", 5432),)


def test_a_rule_names_a_local_address_unless_an_untrusted_file_has_it(built):
    asking = [rule("ask", host="127.0.0.1:81")]
    holds(built(http=asking), "ask GET http://127.0.0.1:81/\ndeny GET http://127.0.0.1:82/")
    holds(built(untrusted={"http": asking}), "deny GET http://127.0.0.1:81/")
    table = "ask GET https://a.test/\nask fetch https://a.test/team/app"
    holds(built(untrusted={"http": [DOWNLOAD], "git": [APP]}), table)


def test_denied_hosts_and_full_access_hold_with_rules(built):
    table = "deny GET https://a.test/\ndeny fetch git@a.test:team/app"
    holds(built(http=[DOWNLOAD], git=[APP], deny_hosts=["a.test"]), table)
    policy = built(http=[DOWNLOAD], profile=Profile.FULL_ACCESS)
    holds(policy, "ask POST https://a.test/\ndeny a.test:443\nallow b.test:443")
    assert not policy.has_open_network


def test_a_grant_of_downloads_is_no_tunnel(built):
    table = "allow GET https://a.test/x\nask PUT https://a.test/x\ndeny a.test:443"
    holds(built(), table, HostNeed("a.test:443", is_download=True))


def test_a_git_rule_allows_fetches_and_its_own_branches_over_both_transports(built):
    holds(
        built(git=[APP], hosts=["a.test"]),
        """
        allow fetch https://a.test/team/app.git
        allow fetch git@a.test:team/app
        allow push refs/heads/agent/x/y to ssh://git@a.test/team/app.git
        ask   push refs/heads/main to https://a.test/team/app.git
        ask   push refs/tags/agent/x to https://a.test/team/app.git
        ask   delete refs/heads/agent/x from https://a.test/team/app.git
        ask   push refs/heads/main to https://a.test/team/APP.git
        ask   fetch root@a.test:team/app.git
        ask   fetch http://a.test/team/app.git
        ask   fetch git@b.test:team/app.git
        deny  fetch git@127.0.0.1:team/app.git
        allow GET https://a.test/page
        deny  a.test:443
        """,
    )


def test_a_ceiling_bounds_requests_and_pushes_beyond_any_approval(built):
    ceiling = {"http": [DOWNLOAD, rule("deny", "DELETE", host="b.test")], "git": [APP]}
    wide = {"hosts": ["a.test", "b.test"], "git": [APP | {"push": ["*"]}]}
    holds(
        built(ceiling, **wide),
        """
        allow GET https://a.test/
        deny  POST https://a.test/
        deny  a.test:443
        allow POST https://b.test/
        deny  DELETE https://b.test/
        allow push refs/heads/agent/x to https://a.test/team/app
        deny  push refs/heads/main to git@a.test:team/app
        deny  fetch git@c.test:other
        """,
        HttpNeed.parse("POST", "https://a.test/"),
    )
    table = "deny GET https://a.test/\ndeny fetch https://a.test/team/app"
    holds(built({"hosts": ["b.test"]}, http=[DOWNLOAD], git=[APP]), table)


def test_a_rule_spelt_for_ssh_holds_over_https_and_does_not_open_it(built):
    table = """
        deny  a.test:443
        {} push refs/heads/agent/x to https://a.test/team/app.git
        {} push refs/heads/main to https://a.test/team/app.git
        allow push refs/heads/agent/x to git@a.test:team/app.git
    """
    route = {"name": "a", "upstream": "https://a.test", "secret_env": "T", "transparent": True}
    holds(built(git=[BY_SSH], hosts=["a.test"]), table.format("allow", "ask"))
    holds(policy := built(git=[BY_SSH], credentials=[route]), table.format("allow", "ask"))
    assert policy.judges_git("a.test", 443)
    holds(built(git=[BY_SSH]), table.format("ask", "ask") + "ask GET https://a.test/")
    wide = {"hosts": ["a.test"], "git": [BY_SSH | {"push": ["*"]}]}
    holds(built({"git": [BY_SSH]}, **wide), table.format("allow", "deny"))
    holds(built({"git": [BY_SSH]}, hosts=["a.test"]), "deny a.test:443")
    holds(built(git=[BY_SSH], hosts=["a.test:5432"]), "allow a.test:5432")


def test_only_the_owner_of_a_rule_can_except_a_port_from_it(built):
    rules, other = {"http": [DOWNLOAD | {"host": "a.test:443"}]}, {"hosts": ["a.test:8443"]}
    holds(built(rules, **other), "deny a.test:8443\ndeny POST https://a.test:8443/")
    holds(built(rules | other, **other), "allow a.test:8443")
    holds(built(**rules, child=other), "deny a.test:8443")
    holds(built(**rules, **other, child=other), "allow a.test:8443")


def test_a_child_may_narrow_rules_and_never_widens_them(built):
    table = "allow GET https://a.test/\nask POST https://a.test/\ndeny a.test:443"
    holds(built(hosts=["a.test"], child={"http": [DOWNLOAD]}), table)
    holds(built(http=[DOWNLOAD], child={"http": [rule("allow")]}), table)
    holds(built(http=[DOWNLOAD], child={"http": [], "hosts": ["a.test"]}), table)
    table = "ask push refs/heads/main to https://a.test/team/app"
    holds(built(git=[APP], child={"git": [APP | {"push": ["*"]}]}), table)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"http": [rule("allow", host="https://a.test")]}, "no host rule"),
        ({"http": [rule("allow", path="x")]}, "must start with /"),
        ({"http": [rule("allow", path="/x?y")]}, "query"),
        ({"git": [{"remote": "https://me:hunter2@a.test/x"}]}, "'https://a.test/x' is no git rem"),
        ({"git": [{"remote": "a.test:-oProxyCommand=x"}]}, "no git remote"),
        ({"git": [APP | {"push": ["refs/tags/*"]}]}, "no branch"),
    ],
)
def test_a_wrong_rule_is_refused_with_its_cause(built, keys, cause):
    with pytest.raises(PolicyError, match=cause):
        built(**keys)


def test_without_the_extra_only_what_needs_tls_is_refused(built, monkeypatch):
    monkeypatch.setattr(build.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(PolicyError, match="`https` extra"):
        built(http=[DOWNLOAD])
    assert built(git=[BY_SSH]).git
    with pytest.raises(PolicyError, match="in `hosts` too"):
        built(git=[BY_SSH], hosts=["a.test"])


@pytest.mark.parametrize(
    "url",
    ["git@a.test:x/y.git", "ssh://me@a.test:2/~/x", "ssh://[fd00::1]/x", "https://a.test/a%20b"],
)
def test_a_remote_is_shown_as_it_can_be_read_again(url):
    assert str(Remote.parse(url)) == url
