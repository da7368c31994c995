"""Hostile input meets a bound in every parser, and a bound never loosens a rule."""

import re
import struct
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wcmatch import glob as wcglob

from stockade.policy import bounded_toml, paths
from stockade.policy.errors import PolicyError
from stockade.policy.loading import file
from stockade.policy.rules import globs, shell_parser
from stockade.policy.scan.git.index import Index
from stockade.policy.scan.tools import formats
from support.policies import allow, ask, decision, deny, load, seeded

LINES = {
    "find": "find . " + "-exec env find " * 40,
    "nested": "$(" * 20_000 + "a" + ")" * 20_000,
    "chain": "$a && " * 10_000 + "a",
    "defaults": "echo " + "${a:-" * 10_000 + "}" * 10_000,
    "documents": "cat <<E\n$(" * 5000,
    "variables": "cat <<E\n" + "$x " * 20_000 + "\nE",
    "pipes": "$a|" * 20_000,
    "errors": ")a" * 20_000,
    "flat": "a;" * 20_000 + "a",
    "long": "a " + "b" * 2_000_000,
}


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_a_line_past_the_bound_is_one_unread_part(line):
    [part] = shell_parser.parts(line)
    assert part.unread and not part.words and shell_parser.rebinds(line)


def test_an_unread_line_is_still_denied_by_a_rule_that_it_names(scratch):
    def effect(line, profile=None, **settings):
        return decision(load(scratch, profile, **settings), "run", line).effect

    padding, rules = "a;" * 5000, [allow("a"), deny("git push")]
    for hidden in ("git push", "/bin/g'i't pu\\sh", 'sh -c "gi\\\\\\\nt push"'):
        assert effect(padding + hidden, commands=rules) == "deny"
    assert effect(("env", *["-i"] * 5000, "git", "push"), commands=rules) == "deny"
    assert effect(padding + "git log", commands=rules) == "ask"
    assert effect(padding + "git log", commands=rules, approval="never") == "deny"
    assert effect(padding + "a", commands=[ask("b")]) == "ask"
    assert effect(padding + "a", commands=[allow("a")]) == "allow"
    assert effect(padding + "a", "workspace-edit", commands=[allow("a")]) == "ask"
    assert effect("a;a", "workspace-edit", commands=[allow("a")]) == "allow"
    assert effect(padding + "a", "read-only", commands=[allow("a")]) == "deny"


def test_a_find_that_starts_finds_is_read_once(scratch):
    line = "find . " + "-exec find " * 40 + "-exec rm a"
    assert decision(load(scratch, commands=[deny("rm")]), "run", line).reason == "command_rule"


def test_long_lines_that_people_write_are_read():
    document = "cat > a.py <<'E'\n" + "print(a | b, '$x')  # and so on\n" * 1400 + "E\nrm a"
    script = 'if [ -f "$a" ]; then echo "x $(b c)" > d; fi\n' * 60 + "rm a"
    for line in (document, script, "echo a; " * 500 + "rm a"):
        assert shell_parser.parts(line)[-1].words == ("rm", "a")


def test_a_command_on_which_too_many_rules_would_be_tried_is_unread(scratch):
    rules = [allow("a") | {"rest": f"{n}*"} for n in range(100)]
    policy = load(scratch, "workspace-edit", commands=rules)
    assert decision(policy, "run", "a 1;" * 10 + "a 1").effect == "allow"
    assert decision(policy, "run", "a 1;" * 100 + "a 1").effect == "ask"


def joined(*pieces, most):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=most).map("".join)


GLOB_NAMES = joined(*"ab*?", "[!a]", "[]a-c]", "[[:alpha:]]", "\\*", most=4) | st.just("**")


@seeded(200)
@given(
    st.lists(GLOB_NAMES, min_size=1, max_size=4).filter(lambda names: names[-1] != "**"),
    st.lists(joined(*"aab*]", most=3), min_size=1, max_size=4),
)
def test_a_glob_matches_what_another_matcher_does(names, steps):
    pattern, path = globs.Pattern("/w", "/".join(names)), "/w/" + "/".join(steps)
    flags = wcglob.GLOBSTAR | wcglob.DOTGLOB
    theirs = [wcglob.globmatch(step, str(pattern), flags=flags) for step in paths.lineage(path)]
    assert (pattern.matches(path), pattern.covers(path)) == (theirs[0], any(theirs))


