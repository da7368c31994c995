"""The tables of which settings come along into a sandbox. A key that is not here stays outside.

Keys are separated by white space. A `.` goes one table down, and lists are looked through. A `*`
stands for any text within one name. Case, `-` and `_` do not count, so `save-exact` is also
`saveExact` and the `SAVE_EXACT` of a variable. A key names single values or lists of them, and
never brings a whole table along.

Never list a key that holds a secret, or that names a program which fetches one.
"""

import sys
from typing import Literal

from msgspec import Struct

from stockade.policy.scan.tools import formats


class Keys(Struct, frozen=True):
    """What becomes of a tool's settings. Any other one is left out, and named in a notice."""

    carried: str
    quiet: str = ""
    """These are left out without a notice, with all that is beneath them. They say where the host
    keeps its caches, or how the tool looks."""
    certificates: str = ""
    """These name a file of trusted certificates, and come along if it holds no private key."""
    noticed: str = ""
    """These are named in a notice although `quiet` covers them."""


class SettingsFile(Struct, frozen=True):
    """One of the user's files. Places are relative to a home, with the usual XDG folders."""

    place: str
    """Where the copy goes. A `*` in the last name stands for each file in that folder."""
    format: formats.Format
    keys: Keys
    source: str = ""
    """Where the user's file is, if not at `place`."""
    moved_by: tuple[str, ...] = ()
    """Other paths for the user's file, each starting with a variable. The first whose variable is
    set replaces `source`."""
    above: tuple[str, ...] = ()
    """The names that the tool also reads in every folder above a project. What they set is merged
    into the copy, with the nearest file last."""


def _under(tables: str, keys: str) -> str:
    return "".join(f" {table}.{key} " for table in tables.split() for key in keys.split())


_NPM = Keys(
    """registry @*:registry replace-registry-host strict-ssl ca offline prefer-offline prefer-online
    fetch-retries fetch-retry-* fetch-timeout maxsockets network-concurrency disturl nodedir
    *-mirror ignore-scripts foreground-scripts allow-git allow-scripts before min-release-age
    minimum-release-age minimum-release-age-exclude trust-policy block-exotic-subdeps
    save save-exact save-prefix package-lock lockfile-version omit include engine-strict
    legacy-peer-deps strict-peer-deps install-strategy install-links prefer-dedupe bin-links
    omit-lockfile-registry-resolved audit audit-level fund update-notifier loglevel progress color
    prefix tag scope access script-shell git-tag-version init-author-* init-license init-version
    init-type node-linker shamefully-hoist hoist hoist-pattern public-hoist-pattern
    auto-install-peers strict-peer-dependencies dedupe-peer-dependents resolution-mode
    package-import-method link-workspace-packages prefer-workspace-packages save-workspace-protocol
    enable-pre-post-scripts only-built-dependencies strict-dep-builds verify-deps-before-run
    manage-package-manager-versions package-manager-strict store-dir registries.*""",
    quiet="""cache cache-dir state-dir logs-dir tmp email *:email always-auth *:always-auth editor
    browser viewer global-dir global-bin-dir noproxy userconfig globalconfig global-prefix
    local-prefix user-agent node-gyp npm-version init-module yes call package init""",
    certificates="cafile",
)
_YARN_CLASSIC = Keys(
    """registry @*:registry strict-ssl ignore-scripts ignore-engines ignore-optional save-prefix
    save-exact network-timeout network-concurrency child-concurrency disable-self-update-check
    init-author-* init-license init-version version-git-tag""",
    quiet="lastUpdateCheck cache-folder global-folder email username",
    certificates="cafile",
)
_YARN = Keys(
    """npmRegistryServer npmPublishRegistry npmAuditRegistry npmScopes.*.npmRegistryServer
    npmScopes.*.npmPublishRegistry unsafeHttpWhitelist enableStrictSsl enableNetwork httpTimeout
    httpRetry networkConcurrency enableScripts enableTelemetry enableGlobalCache enableMirror
    enableImmutableInstalls enableHardenedMode enableOfflineMode nodeLinker nmMode nmHoistingLimits
    pnpMode compressionLevel checksumBehavior defaultSemverRangePrefix npmMinimalAgeGate
    npmPreapprovedPackages supportedArchitectures.*""",
    quiet="cacheFolder globalFolder npmAlwaysAuth *.*.npmAlwaysAuth enableColors enableTips",
    certificates="httpsCaFilePath caFilePath",
)
_PIP = Keys(
    """index-url extra-index-url index no-index find-links trusted-host timeout default-timeout
    retries pre prefer-binary only-binary no-binary require-hashes require-virtualenv constraint
    build-constraint no-build-isolation no-deps no-compile user upgrade-strategy uploaded-prior-to
    break-system-packages disable-pip-version-check root-user-action no-input no-cache-dir
    progress-bar no-color quiet format use-feature no-warn-script-location""",
    quiet="cache-dir log config-file",
    certificates="cert",
)
_UV_KEYS = """index-url extra-index-url no-index find-links index-strategy allow-insecure-host
    native-tls system-certs offline no-cache resolution prerelease fork-strategy exclude-newer
    no-build no-binary only-binary no-build-isolation no-sources require-hashes compile-bytecode
    link-mode python python-preference python-downloads python-install-mirror pypy-install-mirror
    required-version preview add-bounds concurrent-* publish-url torch-backend """
