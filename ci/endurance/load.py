"""The soak's actions and mishaps. Each command appends its number to the workspace's ledger."""

import array
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import trio

import stockade

STOCKADE = str(Path(sys.executable).with_name("stockade"))


class Load:
    def __init__(self, session: stockade.Session, backend: str, seed: int, port: int) -> None:
        """`port` is the web server's, or 0 if the session has no rules for it."""
        self._url = port and f"https://ok.test:{port}/"
        self._session, self._backend, self._random = session, backend, random.Random(seed)
        self.is_temporary = "/files/" in session.workspace
        self._shell: stockade.Shell | None = None
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.done = array.array("I")
        """The numbers that must be in the ledger. A set would count as a megabyte of growth."""

    async def act(self, number: int) -> None:
        weights = {
            self._run: 450,
            self._use_files: 400,
            self._run_line: 80,
            self._run_job: 40,
            self._run_widened: 10 * (not self.is_temporary),
            self._read_hidden: 14 * (not self.is_temporary),
            self._request: 30 * bool(self._url),
            self._undo: 20 * self._session.has_history,
            self._fork: 20 * self.is_temporary,
            self._change_policy: 2,
            self._kill_launcher: 2,
            self._kill_broker: 2 * (not self.is_temporary),
        }
        (action,) = self._random.choices(list(weights), list(weights.values()))
        patience = self._random.expovariate(300) if self._random.random() < 0.1 else 120
        with trio.move_on_after(patience) as scope:
            result = await action(f"echo {number} >> ledger")
        if scope.cancelled_caught:
            assert patience < 120, f"{action.__name__} hung"
        outcome = "cancelled by the caller" if scope.cancelled_caught else result
        if isinstance(outcome, stockade.Result):
            if outcome.ok and outcome.exit_code == 0:
                self.done.append(number)
            outcome = f"{outcome.status}: {outcome.reason}"
        self.outcomes[outcome] += 1

    async def _run(self, line: str) -> stockade.Result:
        return await self._session.run(line)

    async def _run_widened(self, line: str) -> stockade.Result:
        return await self._session.run(line, read=[".env"])

    async def _read_hidden(self, _: str) -> stockade.Result:
        result = await self._session.run("cat .env")
        assert "secret" not in result.stdout, "a hidden file was read"
        return result

    async def _request(self, line: str) -> stockade.Result:
        upload = self._random.choice(["", "", "-d x"])
        return await self._session.run(f"{line}; curl -fsS -o /dev/null {upload} {self._url}")

    async def _undo(self, _: str) -> stockade.Result | str:
        name = f"files/undone-{self._random.getrandbits(32)}"
        if not (made := await self._session.perform(stockade.Write(name, "x"))).change_id:
            return "nothing to undo"
        result = await self._session.undo(made.change_id, [name])
        assert not (result.ok and os.path.exists(f"{self._session.workspace}/{name}")), result
        return f"undo: {result.status}"

    async def _fork(self, _: str) -> str:
        """The fork empties its ledger, so sharing the origin's would show at the end."""
        async with self._session.fork() as fork:
            result = await fork.run(": >ledger; echo x >only-in-a-fork")
        assert not os.path.exists(f"{self._session.workspace}/only-in-a-fork")
        return f"fork: {result.status}"

    async def _use_files(self, line: str) -> stockade.Result:
        path = f"files/{self._random.randrange(8)}"
        actions = [
            *[stockade.Write(path, line), stockade.Read(path)] * 3,
            stockade.Edit(path, "echo", "echo echo", replace_all=True),
            stockade.List("files"),
            stockade.Search("ledger", "files"),
            stockade.Delete(path),
        ]
        return await self._session.perform(self._random.choice(actions))

    async def _run_line(self, line: str) -> stockade.Result:
        if self._shell is None or self._shell.result:
            shell, self._shell = self._shell, await self._session.shell()
            if shell:
                await shell.aclose()
        return await self._shell.run(line)

    async def _run_job(self, line: str) -> stockade.Result:
        job = await self._session.start(f"{line}; sleep 60 & wait", pty=self._random.random() < 0.3)
        try:
            await job.wait(0.005)
        finally:
            with trio.CancelScope(shield=True):
                await job.stop()
        return job.result

    async def _change_policy(self, _: str) -> str:
        await self._session.set_policy(read_only=[f"kept{self._random.randrange(2)}"])
        return "policy changed"

    async def _kill_launcher(self, _: str) -> str:
        services = self._session._runner._services
        owners = [*services.pool._idle, *services.running]
        if owners and (sandbox := self._random.choice(owners).sandbox) not in _KILLED:
            _KILLED.add(sandbox)
            with contextlib.suppress(ProcessLookupError):
                os.kill(sandbox.pid, signal.SIGKILL)
        return "launcher killed"

    async def _kill_broker(self, line: str) -> str:
        command = [STOCKADE, "run", "--backend", self._backend, "-c", f"{line}; sleep 60"]
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True}
        broker = await trio.lowlevel.open_process(command, cwd=self._session.workspace, **options)
        try:
            await trio.sleep(self._random.uniform(0.2, 2))
        finally:
            broker.kill()
            with trio.CancelScope(shield=True):
                await broker.wait()
        return "broker killed"


_KILLED: weakref.WeakSet[object] = weakref.WeakSet()  # whose ids may be another process's by now
