"""npm and pip log in to a private registry after one approval, and never hold the secret."""

import base64
import json
import shutil

import pytest

import stockade
from support import registries
from support.reviewers import Scripted
from support.workload import assert_ok

ALWAYS = stockade.Answer(True, stockade.Scope.ALWAYS)
_EVERYTHING = "env; cat ~/.npmrc ~/.config/pip/pip.conf $HOST_HOME/.npmrc 2>&1; true"


@pytest.fixture
def registry(scratch, serve):
    """A TLS server with one package for each tool, and the user's settings for it."""
    server = serve(tls=True)
    registries.publish_npm(server, "@corp/one")
    listing = server.folder / "npm/@corp/one"
    listing.write_text(listing.read_text().replace(f"http://{server.address}", server.url()))
    registries.publish_wheel(server, "corp")
    scratch.host(f"""
        put package.json '{{"name": "demo", "version": "1.0.0"}}'
        printf '%s\\n' registry={server.url()}/npm/ update-notifier=false fetch-retries=0 \\
            //{server.at()}/npm/:_authToken=$SECRET > ~/.npmrc
        put $XDG/config/pip/pip.conf "[global]
index-url = https://me:$SECRET@{server.at()}/simple
disable-pip-version-check = true
retries = 0"
    """)
    return server


def basic(scratch):
    return base64.b64encode(f"me:{scratch.secret}".encode()).decode()


def assert_secret_stayed_outside(scratch, *results):
    """The private home is in the cache folder, and the audit log in the state folder."""
    shutil.rmtree(scratch.xdg / "config/pip")
    for secret in (scratch.secret, basic(scratch)):
        assert secret not in repr(results)
        assert scratch.holds(f"ls $XDG/cache/stockade/* && ! grep -rqF {secret} $XDG .")


async def test_one_answer_lets_npm_and_pip_install_and_not_publish(open_session, scratch, registry):
    reviewer, hosts = Scripted(ALWAYS), registry.rules()
    async with open_session(reviewer=reviewer, hosts=hosts) as session:
        by_npm = await session.run(scratch.bash(f"npm install @corp/one && ({_EVERYTHING})"))
    assert_ok(by_npm)
    assert [request.resource for request in reviewer.requests] == [registry.url()]
    assert by_npm.denials == [] and "stockade-adds-" in by_npm.stdout
    assert (
        "@corp/one" in json.loads((scratch.workspace / "package.json").read_text())["dependencies"]
    )
    assert {seen.headers["authorization"] for seen in registry.seen} == {f"Bearer {scratch.secret}"}

    registry.seen.clear()
    async with open_session(hosts=hosts) as session:
        by_pip = await session.run("pip install -q --target lib corp && test -e lib/corp.py")
        assert_ok(by_pip)
        assert {seen.headers["authorization"] for seen in registry.seen} == {
            f"Basic {basic(scratch)}"
        }
        published = await session.run("npm publish")
    assert [denial.resource for denial in published.denials] == [f"PUT {registry.url()}/npm/demo"]
    assert {seen.method for seen in registry.seen} == {"GET"}
    assert_secret_stayed_outside(scratch, by_npm, by_pip, published)


async def test_with_nobody_to_ask_the_notice_says_what_works(open_session, scratch, registry):
    line = "uv pip install -q --python python3 --target lib corp && test -e lib/corp.py"
    scratch.host(f"""put $XDG/config/uv/uv.toml \\
        "index-url = 'https://me:$SECRET@{registry.at()}/simple'" """)
    advice = f"stockade allow registry {registry.at()}"
    async with open_session(hosts=registry.rules()) as session:
        refused = await session.run(line)
        assert refused.status == "blocked" and registry.seen == []
        assert any(f"`{advice}`" in notice for notice in refused.notices), refused
        scratch.host(advice)
        assert_ok(await session.run(line))
    assert {seen.headers["authorization"] for seen in registry.seen} == {f"Basic {basic(scratch)}"}
