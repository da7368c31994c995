"""Runs episodes on a Dask cluster, each in a fresh session on a worker that has proved its sandbox.

Dask schedules, retries and reports. A task carries the episode, its input and a SessionOptions,
and nothing of the client's environment.
"""

import asyncio
import functools
import inspect
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack

import trio
from msgspec import Struct

from stockade.backends.interface import Unavailable
from stockade.broker.bridges import aio, sync
from stockade.broker.options import SessionOptions
from stockade.broker.selftest import trial
from stockade.policy.actions import Path
from stockade.policy.settings import SettingKeywords

if TYPE_CHECKING:
    from distributed import Client, Future

T = TypeVar("T")
Task = TypeVar("Task")

_RACE_TRIES = 500
"""The fewest that `stockade selftest` takes. At full length the races would hold a worker up."""

_proofs: dict[tuple[str, bool], trial.Report] = {}
_proving = threading.Lock()


class Outcome(Struct, Generic[T], frozen=True):
    """What an episode returned, with what it ran under."""

    value: T
    policy_version: str
    """The version that the session had when the episode ended."""
    backend: str
    worker: str


def map(
    client: "Client",
    episode: Callable[[sync.Session, Task], T] | Callable[[aio.Session, Task], Awaitable[T]],
    tasks: Iterable[Task],
    options: SessionOptions | None = None,
    *,
    retries: int | None = None,
    workspace: Path | None = None,
    profile: str | None = None,
    policy: Path | None = None,
    backend: str | None = None,
    temporary: bool | None = None,
    seed: Path | None = None,
    **settings: Unpack[SettingKeywords],
) -> "list[Future[Outcome[T]]]":
    """Submit `episode(session, task)` for each task, and return a Dask future of each Outcome.

    A plain function gets a `stockade.sync` session, and an `async def` a `stockade.aio` one. The
    keywords are those of `open_session`, and take the place of those in `options`. Dask runs an
    episode that raises up to `retries` more times. Raises PolicyError for a wrong option.
    """
    named = {"workspace": workspace, "profile": profile, "policy": policy, "backend": backend}
    changes: dict[str, Any] = {**named, "temporary": temporary, "seed": seed, **settings}
    changes = {name: value for name, value in changes.items() if value is not None}
    options = options.replace(**changes) if options else SessionOptions(**changes)
    if not callable(episode):
        raise TypeError(f"An episode is a function of a session and a task, not {episode!r}.")
    futures: list[Future[Outcome[T]]] = client.map(
        functools.partial(_run_episode, episode, options),
        list(tasks),
        key="episode",
        pure=False,  # or Dask would run equal tasks once
        retries=retries,
    )
    return futures


def _run_episode(episode: Callable[..., Any], options: SessionOptions, task: Any) -> Outcome[Any]:
    """Run one episode, in one of a worker's threads."""
    worker = _name_of_worker()
    if any(inspect.iscoroutinefunction(each) for each in (episode, type(episode).__call__)):
        return asyncio.run(_run_async(episode, options, task, worker))
    with sync.open_session(options) as session:
        try:
            backend = session.backend()
        except Unavailable as error:
            raise _refusal(worker, error) from None
        _require_proof(backend, session.has_root, worker)
        value = episode(session, task)
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError("The episode returned a coroutine; define it with `async def`.")
        return Outcome(value, session.policy_version, backend, worker)


async def _run_async(
    episode: Callable[..., Any], options: SessionOptions, task: Any, worker: str
) -> Outcome[Any]:
    async with aio.open_session(options) as session:
        try:
            backend = await session.backend()
        except Unavailable as error:
            raise _refusal(worker, error) from None
        await asyncio.to_thread(_require_proof, backend, session.has_root, worker)
        return Outcome(await episode(session, task), session.policy_version, backend, worker)


def _name_of_worker() -> str:
    from distributed import get_worker

    worker = get_worker()
    place = f"{worker.address}, process {os.getpid()} on {socket.gethostname()}"
    return place if worker.name == worker.address else f"{worker.name} ({place})"


def _require_proof(backend: str, root: bool, worker: str) -> None:
    """Raise Unavailable unless the self-test has passed in this process, on this backend and mode.

    A pass and a breach are final. Any other failure may be a passing one, such as a full disk, so
    the next episode tries again.
    """
    remedy = f"run `stockade selftest --backend {backend}{' --root' * root}` there"
    prove = functools.partial(trial.prove, backend, race_tries=_RACE_TRIES, root=root)
    with _proving:
        try:
            report = _proofs.get((backend, root)) or trio.run(prove)
        except OSError as error:
            cause = f"its self-test could not be set up ({error})"
            raise _refusal(worker, Unavailable(cause, remedy)) from error
        if report.passed or any(c.verdict is trial.Verdict.BREACHED for c in report.checks):
            _proofs[backend, root] = report
    if not report.passed:
        failed = [f"{c.name}: {c.detail}" for c in report.checks if not c.passed]
        found = " ".join(failed[:3]) or report.reason
        raise _refusal(worker, Unavailable(f"`{backend}` failed its self-test ({found})", remedy))


def _refusal(worker: str, why: Unavailable) -> Unavailable:
    return Unavailable(f"the worker {worker} ran nothing, as {why.cause}", why.remedy)
