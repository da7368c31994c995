"""Shell lines are split as bash splits them. `mark` is a program that records its arguments."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.policy.rules import shell_parser
from support.policies import allow, ask, decision, deny, load, seeded
from support.processes import HANG_LIMIT

# In each of these, bash runs `mark x`, and the line says so in plain words.
PLAIN = [
    *(f"echo a {joint} mark x" for joint in (";", "&&", "|", "|&", "&", "\n")),
    "false || mark x",
    "echo a; " * 200 + "mark x",
    "echo a && " * 200 + "mark x",
    "echo $(mark x)",
    "echo `mark x`",
    'echo "a $(echo "$(mark x)")"',
    "cat <(mark x)",
    "echo ${a:-$(mark x)}",
    "echo $((1 + $(mark x) 0))",
    "cat <<E\n$(mark x)\nE",
    "cat <<E | mark x\na\nE",
    "cat <<E && mark x\na\nE",
    "cat <<< $(mark x)",
    "echo a > log$(mark x)",
    "a=$(mark x)",
    "a=(b $(mark x))",
    "export a=$(mark x)",
    "a=1 mark x",
    "(mark x)",
    "{ mark x; }",
    "! mark x",
    "if mark x; then :; fi",
    "for a in 1; do mark x; done",
    "until mark x; do break; done",
    "case a in a) mark x;; esac",
    "[[ -n $(mark x) ]]",
    "f() { mark x; }; f",
    "# a\nmark x",
    "echo a#b; mark x",
    "'mark' \"x\"",
    "m'a'r\"k\" x",
    "\\mark \\x",
    "mark \\\n x",
    "./bin/mark x",
    ">log mark x",
    "mark >log x",
    "mark 2>&1 x",
    "echo a | mark >log x",
    "true && mark >log x",
    "! mark >log x",
    "mark <<E x\na\nE",
    "mark <<< a x",
    "env mark x",
    "env -u A B=1 mark x",
    "env -- mark x",
    "timeout -s KILL 60 mark x",
    "timeout -k5 60 nice -n 1 nohup mark x",
    "stdbuf -oL mark x",
    "time -p mark x",
    "command mark x",
    "exec -a b mark x",
    "echo a | xargs -n 1 mark x",
    "find . -maxdepth 0 -exec mark x ';'",
    "sh -c 'mark x'",
    "bash -euo pipefail -c 'echo a; mark x'",
    "bash -c -- \"sh -c 'mark x'\"",
    "eval mark x",
    "trap 'mark x' EXIT",
]

# In each of these too, but it may take a shell to see it.
OBSCURE = [
    "a=mark; $a x",
    "a=x; mark $a",
    "$(echo mark) x",
    "{mark,x}",
    "mark {x,y}",
    "mark {x..y}",
    "bin/mar? x",
    "$'\\x6dark' x",
    '$"mark" x',
    'mark $"x"',
    "ma\\\nrk x",
    "ma\\\n\\\nrk x",
    "m\\a\\\nrk x",
    "echo a\n\\\nmark x",
    "echo a\n\\mark x",
    "echo a \\\n\nmark x",
    "echo a\\\\\nmark x",
    "echo a\r#; mark x",
    "echo a \\ #; mark x",
    "echo \f#; mark x",
    "echo \v#; mark x",
    "echo a\\\n#; mark x",
    "echo `echo \\`mark x\\``",
    "echo `echo a` `mark x`",
    "a=b ``mark x",
    'echo "`echo a` `mark x`"',
    "echo ${a:-`mark x`}",
    "echo ${a:-<(mark x)} | xargs cat",
    "echo \"${a:-'$(mark x)'}\"",
    "a=b; echo ${a#$(mark x)}",
    "a=b; echo ${a/b/$(mark x)}",
    'echo "$\\\n(mark x)"',
    "echo $((mark x) )",
    "((mark x) )",
    "echo $(( '$(mark x)' ))",
    "[[ a =~ $(mark x) ]]",
    "[[ a == @($(mark x)) ]]",
    "[[ 'a[$(mark x)]' -eq 0 ]]",
    "test -v 'a[$(mark x)]'",
    "printf -v 'a[$(mark x)]' b",
    "a='b[$(mark x)]'; echo $((a))",
    "a='$(mark x)'; echo ${a@P}",
    "cat <<E\n`mark x`\nE",
    "cat <<E\n  $(mark x)\nE",
    "cat <<E\n$a\n  $(mark x)\nE",
    "cat <<-E\n\t$(mark x)\n\tE",
    "cat <<E; mark x\na\nE",
    "cat <<A <<B\na\nA\n$(mark x)\nB",
    "cat <<E'F'\nEF\nmark x\nE'F'",
    "cat <<E\nE \n'\nE\nmark x\n'",
    "cat <<E\n E\n'$(mark x)'\nE",
    "mark <<E >log x\na\nE",
    "mark >&- x",
    "mark {a}>log x",
    "mark 0</dev/null x",
    "0</dev/null mark x",
    "time { mark x; }",
    "time ! mark x",
    "time a=1 mark x",
    "time if mark x; then :; fi",
    "! ! mark x",
    "! { mark x; }",
    "! if mark x; then :; fi",
    "coproc mark x",
    "coproc a { mark x; }",
    "[ a ] && mark x",
    "[ a ; mark x ]",
    "[ a | mark x ]",
    "[ a || mark x ]; [ -z a || mark x ]",
    "echo mark x | sh",
    "sh <<< 'mark x'",
    "sh /dev/stdin <<< 'mark x'",
    ". /dev/stdin <<< 'mark x'",
    "source <(echo mark x)",
    "bash -oc pipefail 'mark x'",
    "sh -c '\"$@\"' sh mark x",
    "eval -- mark x",
    "trap -- 'mark x' EXIT",
    "env -S 'mark x'",
    "env --uns A mark x",
    "env -uXu mark x",
    "env -vuC mark x",
    "timeout --sig KILL 60 mark x",
    "flock lock -c 'mark x'",
    "echo x | xargs mark",
    "echo mark x | xargs env",
    "echo x | xargs -I a mark a",
    "echo x | xargs -I Z sh -c 'mark Z'",
    "echo x | xargs -I{} mark {}",
    "a=-exec; find . -maxdepth 0 $a mark x ';'",
    "shopt -s expand_aliases; alias a=mark\na x",
    "hash -p bin/mark a; a x",
    "env " * 40 + "mark x",
]

# In none of these does it.
HARMLESS = [
    "echo 'mark x'",
    "echo '$(mark x)' '`mark x`'",
    'echo "a; mark x" "\\$(mark x)"',
    "echo a\\; mark x",
    "echo a # ; mark x",
    "echo a \\\n  mark x",
    "echo $HOME * ~ {a,b} $((1 + 2)) ${a:-b}",
    "cat <<'E'\n$(mark x)\nE",
    "cat <<E\nmark x $HOME\nE",
    "cat <<-E\n\tmark x\n\tE",
    'cat <<"E"\n  $(echo a)\nE\necho b',
    "echo \"$(cat <<'E'\nmark `x`\nE\n)\"",
    "echo `echo a`",
    "[ -d bin ] && [[ a == b || -n $a ]]",
    "echo a 2>&1 >/dev/null\n\necho b",
    "echo a | xargs -I{} echo mark {}",
    '[ "$(echo a | cat)" = a ]',
    "mark y x",
    "mark xy",
    "mark 'x y'",
    "mark y $a",
    "command -v mark x",
    "env A=mark echo x",
    "sh -c 'echo mark x'",
    "find . -name '*.c' -exec echo mark x {} +",
]


@pytest.fixture
def runs_mark(scratch):
    """Whether bash runs `mark x` for a line."""
    program, log = scratch.workspace / "bin/mark", scratch.outside / "marks"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\necho "<$1>" >> {log}\n')
    program.chmod(0o755)

    def runs_mark(line):
        log.write_text("")
        subprocess.run(
            ["/bin/bash", "-c", f"{line}\nwait"],
            cwd=scratch.workspace,
            env={"PATH": f"{program.parent}:{os.defpath}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=HANG_LIMIT,
        )
        return "<x>" in log.read_text()

    return runs_mark


@pytest.mark.parametrize(
    ("lines", "is_run", "effects"),
    [(PLAIN, True, {"deny"}), (OBSCURE, True, {"deny", "ask"}), (HARMLESS, False, {"allow"})],
    ids=["plain", "obscure", "harmless"],
)
def test_a_deny_rule_stops_a_line_just_when_bash_would_run_the_program(
    scratch, runs_mark, lines, is_run, effects
):
    policy = load(scratch, commands=[allow("echo"), deny("mark x")])
    assert [line for line in lines if runs_mark(line) != is_run] == []
    assert [line for line in lines if decision(policy, "run", line).effect not in effects] == []


def test_allowed_programs_do_not_carry_the_rest_of_the_line(scratch):
    rules = [allow(name) for name in ("echo", "cat", "true", "false", ":")]
    policy = load(scratch, "workspace-edit", commands=rules)
    assert decision(policy, "run", "echo a | cat && timeout 5 sh -c true").effect == "allow"
    assert [x for x in PLAIN + OBSCURE if decision(policy, "run", x).effect != "ask"] == []


def test_an_unknown_part_asks_only_if_a_rule_could_apply(scratch):
    assert decision(load(scratch, commands=[allow("ls")]), "run", "$a b").effect == "allow"
    policy = load(scratch, commands=[deny("git push")])
    assert decision(policy, "run", "git log $a").effect == "allow"
    for line in ("$a b", "git $a", "echo 'unclosed"):
        assert decision(policy, "run", line).reason == "unknown_command"


@pytest.mark.parametrize(
    "line",
    [
        "export PATH=bin; ls",
        "PATH=bin ls",
        "PATH=bin; ls",
        "env PATH=bin ls",
        "for PATH in bin; do ls; done",
        "printf -v PATH bin; ls",
        "printf -vPATH bin; ls",
        "printf $(echo -v) PATH bin; ls",
        "((PATH=0)); ls",
        "[[ PATH=0 -eq 0 ]]; ls",
        "echo ${a[PATH=0]}; ls",
        "echo {PATH}>log; ls",
        "ls() { echo; }; ls",
        "bin/ls",
        "bin/env ls",
        "bin/sh -c ls",
        "bash -lc ls",
    ],
)
def test_a_stand_in_never_inherits_an_allow_rule(scratch, line):
    """Each line could make an allowed name start another program."""
    policy = load(scratch, "workspace-edit", commands=[*map(allow, ("ls", "echo", "printf"))])
    assert decision(policy, "run", "printf '%s' $a; ls -l").effect == "allow"
    assert decision(policy, "run", line).effect == "ask"


def test_a_path_counts_as_its_program_only_for_ask_and_deny(scratch):
    policy = load(scratch, "workspace-edit", commands=[allow("git"), ask("git push"), deny("rm")])
    assert decision(policy, "run", ("git", "log")).effect == "allow"
    assert decision(policy, "run", ("/usr/bin/git", "log")).reason == "profile_commands"
    assert decision(policy, "run", ("/usr/bin/git", "push")).rule == "commands: ask git push"
    assert decision(policy, "run", ("/bin/rm", "a")).effect == "deny"


_PIECES = [*"  ;|\n'\"=-2>", "a", " b", "env ", "if ", " && ", " 2>&1", " > c", "'d e'", '"f;"']


@seeded(500)
@given(st.lists(st.sampled_from(_PIECES), max_size=8).map("".join))
def test_a_line_split_without_the_parser_has_the_parts_that_it_would_find(rest):
    line = f"a {rest}"
    budget = shell_parser._Budget()
    parsed = list(shell_parser._parsed(shell_parser._Source(line, budget), 0))
    if shell_parser._simple_commands(line, budget) and all(part.is_whole for part in parsed):
        assert list(shell_parser._of_line(line, 0, budget)) == parsed


def test_an_argument_list_is_not_read_as_shell():
    assert shell_parser.parts(("echo", "a;", "$(b)")) == (
        shell_parser.Part(("echo", "a;", "$(b)")),
    )


@pytest.mark.parametrize(
    "line",
    ["$(" * 2000 + "a" + ")" * 2000, "eval " * 100, "\udcff", "a" + "{," * 5000 + "''", "sh -o"],
    ids=["nested", "evals", "surrogate", "braces", "cut-off"],
)
def test_any_text_can_be_split(line):
    assert shell_parser.parts(line)


async def test_a_denied_part_keeps_the_whole_line_from_running(scratch, open_session):
    async with open_session(commands=[allow("echo"), deny("touch")]) as session:
        assert (await session.run("echo a > first; touch marker")).status == "denied"
        assert (await session.run("echo 'touch marker' > second")).status == "ok"
    assert os.listdir(scratch.workspace) == ["second"]


async def test_no_allow_rule_lets_git_write_in_the_read_only_profile(scratch, open_session):
    scratch.host("repo; git branch topic")
    async with open_session(profile="read-only", commands=[allow("git")]) as session:
        for line in ("git branch -D topic", "git diff --output=marker"):
            assert (await session.run(line)).status == "denied"
    assert scratch.holds("test -e .git/refs/heads/topic && ! test -e marker")


async def test_changing_the_path_never_runs_a_stand_in_unasked(scratch, open_session):
    scratch.host("put bin/ls $'#!/bin/sh\\n: > marker'; chmod +x bin/ls")
    rules = [allow("ls"), allow("export")]
    async with open_session(profile="workspace-edit", commands=rules) as session:
        for line in ("export PATH=bin; ls", "PATH=bin ls"):
            assert (await session.run(line)).status == "denied"
        assert (await session.run(["ls"], env={"PATH": "bin"})).status == "denied"
        await session.run("export PATH=bin")
        assert (await session.run("ls")).stdout == "bin\n"
    assert not (scratch.workspace / "marker").exists()
