"""Every policy key is accounted for, wherever a new one could be forgotten."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.policy import keys
from stockade.policy.access import Widening
from stockade.policy.confinement import FIELD_RULES, Access, Confinement, Network, compile_policy
from stockade.policy.keys import KEYS
from stockade.policy.limits import Limits
from stockade.policy.loading import provenance
from stockade.policy.loading.build import build, narrowed
from stockade.policy.loading.layers import Layer, Stack
from stockade.policy.model import Ceiling, Policy
from stockade.policy.profiles import Profile
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.settings import SettingKeywords, Settings, from_keywords
from stockade.policy.survey import Survey
from support.policies import allow, deny, seeded

ROUTE = {"name": "api", "upstream": "https://a.test", "secret_env": "TOKEN"}

EXAMPLES = {  # for each key, a wide value and a narrow one
    "approval": ("on-request", "never"),
    "approval_timeout": (9, 5),
    "outside": ("ask", "deny"),
    "delete_folders": ("allow", "deny"),
    "observe": (False, True),
    "local_servers": (True, False),
    "read_repository": (True, False),
    "history": (False, True),
    "history_size": ("2G", "1G"),
    "history_file_size": ("2M", "1M"),
    "image": ("wide", "narrow"),
    "workdir": ("/wide", "/narrow"),
    "root": (True, False),
    "keep_processes": (True, False),
    "read": (["../out"], []),
    "write": (["../out"], []),
    "unprotect": ([".env"], []),
    "sockets": (["../out/socket"], []),
    "devices": (["/dev/full"], []),
    "read_only": ([], ["a"]),
    "hide": ([], ["a"]),
    "deny": ([], ["a"]),
    "hosts": (["a.test"], []),
    "http": ([{"host": "a.test", "effect": "allow"}], [{"host": "a.test", "effect": "deny"}]),
    "git": ([{"remote": "https://a.test/app.git"}], []),
    "deny_hosts": ([], ["a.test"]),
    "require": ([], ["private_tmp"]),
    "env": (["TOKEN"], []),
    "commands": ([allow("ls")], [deny("ls")]),
    "external": ([{"name": "e", "effect": "allow"}], [{"name": "e", "effect": "deny"}]),
    "credentials": ([ROUTE], []),
    "limits": ({"processes": 9999}, {"processes": 9}),
}

# `build` sets each of these, and `narrowed` must decide whether a child inherits it.
NOT_KEYS = {"profile", "workspace", "anchor", "system", "links", "own", "files", "ceilings"}
NOT_KEYS |= {"approved_read", "approved_write", "agent", "hides_dotenvs", "seen_at"}


def test_every_key_has_a_row_a_typed_keyword_and_an_example():
    assert {*Settings.__struct_fields__} == {*KEYS} == {*EXAMPLES}
    assert tuple(SettingKeywords.__annotations__) == Settings.__struct_fields__
    assert not SettingKeywords.__required_keys__


def test_a_row_must_fill_every_column():
    assert all(column.required for column in msgspec.structs.fields(keys.Key))


def test_every_field_of_a_policy_is_accounted_for():
    assert {*Policy.__struct_fields__} == {*KEYS, *NOT_KEYS, "parent"}


def test_every_field_of_a_confinement_has_a_rule():
    assert {*Confinement.__struct_fields__} == {*FIELD_RULES}


def test_every_upper_bound_has_a_field_in_the_ceiling():
    bounded = {name for name, key in KEYS.items() if key.ceiling is keys.at_most}
    assert {*Ceiling.__struct_fields__} == {*bounded, "source"}


def stack(name, value, **limiting):
    def layers(value):
        return (Layer("example", from_keywords({name: value})),)

    limiting = {kind: layers(each) for kind, each in limiting.items()}
    return Stack("example", Profile.WORKSPACE_WRITE, layers(value), **limiting)


@pytest.fixture
def built(scratch, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    top = filesystem.resolve(str(scratch.workspace))
    return lambda stack: build(top, stack, HostEnvironment.current())


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.parametrize("column", ["restriction", "ceiling"])
def test_a_limiting_layer_narrows_as_the_row_says_and_never_widens(built, name, column):
    def value(ours, **limiting):
        return getattr(built(stack(name, ours, **limiting)), name)

    wide, narrow = EXAMPLES[name]
    assert value(narrow, **{f"{column}s": wide}) == value(narrow)
    policy = built(stack(name, wide, **{f"{column}s": narrow}))
    rule = getattr(KEYS[name], column)
    if rule is keys.at_most:
        assert getattr(policy.ceilings[0], name) is not None
    else:
        assert (getattr(policy, name) == value(wide)) == (rule is keys.ignore)


@pytest.mark.parametrize("name", KEYS)
def test_a_child_narrows_as_the_row_says_and_never_widens(built, name):
    def values(ours, theirs):
        parent = built(stack(name, ours))
        settings = from_keywords({name: theirs})
        child = narrowed(parent, parent.workspace, None, settings, HostEnvironment.current())
        return getattr(parent, name), getattr(child, name)

    wide, narrow = EXAMPLES[name]
    parents, childs = values(wide, narrow)
    assert (childs == parents) == (KEYS[name].child is keys.ignore)
    # A timeout grants nothing, and `decide` holds a child to its parent's hosts and rules.
    if name not in ("approval_timeout", "hosts", "http", "git", "commands", "external"):
        parents, childs = values(narrow, wide)
        assert childs == parents


@pytest.mark.parametrize("name", KEYS)
def test_every_key_is_shown_with_its_source(built, name):
    layers = stack(name, EXAMPLES[name][0] or EXAMPLES[name][1])
    rows = provenance.rows(built(layers), layers, HostEnvironment.current())
    assert (name, "example") in {(key.partition(".")[0], source) for key, _, source in rows}


@pytest.mark.parametrize("looser", [False, True])
@pytest.mark.parametrize("column", ["restrictions", "ceilings"])
def test_observing_reads_is_stricter_than_either_other_value(built, looser, column):
    def compiled(layers):
        confinement = compile_policy(built(layers), Survey(), None, Widening())
        return confinement.observe, confinement.observe_reads

    assert compiled(stack("observe", looser)) == (looser, False)
    assert compiled(stack("observe", looser, **{column: "reads"})) == (True, True)
    assert compiled(stack("observe", "reads", **{column: looser})) == (True, True)


def some(*values):
    return st.lists(st.sampled_from(values), max_size=2, unique=True).map(tuple)


PATHS = ("/a", "/a/b", "/a/b/c", "/d")
FIELDS = {
    **dict.fromkeys(("readable", "writable", "read_only", "hidden", "reserved"), some(*PATHS)),
    "reserved_patterns": some("x", "y"),
    "require": some("private_tmp", "hard_limits"),
    "environment": some(("A", "1"), ("B", "2")),
    "network": st.sampled_from(Network),
    "local_servers": st.booleans(),
    "image": st.sampled_from([None, "one", "two"]),
    "limits": st.sampled_from([Limits(), Limits(timeout=5), Limits(timeout=9, processes=9)]),
}
confinements = st.builds(Confinement, **FIELDS)
changes = st.one_of([values.map(lambda v, n=name: {n: v}) for name, values in FIELDS.items()])


@seeded(150)
@given(confinements, changes, changes)
def test_staying_within_a_confinement_is_reflexive_and_transitive(first, one, other):
    second = msgspec.structs.replace(first, **one)
    third = msgspec.structs.replace(second, **other)
    assert not first.exceeds(first)
    assert first.exceeds(second) or second.exceeds(third) or not first.exceeds(third)


@seeded(50)
@given(confinements)
def test_whatever_is_taken_away_is_exceeded_and_never_the_reverse(base):
    for wide, narrow in [
        ({"writable": (*base.writable, "/new")}, {"readable": (*base.readable, "/new")}),
        ({"readable": (*base.readable, "/new")}, {}),
        ({"writable": ("/new",)}, {"writable": ("/new",), "hidden": (*base.hidden, "/new/a")}),
        ({"writable": ("/new",)}, {"writable": ("/new",), "reserved": (*base.reserved, "/new/a")}),
        ({}, {"reserved_patterns": (*base.reserved_patterns, "new")}),
        ({}, {"require": (*base.require, "private_loopback")}),
        ({"environment": (*base.environment, ("NEW", ""))}, {}),
        ({"network": Network.OPEN}, {"network": Network.PRIVATE}),
        ({"sockets": ("/a/new",)}, {}),
        ({"devices": ("/a/new",)}, {}),
        ({"local_servers": True}, {"local_servers": False}),
        ({"limits": Limits()}, {"limits": Limits(cpu=1)}),
    ]:
        ours, theirs = (msgspec.structs.replace(base, **each) for each in (wide, narrow))
        assert ours.exceeds(theirs) and not theirs.exceeds(ours), (wide, narrow)


def test_another_image_or_a_field_without_a_rule_exceeds_both_ways():
    class Extended(Confinement, frozen=True, kw_only=True):
        new: Access = Access.NONE

    plain = Extended(readable=(), writable=(), read_only=(), hidden=())
    for change in ({"image": "other"}, {"new": Access.READ}):
        changed = msgspec.structs.replace(plain, **change)
        assert plain.exceeds(changed) and changed.exceeds(plain)
