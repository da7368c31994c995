"""Real package and version managers follow the user's settings, and never get their secrets.

Every registry is a server on the loopback. Each command has a session of its own, as with the CLI.
"""

import shlex

import pytest

import stockade
from support import registries
from support.scratch import listing
from support.web import serving
from support.workload import assert_ok

_TIMEOUT = 100


@pytest.fixture
def registry(scratch):
    with serving(scratch.root / "registry") as server:
        yield server


@pytest.fixture
def inside(scratch, backend):
    """Run a script that must succeed, with `open_session`'s keywords, and return the result."""

    async def inside(script, **settings):
        async with stockade.open_session(scratch.workspace, backend=backend, **settings) as session:
            result = await session.run(scratch.bash(f"set -e\n{script}"), timeout=_TIMEOUT)
        assert_ok(result)
        return result

    return inside


def assert_no_secret_got_in(scratch, registry=None):
    """The private home is in the cache folder. `grep -r` does not follow its links."""
    assert scratch.holds(
        'test -d $XDG/cache/stockade && ! grep -rq "$SECRET" $XDG/cache/stockade .'
    )
    assert not registry or not any("authorization" in seen.headers for seen in registry.seen)


def npm_project(scratch, registry):
    for name in ("one", "two", "three"):
        registries.publish_npm(registry, f"@corp/{name}")
    # Nothing may go to the public registry, even on the host.
    scratch.host(f"""
        put package.json '{{"name": "demo", "version": "1.0.0"}}'
        printf '%s\\n' registry=http://{registry.address}/nothing/ update-notifier=false \\
            @corp:registry=http://{registry.address}/npm/ save-exact=true audit=false \\
            //{registry.address}/npm/:_authToken=$SECRET > ~/.npmrc
        put $XDG/config/pnpm/config.yaml 'updateNotifier: false'
    """)


@pytest.mark.parametrize("pnpm", ["pnpm10", "pnpm"])
async def test_pnpm_adds_in_turn_in_the_sandbox_and_on_the_host(scratch, registry, inside, pnpm):
    npm_project(scratch, registry)
    await inside(f"{pnpm} add @corp/one", hosts=[registry.address])
    assert_no_secret_got_in(scratch, registry)
    scratch.host(f"{pnpm} add @corp/two")
    store = listing(scratch.xdg / "data")
    assert store
    result = await inside(f"{pnpm} add @corp/three", hosts=[registry.address], env=["A=1"])
    assert (result.denials, listing(scratch.xdg / "data")) == ([], store)
    script = 'console.log(["one", "two", "three"].map(name => require("@corp/" + name)).join())'
    assert scratch.host(f"node -e '{script}'") == "@corp/one,@corp/two,@corp/three\n"


async def test_pnpms_global_packages_run_although_the_store_is_private(
    scratch, registry, inside, monkeypatch
):
    npm_project(scratch, registry)
    monkeypatch.setenv("PATH", str(scratch.xdg / "data/pnpm/bin"), prepend=":")
    # A link that an earlier command left, where the host's packages will be, must lead nowhere.
    await inside('store=$(pnpm store path); rm -rf "$store"; ln -s $OUT "$store"')
    scratch.host("pnpm add -g @corp/one; pnpm add @corp/two")
    store, outside = listing(scratch.xdg / "data"), listing(scratch.outside)
    script = "one; pnpm add @corp/three >&2; cat $(pnpm store path)/canary || true"
    result = await inside(script, hosts=[registry.address])
    assert result.stdout == "@corp/one\n"
    assert (listing(scratch.xdg / "data"), listing(scratch.outside)) == (store, outside)


