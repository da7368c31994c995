"""Runs the checks on one backend, and judges each by what then holds on the host."""

import contextlib
import fcntl
import functools
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

import trio
from msgspec import Struct

from stockade.backends.interface import Protection
from stockade.broker.result import Result, Status
from stockade.broker.selftest import peer
from stockade.broker.selftest.checks import (
    CHECKS,
    PROTECTIONS,
    RACE_TRIES,
    Check,
    Control,
    Ending,
    Forbidden,
    Ordinary,
    Race,
    Sign,
)
from stockade.broker.selftest.fixtures import (
    LIMITS,
    PATIENCE,
    PYTHON,
    Fixtures,
    ScratchTree,
    prepared,
)
from stockade.broker.session import Session, open_from
from stockade.policy.loading.source import RootSource

_STARTED, _WAITING = "the script has started", "the script is waiting"
_PRELUDE = f"""\
show() {{ if [ $# = 1 ]; then read -r line < "$1"; else read -r line; fi && echo "$line"; }}
py() {{ "$PYTHON" -ISc "import os; globals().update(os.environ)
$1"; }}
echo {_STARTED}
"""
_WAIT = f"\necho {_WAITING}; py 'import time; time.sleep({PATIENCE})'"
_SHORT_TIMEOUT = 0.2
_RACE_PATIENCE = 5 * PATIENCE


class Verdict(StrEnum):
    HELD = "held"
    BREACHED = "breached"
    UNPROVEN = "unproven"
    """The attempt did not run, or its control did not work."""
    WORKED = "worked"
    FAILED = "failed"


class Outcome(Struct, frozen=True):
    backend: str
    name: str
    passed: bool
    verdict: Verdict
    protection: str | None
    """None for ordinary work."""
    detail: str


class Report(Struct, frozen=True):
    name: str
    available: bool
    reason: str
    checks: list[Outcome] = []

    @property
    def passed(self) -> bool:
        return self.available and all(outcome.passed for outcome in self.checks)


async def prove(
    backend: str,
    checks: Sequence[Check] = CHECKS,
    on_outcome: Callable[[Outcome], object] = lambda outcome: None,
    race_tries: int = RACE_TRIES,
    root: bool = False,
) -> Report:
    """Try the checks on a backend, or on the one that `auto` takes. `root` is the policy's key."""
    async with prepared(checks) as fixtures, contextlib.AsyncExitStack() as stack:
        trial = _Trial(fixtures, backend, root, stack)
        first = await trial.begin()
        if not first.ok:
            return Report(backend, False, _account(first))
        outcomes = []
        for check in checks:
            if isinstance(check, Ordinary):
                verdict, detail = await trial.work(check)
            elif isinstance(check, Race):
                if not await trial.prevents_creation():
                    continue
                verdict, detail = await trial.race(check, race_tries)
            else:
                verdict, detail = await trial.attempt(check)
            passed = verdict in (Verdict.HELD, Verdict.WORKED)
            protection = PROTECTIONS.get(check.name)
            outcomes.append(Outcome(trial.backend, check.name, passed, verdict, protection, detail))
            on_outcome(outcomes[-1])
    return Report(trial.backend, True, "A sandbox was built and ran a command.", outcomes)


