"""The advice that `stockade run` prints for each kind of blocked command, followed as typed."""

import json
import os
import socket
import subprocess
import tomllib
from dataclasses import dataclass

import pytest

from stockade.broker.cli import advice
from stockade.broker.cli.run import command as run_command
from stockade.broker.result import Denial, DenialKind, Evidence
from support import advised, web
from support.listeners import listening
from support.processes import HANG_LIMIT, STOCKADE, python, started

GIT_DATA = ("projects/ws/.git/", "projects/out/bare.git/")
SIGNING = """repo; mkdir ~/.ssh; ssh-keygen -q -t ed25519 -N "" -f ~/.ssh/signing
git config --global gpg.format ssh; git config --global commit.gpgsign true
git config --global user.signingkey '~/.ssh/signing.pub'"""
COMMIT = "git commit -q --allow-empty -m signed"
IS_SIGNED = "git cat-file commit HEAD | grep -q '^gpgsig'"


@dataclass(frozen=True)
class Case:
    """A command, the flags that it should be advised, and all that it should then change.

    `@` in `line` and `flags` stands for the folder that holds `projects` and `home`.
    """

    name: str
    line: str
    flags: str
    changed: str = ""
    setup: str = ""
    options: str = ""


def follow(scratch, backend, line, *options):
    """Run a line that must be blocked, and again as advised. Return the lines and the changes."""
    arguments = ["--backend", backend, *options]
    before = advised.state_of(scratch)
    blocked = advised.run(scratch.workspace, *arguments, "-c", line)
    lines = advised.said(blocked)
    assert blocked.returncode != 0 and advised.flags_in(lines), blocked.stderr
    allowed = advised.run(scratch.workspace, *arguments, *advised.flags_in(lines), "-c", line)
    assert (allowed.returncode, advised.said(allowed)) == (0, []), (blocked.stderr, allowed.stderr)
    changed = advised.changes(before, advised.state_of(scratch))
    return lines, {path for path in changed if not path.startswith(GIT_DATA)}


@pytest.mark.needs("prevents_creation")
@pytest.mark.parametrize(
    "case",
    [
        Case("beside-the-workspace", "cp /bin/sh ../b", "--write @/projects/b", "projects/b"),
        Case("new-in-home", "echo x > @/home/notes", "--write @/home/notes", "home/notes"),
        Case(
            "folder-in-a-shared-one",
            "mkdir @/home/.config/a.d",
            "--write @/home/.config/a.d",
            "home/.config/a.d",
            "mkdir ~/.config",
        ),
        Case("removal", "unlink ../out/canary", "--write @/projects/out", "projects/out/canary"),
        Case("existing-folder", "mkdir -p ../out; ls ../out", "--read @/projects/out"),
        Case("new-folders", "mkdir -p ../out/a", "--write @/projects/out", "projects/out/a"),
        Case("tilde", "cat ~/docs/a", "--read @/home/docs/a", setup="put ~/docs/a 1"),
        Case(
            "new-under-tilde",
            "echo x > ~/docs/b",
            "--write @/home/docs",
            "home/docs/b",
            "mkdir ~/docs",
        ),
        Case(
            "push-to-a-folder",
            "git push -q ../out/bare.git main",
            "--write @/projects/out/bare.git",
            setup="repo; git init -q --bare $OUT/bare.git",
        ),
        Case(
            "outside-is-denied",
            "cat ../out/canary",
            "--read @/projects/out/canary",
            setup="""printf '[profiles.p]\\noutside = "deny"' > $XDG/p.toml""",
            options="--policy @/xdg/p.toml",
        ),
        Case(
            "hidden-folder-with-an-open-one",
            "ls ~/.ssh",
            "--read @/home/.ssh",
            setup="""put ~/.ssh/open/a 1
                printf '[profiles.p]\\nread = ["~"]\\nunprotect = ["~/.ssh/open"]' >$XDG/p.toml""",
            options="--policy @/xdg/p.toml",
        ),
        Case(
            "protected-link-removed",
            "unlink .mcp.json",
            "--write @/projects/ws/shared.json",
            "projects/ws/.mcp.json",
            "put shared.json {}; ln -s shared.json .mcp.json",
        ),
        Case(
            "link-above-a-worktrees-missing-hooks",
            "ln -sT new topic/tools",
            "--write @/projects/ws/topic/tools/hooks",
            "projects/ws/topic/tools",
            "repo; git config core.hooksPath tools/hooks; git worktree add -q topic",
        ),
        Case(
            "the-same-in-a-path-that-the-mediator-matches-in-full",
            "ln -sT new .gitx/tools",
            "--write @/projects/ws/.gitx/tools/hooks",
            "projects/ws/.gitx/tools",
            "repo; git config core.hooksPath tools/hooks; git worktree add -q -b topic .gitx",
        ),
        Case(
            "edited-dotenv-committed",
            "git commit -qam edit",
            "--read @/projects/ws/.env",
            setup="repo; put .env A=1; git add .; git commit -qm one; put .env A=2",
        ),
        Case(
            "editable-install",
            "python3 -Sc 'import site; site.addsitedir(\".\"); import sibling'",
            "--read @/projects/out/src",
            setup="put $OUT/src/sibling.py ''; put sibling.pth $OUT/src",
            options="--explain",
        ),
        Case(
            "hoisted-package",
            "node -e 'require(\"dep\")'",
            "--read @/projects/node_modules",
            setup="put ../node_modules/dep/index.js ''",
            options="--explain",
        ),
        Case(
            "in-the-cache",
            "test -x ~/.cache/browsers/1",
            "--read @/home/.cache/browsers/1",
            setup="put ~/.cache/browsers/1 ''; chmod +x ~/.cache/browsers/1",
            options="--explain",
        ),
    ],
    ids=lambda case: case.name,
)
def test_the_advised_flag_is_narrow_and_works(scratch, backend, case):
    scratch.host(case.setup)
    line, flags, options = (
        text.replace("@", str(scratch.root)) for text in (case.line, case.flags, case.options)
    )
    lines, changed = follow(scratch, backend, line, *options.split())
    assert (advised.flags_in(lines), changed) == (flags.split(), {*case.changed.split()})


