"""The tables behind every profile but `full-access`. A relative path is in the home folder."""

SYSTEM_ROOTS = (
    *("/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix", "/gnu", "/snap", "/run/current-system", "/home/linuxbrew/.linuxbrew"),
    # What package managers and font libraries read to answer a query.
    *("/var/lib/dpkg", "/var/lib/rpm", "/var/cache/fontconfig"),
    # Runtimes size their thread pools and heaps from these.
    *("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/fs/cgroup"),
    "/sys/kernel/mm/transparent_hugepage",
    # macOS
    *("/System/Library", "/System/Cryptexes", "/Library/Apple", "/Library/Developer"),
    *("/Library/Frameworks", "/Library/Java", "/Applications/Xcode.app"),
    *("/private/var/db/timezone", "/private/var/db/dyld", "/private/var/select"),
    *("/System/Volumes/Preboot/Cryptexes", "/System/iOSSupport", "/private/var/db/oah"),
    # How the stubs for git and cc find Xcode, and learn that its licence was accepted.
    *("/private/var/db/xcode_select_link", "/Library/Preferences/com.apple.dt.Xcode.plist"),
)

DEVICES = ("null", "zero", "full", "random", "urandom", "tty")

# Version managers look for these in every folder above a project, and in the home folder.
VERSION_FILES = (
    *(".tool-versions", ".python-version", ".node-version", ".nvmrc", ".ruby-version"),
    *(".go-version", ".java-version", ".sdkmanrc", "rust-toolchain", "rust-toolchain.toml"),
)

# Only the part of each tool's folder that holds programs, where it keeps tokens beside them.
TOOLCHAINS = (
    *(".pyenv", ".local/lib", ".local/pipx", ".local/share/pipx"),
    *(".local/share/uv/python", ".local/share/uv/tools"),
    *("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda/envs"),
    *(".rustup", ".cargo/bin"),
    *(".nvm", ".volta", ".local/share/fnm", ".bun/bin", ".deno/bin", ".npm-global/lib"),
    *("go/bin", "sdk", ".sdkman/candidates", ".rbenv", ".asdf", ".local/share/mise"),
    *(".nodenv", ".goenv", ".jenv", ".rubies", ".fnm", ".config/nvm", ".local/share/nvm"),
    *(".linuxbrew", ".nix-profile", ".asdfrc", ".config/uv/.python-version", *VERSION_FILES),
)

# Programs that tools download into a cache, with how many folders down each install lies.
CACHED_INSTALLS = {
    f"{cache}/{name}": depth
    for cache in (".cache", "Library/Caches")
    for name, depth in {
        "ms-playwright": 1,
        "ms-playwright-go": 1,
        "Cypress": 1,
        "puppeteer": 2,
        "node/corepack/v1": 2,
        "pypoetry/virtualenvs": 1,
    }.items()
}

# Variables that name a toolchain folder or a certificate bundle. They are passed on too.
ROOT_VARIABLES = (
    *("PYENV_ROOT", "CONDA_PREFIX", "RUSTUP_HOME", "NVM_DIR", "GOROOT", "JAVA_HOME"),
    *("HOMEBREW_PREFIX", "SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO"),
    *("MISE_DATA_DIR", "ASDF_DIR", "ASDF_DATA_DIR", "RBENV_ROOT", "NODENV_ROOT", "GOENV_ROOT"),
    *("VOLTA_HOME", "FNM_DIR", "SDKMAN_CANDIDATES_DIR", "UV_PYTHON_INSTALL_DIR", "UV_TOOL_DIR"),
    *("MAVEN_HOME", "DOTNET_ROOT", "DEVELOPER_DIR", "PLAYWRIGHT_BROWSERS_PATH"),
)

PASSED_VARIABLES = (
    *("PATH", "USER", "LOGNAME", "SHELL", "TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE"),
    *("LC_COLLATE", "LC_MESSAGES", "LC_NUMERIC", "LC_TIME", "TERM", "COLORTERM", "NO_COLOR"),
    *("VIRTUAL_ENV", "PYENV_VERSION", "RUSTUP_TOOLCHAIN"),
    *("GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"),
    *ROOT_VARIABLES,
)

# The git settings that are passed on from GIT_CONFIG_COUNT. CI systems put tokens in others, such
# as http.extraHeader, url.*.insteadOf and credential.helper.
PASSED_GIT_SECTIONS = (
    *("user", "author", "committer", "core", "init", "safe", "include", "includeif", "advice"),
    *("color", "commit", "tag", "diff", "merge", "rebase", "pull", "push", "fetch", "protocol"),
)

# Where a git may be that an editor or another shell finds, although it is not on the broker's PATH.
GIT_FOLDERS = ("/usr/bin", "/usr/local/bin", "/opt/homebrew/bin", "/home/linuxbrew/.linuxbrew/bin")

# Maintenance that git detaches is killed when its command ends, and would leave its lock behind.
GIT_PARAMETERS = "'maintenance.autoDetach=false' 'gc.autoDetach=false'"

# Tools that keep their downloads outside ~/.cache, and the folder of the cache that each gets.
CACHE_VARIABLES = {
    "CARGO_HOME": "cargo",
    "GOMODCACHE": "go-mod",
    "GRADLE_USER_HOME": "gradle",
    "npm_config_cache": "npm",
}