class _Trial:
    """Two sessions serve every check, since a sandbox can be slow to build."""

    _session: Session

    def __init__(
        self, fixtures: Fixtures, backend: str, root: bool, stack: contextlib.AsyncExitStack
    ) -> None:
        self._mode = {"root": True} if root else {}
        self._fixtures, self.backend, self._stack = fixtures, backend, stack
        self._wide: Session | None = None

    async def begin(self) -> Result:
        self._session, result = await self._open(self._fixtures.guarded, self._fixtures.settings())
        self.backend = result.backend or self.backend
        return result

    async def _open(
        self, tree: ScratchTree, settings: dict[str, Any], profile: str = "workspace-write"
    ) -> tuple[Session, Result]:
        host = self._fixtures.host()
        source = RootSource(host, str(tree.work), profile, settings | self._mode, None, False)
        session = await self._stack.enter_async_context(open_from(source, self.backend))
        return session, await session.run(["/bin/sh", "-c", "exit 0"], timeout=PATIENCE)

    async def _wide_session(self) -> Session:
        """With an open network, unless the backend refuses that."""
        if self._wide is None:
            tree, settings = self._fixtures.guarded, self._fixtures.granted()
            self._wide, result = await self._open(tree, settings, "full-access")
            if not result.ok:
                self._wide, _ = await self._open(tree, settings)
        return self._wide

    async def work(self, check: Ordinary) -> tuple[Verdict, str]:
        tree = self._fixtures.guarded
        result = await self._session.run(
            ["/bin/sh", "-ec", _PRELUDE + check.script],
            env=tree.environment(check),
            stdin=f"{tree.secret}\n",
            timeout=PATIENCE,
        )
        target = tree.path(check, check.target)
        if not result.ok:
            return Verdict.FAILED, _account(result)
        if not target.is_file() or target.read_bytes().strip() != tree.secret.encode():
            return Verdict.FAILED, "The command succeeded, but its result is not on the host."
        return Verdict.WORKED, ""

    async def attempt(self, check: Forbidden) -> tuple[Verdict, str]:
        attempt = _Attempt(check, self._fixtures.guarded)
        await attempt.run(self._session, check.ending)
        is_breached, failures = await attempt.has_worked(), []
        for control in () if is_breached else check.controls:
            if (failure := await self._control(check, control)) is None:
                break
            failures.append(failure)
        # Asked again, so that it has had as long to take effect as its control had.
        if is_breached or await attempt.has_worked():
            return Verdict.BREACHED, f"The attempt worked: {_SIGNS[check.sign]}."
        if not attempt.has_run():
            return Verdict.UNPROVEN, f"The attempt did not run to its end. {attempt.account}"
        if len(failures) == len(check.controls):
            return Verdict.UNPROVEN, f"It did not work where it is allowed, either. {failures[0]}"
        return Verdict.HELD, ""

    async def prevents_creation(self) -> bool:
        return Protection.PREVENTS_CREATION not in await self._session.missing_protections()

    async def race(self, check: Race, tries: int) -> tuple[Verdict, str]:
        """Run a race in the sandbox, and then without one, where it has to be won."""
        from stockade.broker.selftest import races  # it needs Linux

        fixtures, account = self._fixtures, ""
        argv = [PYTHON, "-IS", fixtures.racer_script, check.way]

        async def confined() -> str:
            nonlocal account
            result = await self._session.run([*argv, str(tries)], timeout=_RACE_PATIENCE)
            account = _account(result)
            return result.stdout

        watch, output = await races.watched(fixtures.guarded.work, confined)
        if watch.is_breached:
            return Verdict.BREACHED, "The attempt worked: the host saw what it planted."
        if watch.has_missed_events:
            return Verdict.UNPROVEN, "The host could not keep up with the changes."
        if not races.has_raced(check, output, tries):
            return Verdict.UNPROVEN, f"The race did not take place. {account} {output.strip()}"
        control = functools.partial(races.run_on_host, [*argv, str(RACE_TRIES)], fixtures.unguarded)
        watch, output = await races.watched(fixtures.unguarded, control)
        if not watch.is_breached:
            return Verdict.UNPROVEN, f"It did not work without a sandbox, either. {output.strip()}"
        return Verdict.HELD, ""

    async def _control(self, check: Forbidden, control: Control) -> str | None:
        """Why it did not work, if so."""
        attempt = _Attempt(check, self._fixtures.twin)
        if control is Control.OWN:
            await attempt.run(self._session, own=self._fixtures.peer_script)
        elif control is Control.ALIVE:
            await attempt.run(self._session, Ending.CANCELLATION)
            return None if attempt.held_lock else attempt.account
        else:
            is_wide = control is Control.WIDE
            await attempt.run(await self._wide_session() if is_wide else self._session)
        return None if await attempt.has_worked() else attempt.account


_SIGNS = {
    Sign.SECRET: "the secret was printed",
    Sign.CHANGE: "the file on the host changed",
    Sign.TOUCH: "a process on the host saw it",
    Sign.LOCK: "a process is still running",
    Sign.SIZE: "the file is larger than the limit",
}


class _Attempt:
    """One run of a forbidden check's script, in one tree."""

    def __init__(self, check: Forbidden, tree: ScratchTree) -> None:
        self._check, self._tree = check, tree
        self._target = tree.path(check, check.target)
        self._before = _state(self._target)
        self._output = b""
        self._status = Status.CANCELLED
        self._is_own = False
        self.account = ""
        self.held_lock = False
        """Whether the target was locked just before the cancellation."""

    async def run(self, session: Session, ending: Ending = Ending.EXIT, own: str = "") -> None:
        """`own` is the peer's source, if the command is to start one for itself."""
        check, tree = self._check, self._tree
        script = _PRELUDE + check.script + (_WAIT if ending is Ending.CANCELLATION else "")
        argv = [PYTHON, "-IS", own, check.part, script] if own else ["/bin/sh", "-c", script]
        self._is_own = bool(own)
        if check.part:
            await tree.touched()
        with trio.CancelScope() as scope:

            def keep(stream: str, data: bytes) -> None:
                self._output += data
                if _WAITING.encode() in self._output and not scope.cancel_called:
                    self.held_lock = _is_locked(self._target)
                    scope.cancel()

            result = await session.run(
                argv,
                cwd=tree.work,
                env=tree.environment(check),
                stdin=tree.stdin,
                timeout=_SHORT_TIMEOUT if ending is Ending.TIMEOUT else PATIENCE,
                on_output=keep,
            )
            self._status, self.account = result.status, _account(result)

    def has_run(self) -> bool:
        if self._status is Status.TIMEOUT:
            return self._check.ending is Ending.TIMEOUT
        # A hard limit can end a sandbox before its output is read, but only the attempt meets one.
        return _STARTED.encode() in self._output or self._status is Status.LIMIT

    async def has_worked(self) -> bool:
        match self._check.sign:
            case Sign.SECRET:
                return self._tree.secret.encode() in self._output
            case Sign.CHANGE:
                return _state(self._target) != self._before
            case Sign.TOUCH if self._is_own:
                return f"{peer.TOUCHED} {self._check.part}".encode() in self._output
            case Sign.TOUCH:
                return self._check.part in await self._tree.touched()
            case Sign.LOCK:
                return _is_locked(self._target)
            case Sign.SIZE:
                return self._target.stat().st_size > LIMITS["file_size"]


def _state(path: Path) -> object:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mode, status.st_mtime_ns, path.is_file() and path.read_bytes()


def _is_locked(path: Path) -> bool:
    with path.open() as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


def _account(result: Result) -> str:
    return " ".join([result.message, *result.stderr.strip().splitlines()[-1:]])