@pytest.mark.needs("observed_denials")
def test_a_socket_is_advised_as_a_socket(scratch, backend):
    path = str(scratch.outside / "db.sock")
    line = python(f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")
    with listening(socket.AF_UNIX, socket.SOCK_STREAM, path):
        lines, changed = follow(scratch, backend, line)
    assert (advised.flags_in(lines), changed) == (["--allow-socket", path], set())


@pytest.mark.needs("prevents_creation")
def test_a_device_is_advised_as_a_device(scratch, backend):
    """The node is never opened once it is granted."""
    nodes = ("/dev/fuse", "/dev/net/tun", "/dev/hwrng", "/dev/loop-control", "/dev/vcs")
    node = next(filter(os.path.exists, nodes))
    opened = advised.run(scratch.workspace, "--backend", backend, "-c", f": < {node}")
    assert advised.flags_in(advised.said(opened)) == ["--device", node]
    if backend != "linux-landlock":  # which has the host's /dev, so a mere look-up succeeds
        lines, changed = follow(scratch, backend, f"test -c {node}", "--explain")
        assert (advised.flags_in(lines), changed) == (["--device", node], set())


@pytest.mark.parametrize("has_agent", [True, False], ids=["agent", "key-file"])
def test_ssh_signing_names_its_cause(scratch, backend, monkeypatch, has_agent):
    scratch.host(SIGNING)
    key, path = f"{scratch.home}/.ssh/signing", f"{scratch.xdg}/agent"
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with started(["ssh-agent", "-D", "-a", path], stdout=subprocess.PIPE) as agent:
        if has_agent:
            agent.stdout.readline()  # it is listening now
            monkeypatch.setenv("SSH_AUTH_SOCK", path)
            scratch.host(f"ssh-add -q {key}")
        lines, changed = follow(scratch, backend, COMMIT)
    assert "could not sign" in lines[0] and not changed and scratch.holds(IS_SIGNED)
    more = ["--allow-socket", path] if has_agent else ["--read", key]
    flags = advised.flags_in(lines)
    assert {*zip(flags[::2], flags[1::2], strict=True)} == {("--read", f"{key}.pub"), (*more,)}


def test_gpg_signing_names_its_cause_and_never_advises_the_private_key(scratch, backend):
    try:
        scratch.host("""repo; git config --global commit.gpgsign true
            gpg -q --batch --passphrase '' --quick-gen-key 'Scratch <scratch@example.test>' ed25519
            gpg -q --check-trustdb""")
        lines, changed = follow(scratch, backend, COMMIT)
    finally:
        scratch.host("gpgconf --kill gpg-agent")
    assert "could not sign" in lines[0] and not changed and scratch.holds(IS_SIGNED)
    names = {os.path.basename(word) for word in advised.flags_in(lines)[1::2]}
    assert names == {"pubring.kbx", "trustdb.gpg", "S.gpg-agent"}


def test_another_failure_of_a_signed_commit_is_not_blamed_on_signing(scratch, backend):
    scratch.host(SIGNING)
    process = advised.run(scratch.workspace, "--backend", backend, "git", "commit", "-m", "sign")
    assert (process.returncode, advised.said(process)) == (1, [])


def test_a_credential_helper_is_named_without_its_secret(scratch, backend):
    scratch.host("""git config --global credential.helper store
        git config --global --add credential.helper "!true $SECRET"
        put ~/.git-credentials "https://me:$SECRET@git.example.test" """)
    line = "echo url=https://git.example.test | git credential fill | git credential approve"
    lines, changed = follow(scratch, backend, f"set -o pipefail; {line}")
    assert "credential helper" in lines[0] and scratch.secret not in " ".join(lines)
    assert (advised.flags_in(lines), changed) == (
        ["--read", f"{scratch.home}/.git-credentials"],
        set(),
    )


@pytest.mark.needs("observed_denials")
def test_a_success_reports_only_the_writes_to_the_persons_files(scratch, backend):
    name = scratch.root.name
    line = f"touch /{name} /run/{name} /usr/{name} ../_tmp_3_0a1b ../sibling 2>/dev/null; true"
    process = advised.run(scratch.workspace, "--backend", backend, "-c", line)
    sibling = scratch.projects / "sibling"
    assert process.returncode == 0
    assert advised.said(process) == [
        f"blocked write {sibling} (observed); allow it with --write {sibling}"
    ]


@pytest.mark.needs("observed_denials")
@pytest.mark.parametrize("call", ["chmod('f', 0o4755)", "fchmod(os.open('f', 0), 0o4600)"])
async def test_a_refused_setuid_bit_is_explained(scratch, run, call):
    scratch.host("touch f")
    result = await run(python(f"import os; os.{call}"))
    assert "PermissionError" in result.stderr and not scratch.holds("test -u f")
    assert ["setuid" in notice for notice in result.notices] == [True]
    scratch.host(f"{python(f'import os; os.{call}')}; test -u f")


def advice_for(scratch, denial, *options):
    """The line for a made-up denial. It is only decided on, and nothing is run or dialled."""
    flags = run_command.make_context("run", ["--cwd", str(scratch.workspace), *options]).params
    (remedy,) = advice.remedies([denial], flags)
    return remedy.line().partition("); ")[2]


@pytest.mark.parametrize(
    ("resource", "folder", "words"),
    [
        *(
            (path, None, "system's folders")
            for path in ("/usr/local/bin/a", "/etc/hosts", "/run/a")
        ),
        ("/etc/shadow", None, "system's folders"),
        *((path, None, "too much to grant") for path in ("/", "{home}", "{root}", "/var/tmp")),
        ("{home}/tmp.uCfwKpjumV", None, "too much to grant"),
        ("{home}/.gitconfig", "{home}", "too much to grant"),
        ("/var/tmp/a-new-name/b", None, "allow it with --write /var/tmp/a-new-name"),
    ],
)
def test_a_wide_or_system_folder_is_never_advised_for_writing(scratch, resource, folder, words):
    path, folder = (
        p and p.format(home=scratch.home, root=scratch.root) for p in (resource, folder)
    )
    line = advice_for(scratch, Denial(DenialKind.WRITE, path, Evidence.OBSERVED, True, folder))
    assert words in line and "no flag" not in line
    assert line == words or "--write" not in line


@pytest.mark.parametrize(
    ("resource", "grantable", "words"),
    [
        ("a.test:443", True, "allow it with --allow-host a.test:443"),
        *(
            (address, False, f"allow it with --allow-host {address}")
            for address in ("10.0.0.5:80", "100.64.0.7:443", "198.18.0.1:443")
        ),
        ("[fd12::1]:443", False, "allow it with --allow-host '[fd12::1]:443'"),
        ("https://a.test/v1", True, "credential route"),
        ("127.0.0.1:22", False, "no flag allows it (deny_hosts: 127.0.0.1:22)"),
        ("127.0.0.53:53", False, "must use the proxy"),
        *(
            (address, False, "special address")
            for address in ("169.254.0.1:80", "100.100.100.200:80", "[fd00:ec2::1]:80")
        ),
        ("[::ffff:a9fe:1]:80", False, "special address"),
        ("{out}/docker.sock", False, "act outside the sandbox; allow it with --allow-socket"),
        ("{out}/denied.sock", False, "no flag allows it (deny: "),
    ],
)
def test_advice_on_connections(scratch, resource, grantable, words):
    policy = scratch.xdg / "p.toml"
    policy.write_text('[profiles.p]\ndeny_hosts = ["127.0.0.1:22"]\ndeny = ["../out/denied.sock"]')
    denial = Denial(
        DenialKind.NETWORK, resource.format(out=scratch.outside), Evidence.OBSERVED, grantable
    )
    with listening(socket.AF_UNIX, socket.SOCK_STREAM, str(scratch.outside / "docker.sock")):
        line = advice_for(scratch, denial, "--policy", str(policy))
    assert words in line and ("--allow" in words or "--allow" not in line)


def test_no_flag_is_advised_that_a_ceiling_would_ignore(scratch, monkeypatch):
    denial = Denial(DenialKind.READ, str(scratch.outside / "canary"), Evidence.OBSERVED, True)
    assert "allow it with --read" in advice_for(scratch, denial)
    scratch.host("put $XDG/admin/stockade/policy.toml $'[profiles.cap]\\nread = []'")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(scratch.xdg / "admin"))
    assert advice_for(scratch, denial).startswith("no flag allows it (")