_UV = Keys(
    _UV_KEYS
    + _under("pip", _UV_KEYS)
    + _under("index", "name url default explicit format publish-url authenticate")
    + "exclude-newer-package.*",
    quiet="cache-dir",
)
_CARGO = Keys(
    """registries.*.index registries.*.protocol registry.default alias.* build.jobs build.target
    build.rustflags build.rustdocflags build.incremental target.*.linker target.*.rustflags
    net.offline net.retry net.git-fetch-with-cli http.timeout http.check-revoke http.multiplexing
    http.low-speed-limit resolver.* cargo-new.vcs term.color term.quiet term.verbose"""
    + _under("source.*", "replace-with registry local-registry directory git branch tag rev")
    + _under("profile.*", "opt-level debug split-debuginfo strip lto panic incremental")
    + _under("profile.*", "codegen-units debug-assertions overflow-checks inherits"),
    quiet="term cache",
    certificates="http.cainfo",
)
_REPOSITORIES = "repositories.repository pluginRepositories.pluginRepository"
_MAVEN = Keys(
    "localRepository offline interactiveMode pluginGroups.pluginGroup activeProfiles.activeProfile"
    + _under("mirrors.mirror", "id name url mirrorOf layout mirrorOfLayouts blocked")
    + _under(
        "profiles.profile",
        "id activation.activeByDefault activation.jdk activation.os.* activation.file.*"
        " activation.property.name activation.property.value properties.maven*compiler*"
        " properties.project*Encoding"
        + _under(_REPOSITORIES, "id name url layout releases.* snapshots.*"),
    ),
    quiet="servers.server.id usePluginRegistry",
)
_GO = Keys(
    """GOPROXY GONOPROXY GOPRIVATE GOSUMDB GONOSUMDB GOINSECURE GOVCS GOFLAGS GOTOOLCHAIN
    GO111MODULE GOEXPERIMENT GOOS GOARCH GOAMD64 GOARM CGO_ENABLED""",
    quiet="GOPATH GOBIN GOCACHE GOMODCACHE GOTMPDIR",
)
_MISE_SETTINGS = """experimental legacy_version_file legacy_version_file_disable_tools
    idiomatic_version_file_enable_tools asdf_compat disable_tools enable_tools disable_backends
    trusted_config_paths ignored_config_paths ceiling_paths paranoid lockfile locked pin offline
    prefer_offline auto_install exec_auto_install not_found_auto_install not_found_system_fallback
    default_config_filename default_tool_versions_filename jobs yes quiet env env_file"""
_MISE = Keys(
    "tools.* tools.*.version tools.*.os plugins.* alias.* tool_alias.* *alias.*.versions.*"
    + _under("settings", _MISE_SETTINGS)
    + _under("settings", "python.uv_venv_auto python.compile node.mirror_url node.corepack"),
    quiet="settings.status settings.color* settings.disable_hints min_version",
)
_HG = Keys("ui.username", quiet="*", noticed="auth include")
_JJ_KEYS = "user.name user.email --when.repositories"
_JJ = Keys(_JJ_KEYS + _under("--scope", _JJ_KEYS), quiet="*", noticed="signing")

_IS_MAC = sys.platform == "darwin"
_APPLICATIONS = "Library/Application Support" if _IS_MAC else ".config"
_PNPM = "Library/Preferences/pnpm" if _IS_MAC else ".config/pnpm"
PNPM_RC, PNPM_YAML = f"{_PNPM}/rc", f"{_PNPM}/config.yaml"
NPMRC = ".npmrc"
MAVEN_SETTINGS = ".m2/settings.xml"
CARGO_HOME = ".cache/cargo"

