"""Works out what the sandbox stopped, from the calls that were seen and from the output.

A report goes to the person and often to a model, so it follows these rules:

- What would have failed on the host too, and what programs only try in passing, is left out.
- After a success, so is what cannot have mattered. A write to the person's files always stays.
- Whether a hidden path outside the roots exists never shows in the reads that are reported.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stockade.backends.interface import Call, Trace
from stockade.broker.commands import git_failures
from stockade.broker.commands.host_view import HostView, is_git_folder
from stockade.broker.result import APPROVABLE, Denial, DenialKind, Evidence, Result, Status
from stockade.policy import paths, places
from stockade.policy.access import Widening
from stockade.policy.confinement import Confinement
from stockade.policy.decision import decide
from stockade.policy.messages import Reason
from stockade.policy.needs import network_need
from stockade.policy.profiles import Effect
from stockade.policy.rules import hosts
from stockade.policy.scan import filesystem
from stockade.policy.scan.environment import HostEnvironment
from stockade.policy.snapshot import Snapshot

_MAX_DENIALS = 32
_MAX_LINES = 100

# Programs try these in passing, and carry on when they fail.
_NOISE = r"""(?x)
      /__pycache__(/|$) | \.py[co](\.\d+)?$
    | ^/(proc|sys)(/|$) | ^/dev/(log|kmsg|console|tty\d*)$
    | ^/var/cache/(fontconfig|man)/ | /fonts/(.*/)?\.uuid
    | ^/(var/)?run/(nscd|systemd|dbus|utmp|user/\d+/bus|avahi-daemon) | ^/var/lib/sss/
    | /shims/\.(pyenv|rbenv)-shim$
    | /_tmp_\d+_[0-9a-f]+$             # pnpm tests in which folders it can make hard links
    | /(\.git-)?credentials\.lock$     # git stores again the login that it has just read
"""
# Programs look for these in passing, and their work does not depend on them.
_NOISE_OF_READS = r"""(?x)
      /\.(git|hg|svn|jj)(/HEAD)?$      # the search for a repository in each folder above
    | /\.(bashrc|bash_(profile|login|logout)|profile|zsh(rc|env)|inputrc|editrc|terminfo)(/|$)
    | /\.(\w*_history|history|lesshst|viminfo|wget-hsts|Xauthority)$
    | /(\.?fonts|\.?fontconfig)(/|$)
