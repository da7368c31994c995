"""This module implements `Sandbox` for a launcher whose commands are mediated."""

import contextlib
import os

from msgspec.structs import replace

from stockade.backends.interface import Command, SandboxLost, Unavailable
from stockade.backends.landlock import plan
from stockade.backends.launcher import plans, protocol
from stockade.backends.launcher.host.client import SupervisedSandbox, answer
from stockade.backends.launcher.host.seccomp import Reads
from stockade.backends.launcher.path_table import StandIns
from stockade.backends.launcher.syscalls import Handle
from stockade.policy.confinement import Confinement


def refuse_hidden_programs(paths: list[str]) -> None:
    """Raise Unavailable if a compiled program lies at or under any of these hidden paths."""
    for program in filter(None, map(plan.program_in, paths)):
        raise Unavailable(
            f"{program} is a hidden program in a writable root, and Landlock would let it run",
            "move it out of that root, clear its execute bits, or use another backend",
        )


def link_the_kept(stand_ins: StandIns) -> None:
    """Link the roots under the host's /tmp into the session's, for a path walked in steps."""
    for path in stand_ins.kept:
        folder, name = os.path.split(path)
        with contextlib.suppress(FileExistsError):
            os.symlink(path, os.path.join(stand_ins.sources[folder], name))


class MediatedSandbox(SupervisedSandbox):
    _HELPERS = 3

    def __init__(self, confinement: Confinement, port: int, reads: Reads) -> None:
        self._confinement, self._proxy_port, self._reads = confinement, port, reads
        self._split = plan.split_folders(confinement) if self._reads is Reads.NONE else ()
        self._stand_ins = plan.stand_ins(confinement)
        self._stamps, self._is_new = self._stamp(), True
        super().__init__(confinement, self._newer_rules, is_mediated=True)

    def _stamp(self) -> list[int]:
        stamps = []
        for folder in self._split:
            with contextlib.suppress(OSError):
                stamps.append(os.stat(folder).st_mtime_ns)
        return stamps

    async def wait_until_built(self) -> None:
        await answer(self._launcher, self._wake)

    def start(self, command: Command) -> None:
        """Start a command, or raise SandboxLost if the Landlock rules have become stale.

        A folder such as /etc is granted entry by entry, so a file that is new in it has no rule.
        The broker then builds a new sandbox.
        """
        if not self._is_new and self._stamp() != self._stamps:
            raise SandboxLost
        self._is_new = False
        # The mediator cannot read the launcher's memory, so it cannot redirect these two.
        cwd, program = os.fsencode(command.cwd), os.fsencode(command.argv[0])
        if (meant := self._stand_ins.of(cwd)) is not cwd:
            command = replace(command, cwd=os.fsdecode(meant))
        if self._stand_ins.of(program) is not program:
            command = replace(command, argv=("/bin/sh", "-c", 'exec "$0" "$@"', *command.argv))
        super().start(command)

    def open_terminal(self) -> tuple[int, int]:
        with contextlib.ExitStack() as undo:
            controller, terminal = (undo.enter_context(Handle(end)) for end in os.openpty())
            try:
                with protocol.Descriptor(os.open(f"/proc/self/fd/{terminal}", os.O_PATH)) as handle:
                    protocol.send_request(self._supervisor, protocol.AddTerminal(handle))
            except ConnectionError:
                raise SandboxLost from None
            undo.pop_all()
        return controller, terminal

    def _newer_rules(self, confinement: Confinement) -> plans.MediatorRules:
        """Return the new rules. Once they hide what Landlock grants, all reads are judged."""
        added = plan.closed(confinement).keys() - plan.closed(self._confinement).keys()
        return plan.mediator_rules(confinement, self._proxy_port, bool(self._reads or added))
