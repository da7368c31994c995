"""Relays git's protocol between a command and the host's own `ssh`.

    git  <->  ssh_client  <->  |  the broker  <->  ssh  <->  the server
         in the sandbox        |  on the host, with the user's keys

A fetch passes as it is. Of a push, nothing reaches `ssh` until each of its refs has been allowed.
"""

import contextlib
import weakref
from collections.abc import Callable, Mapping

import h11
import trio

from stockade.broker.exception_groups import unwrapped
from stockade.broker.network import host_programs
from stockade.broker.network.connections import Connection, Connections
from stockade.broker.network.dialler import Dialler
from stockade.broker.network.exchange import HttpStream
from stockade.broker.network.git import pkt_lines, pushes, ssh_command
from stockade.broker.network.git.push_parser import PushParser
from stockade.broker.network.git.ssh_client import EXIT_STATUS, FRAME_HEAD, STDERR, STDOUT, UPGRADE
from stockade.broker.network.git.ssh_command import SshRequest
from stockade.broker.network.http_error import HttpError
from stockade.policy.model import Policy
from stockade.policy.needs import GitNeed

MAX_AT_ONCE = 16
"""For each command, since its own limits do not count what runs on the host. Any more wait."""
_PARTING_SECONDS = 2.0
_turns = weakref.WeakKeyDictionary[Connections, trio.Semaphore]()


async def serve(
    client: HttpStream,
    request: h11.Request,
    connections: Connections,
    link: Connection,
    policy: Callable[[], Policy],
    dialler: Dialler,
    environ: Mapping[str, str],
) -> None:
    """Serve an authenticated GIT request, after which the connection is of no further use.

    Raise HttpError if it is refused before `ssh` starts. Cancellation kills `ssh`.
    """
    wanted = SshRequest.parse(request)
    is_upgrade = (b"upgrade", UPGRADE.encode()) in request.headers
    if not (is_upgrade and isinstance(await client.receive(), h11.EndOfMessage)):
        raise HttpError(400, f"A GIT request has no body, and asks for the upgrade {UPGRADE}.")
    await connections.obtain(link, GitNeed(wanted.remote))
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(_turns.setdefault(connections, trio.Semaphore(MAX_AT_ONCE)))
        try:
            command = await ssh_command.build(wanted, connections, link, policy(), dialler, environ)
            ssh = await stack.enter_async_context(host_programs.running(*command))
        except OSError as error:
            raise HttpError(502, f"The host's `ssh` could not be run: {error.strerror}.") from None
        headers = [("connection", "upgrade"), ("upgrade", UPGRADE)]
        await client.send(h11.InformationalResponse(status_code=101, headers=headers))
        await _Relay(client, ssh, wanted, connections, link).run()


class _Relay:
    """Copies between a client that has been answered with 101 and its `ssh`."""

    def __init__(
        self,
        client: HttpStream,
        ssh: trio.Process,
        wanted: SshRequest,
        connections: Connections,
        link: Connection,
    ) -> None:
        self._client, self._early = client.stream, client.http.trailing_data[0]
        self._ssh, self._wanted = ssh, wanted
        self._connections, self._link = connections, link
        self._sending = trio.Lock()
        self._is_refused = False

    async def run(self) -> None:
        """Relay until `ssh` has ended, and then give the client its exit status."""
        assert self._ssh.stdout and self._ssh.stderr
        errors = trio.CancelScope()

        async def copy_errors(pipe: trio.abc.ReceiveStream) -> None:
            with errors:
                await self._copy_down(pipe, STDERR)

        with unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._copy_up)
                async with trio.open_nursery() as output:
                    output.start_soon(copy_errors, self._ssh.stderr)
                    await self._copy_down(self._ssh.stdout, STDOUT)
                    status = await self._ssh.wait()
                    errors.deadline = trio.current_time() + _PARTING_SECONDS  # a child may keep it
                if not self._is_refused:
                    nursery.cancel_scope.cancel()
        status = 1 if self._is_refused else status if status >= 0 else 128 - status
        await self._send(EXIT_STATUS, b"%d" % status)
        with trio.move_on_after(_PARTING_SECONDS):  # closing on unread data would reset the answer
            await self._discard_input()

    async def _copy_down(self, pipe: trio.abc.ReceiveStream, channel: int) -> None:
        async for data in pipe:
            await self._send(channel, bytes(data))

    async def _copy_up(self) -> None:
        assert self._ssh.stdin
        async with self._ssh.stdin as server:
            data, goes_on = await self._judge_push() if self._wanted.is_push else (b"", True)
            with contextlib.suppress(trio.BrokenResourceError):  # `ssh` has ended, and says why
                await server.send_all(data)
                while goes_on and (data := await self._receive()):
                    await server.send_all(data)
        if self._is_refused:  # git reads the report only once it has written its whole pack
            await self._discard_input()

    async def _judge_push(self) -> tuple[bytes, bool]:
        """Return what to send the server first, and whether the rest of the input may follow.

        A lone flush tells the server that there is nothing to push.
        """
        parser, push = PushParser(), None
        try:
            while push is None and (data := await self._receive()):
                push = parser.feed(data)
        except pkt_lines.Malformed as error:
            await self._send(STDERR, f"stockade: The push cannot be judged: {error}.\n".encode())
            await self._send(EXIT_STATUS, b"1")
            return pkt_lines.FLUSH, False
        if push is None or not push.updates:
            return pkt_lines.FLUSH, False
        refused = await pushes.refusals(push, self._wanted.remote, self._connections, self._link)
        if not refused:
            return parser.head + parser.rest, True
        self._is_refused = True
        if report := pushes.report(push, refused):
            await self._send(STDOUT, report)
        else:
            reason = next(iter(refused.values()))
            await self._send(STDERR, f"stockade: {reason}\n".encode(errors="replace"))
        return pkt_lines.FLUSH, False

    async def _receive(self) -> bytes:
        early, self._early = self._early, b""
        return early or bytes(await self._client.receive_some(1 << 16))

    async def _discard_input(self) -> None:
        while await self._receive():
            pass

    async def _send(self, channel: int, data: bytes) -> None:
        async with self._sending:
            await self._client.send_all(FRAME_HEAD.pack(channel, len(data)) + data)
