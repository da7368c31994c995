"""The policy file: its errors, its layers, the ceiling and trust."""

import re

import pytest

from stockade.policy.errors import PolicyError
from stockade.policy.loading import file, trust
from stockade.policy.scan.environment import HostEnvironment
from support.policies import decision, load

DEV = 'default_profile = "dev"\n[profiles.dev]\n'


@pytest.fixture
def put(scratch, monkeypatch):
    """Write the file of one layer."""
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(scratch.root / "etc"))
    places = {
        "ceiling": scratch.root / "etc/stockade/policy.toml",
        "user": scratch.xdg / "config/stockade/policy.toml",
        "local": scratch.workspace / ".stockade.toml",
        "named": scratch.root / "named.toml",
    }

    def put(layer, text):
        places[layer].parent.mkdir(parents=True, exist_ok=True)
        places[layer].write_bytes(text.encode(errors="surrogateescape"))
        return places[layer]

    return put


def trusted(path):
    trust.trust(HostEnvironment.current().state, file.load(str(path)))


ERRORS = {
    "colour = 1": "colour",
    "hosts = []": "`hosts` at the top of the file; put it under [profiles.NAME]",
    "version = 2": "version",
    "version = true": "version",
    "profiles = 1": "profiles",
    "profiles.dev = 1": "profiles.dev",
    'default_profile = "gone"': "default_profile",
    'default_profile = "read-only"\ndefault_access_mode = "full-access"': "default_access_mode",
    '[profiles.read-only]\nextends = "full-access"': "profiles.read-only.extends",
    DEV + "raed = []": "profiles.dev: unknown key `raed`",
    DEV + 'read = "a"': "profiles.dev.read",
    DEV + 'deny = [""]': "profiles.dev.deny[0]",
    DEV + 'deny = ["a\\u0000"]': "profiles.dev.deny[0]",
    DEV + 'outside = "allow"': "profiles.dev.outside",
    DEV + "approval_timeout = nan": "profiles.dev.approval_timeout",
    DEV + 'hosts = ["https://a.test"]': "profiles.dev.hosts",
    DEV + 'deny_hosts = ["*"]': "profiles.dev.deny_hosts",
    DEV + 'env = ["=1"]': "profiles.dev.env",
    DEV + 'require = ["magic"]': "profiles.dev.require[0]",
    DEV + 'limits.memory = "much"': "profiles.dev.limits.memory",
    DEV + "limits.timeout = 0": "profiles.dev.limits.timeout",
    DEV + 'commands = [{prefix = [], effect = "ask"}]': "profiles.dev.commands[0].prefix",
    DEV + 'commands = [{prefix = ["a"]}]': "profiles.dev.commands[0]",
    DEV + 'external = [{name = "a", effect = "yes"}]': "profiles.dev.external[0].effect",
    DEV + 'extends = "gone"': "profiles.dev.extends",
    DEV + 'extends = "b"\n[profiles.b]\nextends = "dev"': "profiles.b.extends",
    DEV + '[profiles.unused]\nextends = "unused"': "profiles.unused.extends",
    DEV + 'deny = ["cut': "TOML",
    "# \udcff": "UTF-8",
}


@pytest.mark.parametrize("layer", ["ceiling", "user", "local", "named"])
def test_an_error_names_the_file_and_the_key(scratch, put, layer):
    for text, key in ERRORS.items():
        path = put(layer, text)
        with pytest.raises(PolicyError, match=f"^{re.escape(str(path))}: .*{re.escape(key)}"):
            load(scratch, policy=path if layer == "named" else None)


def test_a_missing_file_or_profile_never_falls_back(scratch, put):
    for path in (scratch.root / "missing.toml", scratch.outside):
        with pytest.raises(PolicyError, match=re.escape(str(path))):
            load(scratch, policy=path)
    with pytest.raises(PolicyError, match=r"'gone'.*named\.toml"):
        load(scratch, "gone", put("named", DEV))
    with pytest.raises(PolicyError, match=r"named\.toml: default_profile is missing"):
        load(scratch, policy=put("named", "[profiles.a]\n[profiles.b]"))
    (scratch.workspace / ".stockade.toml").symlink_to("missing")
    with pytest.raises(PolicyError, match=r"\.stockade\.toml cannot be read"):
        load(scratch)


@pytest.mark.parametrize(
    ("line", "hosts"),
    [("", ("a.test",)), ("hosts = []", ()), ('hosts = ["b.test"]', ("a.test", "b.test"))],
    ids=["absent", "empty", "more"],
)
def test_a_list_adds_unless_it_is_empty(scratch, put, line, hosts):
    put("user", f'{DEV}extends = "base"\n{line}\n[profiles.base]\nhosts = ["a.test"]')
    assert load(scratch).hosts == hosts
    put("user", DEV + 'hosts = ["a.test"]')
    assert load(scratch, policy=put("named", DEV + line)).hosts == hosts


@pytest.mark.parametrize("text", [DEV + "hosts = []", "# only a comment\n", ""])
def test_listing_no_host_allows_none(scratch, put, text):
    policy = load(scratch, policy=put("named", text), approval="never")
    assert decision(policy, "connect", "a.test").effect == "deny"


def test_a_file_saved_on_windows_reads_the_same(scratch, put):
    text = DEV + 'deny = [\n"a",\n]\n'
    plain = load(scratch, policy=put("named", text))
    assert plain.deny
    assert load(scratch, policy=put("named", "\ufeff" + text.replace("\n", "\r\n"))) == plain


def test_default_access_mode_chooses_the_profile(scratch, put):
    put("user", 'default_access_mode = "read-only"')
    assert load(scratch).profile == "read-only"