@pytest.mark.parametrize(
    ("glob", "path"), [("*a" * 60 + "*b", "/" + "a" * 255), ("**/a/" * 60 + "b", "/a" * 2000)]
)
def test_a_glob_with_many_wildcards_does_not_backtrack(glob, path):
    expression = re.compile(globs.Pattern("/w", glob).expression)
    assert not expression.match(f"/w{path}")
    assert expression.match(f"/w{path}{'/' * ('/' in glob)}b")


def chain(length):
    return "".join(f'[profiles.p{n + 1}]\nextends = "p{n}"\n' for n in range(length - 1))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a." * 30_000 + "a=1", "line 2: a dotted key may have at most 16 parts"),
        ("[" + "'a' . " * 30_000 + "a]", "at most 16 parts"),
        ("a = " + "[{a=" * 30_000, "nested at most 16 deep"),
        ("a = 1" + "0" * 5000, "at most 4096 characters"),
        ("".join(f"[{n}{'.a' * 15}]\n" for n in range(4000)), "50000 different"),
        (chain(5000), "profiles: there may be at most 1000"),
        (chain(65), "extends: a chain may have at most 64 profiles"),
        (f"read = ['{'{' * 5000}']", "longer than 4096"),
        (f"deny = {['{a,a}' * 8] * 50}", "braces add more than 10000"),
        ("".join(f"[profiles.{n}]\ndeny={['{1..250}'] * 39}\n" for n in range(11)), "100000 paths"),
    ],
    ids=lambda text: text[:20],
)
def test_a_workspaces_file_is_refused_past_a_limit(scratch, text, limit):
    (scratch.workspace / ".stockade.toml").write_text(f"[profiles.p0]\n{text}")
    with pytest.raises(PolicyError, match=limit):
        load(scratch)


def test_a_file_at_the_limits_loads(scratch):
    text = f"[profiles.p0]\ndeny = {[f'**/*.e{n}' for n in range(2000)]}\n{chain(64)}"
    (scratch.workspace / ".stockade.toml").write_text(text)
    assert decision(load(scratch, "p63"), "read", scratch.workspace / "a.e1999").effect == "deny"
    rules = '[[profiles.a.commands]]\nprefix = ["a"]\neffect = "ask"\n' * 11_000
    assert len(file.parse(rules.encode(), "a").profiles["a"].commands) == 11_000


@seeded(300)
@given(st.sampled_from(['"', "'", '"""', "'''"]), joined(*"\"'\\#\n[", "a." * 20, "[" * 20, most=5))
def test_strings_neither_count_towards_a_limit_nor_hide_what_does(quote, inside):
    text = f"a = {quote}{inside}{quote}\n"
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return
    assert bounded_toml.loads(text) == document
    with pytest.raises(bounded_toml.TooLarge):
        bounded_toml.loads(text + "b." * 16 + "b = 1")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (formats.YAML, f"a: &a {'x' * 50_000}\nb: &b [{'*a,' * 9}]\nc: [{'*b,' * 9}]"),
        (formats.YAML, "a: &a [*a]"),
        (formats.MAVEN_XML, '<!DOCTYPE a [<!ENTITY b "c">]><a><b>&b;</b></a>'),
        (formats.TOML, "a." * 30_000 + "a=1"),
        (formats.NPMRC, f"[{'a' * 5000}]\nb=c"),
        (formats.INI, "a" + " " * 100_000 + "b=c"),
    ],
    ids=["aliases", "cycle", "entity", "dotted", "section", "blanks"],
)
def test_a_settings_file_that_would_multiply_its_size_is_refused(kind, text):
    with pytest.raises(ValueError):
        kind.parse(text)


def test_an_index_cannot_repeat_a_huge_name_or_hide_a_gitlink_behind_one(tmp_path):
    def gitlink(length, rest):
        return struct.pack(">24xI12x20sH", 0o160000, b"x" * 20, length) + rest + b"\0"

    # The last entry drops all but one byte of the name, by git's way of writing 4099.
    entries = [gitlink(0xFFF, b"\0" + b"a" * 4098), *[gitlink(0xFFF, b"\0b")] * 2]
    entries.append(gitlink(2, b"\x9f\x03c"))
    (tmp_path / "index").write_bytes(b"DIRC" + struct.pack(">II", 4, 4) + b"".join(entries))
    found = Index(str(tmp_path)).gitlinks()
    assert {"a" * 4098, "ac"} <= found and not any(name.endswith("b") for name in found)


def test_the_last_name_of_each_of_many_globs_is_looked_for():
    has_name = globs.last_names(globs.Pattern("/w", f"**/*.e{n}") for n in range(200))
    assert [n for n in range(300) if has_name(f"/a.e{n}")] == list(range(200))