CREDENTIALS = (
    *(".ssh", ".gnupg", ".password-store", ".local/share/keyrings", "Library/Keychains"),
    # Clouds and clusters
    *(".aws", ".azure", ".config/gcloud", ".kube", ".oci", ".vault-token"),
    *(".terraformrc", ".terraform.d/credentials.tfrc.json"),
    # Registries
    *(".npmrc", ".yarnrc.yml", ".pypirc", ".docker/config.json", ".gem/credentials"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".local/share/uv/credentials"),
    *(".m2/settings.xml", ".gradle/gradle.properties", ".cache/huggingface/token", ".condarc"),
    *(".m2/settings-security.xml", ".config/pnpm/auth.ini", ".config/pypoetry/auth.toml"),
    # Git and its hosts
    *(".git-credentials", ".config/git/credentials", ".netrc", ".config/gh", ".config/glab-cli"),
    # Agents
    *(".codex/auth.json", ".claude/.credentials.json"),
    # The system's, which root could read as their owner
    *("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/security/opasswd"),
    *("/etc/ssl/private", "/etc/pki/tls/private", "/etc/letsencrypt", "/etc/krb5.keytab"),
    *("/etc/apt/auth.conf", "/etc/apt/auth.conf.d", "/etc/wireguard", "/etc/kubernetes"),
    *("/etc/NetworkManager/system-connections", "/etc/docker/key.json", "/etc/master.passwd"),
    *(f"/etc/ssh/ssh_host_{kind}_key" for kind in ("rsa", "dsa", "ecdsa", "ed25519")),
)

# Files that hold a token when they lie in the folder that a variable names.
CREDENTIALS_BY_VARIABLE = {
    "CARGO_HOME": ("credentials", "credentials.toml"),
    "CONDA_PREFIX": (".condarc",),
    "XDG_CONFIG_HOME": ("git/credentials", "gh", "gcloud", "pnpm/auth.ini", "pypoetry/auth.toml"),
}

GIT_INCLUDE = "git-include"
"""The file in `PrivateFolders.settings` through which git is told to ignore the hidden files."""

RENAMED = "renamed"
"""A folder in the state folder. Its links lead to hidden files that a repair gave a new name."""

WORKSPACE_POLICY = ".stockade.toml"

# In the workspace: settings from which an editor, a shell or an agent starts programs on the host.
# Instructions, rules and skills are left out, since agents are expected to edit those.
HOST_SETTINGS = {
    WORKSPACE_POLICY: "It is the next session's policy.",
    ".envrc": "direnv runs it when a shell enters the folder.",
    ".vscode/tasks.json": "VS Code can run a task when the folder is opened.",
    ".vscode/mcp.json": "VS Code starts its MCP servers.",
    ".github/hooks": "VS Code's agent and Copilot run the hooks that are defined there.",
    ".devcontainer": "Its initializeCommand runs on the host, and it chooses the mounts.",
    ".devcontainer.json": "It is the other place for a dev container's definition.",
    ".mcp.json": "Claude Code and others start its MCP servers.",
    ".claude/settings.json": "Claude Code runs its hooks and helpers.",
    ".claude/settings.local.json": "It overrides Claude Code's shared settings.",
    ".claude/hooks": "It holds the scripts of Claude Code's hooks.",
    ".codex": "Codex starts its MCP servers, and takes its sandbox settings from it.",
    ".cursor/mcp.json": "Cursor starts its MCP servers.",
    ".cursor/hooks.json": "Cursor runs its hooks.",
    ".cursor/hooks": "It holds the scripts of Cursor's hooks.",
    ".cursor/worktrees.json": "Cursor runs its set-up commands in each new worktree.",
    ".cursor/cli.json": "It says which commands Cursor's CLI runs without asking.",
    ".gemini/settings.json": "Gemini CLI starts its MCP servers, hooks and tool commands.",
    ".gemini/hooks": "It holds the scripts of Gemini CLI's hooks.",
    ".gemini/extensions": "An extension brings MCP servers of its own.",
    ".gemini/.env": "Gemini CLI takes variables from it, such as its sandbox's flags.",
    "opencode.json": "OpenCode starts its plugins, formatters, and MCP and language servers.",
    "opencode.jsonc": "It is OpenCode's configuration, with comments.",
    ".opencode/opencode.json": "OpenCode reads its configuration there too.",
    ".opencode/opencode.jsonc": "OpenCode reads its configuration there too.",
    ".opencode/plugins": "OpenCode imports every module in it.",
    ".opencode/plugin": "It is the older name of OpenCode's plugins folder.",
    ".opencode/tools": "OpenCode imports every module in it.",
    ".opencode/tool": "It is the older name of OpenCode's tools folder.",
    ".opencode/package.json": "OpenCode installs its packages at start-up.",
    ".opencode/node_modules": "OpenCode's plugins and tools import from it.",
    ".aider.conf.yml": "Aider runs its lint and test commands.",
}

DOTENV_DEPTH = 5
"""A dotenv file is hidden in the workspace's root and down to this many folders below it."""

# Folders of other people's code, which are large and hold none of the user's secrets.
DOTENV_SKIPPED = frozenset({".git", "node_modules", "site-packages", "__pycache__"})


# Folders that the history leaves out, since a tool makes them again: by name, or by a file in them.
REBUILDABLE = frozenset(
    {"node_modules", "__pycache__", ".tox", ".nox", ".gradle", ".next", ".turbo"}
)
REBUILDABLE_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")


# With an image, the host's paths and locales would name what is not there.
PASSED_INTO_AN_IMAGE = ("TZ", "TERM", "COLORTERM", "NO_COLOR")
IMAGE_WORKDIR = "/workspace"
IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def image_home(is_root: bool) -> str:
    """Return the home folder of a temporary session's commands, in its image."""
    return "/root" if is_root else "/home/user"


def is_dotenv(name: str) -> bool:
    return name == ".env" or (
        name.startswith(".env.") and not name.endswith((".example", ".sample", ".template"))
    )
