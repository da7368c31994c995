"""This is the sandbox client for the OpenAI Agents SDK.

The options come from the client alone. A manifest or a stored state never widens the policy.
"""

import io
import shlex
import uuid
from pathlib import Path
from typing import Literal

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxSession, SandboxSession, SandboxSessionState
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.session.tar_workspace import shell_tar_exclude_args
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, User

from stockade.broker.adapters.reports import exit_code, remarks
from stockade.broker.bridges.aio import Session, open_session
from stockade.broker.files.reading import MAX_FILE_BYTES
from stockade.broker.options import SessionOptions
from stockade.broker.result import SESSION_CLOSED, Result, Status
from stockade.policy.actions import Read, Write
from stockade.policy.errors import PolicyError
from stockade.policy.profiles import Effect


class _State(SandboxSessionState):
    type: Literal["stockade"] = "stockade"
    workdir: str | None = None
    """The root that the manifest asked for. Without one, the session chooses."""


class _Sandbox(BaseSandboxSession):
    def __init__(self, state: _State, session: Session, env: dict[str, str]) -> None:
        self.state, self._session, self._env, self._has_started = state, session, env, False

    async def _after_start(self) -> None:
        self._has_started = True

    async def running(self) -> bool:
        return self._has_started and not self._session.is_closed

    async def _shutdown_backend(self) -> None:
        await self._session.aclose()

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        result = await self._session.run(command, env=self._env, timeout=timeout)
        if result.status is Status.TIMEOUT:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        if result.status is Status.UNAVAILABLE or result.reason == SESSION_CLOSED.reason:
            raise errors.ExecTransportError(command=command, message=result.message)
        said = remarks(result)
        if result.truncated:
            said += f"\nstockade: {result.truncated} bytes of the output were left out."
        stderr = result.stderr_bytes + said.encode()
        return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=exit_code(result))

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _refuse(user)
        action = Read(self.normalize_path(path), limit=MAX_FILE_BYTES, binary=True)
        result = await self._session.perform(action)
        if result.reason == "not_found":
            raise errors.WorkspaceReadNotFoundError(path=path)
        if not result.ok or result.truncated:
            raise errors.WorkspaceArchiveReadError(path=path, context={"reason": result.message})
        return io.BytesIO(result.data or b"")

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _refuse(user)
        action = Write(self.normalize_path(path, for_write=True), data.read())
        _check_written(await self._session.perform(action), path)

    async def persist_workspace(self) -> io.IOBase:
        archive = io.BytesIO()

        def keep(stream: str, data: bytes) -> None:
            if stream == "stdout":
                archive.write(data)

        excluded = shlex.split(
            " ".join(shell_tar_exclude_args(self._persist_workspace_skip_relpaths()))
        )
        result = await self._session.run(["tar", "-cf", "-", *excluded, "."], on_output=keep)
        if not result.ok:
            context = {"reason": result.message, "stderr": result.stderr}
            raise errors.WorkspaceArchiveReadError(path=Path("."), context=context)
        archive.seek(0)
        return archive

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        _check_written(await self._session.run(["tar", "-xof", "-"], stdin=data.read()), Path("."))


def _refuse(user: str | User | None) -> None:
    if user is not None:
        raise ValueError("A Stockade sandbox cannot become another user.")


def _check_written(result: Result, path: Path) -> None:
    if not result.ok:
        message = f"{result.message} {result.stderr}".strip()
        raise errors.WorkspaceArchiveWriteError(path=path, message=message)


class StockadeSandboxClient(BaseSandboxClient[None]):
    """This gives each sandbox a temporary session with these options, which ends with it."""

    backend_id = "stockade"
    supports_default_options = True

    def __init__(self, options: SessionOptions | None = None) -> None:
        self._options = options or SessionOptions(temporary=True)
        if not self._options.temporary:
            raise PolicyError(
                "The SDK empties a workspace to restore a snapshot; give temporary=True and a seed."
            )

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        if options is not None:
            raise TypeError("Give the options to StockadeSandboxClient itself.")
        manifest, identity = (
            self._validate_manifest_for_create(manifest or Manifest()),
            uuid.uuid4(),
        )
        state = _State(
            session_id=identity,
            manifest=manifest,
            snapshot=resolve_snapshot(snapshot, str(identity)),
            workdir=None if manifest.root == Manifest().root else manifest.root,
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Open a fresh session, which the SDK fills from the state's snapshot or manifest."""
        if not isinstance(state, _State):
            raise TypeError(f"This state is of the sandbox `{state.type}`, and not of Stockade.")
        state.assert_path_grants_rebound()
        env = await state.manifest.environment.resolve()
        options = self._options.replace(workdir=state.workdir) if state.workdir else self._options
        session = await open_session(options).open()
        try:
            for grant in state.manifest.extra_path_grants:
                key: Literal["read", "write"] = "read" if grant.read_only else "write"
                if (await session.check(key, grant.path)).effect is not Effect.ALLOW:
                    raise PolicyError(f"The manifest grants {grant.path}; add it to `{key}` too.")
        except BaseException:
            await session.aclose()
            raise
        state.manifest = state.manifest.model_copy(update={"root": session.workdir})
        state.workspace_root_ready = False
        return self._wrap_session(_Sandbox(state, session, env))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, _State)
