"""This is the workspace backend for Pydantic AI, which builds its file operations on `run`."""

from collections.abc import Mapping

from pydantic_ai.workspaces import (
    CommandResult,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.protocol import validate_timeout

from stockade.broker.adapters.reports import exit_code, remarks
from stockade.broker.bridges.aio import Session
from stockade.broker.result import SESSION_CLOSED, Status


class StockadeWorkspace:
    """This runs an agent's workspace in a session from `stockade.aio.open_session`.

    The caller closes the session. A command that is denied has the exit code 126.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._ref = session, WorkspaceRef(provider="stockade", id=session.workspace)

    @property
    def ref(self) -> WorkspaceRef:
        return self._ref

    async def working_dir(self) -> str:
        if self._session.is_closed:
            raise WorkspaceUnavailableError(SESSION_CLOSED.message)
        return self._session.workdir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if shell != isinstance(command, str):
            raise TypeError("A command is text with shell=True, and a list of arguments without.")
        validate_timeout(timeout)
        result = await self._session.run(command, env=env, timeout=timeout)
        stdout, stderr = result.stdout, result.stderr + remarks(result)
        if result.status is Status.UNAVAILABLE or result.reason == SESSION_CLOSED.reason:
            raise WorkspaceUnavailableError(result.message)
        if result.status is Status.INVALID:
            raise ValueError(result.message)
        if result.status is Status.TIMEOUT:
            raise WorkspaceTimeoutError(result.message, stdout=stdout, stderr=stderr)
        if result.truncated:
            message = f"The output was {result.truncated} bytes over the policy's `limits.output`."
            kept = max(len(result.stdout_bytes), len(result.stderr_bytes))
            raise WorkspaceOutputLimitError(message, limit=kept, stdout=stdout, stderr=stderr)
        return CommandResult(exit_code=exit_code(result), stdout=stdout, stderr=stderr)
