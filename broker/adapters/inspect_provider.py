"""This is Inspect AI's sandbox provider `stockade`, configured by a policy file or by options."""

import contextlib
import errno
import os
import pwd
import sys
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxEnvironmentSpec,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from stockade.broker.adapters.reports import exit_code, remarks
from stockade.broker.bridges.aio import Session, open_session
from stockade.broker.options import SessionOptions
from stockade.broker.result import Result, Status
from stockade.policy.actions import Read, Write
from stockade.policy.errors import PolicyError

_ERRORS = {
    "not_found": errno.ENOENT,
    "is_folder": errno.EISDIR,
    "not_folder": errno.ENOTDIR,
    "permission_denied": errno.EACCES,
}


class _Config(BaseModel):
    """Inspect hashes a configuration and logs it, so it holds the options as JSON."""

    model_config = ConfigDict(frozen=True)
    options: str


def sandbox(**options: Any) -> SandboxEnvironmentSpec:
    """Return the `sandbox` for a task or a sample, from the keywords of a SessionOptions."""
    text = SessionOptions(**{"temporary": True, **options}).to_json()
    return SandboxEnvironmentSpec("stockade", _Config(options=text))


def _options_of(config: SandboxEnvironmentConfigType | None) -> SessionOptions:
    """Return a configuration's options, with what Inspect expects of any sandbox filled in."""
    if isinstance(config, _Config):
        options = SessionOptions.from_json(config.options)
    elif isinstance(config, str | None):
        options = SessionOptions(policy=config, temporary=True)
    else:
        raise PolicyError("Give a policy file's path, or use `stockade.inspect_ai.sandbox`.")
    given = options.settings
    return options.replace(
        limits={"output": SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, **given.get("limits", {})},
        keep_processes=given.get("keep_processes", sys.platform == "linux" or None),
    )


class StockadeEnvironment(SandboxEnvironment):
    """Each sample has a session of its own, with a temporary workspace."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return _Config(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await open_session(_options_of(config)).open())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).session.aclose()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        self._refuse_another(user)
        result = await self.session.run(cmd, cwd=cwd, env=env, stdin=input, timeout=timeout)
        if result.status is Status.TIMEOUT:
            raise TimeoutError(result.message)
        if result.status is Status.UNAVAILABLE:
            raise SandboxUnavailableError(result.message)
        if result.status is Status.DENIED or result.reason == "not_executable":
            raise PermissionError(errno.EACCES, result.message, cmd[0])
        if result.truncated:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, result.stdout + result.stderr)
        stderr = result.stderr + remarks(result)
        return ExecResult(result.ok, exit_code(result), result.stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        self._refuse_another(user)
        _raise_failure(await self.session.perform(Write(file, contents)), file)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        self._refuse_another(user)
        limit: int = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        result = await self.session.perform(Read(file, limit=limit, binary=True))
        _raise_failure(result, file)
        if result.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        data = result.data or b""
        return data.decode() if text else data

    def _refuse_another(self, user: str | None) -> None:
        if user is None:
            return
        uid = 0 if self.session.has_root else os.getuid()
        with contextlib.suppress(KeyError):
            if user in (str(uid), pwd.getpwuid(uid).pw_name):
                return
        if user != str(uid):
            remedy = " Give the task `root`." * (user in ("root", "0"))
            raise SandboxUserUnsupportedError(
                f"A Stockade sandbox cannot become the user {user!r}.{remedy}"
            )


def _raise_failure(result: Result, file: str) -> None:
    if result.status is Status.DENIED:
        raise PermissionError(errno.EACCES, result.message, file)
    if number := _ERRORS.get(result.reason):
        raise OSError(number, os.strerror(number), file)
    if not result.ok:
        raise OSError(result.message)


sandboxenv(name="stockade")(StockadeEnvironment)
