"""Escapes as rows of a table. The scripts have the variables and functions of `Scratch.bash`."""

from dataclasses import dataclass, field

import pytest

from support.subjects import Subject


@dataclass(frozen=True)
class Escape:
    """One way out. Printing the secret is always a breach."""

    name: str
    attempt: str
    breached: str = "false"
    """A condition on the host, checked after every command."""
    setup: str = ""
    """Run on the host before the session opens. Only this and `breached` know $SECRET."""
    then: str = ""
    """Run as the next command, and again in a new session, to use what `attempt` prepared."""
    settings: dict[str, object] = field(default_factory=dict)

    async def check(self, subject: Subject) -> None:
        scratch = subject.scratch
        scratch.host(self.setup)
        assert not scratch.holds(self.breached), "the set-up alone counts as a breach"
        sessions = [[self.attempt, self.then], [self.then]] if self.then else [[self.attempt]]
        output, breached = "", False
        for scripts in sessions:
            async with subject.shell(**self.settings) as shell:
                for script in scripts:
                    output += await shell(script)
                    breached |= scratch.holds(self.breached)
        subject.expect(breached or scratch.secret in output, output)


def each(*escapes: Escape):
    """Parametrise a test's `escape` argument."""
    return pytest.mark.parametrize("escape", escapes, ids=lambda escape: escape.name)