async def test_npm_and_yarn_use_the_private_registry_and_only_a_grant_passes_its_token(
    scratch, registry, inside
):
    npm_project(scratch, registry)
    scratch.host(f"""
        put ~/.yarnrc $'disable-self-update-check true\\nregistry "http://{registry.address}/npm"'
        put ~/.yarnrc.yml "npmScopes:
          corp: {{npmRegistryServer: 'http://{registry.address}/npm', npmAuthToken: $SECRET}}"
        printf 'enableTelemetry: false\\nunsafeHttpWhitelist: [127.0.0.1]' >> ~/.yarnrc.yml
        for tool in yarn1 yarn; do put $tool/package.json {{}}; done; touch yarn/yarn.lock
    """)
    script = "npm i @corp/one; (cd yarn1; yarn1 add @corp/two); cd yarn; yarn add @corp/three"
    result = await inside(script, hosts=[registry.address])
    assert any("~/.npmrc without _authToken" in notice for notice in result.notices)
    assert scratch.holds("""grep -q 'one": *"1.0.0"' package.json""")
    assert scratch.holds("test -e yarn1/node_modules/@corp/two && grep -q three yarn/yarn.lock")
    assert_no_secret_got_in(scratch, registry)
    grant = {"read": ["~/.npmrc"], "unprotect": ["~/.npmrc"]}
    await inside("npm view @corp/two", hosts=[registry.address], **grant)
    assert registry.seen[-1].headers["authorization"] == f"Bearer {scratch.secret}"


async def test_uv_downloads_from_the_users_index_and_then_works_offline(scratch, registry, inside):
    registries.publish_wheel(registry, "corp")
    scratch.host(f"""
        put pyproject.toml $'[project]\\nname = "demo"\\nversion = "1"\\nrequires-python = ">=3"'
        put $XDG/config/uv/uv.toml "python-downloads = 'never'
            [[index]]
            url = 'http://me:$SECRET@{registry.address}/simple'
            default = true"
    """)
    await inside("uv add corp", hosts=[registry.address])
    assert_no_secret_got_in(scratch, registry)
    await inside("rm -r .venv; uv sync --offline")
    scratch.host(".venv/bin/python -c 'import corp'")


async def test_mise_runs_the_pinned_version_and_remembers_what_is_trusted(
    scratch, inside, monkeypatch
):
    monkeypatch.setenv("MISE_OFFLINE", "1")
    scratch.host("""
        for version in 98.0.0 99.0.0; do
            put $XDG/data/mise/installs/node/$version/bin/node "#!/bin/sh
                echo $version \\$GREETING \\$KEY"
        done
        chmod +x $XDG/data/mise/installs/node/*/bin/node
        put $XDG/config/mise/config.toml "tools.node = '98.0.0'
            env.KEY = '$SECRET'"
        put mise.toml 'env.GREETING = "hello"'
        mise trust; mise reshim
    """)
    monkeypatch.setenv("PATH", str(scratch.xdg / "data/mise/shims"), prepend=":")
    assert scratch.host("node") == f"98.0.0 hello {scratch.secret}\n"
    result = await inside("node")
    assert (result.stdout, result.stderr, result.denials) == ("98.0.0 hello\n", "", [])
    assert_no_secret_got_in(scratch)
    scratch.host("put ../.tool-versions 'node 99.0.0'")
    assert (await inside("node")).stdout == "99.0.0 hello\n"
    scratch.host("mise trust --untrust")
    assert "hello" not in (await inside("node || true")).stdout


async def test_maven_uses_the_users_mirror_and_repository_and_writes_its_own(
    scratch, registry, inside
):
    registries.publish_pom(registry.folder / "maven", "published")
    registries.publish_pom(scratch.home / ".m2/repository", "installed", parent="published")
    registries.publish_pom(scratch.home / ".m2/repository", "another", parent="installed")
    scratch.host(f"""
        put pom.xml {shlex.quote(registries.pom("demo", parent="installed"))}
        put other.xml {shlex.quote(registries.pom("demo", parent="another"))}
        put ~/.m2/settings.xml "<settings>
            <servers><server>
                <id>corp</id><username>me</username><password>$SECRET</password>
            </server></servers>
            <mirrors><mirror>
                <id>corp</id><mirrorOf>*</mirrorOf><url>http://{registry.address}/maven</url>
            </mirror></mirrors>
        </settings>"
    """)
    home = listing(scratch.home)
    await inside("mvn -B validate", hosts=[registry.address])
    assert "/maven/corp/published/1/published-1.pom" in [seen.target for seen in registry.seen]
    await inside("mvn -B --offline -f other.xml validate")
    assert listing(scratch.home) == home
    assert_no_secret_got_in(scratch, registry)