FILES = (
    SettingsFile(
        NPMRC, formats.NPMRC, _NPM, moved_by=("npm_config_userconfig", "NPM_CONFIG_USERCONFIG")
    ),
    # pnpm reads the first up to version 10, and the other two from version 11.
    SettingsFile(PNPM_RC, formats.NPMRC, _NPM),
    SettingsFile(PNPM_YAML, formats.YAML, _NPM),
    SettingsFile(f"{_PNPM}/auth.ini", formats.NPMRC, _NPM),
    SettingsFile(".yarnrc", formats.YARNRC, _YARN_CLASSIC, above=(".yarnrc",)),
    SettingsFile(".yarnrc.yml", formats.YAML, _YARN, above=(".yarnrc.yml",)),
    *(
        SettingsFile(
            place,
            formats.INI,
            Keys(*(_under("*", keys) for keys in (_PIP.carried, _PIP.quiet, _PIP.certificates))),
            moved_by=("PIP_CONFIG_FILE",),
        )
        for place in dict.fromkeys(
            (".pip/pip.conf", ".config/pip/pip.conf", f"{_APPLICATIONS}/pip/pip.conf")
        )
    ),
    SettingsFile(
        ".config/uv/uv.toml", formats.TOML, _UV, moved_by=("UV_CONFIG_FILE",), above=("uv.toml",)
    ),
    *(
        SettingsFile(
            f"{CARGO_HOME}/{name}",
            formats.TOML,
            _CARGO,
            f".cargo/{name}",
            moved_by=(f"CARGO_HOME/{name}",),
            above=(f".cargo/{name}",),
        )
        for name in ("config.toml", "config")
    ),
    SettingsFile(MAVEN_SETTINGS, formats.MAVEN_XML, _MAVEN),
    SettingsFile(f"{_APPLICATIONS}/go/env", formats.GO_ENV, _GO, moved_by=("GOENV",)),
    SettingsFile(
        ".config/mise/config.toml",
        formats.TOML,
        _MISE,
        moved_by=("MISE_GLOBAL_CONFIG_FILE", "MISE_CONFIG_DIR/config.toml"),
        above=(".config/mise.toml", "mise.toml", ".mise.toml", "mise.local.toml"),
    ),
    SettingsFile(
        ".config/mise/conf.d/*.toml",
        formats.TOML,
        _MISE,
        moved_by=("MISE_CONFIG_DIR/conf.d/*.toml",),
    ),
    SettingsFile(".hgrc", formats.INI, _HG),
    SettingsFile(".config/hg/hgrc", formats.INI, _HG),
    SettingsFile(".config/sapling/sapling.conf", formats.INI, _HG),
    SettingsFile(".jjconfig.toml", formats.TOML, _JJ),
    SettingsFile(".config/jj/config.toml", formats.TOML, _JJ, moved_by=("JJ_CONFIG",)),
    SettingsFile(".config/jj/conf.d/*.toml", formats.TOML, _JJ, moved_by=("JJ_CONFIG/*.toml",)),
)

Tool = Literal["npm", "pip"]
REGISTRY_FILES: tuple[tuple[SettingsFile, Tool], ...] = (
    *((row, "npm") for row in FILES if row.keys is _NPM),
    *((row, "pip") for row in FILES if row.place.endswith(("/pip.conf", "/uv.toml"))),
)
REGISTRY_VARIABLES: dict[str, Tool] = {"NPM_CONFIG_": "npm", "PIP_": "pip", "UV_": "pip"}
"""The files, and the prefixes of the variables, whose logins a credential route can carry."""

GRANTED_ELSEWHERE = tuple(
    SettingsFile(
        f"{CARGO_HOME}/{name}", formats.TOML, Keys(""), f".cargo/{name}", (f"CARGO_HOME/{name}",)
    )
    for name in ("credentials.toml", "credentials")
)
"""Files that are never read or copied. If one is granted, the tool needs a link at its place."""

VARIABLES = {
    "NPM_CONFIG_": _NPM,
    "PNPM_CONFIG_": _NPM,
    "YARN_": Keys(
        f"{_YARN.carried} {_YARN_CLASSIC.carried}",
        _YARN.quiet + " wrap-output ignore-path",
        _YARN.certificates + " cafile",
    ),
    "COREPACK_": Keys("npm-registry enable-* default-to-latest", quiet="home root"),
    "PIP_": _PIP,
    "UV_": Keys(
        _UV_KEYS
        + """index default-index insecure-host http-timeout http-retries frozen locked no-sync
        no-dev no-config no-progress managed-python no-managed-python system-python
        project-environment constraint build-constraint override""",
        quiet="cache-dir config-file run-recursion-depth internal* *-bin-dir",
    ),
    "CARGO_": Keys(
        # A variable spells a table's key in one name.
        _CARGO.carried.replace(".", "_").replace("alias_*", "") + " incremental",
        quiet="home pkg-* manifest-* term-* makeflags",
        certificates="http-cainfo",
    ),
    "MAVEN_": Keys("", quiet="home"),
    "MISE_": Keys(_MISE_SETTINGS + " *-version", quiet="shell *-dir global-config-file"),
    "ASDF_": Keys("*-version", quiet="*"),
    "": Keys(
        _GO.carried
        + """ RUSTFLAGS RUSTDOCFLAGS RUSTUP_DIST_SERVER RBENV_VERSION NODENV_VERSION GOENV_VERSION
        NVM_BIN NVM_NODEJS_ORG_MIRROR PLAYWRIGHT_DOWNLOAD_HOST HGUSER JJ_USER JJ_EMAIL EMAIL""",
    ),
}
"""The keys of the variables that start with each prefix. The first prefix that fits counts."""
