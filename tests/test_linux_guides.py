"""The README and each guide can be followed from top to bottom, and print what they show.

tests/agents runs the real agents. Here a script stands in for one, and the pages omit its words.
"""

import socket
from pathlib import Path

import pytest

from support import git_servers, images, postgres, registries, transcripts, web

TOP = Path(__file__).parent.parent
PROJECT = """
    put app.py 'print("Helo")'; put notes.txt 'Remember the milk'; put README 'An app'
    put .gitignore $'.env\\nnotes.txt\\n.venv\\nnode_modules'
    git init -q; git add .; git commit -qm first
"""


@pytest.fixture
def follow(scratch, monkeypatch):
    """Follow a page in a small repository. The keywords replace more of the page's text."""
    scratch.host(PROJECT)
    monkeypatch.chdir(scratch.workspace)
    monkeypatch.setenv("PATH", f"{scratch.root}/programs", prepend=":")

    def follow(name, **real):
        real |= {"/src/app": scratch.workspace, "/src/": f"{scratch.projects}/"}
        real |= {"/home/you": scratch.home}
        page = TOP / name if name == "README.md" else TOP / "docs/guides" / name
        transcripts.follow(page, {shown: str(value) for shown, value in real.items()})

    return follow


@pytest.fixture
def internet(scratch, monkeypatch):
    """A TLS server that stands for every host. The broker reaches it through the user's proxy."""
    (folder := scratch.root / "web").mkdir()
    monkeypatch.setenv("SSL_CERT_FILE", str(web.make_certificates(folder) / "ca.pem"))
    with web.serving(folder, folder) as server, web.serving(folder) as proxy:
        proxy.onward = server
        for name in ("https_proxy", "http_proxy", "all_proxy", "no_proxy"):
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, "" if name == "no_proxy" else proxy.url("127.0.0.1"))
        yield server


@pytest.fixture
def claude(scratch, monkeypatch, internet):
    """Install a script under the name `claude`."""
    monkeypatch.setenv("ANTHROPIC_API_KEY", scratch.secret)
    for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)

    def claude(script):
        (path := scratch.root / "programs/claude").parent.mkdir()
        path.write_text(f"#!/bin/bash\nexec 2> /dev/null\n{script}\necho Done.\n")
        path.chmod(0o755)

    return claude


def test_the_readme(scratch, follow, claude):
    claude("sed -i s/Helo/Hello/ app.py; rm notes.txt")
    scratch.host("put ~/Documents/taxes.txt $SECRET")
    follow("README.md")
    assert scratch.host("git status --short; cat notes.txt") == "Remember the milk\n"


def test_running_an_agent(scratch, follow, claude, internet):
    claude("echo $ANTHROPIC_API_KEY > README; curl -sf https://docs.example.test/ >> README")
    follow("agent.md")
    assert [seen.headers["host"] for seen in internet.seen] == ["docs.example.test"]
    key, page = scratch.host("cat README").split()
    assert scratch.secret not in key and page == "hello"


def test_undoing(scratch, follow):
    scratch.host("put .venv/pyvenv.cfg ''")
    follow("undo.md")
    assert (
        scratch.host("git status --short; git log --format=%s; cat notes.txt")
        == "first\nRemember the milk\n"
    )


def test_installing_packages(scratch, follow, internet):
    registries.publish_wheel(internet, "requests")
    for name, host in {"left-pad": "npm", "is-odd": "npm", "@corp/ui": "corp"}.items():
        registries.publish_npm(internet, name)
        listing = internet.folder / "npm" / name
        text = listing.read_text()
        listing.write_text(
            text.replace(f"http://{internet.address}", f"https://{host}.example.test")
        )
    scratch.host("""
        python3 -m venv --without-pip .venv
        ln -s "$(python3 -c 'import pip; print(pip.__path__[0])')" .venv/lib/*/site-packages
        put .venv/bin/pip $'#!/bin/sh\\nexec .venv/bin/python -m pip "$@"'; chmod +x .venv/bin/pip
        put $XDG/config/pip/pip.conf '[global]
index-url = https://packages.example.test/simple
disable-pip-version-check = true'
        printf '%s\\n' registry=https://npm.example.test/npm/ update-notifier=false audit=false \\
            @corp:registry=https://corp.example.test/npm/ \\
            //corp.example.test/npm/:_authToken=$SECRET > ~/.npmrc
        put $XDG/config/pnpm/config.yaml 'updateNotifier: false'
        put package.json {}; put ../site/package.json {}
        git init -q ../mono; cd ../mono; put .gitignore node_modules
        put package.json '{"workspaces": ["apps/*"]}'; put apps/web/package.json '{"name": "web"}'
        git add .; git commit -qm first
    """)
    follow("packages.md")
    logins = {(seen.headers["host"], seen.headers.get("authorization")) for seen in internet.seen}
    assert {login for login in logins if login[1]} == {
        ("corp.example.test", f"Bearer {scratch.secret}")
    }
    assert {seen.method for seen in internet.seen} == {"GET"}
    scratch.host("""
        .venv/bin/python -c 'import requests'
        ls node_modules/{left-pad,@corp/ui} ../{site,mono}/node_modules/is-odd
    """)


def test_pushing_a_branch(scratch, follow, monkeypatch):
    repositories = git_servers.Repositories.make(scratch)
    with git_servers.serving_ssh(scratch, monkeypatch):
        scratch.host("""
            sed -i s/forge.test/git.example.test/ ~/.ssh/config; ln -s . ../server/team
            git remote add origin git@git.example.test:team/app.git
            git pull -q --rebase -X theirs ../server/app.git main
        """)
        follow("pushing.md")
    assert repositories.subjects() == {
        "agent/fix": "first",
        "agent/old": "second",
        "main": "second",
    }


def test_services(scratch, follow):
    scratch.host("put .env DATABASE=shop")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with postgres.serving() as folder:
        follow("services.md", **{"/run/postgresql": folder, "8000": port})


def test_building_an_agent(scratch, follow):
    scratch.host("put .env DATABASE=shop")
    follow("own-agent.md")
    assert scratch.host("git status --short") == "?? agent.py\n"


def test_running_evaluations(scratch, follow):
    images.docker_archive(scratch.workspace / "task.tar", [images.busybox_layer()])
    follow("evaluations.md")


def test_what_was_blocked(scratch, follow):
    # The tests' own Python may look in a checkout of Stockade too, which would be reported.
    scratch.host("""
        put ../shared/colours.py 'print("red")'
        mkdir ../../programs; ln -s /usr/bin/python3 ../../programs
    """)
    follow("blocked.md")


def test_each_page_with_a_transcript_is_followed():
    source = Path(__file__).read_text()
    pages = [page for page in TOP.glob("docs/**/*.md") if "```console" in page.read_text()]
    assert set(pages) == set(TOP.glob("docs/guides/*.md")) != set()
    assert [page.name for page in pages if f'follow("{page.name}"' not in source] == []
