"""Gets the login for a remote from the user's own credential helper, on the host.

Git runs twice. First it lists the user's settings, which runs nothing. Then it fills in the login
with only those settings that no command can have written. Nothing is ever stored or erased.
"""

import base64
import logging
import os
from collections.abc import Iterator, Mapping

import trio

from stockade.broker.network import credentials
from stockade.broker.network.host_programs import HostPrograms, output_of
from stockade.policy.model import Policy
from stockade.policy.rules import hosts
from stockade.policy.rules.git import Remote

KEEP_SECONDS = 60.0
HELPER_SECONDS = 20.0
_NEVER_PROMPT = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",  # which overrides core.askPass and SSH_ASKPASS too
    "GCM_INTERACTIVE": "never",
    "GH_PROMPT_DISABLED": "1",
}

Login = tuple[bytes, list[bytes]]
"""The value of the Authorization header, and the strings to mask in the response."""

_log = logging.getLogger("stockade")


class Logins:
    """Keeps a session's logins, and the lack of one, for a short time."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._kept: dict[Remote, tuple[Login | None, float]] = {}
        self._turn = trio.Lock()

    async def authorization(
        self, remote: Remote, policy: Policy, ever_writable: frozenset[str] = frozenset()
    ) -> Login | None:
        """Return the user's login for a remote, or None if there is none that may be used.

        A rule must name the remote, and it must be reached by TLS or be at a local address.
        """
        address = hosts.as_address(remote.host)
        is_local = remote.scheme == "http" and address and not hosts.is_public(address)
        if not (policy.names_remote(remote) and (remote.scheme == "https" or is_local)):
            return None
        async with self._turn:
            now = trio.current_time()
            self._kept = {key: kept for key, kept in self._kept.items() if kept[1] > now}
            if remote not in self._kept:
                login = await self._ask(remote, policy, ever_writable)
                self._kept[remote] = login, trio.current_time() + KEEP_SECONDS
            return self._kept[remote][0]

    def forget(self, remote: Remote) -> None:
        """Ask the helper again next time, as when the server has rejected its login."""
        self._kept.pop(remote, None)

    async def _ask(
        self, remote: Remote, policy: Policy, ever_writable: frozenset[str]
    ) -> Login | None:
        programs = await trio.to_thread.run_sync(HostPrograms, policy, self._environ, ever_writable)
        try:
            with trio.fail_after(HELPER_SECONDS):
                return await _fill(remote, programs)
        except trio.TooSlowError:
            problem = f"did not answer within {HELPER_SECONDS:g} s"
        except OSError as error:
            problem = f"could not be run: {error.strerror}"
        _log.warning("Git's credential helper for %s %s.", remote, problem)
        return None


async def _fill(remote: Remote, programs: HostPrograms) -> Login | None:
    if (git := programs.find("git")) is None:
        _log.warning("No login is used for %s: PATH has no git outside the writable roots.", remote)
        return None
    environ = {
        name: value
        for name, value in programs.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG_")
    }
    environ |= _NEVER_PROMPT | {"GIT_DIR": os.devnull}  # so that it finds no repository
    _, listing, _ = await output_of([git, "config", "--list", "--show-origin", "-z"], environ)
    # The empty helper clears the list, for a git too old to know GIT_CONFIG_GLOBAL.
    settings = ["credential.helper=", *_trusted(listing, programs), "credential.interactive=false"]
    environ = {name: v for name, v in environ.items() if not name.startswith("GIT_CONFIG_")} | {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CONFIG_PARAMETERS": " ".join("'" + s.replace("'", r"'\''") + "'" for s in settings),
    }
    usual_port = ":443" if remote.scheme == "https" else ":80"
    host = hosts.endpoint(remote.host, remote.port).removesuffix(usual_port)
    question = f"protocol={remote.scheme}\nhost={host}\npath={remote.path[1:]}\n\n"
    status, answer, _ = await output_of([git, "credential", "fill"], environ, question.encode())
    fields = dict(line.partition(b"=")[::2] for line in answer.split(b"\n"))
    user, password = fields.get(b"username", b""), fields.get(b"password", b"")
    if status or not (user or password):
        return None
    encoded = base64.b64encode(user + b":" + password)
    secret = user if password in (b"", b"x-oauth-basic") else password  # a token as the user
    return b"Basic " + encoded, credentials.masks_for_login(encoded, secret)


def _trusted(listing: bytes, programs: HostPrograms) -> Iterator[str]:
    """Yield as `key=value` the settings that helpers use, unless a command has a hand in them."""
    fields = os.fsdecode(listing).split("\0")
    for origin, entry in zip(fields[::2], fields[1::2], strict=False):
        key, has_value, value = entry.partition("\n")
        if not key.startswith(("credential.", "http.")):
            continue
        file = os.path.join("/", origin.removeprefix("file:"))
        line = (
            f"git-credential-{value}" if key.endswith(".helper") and value[:1].isalnum() else value
        )
        if origin.startswith("file:") and programs.is_writable(file):
            _log.warning("Git's logins take nothing from %s, which commands can change.", file)
        elif part := programs.writable_part(line):
            _log.warning("Git's logins do not use %s, which commands can change.", part)
        else:
            yield f"{key}={value}" if has_value else key
