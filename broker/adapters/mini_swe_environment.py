"""This is the environment for mini-swe-agent, whose one tool is a shell line."""

import platform
import threading
import weakref
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel, ConfigDict

from stockade.broker.adapters.reports import exit_code, remarks
from stockade.broker.bridges.sync import Session, open_session
from stockade.broker.options import SessionOptions
from stockade.broker.result import Status

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class _Config(BaseModel):
    """The keys that mini-swe-agent's own environments have. Any other is a session's option."""

    model_config = ConfigDict(extra="allow")
    cwd: str = ""
    env: dict[str, str] = {}
    timeout: int = 30
    interpreter: list[str] = []


class StockadeEnvironment:
    """This runs an agent's commands in `session`, which the caller closes, or in one of its own.

    Its own is temporary unless a `workspace` is given, and lasts until `cleanup` or until the
    environment is dropped. Raises PolicyError for a wrong option.
    """

    def __init__(self, session: Session | None = None, **config: Any) -> None:
        self.config = _Config(**config)
        given = self.config.model_extra or {}
        if session and given:
            raise TypeError(f"The session is open already, so {', '.join(given)} cannot be set.")
        self._is_own = session is None
        if session is None:
            options = SessionOptions(**{"temporary": "workspace" not in given, **given})
            session = open_session(options).open()
            # mini-swe-agent closes no environment. The collector may run in the session's own
            # thread, which cannot wait for itself.
            weakref.finalize(self, threading.Thread(target=session.close).start).atexit = False
        self.session = session

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        line, interpreter = action.get("command", ""), self.config.interpreter
        result = self.session.run(
            [*interpreter, line] if interpreter else line,
            cwd=cwd or self.config.cwd or None,
            env=self.config.env,
            timeout=timeout or self.config.timeout,
            merged=True,
        )
        if result.status is Status.UNAVAILABLE:
            raise RuntimeError(result.message)
        output, said = result.stdout, remarks(result)
        first, _, submission = output.lstrip().partition("\n")
        if result.truncated:  # and so no submission, which would lack its middle
            said += f"\nstockade: {result.truncated} bytes of the output were left out."
        elif result.ok and first.strip() == _SUBMIT:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": output, "returncode": exit_code(result), "exception_info": said.strip()}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        """Return what prompts may mention. The host's variables are not among it."""
        cwd = self.config.cwd or self.session.workdir
        return {**self.config.model_dump(), **platform.uname()._asdict(), "cwd": cwd, **more}

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": "stockade.mini_swe_agent.StockadeEnvironment",
            "policy_version": self.session.policy_version,
        }
        return {"info": {"config": config}}

    def cleanup(self) -> None:
        """Close the session, if it is the environment's own."""
        if self._is_own:
            self.session.close()