"""

# A path in the output counts only on a line that complains of something.
_COMPLAINT = (
    r"(?i)denied|no ?such ?file|not permitted|not found|not exist|read-only file|resource busy"
    r"|can ?not|can't|could ?n[o']t|unable to|failed to|unsupported file|\bE(ACCES|NOENT|PERM|ROFS)"
    r"|not appear to be a git repository"
)
_OF_WRITING = r"(?i)read-only file|resource busy|EROFS|could not write|cannot (create|touch|move)"
_OF_RUNNING = r"(?i)permission denied|EACCES|failed to map segment"
# As bubblewrap, unshare, Podman and Chromium say it. The kernel refuses the call without a trap.
_OF_NESTING = (
    r"(?i)creat(e|ing) (a )?new namespace|unshare failed: Operation not permitted"
    r"|cannot clone: Operation not permitted|failed to move to new namespace|no usable sandbox"
)
_NO_NESTING = (
    "Commands cannot create namespaces, so another sandbox or a container cannot start in this "
    "one; turn the program's own sandbox off."
)
_IGNORES_NO_PROXY = (
    "The proxy refused {}, which to it is the host's port. A program that wants this session's own "
    "server there ignored NO_PROXY; run it without `http_proxy`, or with `-Y off` if it is "
    "BusyBox's wget."
)

_BLOCKED: dict[DenialKind, tuple[Reason, str]] = {
    DenialKind.READ: ("blocked_read", "reading"),
    DenialKind.WRITE: ("blocked_write", "writing"),
    DenialKind.NETWORK: ("blocked_network", "connecting to"),
}
_NOTICES = {
    Call.REFUSED_BIND: "The sandbox stopped the command from listening on a port, as the loopback "
    "here is the host's; `local_servers = true` in the policy allows it.",
    Call.REFUSED_SETUID: "The sandbox stopped the command from making a file setuid, which would "
    "lend your rights to other users; do that outside the sandbox.",
}


def end_of_output(result: Result) -> str:
    """Return the end of each output stream, which is where a command says why it failed."""
    return f"{result.stdout[-20000:]}\n{result.stderr[-20000:]}"


class Reporter:
    """Explains what stopped one command or line. It only reports, and allows nothing."""

    def __init__(
        self,
        snapshot: Snapshot,
        confinement: Confinement,
        widening: Widening,
        own_ports: set[int],
        host: HostEnvironment,
    ) -> None:
        self._policy, self._survey = snapshot.policy, snapshot.survey
        self._confinement, self._own_ports = confinement, own_ports
        self._view = HostView(snapshot, confinement, widening, host)
        self._home = self._view.host.home

    def explain(
        self, result: Result, trace: Trace, refused: list[str], cwd: str, argv: Sequence[str]
    ) -> None:
        """Add the denials to the result, and make it `blocked` if it failed after one.

        `refused` are the control files and keys of git that the broker refused the command.
        """
        view, words = self._view, _names_in(" ".join(argv)[-20000:], 1000)
        found = [view.denial(DenialKind.WRITE, path, Evidence.OBSERVED) for path in refused]
        misrouted = [denial for denial in result.denials if self._is_for_own_server(denial)]
        found += (denial for denial in result.denials if denial not in misrouted)
        found += (self._observed(call, target, cwd, words) for call, target in trace.attempts)
        found += self._missed([target for call, target in trace.attempts if call is Call.READ])
        notices = [_NOTICES[call] for call, _ in trace.attempts if call in _NOTICES]
        notices += (_IGNORES_NO_PROXY.format(denial.resource) for denial in misrouted[:1])
        if result.status is Status.FAILED:
            output = f"{end_of_output(result)}\n{result.message}"
            if sys.platform == "linux" and re.search(_OF_NESTING, output):
                notices.append(_NO_NESTING)
            if cause := git_failures.cause_of(output, view):
                found[:0] = cause.denials
                notices.append(cause.notice)
            elif notice := self._about_noexec(output):
                notices.append(notice)
                inferred = self._inferred(output, cwd, writes_too=not trace.observed)
                found += (
                    d for d in inferred if d and not paths.nearest(d.resource, view.host.runtimes)
                )
            else:
                found += self._inferred(output, cwd, writes_too=not trace.observed)
        denials: dict[str, Denial] = {}
        for denial in filter(None, found):
            if not (result.ok and self._did_not_matter(denial)):
                first = denials.setdefault(denial.resource, _for_a_push(denial, words))
                if denial.folder and not first.folder and first.kind is denial.kind:
                    denials[denial.resource] = denial
        result.denials = list(denials.values())[:_MAX_DENIALS]
        result.notices = [*result.notices, *dict.fromkeys(notices)]
        has_failed = result.status is Status.FAILED and result.reason != "sandbox_lost"
        if result.denials and (has_failed or self._is_half_done(result, refused)):
            first, more = result.denials[0], len(denials) - 1
            reason, doing = _BLOCKED[first.kind]
            if first.kind is DenialKind.NETWORK and _is_request(first.resource):
                doing = "making the request"
            remedy = APPROVABLE if first.grantable else "no approval allows it"
            if first.kind is DenialKind.NETWORK and not first.grantable:
                remedy += self._about_connection(first.resource)
            result.status, result.reason = Status.BLOCKED, reason
            result.message = (
                f"The command failed after the sandbox stopped it from {doing} {first.resource!r}"
                f"{f' (and {more} more)' if more else ''}; {remedy}."
            )

    def among(
        self, attempts: Sequence[tuple[Call, str]], cwd: str, argv: Sequence[str]
    ) -> list[Denial]:
        """Return the denials among some attempts that will count however the command ends."""
        words = _names_in(" ".join(argv)[-20000:], 1000)
        found = [self._observed(call, target, cwd, words) for call, target in attempts]
        found += self._missed([target for call, target in attempts if call is Call.READ])
        return [denial for denial in found if denial and not self._did_not_matter(denial)]

    def _is_for_own_server(self, denial: Denial) -> bool:
        """Return whether the proxy was asked for a loopback port that a command has bound.

        Allowing that address would open the host's port, which is not what the program wanted.
        """
        found = re.fullmatch(r"(?:127\.0\.0\.1|\[::1\]):(\d+)", denial.resource)
        if not (found and int(found[1]) in self._own_ports):
            return False
        need = network_need(denial.resource)
        return decide(self._policy, self._survey, need).reason == "local_address"

    def _about_noexec(self, output: str) -> str | None:
        """Return a notice if the failure may be that of a program in a `noexec` /tmp."""
        private = self._confinement.private
        if not (private and sys.platform == "linux" and re.search(_OF_RUNNING, output)):
            return None
        with contextlib.suppress(OSError):
            if os.statvfs(private.tmp).f_flag & os.ST_NOEXEC:
                return (
                    f"No program in $TMPDIR can run, as the host's {private.tmp} is on a `noexec` "
                    "mount; set TMPDIR to a folder in the workspace."
                )
        return None

    def _did_not_matter(self, denial: Denial) -> bool:
        """Return whether a command that succeeded can only have tried this in passing.

        A folder that it only looked for was on a search path. But a program goes on with another
        result if it misses a settings file, its own folder in the home, or a device such as a GPU.
        """
        path = denial.resource
        if denial.kind is DenialKind.READ and os.path.isdir(path):
            return not path.startswith(f"{self._home}/.")
        if denial.kind is DenialKind.NETWORK:
            return path.endswith(":53") and not (denial.grantable or _is_request(path))
        return (
            places.is_nobodys_work(path, self._home)
            and not paths.nearest(path, self._policy.read)
            and not self._view.is_missing_device(path)
        )

    def _about_connection(self, resource: str) -> str:
        if resource.startswith("/"):
            return ", since only the policy's `sockets` can name a socket"
        try:
            decision = decide(self._policy, self._survey, network_need(resource))
        except ValueError:  # a credential route
            return ""
        if decision.reason in ("denied_host", "ceiling"):
            return f" ({decision.rule})"
        if _is_request(resource):
            return f" ({decision.rule})" if decision.effect is Effect.DENY else ""
        if decision.reason == "inspected_host":
            return ", since a host with rules takes only HTTP, through the proxy in HTTPS_PROXY"
        if decision.reason == "local_address" and not resource.endswith(":53"):
            return ", since only the policy's `hosts` can name a local address"
        return ", since only programs that use the proxy in HTTPS_PROXY get out"

    def _is_half_done(self, result: Result, refused: list[str]) -> bool:
        """Git reports an error over a protected file, leaves it as it was, and exits with 0."""
        errors = "\n".join(re.findall(r"(?m)^error: .*", result.stderr or result.stdout))
        is_named = any(
            os.path.basename(denial.resource) in errors
            and denial.resource in self._survey.protected
            for denial in result.denials
        )
        return result.ok and (is_named or bool(refused and "config" in errors))

    def _observed(self, call: Call, target: str, cwd: str, words: list[str]) -> Denial | None:
        """Return the denial for a connection or a write that the backend saw, if it is one."""
        view = self._view
        if call is Call.CONNECT:
            return self._connection(target)
        if call in (Call.BIND, Call.READ, *_NOTICES) or not _is_worth_reporting(target):
            return None
        if call is Call.CONNECT_PATH:
            return view.socket_denial(p, Evidence.OBSERVED) if (p := view.meant(target)) else None
        # The sandbox could not follow the links that lie outside it.
        folder, name = os.path.split(target := view.on_host(target))
        is_of_the_name = call in (Call.CHANGE, Call.REMOVE, Call.LINK)
        path = filesystem.canonical(folder if is_of_the_name else target)
        path = os.path.join(path, name) if is_of_the_name else path
        if paths.nearest(path, view.own_folders):  # only the real home may have had the folder
            meant = view.meant(os.path.dirname(path))
            if meant is None or places.is_too_wide(meant, self._home):
                return None
            if view.is_unseen_secret(path := os.path.join(meant, os.path.basename(path))):
                return None
        must_exist = call in (Call.CHANGE, Call.REMOVE)
        if not os.path.lexists(path if must_exist else os.path.dirname(path)):
            return None  # it would have failed anyway
        if call is Call.MAKE_FOLDER and os.path.isdir(path):
            return self._existing_folder(path, cwd, words)
        if path in self._confinement.pinned:  # it is free to be written in, but not to be moved
            kept = (*self._confinement.read_only, *self._confinement.hidden)
            steps = self._survey.steps  # a link is on the way to a path without being above it
            path = next(
                (p for p in kept if paths.within(p, path) or path in steps.get(p, ())), path
            )
        elif call is Call.CREATE and (git := self._confinement.git):
            # No link may replace a folder above a worktree's hooks, which is not pinned once gone.
            path = next((hooks for hooks in git.other_hooks if paths.within(hooks, path)), path)
        denial = view.denial(DenialKind.WRITE, path, Evidence.OBSERVED)
        if call in (Call.REMOVE, Call.LINK) and denial and denial.resource == path:
            folder = os.path.dirname(path)
            if view.verdict(DenialKind.WRITE, folder).reason == "outside_roots":
                return replace(denial, folder=denial.folder or folder)
        return denial

    def _existing_folder(self, folder: str, cwd: str, words: list[str]) -> Denial | None:
        """Explain an attempt to make a folder that the host has, and that the command cannot see.

        Reading it is enough, unless the command line names something new in it, as with `mkdir -p`.
        """
        for word in words:
            path = filesystem.canonical(os.path.join(cwd, word))
            if paths.within(path, folder) and not os.path.lexists(path):
                new = [step for step in paths.lineage(path) if not os.path.lexists(step)][-1]
                if not self._view.is_unseen_secret(new):
                    return self._view.denial(DenialKind.WRITE, new, Evidence.OBSERVED)
        return self._view.denial(DenialKind.READ, folder, Evidence.OBSERVED)

    def _missed(self, targets: list[str]) -> Iterator[Denial | None]:
        """Yield a denial for each path that the command looked for, and that only the host has."""
        view, found = self._view, dict[str, None]()
        for path in filter(None, map(view.meant, filter(_is_worth_reporting, targets))):
            if (
                os.path.exists(path)
                and not (re.search(_NOISE, path) or re.search(_NOISE_OF_READS, path))
                and (view.is_missing_device(path) or not paths.within(path, "/dev"))
                and not (places.is_too_wide(path, self._home) or view.leads_to_a_root(path))
                and not view.is_unseen_secret(path)
            ):
                found[path] = None
        for path in found:
            if not paths.holder(path, found):
                yield view.socket_denial(path, Evidence.OBSERVED) or view.denial(
                    DenialKind.READ, path, Evidence.OBSERVED
                )

    def _connection(self, target: str) -> Denial | None:
        try:
            host, port = hosts.parse_endpoint(target)
        except ValueError:
            return None
        address = hosts.as_address(host)
        if address is None or self._policy.has_open_network:
            return None
        address = getattr(address, "ipv4_mapped", None) or address
        if address.is_loopback or address.is_unspecified:
            if port in self._own_ports or not _host_listens_on(port):
                return None
            host = host if address.version == 4 and address.is_loopback else "127.0.0.1"
        # Only the proxy can ask, and this connection went round it.
        return Denial(DenialKind.NETWORK, hosts.endpoint(host, port), Evidence.OBSERVED, False)

    def _inferred(self, output: str, cwd: str, *, writes_too: bool) -> Iterator[Denial | None]:
        """Yield a denial for each path out of reach that a failed command complained of."""
        view = self._view
        lines = [line[:1000] for line in output.splitlines() if re.search(_COMPLAINT, line)]
        for line in dict.fromkeys(lines[-_MAX_LINES:]):
            for name in _names_in(line, 40):
                path = view.meant(os.path.join(cwd, name))
                if path is None or re.search(_NOISE, path):
                    continue
                if view.leads_to_a_root(path) and not paths.nearest(path, view.confinement.hidden):
                    continue
                if paths.within(path, "/dev") and not view.is_missing_device(path):
                    continue
                exists = os.path.exists(path) or ("/" in name and view.is_unseen_secret(path))
                may_be_a_write = writes_too and not paths.nearest(name, view.private)
                if (
                    may_be_a_write
                    and os.path.isdir(os.path.dirname(path))
                    and (re.search(_OF_WRITING, line) or not exists)
                    and "/" in name
                ):
                    yield view.denial(DenialKind.WRITE, path, Evidence.INFERRED)
                elif exists:
                    denial = view.socket_denial(path, Evidence.INFERRED)
                    denial = denial or view.denial(DenialKind.READ, path, Evidence.INFERRED)
                    # Seatbelt's error is the same for both.
                    if not denial and may_be_a_write and re.search(_as_refused(name), line):
                        denial = view.denial(DenialKind.WRITE, path, Evidence.INFERRED)
                    yield denial


def _is_request(resource: str) -> bool:
    """Return whether a network denial is of an HTTP request, a fetch or a push."""
    return " " in resource and not resource.startswith("/")


def _is_worth_reporting(target: str) -> bool:
    return target.startswith("/") and "\0" not in target and not re.search(_NOISE, target)


def _for_a_push(denial: Denial, words: list[str]) -> Denial:
    """Return a write in place of a read, if `git push` could not even see the repository."""
    is_push = "push" in words and any(os.path.basename(word) == "git" for word in words)
    if is_push and denial.kind is DenialKind.READ and is_git_folder(denial.resource):
        return replace(denial, kind=DenialKind.WRITE)
    return denial


def _as_refused(name: str) -> str:
    quoted = rf"['\"]?{re.escape(name)}['\"]?"
    return rf"(?i){quoted}: operation not permitted|operation not permitted: {quoted}"


def _names_in(line: str, most: int) -> list[str]:
    quoted = re.findall(r"""['"`‘“]([^'"`’”]+)['"`’”]""", line)  # noqa: RUF001
    words = (word.rstrip(".") for word in re.split(r"""[\s'"`:;,=()\[\]<>]+""", line))
    names = dict.fromkeys([*quoted, *line.split(": "), *words])
    return [name for name in names if name.strip(".") and "\0" not in name][:most]


def _host_listens_on(port: int) -> bool:
    """From the kernel's tables. Nothing is dialled to find out."""
    if sys.platform == "darwin":  # it has none, and refuses the call whether or not one does
        return True
    listening, bound = b"0A", b"07"
    for table, state in (("tcp", listening), ("tcp6", listening), ("udp", bound), ("udp6", bound)):
        try:
            with open(f"/proc/net/{table}", "rb") as file:
                rows = (line.split() for line in file)
                if any(row[1].endswith(b":%04X" % port) and row[3] == state for row in rows):
                    return True
        except OSError:
            continue
    return False
