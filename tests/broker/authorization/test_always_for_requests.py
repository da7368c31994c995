"""What is remembered about downloads, requests and git stops that question, and causes no other."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from stockade.broker.authorization.memory import memory_for
from stockade.broker.cli import allow as allow_command
from stockade.policy.decision import decide
from stockade.policy.errors import PolicyError
from stockade.policy.loading import file
from stockade.policy.loading.remembered import Entry, Kind, Store
from stockade.policy.needs import HostNeed, network_need
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.survey import Survey
from support.policies import load

APP = "https://a.test/app.git"


@pytest.fixture
def store(scratch):
    return Store(HostEnvironment.current().state, str(scratch.workspace))


@pytest.fixture
def allow(scratch):
    def allow(line):
        arguments = ["--cwd", str(scratch.workspace), *line.split()]
        return CliRunner().invoke(allow_command.command, arguments, catch_exceptions=False).stdout

    return allow


@pytest.fixture
def memory(scratch):
    return memory_for(load(scratch), HostEnvironment.current())


def effects(policy, resources):
    return {decide(policy, Survey(), network_need(each)).effect for each in resources}


@pytest.mark.parametrize(
    ("line", "allowed", "others"),
    [
        (
            "download A.test",
            ["GET https://a.test/x", "HEAD http://a.test/"],
            ["POST https://a.test/x", "WEBSOCKET https://a.test/x", "GET https://a.test:8/x"],
        ),
        (
            "http post https://a.test/a*b?key=1",
            ["POST https://a.test/a*b"],
            ["POST https://a.test/axb", "POST https://a.test/a*b/c", "POST http://a.test/a*b"],
        ),
        (f"git {APP}", [f"fetch {APP}", "fetch git@a.test:app"], [f"push refs/heads/a to {APP}"]),
        (
            f"git {APP} --push agent/* --push refs/heads/a",
            [f"fetch {APP}", f"push refs/heads/agent/b to {APP}", f"push refs/heads/a to {APP}"],
            [f"push refs/tags/a to {APP}", f"delete refs/heads/a from {APP}", f"fetch {APP}2"],
        ),
    ],
)
def test_an_entry_allows_just_that_at_once_and_later(scratch, allow, memory, line, allowed, others):
    allow(line)
    assert [r for r in allowed + others if memory.has_learnt(network_need(r))] == allowed
    policy = load(scratch)
    assert (effects(policy, allowed), effects(policy, others)) == ({"allow"}, {"ask"})
    for listed in allow("--list").splitlines():
        assert allow(f"--remove {listed}").startswith("Removed")
    assert effects(load(scratch), allowed) == {"ask"}


@pytest.mark.parametrize(
    "resource",
    [
        "PUT https://a.test:8/@a%2fb",
        "WEBSOCKET http://[2600::1]/a",
        "fetch me@a.test:a b",
        f"push refs/heads/a/b to {APP}",
    ],
)
def test_always_stops_the_question_until_it_is_revoked(scratch, memory, resource):
    memory.keep(network_need(resource))
    assert effects(load(scratch), [resource]) == {"allow"}
    memory.forget(network_need(resource))
    assert effects(load(scratch), [resource]) == {"ask"}


def test_a_download_entry_answers_for_a_connection_only_as_downloads(memory, store):
    need = HostNeed("a.test:443")
    assert not memory.has_learnt_download(need)
    memory.keep(replace(need, is_download=True))
    assert store.entries() == [Entry(Kind.DOWNLOAD, "a.test:443")]
    assert (memory.has_learnt_download(need), memory.has_learnt(need)) == (True, False)


def test_tags_deletions_and_what_a_rule_asks_about_cannot_be_remembered(memory):
    refs = ["push refs/tags/a to", "delete refs/heads/a from", "push refs/heads/refs/tags/a to"]
    assert not any(memory.can_keep(network_need(f"{r} {APP}"), "unlisted_ref") for r in refs)
    request = network_need("PUT https://a.test/a")
    assert memory.can_keep(request, "unlisted_request")
    assert not memory.can_keep(request, "http_rule")


@pytest.mark.parametrize("line", ["download a.test", "http PUT https://a.test:8/a", f"git {APP}"])
def test_an_entry_narrows_nothing(scratch, allow, line):
    allow(line)
    anything = ["POST https://a.test/x", f"push refs/tags/a to {APP}", f"fetch {APP}2"]
    assert effects(load(scratch, hosts=["a.test"]), anything) == {"allow"}
    assert load(scratch, "full-access").has_open_network
    route = {"name": "a", "upstream": "https://a.test", "secret_env": "A", "transparent": True}
    by_route = replace(network_need(anything[0]), is_for_route=True)
    assert decide(load(scratch, credentials=[route]), Survey(), by_route).effect == "allow"


def test_a_host_that_is_allowed_whole_stays_a_tunnel(scratch, allow):
    allow("download a.test")
    assert not load(scratch, hosts=["a.test"]).inspects_any
    assert not load(scratch, hosts=["a.test:5432"]).inspects("a.test", 5432)


def test_a_remote_is_removed_with_its_branches(allow):
    allow(f"git {APP} --push a --push b")
    allow(f"--remove git {APP}")
    assert allow("--list") == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("http https://a.test/a", "one METHOD and one URL"),
        ("http GET https://a.test/../a", "dot segment"),
        ("git https://me:hunter@a.test/app", "no git remote"),
        (f"git {APP} --push refs/tags/a", "no branch"),
        ("registry *.a.test", "cannot be allowed"),
        ("registry https://me:hunter@a.test", "no URL"),
    ],
)
def test_a_malformed_entry_is_refused(allow, store, line, cause):
    with pytest.raises(PolicyError, match=cause) as refusal:
        allow(line)
    assert store.entries() == [] and "hunter" not in str(refusal.value)


def test_a_file_has_a_later_version_only_while_it_holds_a_later_kind(allow, store):
    versions = []
    for line in ("host a.test", "download b.test", "--remove download b.test"):
        allow(line)
        versions.append(json.loads(Path(store.path).read_text())["version"])
    assert versions == [1, 2, 1]


def test_no_file_is_written_that_could_not_be_read(store, monkeypatch):
    monkeypatch.setattr(file, "MAX_BYTES", 1000)
    store.add([first := Entry(Kind.HOST, "a.test")])
    with pytest.raises(PolicyError, match="is full"):
        store.add([Entry(Kind.READ, "/a" * 500)])
    assert store.entries() == [first]
