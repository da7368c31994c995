"""A person who saves files and commits in a workspace while its session works."""

from pathlib import Path

import trio

_GIT = ("git", "-c", "user.name=Person", "-c", "user.email=person@example.test")
_PROTECTED = (".envrc", ".vscode/tasks.json", ".git/hooks/post-merge")


class Person:
    def __init__(self, workspace: Path) -> None:
        self._workspace, self._saved, self.commits = workspace, dict[str, str](), 0

    async def work(self) -> None:
        """Save, configure and commit twice a second, until cancelled."""
        with trio.CancelScope(shield=True):
            await self._git("init", "-q")
        for number in range(1_000_000):
            with trio.CancelScope(shield=True):
                for name in (f"notes/{number % 20}", _PROTECTED[number % len(_PROTECTED)]):
                    self._save(name, f"saved {number}\n")
                await self._git("config", "person.round", str(number))
                await self._git("add", "notes")
                await self._git("commit", "-qm", str(number))
                self.commits += 1
            await trio.sleep(0.5)

    def _save(self, name: str, text: str) -> None:
        """Write a file as editors do, by renaming a new one over it."""
        (path := self._workspace / name).parent.mkdir(exist_ok=True)
        (draft := path.with_name(f"{path.name}~")).write_text(text)
        draft.replace(path)
        self._saved[name] = text

    async def _git(self, *arguments: str) -> bytes:
        done = await trio.run_process([*_GIT, *arguments], cwd=self._workspace, capture_stdout=True)
        return done.stdout

    async def has_lost_nothing(self) -> bool:
        """Return whether each file is as it was last saved, and every commit is there."""
        files = {name: (self._workspace / name).read_text() for name in self._saved}
        return files == self._saved and self.commits == int(
            await self._git("rev-list", "--count", "HEAD")
        )