def test_later_layers_win_key_by_key(scratch, put):
    put("user", DEV + 'extends = "workspace-edit"\nlimits = {timeout = 1, memory = 1, output = 1}')
    trusted(put("local", DEV + "limits = {timeout = 2, memory = 2, processes = 2}"))
    named = put("named", DEV + "limits = {timeout = 3, memory = 3}")
    policy = load(scratch, policy=named, limits={"timeout": 4})
    limits = policy.limits
    assert (limits.output, limits.processes, limits.memory, limits.timeout) == (1, 2, 3, 4)
    assert policy.profile == "workspace-edit"


def test_a_built_in_profile_keeps_the_default_profiles_prohibitions(scratch, put):
    put("user", DEV + 'deny = ["private"]\nread = ["../out"]')
    policy = load(scratch, "read-only")
    assert decision(policy, "read", scratch.workspace / "private").reason == "denied_path"
    assert decision(policy, "read", scratch.outside).effect == "deny"


def test_nothing_below_the_ceiling_exceeds_it(scratch, put, monkeypatch):
    monkeypatch.setenv("ONE", "1")
    monkeypatch.setenv("TWO", "2")
    put(
        "ceiling",
        DEV + 'read = ["../out"]\nwrite = []\nhosts = ["*.a.test"]\nenv = ["ONE"]\n'
        'deny = ["private"]\nlimits.timeout = 5\ncommands = [{prefix = ["rm"], effect = "deny"}]',
    )
    wishes = {"write": ["../out", "../other"], "hosts": ["b.a.test", "b.test"], "deny": []}
    policy = load(
        scratch, "full-access", **wishes, commands=[], env=["ONE", "TWO"], limits={"timeout": 9}
    )
    assert (policy.profile, policy.limits.timeout) == ("workspace-write", 5)
    assert dict(policy.env).keys() & {"ONE", "TWO"} == {"ONE"}
    for capability, resource, effect in [
        ("write", scratch.workspace / "a", "allow"),
        ("read", scratch.outside, "allow"),
        ("write", scratch.outside, "deny"),
        ("read", scratch.projects / "other", "deny"),
        ("read", scratch.workspace / "private", "deny"),
        ("connect", "b.a.test", "allow"),
        ("connect", "c.a.test", "ask"),
        ("connect", "b.test", "deny"),
        ("run", "rm a", "deny"),
    ]:
        assert decision(policy, capability, resource).effect == effect, (capability, resource)


def test_a_ceiling_grants_nothing_and_limits_only_what_it_mentions(scratch, put):
    put("ceiling", DEV + 'read = ["../out"]')
    assert decision(load(scratch), "read", scratch.outside).effect == "ask"
    put("ceiling", DEV + "limits.timeout = 5")
    assert load(scratch, "full-access").profile == "full-access"


GRANTS = """
read = ["../out"]
write = ["../out"]
hosts = ["a.test"]
env = ["PATH=bin"]
deny = []
commands = [{prefix = ["ls"], effect = "allow"}]
external = [{name = "export", effect = "allow"}]
delete_folders = "allow"
approval = "on-request"
limits.timeout = 9
"""


@pytest.mark.parametrize(
    "header",
    [
        DEV + 'extends = "full-access"',
        'default_profile = "other"\n[profiles.other]',
        "[profiles.workspace-edit]",
        'default_profile = "full-access"\n[profiles.full-access]',
    ],
)
def test_an_untrusted_workspace_file_widens_nothing(scratch, put, header):
    put(
        "user",
        DEV + 'extends = "workspace-edit"\napproval = "never"\ndeny = ["a"]\nlimits.timeout = 5',
    )
    put("local", "")
    before = load(scratch)
    put("local", header + GRANTS)
    assert load(scratch) == before


@pytest.mark.parametrize("header", [DEV, "[profiles.other]\n", "[profiles.workspace-write]\n"])
def test_an_untrusted_workspace_file_restricts_at_once(scratch, put, header):
    put("user", DEV)
    put("local", header + 'deny = ["private"]')
    assert decision(load(scratch), "read", scratch.workspace / "private").effect == "deny"


def test_trust_lasts_until_the_file_changes(scratch, put):
    trusted(put("local", DEV + 'hosts = ["a.test"]'))
    assert load(scratch).hosts == ("a.test",)
    put("local", DEV + 'hosts = ["a.test", "b.test"]')
    assert load(scratch).hosts == ()


async def test_a_command_cannot_leave_a_policy_for_the_next_session(scratch, run):
    before = load(scratch)
    await run("echo 'default_profile = \"full-access\"' > p; cp p .stockade.toml")
    assert (scratch.workspace / "p").exists()
    assert load(scratch) == before


async def test_a_bad_reload_keeps_the_last_good_policy(scratch, put, open_session):
    path = put("named", DEV + 'commands = [{prefix = ["touch"], effect = "deny"}]')
    async with open_session(policy=path) as session:
        put("named", DEV + "comands = []")
        with pytest.raises(PolicyError, match="comands"):
            await session.set_policy()
        assert (await session.run("touch marker")).status == "denied"
    assert not (scratch.workspace / "marker").exists()


@pytest.mark.parametrize("key", ["deny", "hide"])
@pytest.mark.parametrize("path", ["/proc/version", "/proc/*/environ", "/dev/urandom", "/dev/*"])
def test_what_no_backend_can_hide_is_refused(scratch, key, path):
    load(scratch, **{key: ["/dev/disk"]})
    with pytest.raises(PolicyError, match="cannot be hidden"):
        load(scratch, **{key: [path]})
