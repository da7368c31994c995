"""Which of the user's settings come along, and that no secret does."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stockade.policy import paths
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.scan.tools.allowlist import FILES
from stockade.policy.scan.tools.scrubbing import scrubbed
from stockade.policy.scan.tools.settings import collect
from support.policies import load, seeded

# It looks like a word, so that only its position can give it away.
SECRET = "hunter"
URL, CLEAN = f"https://me:{SECRET}@r.test/x", "https://r.test/x"
CERTIFICATE = "-----BEGIN CERTIFICATE-----"

# The user's file, its content, and the tree that its copy must hold.
SAMPLES = {
    ".npmrc": (
        f'; _auth={SECRET}\n@corp:registry = "{URL}"\nignore-scripts\nomit[]=dev\nomit[]=peer\n'
        f"init-author-name=Zoë O'Neil ; {SECRET}\n//r.test/:_authToken={SECRET}\n",
        {
            "@corp:registry": CLEAN,
            "ignore-scripts": "true",
            "omit": ["dev", "peer"],
            "init-author-name": "Zoë O'Neil",
        },
    ),
    ".config/pnpm/config.yaml": (
        f"saveExact: true\nregistries:\n  '@corp': {URL}\ntokenHelper: {SECRET}\n",
        {"saveExact": True, "registries": {"@corp": CLEAN}},
    ),
    ".yarnrc": (
        f'# {SECRET}\n"@corp:registry" "{URL}"\nignore-scripts true\n_authToken {SECRET}\n',
        {"@corp:registry": CLEAN, "ignore-scripts": "true"},
    ),
    ".yarnrc.yml": (
        f"npmScopes:\n  corp:\n    npmRegistryServer: {URL}\n    npmAuthToken: {SECRET}\n",
        {"npmScopes": {"corp": {"npmRegistryServer": CLEAN}}},
    ),
    ".config/pip/pip.conf": (
        f"[global]\nindex_url: {URL}\nproxy={URL}\n[install]\nextra-index-url=\n {URL}\n {URL}\n",
        {"global": {"index_url": CLEAN}, "install": {"extra-index-url": f"\n{CLEAN}\n{CLEAN}"}},
    ),
    ".config/uv/uv.toml": (
        f'[[index]]\nurl = "{URL}"\ndefault = true\n[extra-build-variables.a]\nKEY = "{SECRET}"\n',
        {"index": [{"url": CLEAN, "default": True}]},
    ),
    ".cargo/config.toml": (
        f'[registries.corp]\nindex = "sparse+{URL}"\ntoken = "{SECRET}"\n[env]\nA = "{SECRET}"\n',
        {"registries": {"corp": {"index": f"sparse+{CLEAN}"}}},
    ),
    ".m2/settings.xml": (
        '<?xml version="1.0" encoding="UTF-8"?>\n<settings xmlns="http://maven.test/1.0.0">\n'
        f"<!-- {SECRET} --><servers><server><id>a</id><password>{SECRET}</password></server>"
        f"</servers>\n<mirrors><mirror><id>a</id><url>{URL}</url></mirror></mirrors>\n<profiles>"
        f"<profile><properties><key>{SECRET}</key></properties></profile></profiles></settings>\n",
        {"mirrors": [{"mirror": [{"id": ["a"], "url": [CLEAN]}]}]},
    ),
    ".config/go/env": (
        f"GOPROXY={URL},{URL}|direct\nGOAUTH=echo {SECRET}\nGOFLAGS=-ldflags=-X=a.token={SECRET}\n",
        {"GOPROXY": f"{CLEAN},{CLEAN}|direct"},
    ),
    ".config/mise/config.toml": (
        f'[tools]\nnode = "22"\ngo = {{version = "1", postinstall = "{SECRET}"}}\n'
        f'[env]\nKEY = "{SECRET}"\n',
        {"tools": {"node": "22", "go": {"version": "1"}}},
    ),
    ".hgrc": (
        f"%include {SECRET}\n[ui]\nusername = A <a@b.test>\n[auth]\na.password = {SECRET}\n",
        {"ui": {"username": "A <a@b.test>"}},
    ),
    ".config/jj/config.toml": (
        f'user.name = "A"\nuser.email = "a@b.test"\nsigning.key = "{SECRET}"\n',
        {"user": {"name": "A", "email": "a@b.test"}},
    ),
}
SAVED_AS = {
    "plain": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture(autouse=True)
def plain_environment(scratch, monkeypatch):
    for name in set(os.environ) - {"HOME"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", "/usr/bin:/bin")


@pytest.fixture
def collected(scratch, monkeypatch):
    """Write files relative to the home folder, set variables, and collect under a policy."""

    def collected(files=(), variables=(), has_stores=True, **settings):
        for place, content in dict(files).items():
            (path := scratch.home / place).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, str(value))
        # As without the `https` extra. With it a registry's login becomes a dummy, which
        # test_registry_logins.py covers.
        policy = replace(load(scratch, **settings), credentials=())
        return collect(HostEnvironment.current(), policy, has_stores=has_stores)

    return collected


def test_a_user_without_settings_gets_nothing(collected):
    found = collected()
    assert (found.links, found.variables, found.notices) == ({}, {}, ())
    assert all("pnpm" in place for place in found.files)  # if the system has pnpm


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("source", SAMPLES)
def test_a_copy_has_the_settings_and_a_notice_says_what_it_lacks(collected, source, saved_as):
    text, expected = SAMPLES[source]
    row = next(row for row in FILES if source in (row.source, row.place))
    found = collected({source: SAVED_AS[saved_as](text)})
    copy = row.format.parse(found.files[row.place].decode())
    assert {key: copy[key] for key in copy if copy[key] and key != "storeDir"} == expected
    assert SECRET not in repr(found)
    [notice] = found.notices
    assert f"--read ~/{source}" in notice


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (f"https://{SECRET}@r.test/a", "https://r.test/a"),
        (f"https://me@b.test:{SECRET}@r.test:8/a", "https://r.test:8/a"),
        (f"https://me:a/{SECRET}#?@x@r.test/a", "https://r.test/a"),
        (f"https://me:12/{SECRET}@r.test/a", "https://r.test/a"),
        (f"https://a/{SECRET}@nexus/a", "https://nexus/a"),
        (f"me:{SECRET}@r.test/a,direct", "r.test/a,direct"),
        (f"//me:{SECRET}@r.test/a", "//r.test/a"),
        (f"https://r.test/a?key={SECRET}", "https://r.test/a"),
        (f"https://r.test/a#{SECRET}", "https://r.test/a"),
        ("https://r.test/Ab3dEfGh1jKlMnOp/team/simple/", "https://r.test/removed/team/simple/"),
        ("https://r.test/123e4567-e89b-12d3-a456-426614174000/", "https://r.test/removed/"),
        (f"https://r.test/t/{SECRET}-two/main", "https://r.test/t/removed/main"),
    ],
)
def test_a_url_loses_its_secret_and_keeps_its_host(url, expected):
    assert scrubbed(url) == expected


@pytest.mark.parametrize(
    "value",
    [
        "https://r.test/artifactory/api/npm/npmPrivateReleases/",
        "https://r.test/api/v4/projects/12345678/packages/pypi/simple",
        "https://r.test/org/123e4567-e89b-12d3-a456-426614174000/_packaging/feed/npm/registry/",
        "http://nexus/@corp/",
        "http://[::1]:4873/",
        "git+https://r.test/a.git@v1",
        "file:///srv/0123456789abcdef/simple",
        "npm:prettier@3.1",
        "A Person <a@b.test>",
    ],
)
def test_an_ordinary_value_is_unchanged(value):
    assert scrubbed(value) == value


@seeded(300)
@given(*[st.text("ab1.:/@#?,|%=+", max_size=6)] * 3)
def test_no_password_survives_however_it_is_spelled(user, before, after):
    assert SECRET not in scrubbed(
        f"https://u{user.replace('/', '')}:{before}{SECRET}{after}@r.test/"
    )


def test_a_variable_in_a_value_is_expanded_only_where_it_is_the_url(collected):
    text = "registry=${BASE}/a\n@a:registry=https://r.test/${KEY}/\ntag=${KEY}\n"
    found = collected({".npmrc": text}, {"BASE": URL, "KEY": SECRET})
    assert found.files[".npmrc"].decode().split() == [
        f"registry={CLEAN}/a",
        "@a:registry=https://r.test/removed/",
    ]


@pytest.mark.parametrize("value", [f'{{"url":"{CLEAN}","key":"{SECRET}"}}', f"{CLEAN} {SECRET}"])
def test_a_variable_that_holds_more_than_a_url_is_not_expanded(collected, value):
    assert SECRET not in repr(collected({".npmrc": "registry=${BASE}"}, {"BASE": value}))


@pytest.mark.parametrize(
    "alias",
    [
        f'"publish --token {SECRET}"',
        f'["publish", "--token", "{SECRET}"]',
        f"""['publish', '--config', 'registry.token = "{SECRET}"']""",
        f'"run -- ACCESS_KEY={SECRET}"',
    ],
)
def test_a_command_line_that_passes_a_secret_is_left_out_whole(collected, alias):
    found = collected({".cargo/config.toml": f'[alias]\nb = "build"\np = {alias}'})
    assert found.files[".cache/cargo/config.toml"] == b'[alias]\nb = "build"\n'
    assert "alias.p" in found.notices[0]


def test_variables_come_along_by_the_same_rules(collected):
    urls = ["PIP_INDEX_URL", "npm_config_registry", "UV_DEFAULT_INDEX", "GOPROXY"]
    urls += ["CARGO_REGISTRIES_CORP_INDEX", "YARN_NPM_REGISTRY_SERVER"]
    plain = {"MISE_NODE_VERSION": "22", "ASDF_RUBY_VERSION": "3", "JJ_EMAIL": "a@b.test"}
    secrets = ["CARGO_REGISTRIES_CORP_TOKEN", "UV_INDEX_CORP_PASSWORD", "npm_config__auth"]
    secrets += ["YARN_NPM_AUTH_TOKEN", "MISE_GITHUB_TOKEN", "NPM_TOKEN", "MAVEN_OPTS"]
    secrets += [f"npm_config_//r.test/{SECRET}/:_authToken"]
    found = collected((), dict.fromkeys(urls, URL) | plain | dict.fromkeys(secrets, SECRET))
    assert found.variables == dict.fromkeys(urls, CLEAN) | plain
    [notice] = found.notices
    assert "CARGO_REGISTRIES_CORP_TOKEN" in notice and "PIP_INDEX_URL" in notice
    assert SECRET not in repr(collected((), (), env=secrets[:-1]).notices)


def test_a_variable_that_the_policy_passes_gives_no_notice(collected):
    assert collected((), {"PIP_INDEX_URL": URL}, env=["PIP_INDEX_URL"]).notices == ()


@pytest.mark.parametrize(
    ("variable", "value", "source", "place"),
    [
        ("NPM_CONFIG_USERCONFIG", "a/rc", ".npmrc", "a/rc"),
        ("PIP_CONFIG_FILE", "a/rc", ".config/pip/pip.conf", "a/rc"),
        ("XDG_CONFIG_HOME", "a", ".config/uv/uv.toml", "a/uv/uv.toml"),
        ("CARGO_HOME", "a", ".cargo/config.toml", "a/config.toml"),
    ],
)
def test_a_file_that_a_variable_has_moved_is_found(
    scratch, collected, variable, value, source, place
):
    found = collected({place: SAMPLES[source][0]}, {variable: scratch.home / value})
    assert any(CLEAN in content.decode() for content in found.files.values())


def test_settings_above_the_workspace_override_the_users(scratch, collected):
    scratch.host("""put ../mise.toml 'tools.node = "20"'""")
    found = collected({".config/mise/config.toml": 'tools = {node = "22", go = "1"}'})
    assert found.files[".config/mise/config.toml"] == b'[tools]\nnode = "20"\ngo = "1"\n'


@pytest.mark.parametrize(
    "script",
    [
        "ln -s $OUT/rc hop; ln -s $WS/hop ~/.yarnrc",
        "ln -s $OUT hop; ln -s $WS/hop/rc ~/.yarnrc",
        "ln -s $OUT/rc ../.yarnrc",
    ],
)
def test_a_file_that_a_command_could_have_aimed_is_not_read(scratch, collected, script):
    scratch.host(f"put $OUT/rc 'registry {CLEAN}'; {script}")
    found = collected()
    assert ".yarnrc" not in {*found.files, *found.links}
    [notice] = found.notices
    assert "a command could have changed it" in notice and "--read" not in notice


def test_a_file_above_the_workspace_reaches_no_variable_and_names_no_root(scratch, collected):
    """Its folder may have been the workspace of an earlier session."""
    scratch.host(f"""
        put $OUT/state '{CERTIFICATE}'
        printf '%s\\n' 'registry "${{HOOK}}"' "cafile $OUT/state" 'save-exact true' > ../.yarnrc
    """)
    found = collected((), {"HOOK": f"https://r.test/{SECRET}"})
    assert found.files[".yarnrc"] == b'"save-exact" true\n'
    assert not paths.nearest(f"{scratch.outside}/state", load(scratch).readable)


def test_a_file_that_a_command_could_have_written_names_no_root(scratch, collected):
    scratch.host(
        f"put $OUT/ca.pem '{CERTIFICATE}'; put rc cafile\\ $OUT/ca.pem; ln -s $WS/rc ~/.yarnrc"
    )
    assert collected().links[".yarnrc"] == f"{scratch.workspace}/rc"
    assert not paths.nearest(f"{scratch.outside}/ca.pem", load(scratch).readable)


@pytest.mark.parametrize(
    ("content", "comes_along"),
    [(CERTIFICATE, True), (f"{CERTIFICATE}\n-----BEGIN PRIVATE KEY-----", False), (SECRET, False)],
)
def test_a_file_of_certificates_comes_along_unless_it_holds_more(
    scratch, collected, content, comes_along
):
    found = collected({".npmrc": "cafile=~/ca.pem", "ca.pem": content})
    assert (f"{scratch.home}/ca.pem" in load(scratch).readable) is comes_along
    assert (".npmrc" in found.files, not found.notices) == (comes_along, comes_along)


@pytest.mark.parametrize("key", ["hide", "deny"])
def test_nothing_comes_along_of_a_file_that_the_policy_withholds(collected, key):
    found = collected({".npmrc": f"registry={URL}"}, **{key: ["~/.npmrc"]})
    assert (".npmrc" in found.files, found.links, found.notices) == (False, {}, ())


def test_a_granted_file_is_linked_where_the_tool_looks(scratch, collected):
    files = {".npmrc": f"registry={URL}", ".cargo/credentials.toml": f'token = "{SECRET}"'}
    assert collected(files, read=["~"]).links == {}
    found = collected(files, read=["~"], unprotect=[f"~/{place}" for place in files])
    assert found.links == {
        ".npmrc": f"{scratch.home}/.npmrc",
        ".cache/cargo/credentials.toml": f"{scratch.home}/.cargo/credentials.toml",
    }
    assert found.notices == ()


@pytest.mark.parametrize("source", SAMPLES)
@pytest.mark.parametrize(
    "text", [f'[a\n"{SECRET}\\q"= <: [\n\0', f"{SECRET}9f8e7d6c5b4a3", "[" * 5000, "- a\n- b"]
)
def test_a_malformed_file_is_no_error_and_is_not_quoted(collected, source, text):
    found = collected({source: text})
    assert SECRET not in repr(found) and len(found.notices) <= 1


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (".m2/settings.xml", "<settings><mirrors>a</mirrors><localRepository/></settings>"),
        (".m2/settings.xml", "<settings><localRepository><a>b</a></localRepository></settings>"),
        (".npmrc", "[registries]\na=b"),
        (".npmrc", 'store-dir="/a\\u0000"\ncafile="/a\\u0000"'),
        (".yarnrc.yml", "1: 2\nnodeLinker: 2020-01-01\nnpmScopes: {~: {npmRegistryServer: ~}}"),
        (".yarnrc.yml", "a: &a [*a]"),
        (".config/pnpm/config.yaml", "storeDir: [1]"),
        (".yarnrc.yml", 'nodeLinker: "\\ud800"'),
        (".yarnrc.yml", "httpRetry: !!bool maybe"),
        (".config/uv/uv.toml", "offline = 0x" + "f" * 5000),
    ],
    ids=lambda value: value[:40],
)
def test_a_value_of_the_wrong_shape_is_no_error(scratch, collected, source, text):
    scratch.host("mkdir -p ~/.m2/repository")
    assert len(collected({source: text}).notices) <= 1


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (".yarnrc.yml", "[" * 500_000),
        (
            ".yarnrc.yml",
            "a0: &0 x" + "".join(f"\na{n + 1}: &{n + 1} [*{n}, *{n}]" for n in range(50)),
        ),
        (".yarnrc", "registry " + "a:@," * 200_000),
        (".npmrc", "omit[]=a\n" * 20_000),
        (".npmrc", "\n" * (2 << 20)),
    ],
    ids=["nested", "aliases", "word", "list", "large"],
)
def test_a_huge_file_gives_a_notice_at_once(collected, source, text):
    [notice] = collected({source: text}).notices
    assert source in notice


def test_mavens_repository_is_not_shown_if_it_may_have_noted_a_password(scratch, collected):
    scratch.host("mkdir -p ~/.m2/repository")
    assert "MAVEN_OPTS" in collected().variables
    assert (
        "MAVEN_OPTS"
        not in collected({".m2/settings.xml": SAMPLES[".m2/settings.xml"][0]}).variables
    )
    assert not paths.nearest(f"{scratch.home}/.m2/repository", load(scratch).readable)


def test_only_the_trust_records_of_visible_projects_come_along(scratch, collected):
    place = ".local/state/mise/trusted-configs"
    scratch.host(f"mkdir -p ~/{place}; ln -s $WS ~/{place}/ours; ln -s $OUT ~/{place}/other")
    assert [name for name in collected().files if place in name] == [f"{place}/ours"]


def test_only_a_digest_comes_along_beside_a_trust_record(scratch, collected):
    """A session that was allowed to write mise's state may have left the links."""
    place = ".local/state/mise/trusted-configs"
    scratch.host(f"""
        mkdir -p ~/{place}; cd ~/{place}; ln -s $WS a; ln -s $WS b
        printf %064d 0 | tee a.hash ~/key
        ln -s ~/key b.hash; ln -s ~/key b.monorepo
    """)
    assert {name for name in collected().files if place in name} == {
        f"{place}/{name}" for name in ("a", "a.hash", "b")
    }


def test_pnpms_store_comes_from_the_users_settings_and_never_from_the_project(scratch, collected):
    scratch.host("touch package.json; put node_modules/.modules.yaml 'storeDir: /etc'")
    assert list(collected().stores) == [f"{scratch.home}/.local/share/pnpm/store"]
    assert list(collected({".npmrc": "store-dir=~/a"}).stores) == [f"{scratch.home}/a"]
    assert collected({".npmrc": "store-dir=~/"}).stores == {}


def test_without_stores_pnpm_gets_a_private_one_and_a_notice(scratch, collected):
    scratch.host("touch package.json pnpm-lock.yaml")
    found = collected(has_stores=False)
    assert found.stores == {} and b"~/.cache" in found.files[".config/pnpm/rc"]
    assert "pnpm has another store" in found.notices[0]