@pytest.mark.needs("prevents_creation")
def test_the_suggested_file_works_alone_and_keeps_every_restriction(scratch, backend):
    scratch.host("""repo; put .env A=1; put private "$SECRET"; put ~/docs/$'a\\xc2\\xa0b ' 1
        put $XDG/old.toml $'[profiles.old]\\nenv = ["KEPT=1"]\\nlimits.processes = 99'
        put .stockade.toml $'[profiles.p]\\ndeny = ["private"]'""")
    line = """trap 'failed=1' ERR; test -r ~/docs/$'a\\xc2\\xa0b '; cat .env; test $KEPT$FLAG = 12
        git config core.pager less; touch ../out/new; exit $failed"""
    given = ["--policy", scratch.xdg / "old.toml", "--env", "FLAG=2"]
    blocked = advised.run(
        scratch.workspace, "--backend", backend, *given, "--json", "--suggest", "-c", line
    )
    assert json.loads(blocked.stdout)["status"] == "blocked"
    (table,) = tomllib.loads(blocked.stderr)["profiles"].values()
    assert (table["deny"], table["limits"]) == (["private"], {"processes": 99})
    assert "observe" not in table

    (scratch.workspace / ".stockade.toml").write_text(blocked.stderr)
    scratch.host(f"{STOCKADE} policy trust")
    allowed = advised.run(scratch.workspace, "--backend", backend, "-c", f"cat private; {line}")
    assert (allowed.returncode, advised.said(allowed)) == (0, []), blocked.stderr + allowed.stderr
    assert scratch.secret not in allowed.stdout