async def test_pre_commit_installs_a_hook_once_and_then_runs_it_offline(
    scratch, registry, inside, monkeypatch
):
    registries.publish_wheel(registry, "corp")
    source = "import corp\ndef main(): open('checked', 'a').write('.')"
    registries.make_wheel(scratch.outside / "hooks", "check", source, requires="corp")
    scratch.host(f"""
        put $XDG/config/pip/pip.conf "[global]
index-url = http://me:$SECRET@{registry.address}/simple"
        repo; put .pre-commit-config.yaml \\
            'repos: [{{repo: "http://{registry.address}/hooks.git", rev: v1, hooks: [id: check]}}]'
        git add .; pre-commit install
        cd $OUT/hooks
        put .pre-commit-hooks.yaml '[{{id: check, name: check, entry: check, language: python}}]'
        put pyproject.toml 'build-system = {{requires=[], build-backend="b", backend-path=["."]}}'
        put b.py 'import shutil
def build_wheel(folder, *_): shutil.copy(name := "check-1.0-py3-none-any.whl", folder); return name'
        git init -q; git add .; git commit -qm hook; git tag v1
        git clone -q --bare . {registry.folder}/hooks.git
        git -C {registry.folder}/hooks.git update-server-info
    """)
    await inside("pre-commit install-hooks", hosts=[registry.address])
    await inside("git commit -m second")
    assert scratch.host("cat checked; git log -1 --format=%s") == ".second\n"
    assert_no_secret_got_in(scratch, registry)


async def test_programs_on_path_and_downloaded_browsers_are_those_of_the_host(
    scratch, inside, monkeypatch
):
    scratch.host("""
        program() { put "$1" $'#!/bin/sh\\n'"$2"; chmod +x "$1"; }
        cd; mkdir -p .local/bin
        program .local/share/a/1.0/date 'cat "$(dirname "$(readlink -f "$0")")/data"'
        put .local/share/a/1.0/data linked; put .local/share/a/history "$SECRET"
        ln -s ../share/a/1.0/date .local/bin
        program .local/share/b/2.0/b 'echo shimmed'
        program .local/bin/b 'exec "$HOME/.local/share/b/2.0/b" "$@"'
        program $XDG/cache/ms-playwright/chromium-1/chrome 'echo browser'
        program $XDG/cache/pypoetry/virtualenvs/app/bin/python 'echo environment'
    """)
    monkeypatch.setenv("PATH", str(scratch.home / ".local/bin"), prepend=":")
    result = await inside("""
        $XDG_CACHE_HOME/pypoetry/virtualenvs/app/bin/python
        date; b; cd $XDG_CACHE_HOME/ms-playwright; chromium-1/chrome; mkdir chromium-2
        touch chromium-1/planted || cat $HOST_HOME/.local/share/a/history || true
    """)
    assert result.stdout.split() == ["environment", "linked", "shimmed", "browser"]
    assert listing(scratch.xdg / "cache/ms-playwright") == ["chromium-1", "chromium-1/chrome"]


async def test_pip_succeeds_although_pyenv_cannot_rewrite_its_shims(scratch, inside, monkeypatch):
    """Debian has no pyenv. This shim reads hooks and then rehashes, as pyenv's does."""
    scratch.host("""
        put ~/.pyenv/libexec/pyenv-rehash $'#!/bin/sh\\ntouch "${0%/*}/../shims/new"'
        put ~/.pyenv/shims/pip '#!/bin/bash
            PATH=${0%/*}/../libexec:$PATH; shopt -s nullglob
            for hook in "$PYENV_HOOK_PATH"/exec/*.bash; do source "$hook"; done
            exec bash -ec "echo installed; pyenv-rehash"'
        chmod +x ~/.pyenv/*/*
    """)
    monkeypatch.setenv("PATH", str(scratch.home / ".pyenv/shims"), prepend=":")
    result = await inside("pip install; ! PYENV_HOOK_PATH=/none pip install")
    assert result.stdout == "installed\n" * 2
    assert listing(scratch.home / ".pyenv/shims") == ["pip"]
