"""This is the backend for Deep Agents, which builds its file tools on `execute`, `upload_files`
and `download_files`."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from stockade.broker.adapters.reports import exit_code, remarks
from stockade.broker.bridges.sync import Session
from stockade.broker.events import new_id
from stockade.broker.files.reading import MAX_FILE_BYTES
from stockade.broker.result import Result, Status
from stockade.policy.actions import Read, Write

_ERRORS = {
    "not_found": "file_not_found",
    "is_folder": "is_directory",
    "permission_denied": "permission_denied",
    "not_folder": "invalid_path",
    "invalid_argument": "invalid_path",
}


class StockadeSandbox(BaseSandbox):
    """This runs an agent's tools in a session from `stockade.sync.open_session`.

    The caller closes the session. A denial or a failure is reported in the response, not raised.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._id = session, f"stockade-{new_id()}"

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        result = self._session.run(command, timeout=timeout or None, merged=True)
        output = result.stdout + result.stderr
        if not result.ok:  # the file tools parse the output of a command that succeeds
            output += remarks(result)
        return ExecuteResponse(output, exit_code(result), truncated=bool(result.truncated))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [
            FileUploadResponse(path, _error(self._session.perform(Write(path, data=data))))
            if path.startswith("/")
            else FileUploadResponse(path, "invalid_path")
            for path, data in files
        ]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        result = self._session.perform(Read(path, limit=MAX_FILE_BYTES, binary=True))
        if result.truncated:
            return FileDownloadResponse(path, error=f"It is larger than {MAX_FILE_BYTES} bytes.")
        return FileDownloadResponse(path, result.data, _error(result))


def _error(result: Result) -> str | None:
    if result.status is Status.DENIED:
        return "permission_denied"
    return None if result.ok else _ERRORS.get(result.reason, result.message)
