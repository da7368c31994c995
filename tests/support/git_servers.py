"""Git servers on the loopback, `git http-backend` and `sshd`, that keep all they are sent."""

import base64
import contextlib
import os
import shutil
import socketserver
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from support import web
from support.processes import HANG_LIMIT, started
from support.scratch import Scratch

_REPOSITORIES = """
    mkdir ../server; cd ../server
    git init -q seed; put seed/README hello; git -C seed add .; git -C seed commit -qm first
    git -C seed commit -q --allow-empty -m second; git -C seed branch agent/old
    for name in app other; do
        git clone -q --bare seed $name.git
        git -C $name.git config http.receivepack true
        git -C $name.git config receive.advertisePushOptions true
        git -C $name.git config receive.certNonceSeed seed
    done
"""


@dataclass(frozen=True)
class Repositories:
    """A server's `app.git` and `other.git`, each with the branches `main` and `agent/old`."""

    folder: Path

    @classmethod
    def make(cls, scratch: Scratch) -> "Repositories":
        scratch.host(_REPOSITORIES)
        return cls(scratch.projects / "server")

    def git(self, *arguments: str, name: str = "app") -> str:
        command = ["git", "-C", self.folder / f"{name}.git", *arguments]
        return subprocess.check_output(command, text=True)

    def subjects(self, name: str = "app") -> dict[str, str]:
        """Each ref, with the subject of its commit."""
        lines = self.git("for-each-ref", "--format=%(refname:short) %(subject)", name=name)
        return dict(line.split(" ", 1) for line in lines.splitlines())


def serve_over_http(server: web.Server, repositories: Repositories, login: str = "") -> None:
    """Make a server run `git http-backend`, for whoever has the `USER:PASSWORD` if there is one."""

    def backend(handler: web.Handler) -> None:
        seen, (path, _, query) = server.seen[-1], handler.path.partition("?")
        given = seen.headers.get("authorization")
        if login and given != f"Basic {base64.b64encode(login.encode()).decode()}":
            handler.answer(b"", 401, WWW_Authenticate='Basic realm="git"')
            return
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(repositories.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": seen.headers.get("git-protocol", ""),
            "REQUEST_METHOD": seen.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": seen.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": seen.headers.get("content-encoding", ""),
        }
        command = ["git", "http-backend"]
        output = subprocess.run(command, input=seen.body, env=variables, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        status = int(headers.pop("Status", "200")[:3])
        handler.answer(body, status, X_Echo=f"{given} {login}", **headers)

    for name in ("app", "other"):
        for service in ("git-upload-pack", "git-receive-pack"):
            server.pages[f"/{name}.git/{service}"] = backend
            server.pages[f"/{name}.git/info/refs?service={service}"] = backend


_SSH_SETUP = r"""
    mkdir -m 700 ~/.ssh ../sshd ../bin; cd ../sshd
    ssh-keygen -q -t ed25519 -N '' -f host; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/key
    cp ~/.ssh/key.pub allowed; touch received sessions
    echo "git:x:1000:1000::$(cd ../server; pwd):/bin/sh" > passwd
    cat > session <<END
echo "\$SSH_ORIGINAL_COMMAND|\$GIT_PROTOCOL|\$SSH_AUTH_SOCK" >> $PWD/sessions
exec sh -c "\$SSH_ORIGINAL_COMMAND" < <(exec 2> /dev/null; tee /dev/fd/3 3>&1 >> $PWD/received)
END
    cat > config <<END
HostKey $PWD/host
AuthorizedKeysFile $PWD/allowed
ForceCommand /bin/bash $PWD/session
AcceptEnv GIT_PROTOCOL
KexAlgorithms curve25519-sha256
StrictModes no
UsePAM no
PermitUserRC no
END
    echo "[127.0.0.1]:$PORT,[ok.test]:$PORT $(cat host.pub)" > ~/.ssh/known_hosts
    cat > ~/.ssh/config <<END
Host forge.test
    HostName 127.0.0.1
    Port $PORT
Host *
    IdentityFile none
    UserKnownHostsFile $HOME/.ssh/known_hosts
    GlobalKnownHostsFile /dev/null
    ForwardAgent yes
END
    # ssh looks for its configuration in the account's own home, whatever HOME says.
    printf '#!/bin/sh\nexec %s -F "$HOME/.ssh/config" "$@"\n' "$(command -v ssh)" > ../bin/ssh
    chmod +x ../bin/ssh
"""


class SshServer(socketserver.ThreadingTCPServer):
    """Runs `sshd` for each connection, as inetd would. `forge.test` is the user's alias for it."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.folder, self.connections = (
            self.server_address[1],
            scratch.projects / "sshd",
            0,
        )
        scratch.host(f"PORT={self.port}\n{_SSH_SETUP}")
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert sshd, "install openssh-server"
        self._command = [sshd, "-i", "-e", "-f", f"{self.folder}/config"]
        if sys.platform == "linux":  # an account that can log in, whoever runs the tests
            self._command[:0] = [
                *("bwrap", "--unshare-user", "--uid", "1000", "--gid", "1000", "--die-with-parent"),
                *("--dev-bind", "/", "/", "--ro-bind", f"{self.folder}/passwd", "/etc/passwd"),
                *("--tmpfs", "/tmp"),
            ]

    def finish_request(self, request, address) -> None:
        self.connections += 1
        subprocess.run(self._command, stdin=request, stdout=request, timeout=HANG_LIMIT)

    @property
    def received(self) -> bytes:
        """All the input of its sessions. Each piece is here before git's service gets it."""
        return (self.folder / "received").read_bytes()

    @property
    def sessions(self) -> list[list[str]]:
        """The command of each, with its GIT_PROTOCOL and SSH_AUTH_SOCK."""
        return [line.split("|") for line in (self.folder / "sessions").read_text().splitlines()]


@contextlib.contextmanager
def serving_ssh(scratch: Scratch, monkeypatch) -> Iterator[SshServer]:
    """Run a server, and an agent with the key to it. The host's `ssh` gets the scratch settings."""
    agent = f"{scratch.root}/agent"
    with (
        SshServer(scratch) as server,
        started(["ssh-agent", "-D", "-a", agent], stdout=subprocess.PIPE) as process,
    ):
        process.stdout.readline()
        monkeypatch.setenv("SSH_AUTH_SOCK", agent)
        monkeypatch.setenv("PATH", f"{scratch.projects}/bin:{os.environ['PATH']}")
        scratch.host("ssh-add -q ~/.ssh/key")
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
