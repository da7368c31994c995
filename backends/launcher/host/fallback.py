"""Remembers that calls cannot be trapped, for a backend whose mounts hold without a mediator."""

from collections.abc import Awaitable, Callable, Mapping

from stockade.backends.interface import CannotTrap, Protection, Sandbox
from stockade.policy.confinement import Confinement

ENFORCED = frozenset(
    {"git", "observe_reads", "has_unlisted_matches", "hidden_patterns", "sockets", "devices"}
    | {"keep_processes"}
)
"""What every Linux backend handles beyond the base fields of a Confinement."""
_NEED_TRAPS = (Protection.PREVENTS_CREATION, Protection.OBSERVED_DENIALS)


class Mediation:
    """Builds sandboxes with a mediator, and without one where calls cannot be trapped.

    A process can have only one seccomp listener, and a sandbox around the broker may hold it. Only
    building a sandbox shows that. The first one is then built again without a mediator, as are all
    later ones, and the broker repairs what can no longer be prevented.
    """

    def __init__(self) -> None:
        self._refusal: CannotTrap | None = None

    def lacks(self) -> Mapping[Protection, str]:
        return dict.fromkeys(_NEED_TRAPS, str(self._refusal)) if self._refusal else {}

    async def open(
        self, confinement: Confinement, build: Callable[[bool], Awaitable[Sandbox]]
    ) -> Sandbox:
        """Call `build` with whether to have a mediator. It has none only if the policy allows."""
        if self._refusal is None:
            try:
                return await build(True)
            except CannotTrap as refusal:
                self._refusal = refusal
        needs_traps = confinement.observe_reads or confinement.has_unlisted_matches
        if needs_traps or confinement.root or {*confinement.require} & {*_NEED_TRAPS}:
            raise CannotTrap(self._refusal.cause, self._refusal.remedy)
        return await build(False)