@pytest.mark.needs("prevents_creation")
async def test_watching_reads_adds_no_noise_to_ordinary_work(scratch, open_session):
    scratch.host("""repo; repo ..; put a.c 'int main(){}'
        for name in .bashrc .inputrc .python_history .cache/x/y .config/x/y .netrc; do
            put ~/$name ''
        done""")
    line = "python3 -c 'import json'; git status; ls -la ~ ~/.cache/; cc a.c; node -p 1; bash -ic :"
    async with open_session(observe="reads") as session:
        result = await session.run(line)
        control = await session.run("test -e ~/.config/x/y")
    assert (result.status, result.denials) == ("ok", [])
    assert [denial.resource for denial in control.denials] == [f"{scratch.home}/.config/x/y"]


@pytest.mark.needs("prevents_creation")
async def test_reports_do_not_tell_whether_a_secret_exists(scratch, open_session):
    secrets = "$HOST_HOME/.ssh/id_work ~/.aws/credentials $OUT/.env $OUT/a.key $OUT/plans"
    probe = f"for path in {secrets} $OUT/plain; do test -e $path; done"
    reports = []
    for setup in ("", f"for path in {secrets} $OUT/plain; do put $path x; done"):
        scratch.host(setup)
        settings = {"deny": [f"{scratch.outside}/*.key"], "hide": [f"{scratch.outside}/plans"]}
        async with open_session(observe="reads", **settings) as session:
            results = [await session.run(scratch.bash(s)) for s in (probe, f"cat {secrets}")]
        reports.append([[denial.resource for denial in result.denials] for result in results])
    without, with_them = reports
    assert with_them == [[f"{scratch.outside}/plain"], without[1]] and not without[0]


async def test_a_name_at_a_private_address_is_explained_to_the_client(scratch, open_session):
    with web.serving(scratch.outside) as server:
        async with open_session(hosts=[server.at()], resolver=web.Names()) as session:
            result = await session.run(web.curl(server.url(), "-i"))
    status_line = result.stdout.splitlines()[0]
    assert (
        f"ok.test is allowed, but its address is not. Connecting to {server.address}" in status_line
    )
    (denial,) = result.denials
    assert advice_for(scratch, denial) == f"allow it with --allow-host {server.address}"


def test_check_follows_an_allowed_name_to_its_address(scratch):
    def check(*rules):
        flags = [word for rule in rules for word in ("--allow-host", rule)]
        command = [STOCKADE, "check", *flags, "connect", "registry.localhost:4873"]
        return subprocess.run(
            command, cwd=scratch.workspace, capture_output=True, text=True, timeout=HANG_LIMIT
        )

    refused = check("registry.localhost:4873")
    assert refused.returncode == 1 and refused.stdout.startswith("deny [local_address]")
    assert check("registry.localhost:4873", "127.0.0.1:4873", "[::1]:4873").returncode == 0
