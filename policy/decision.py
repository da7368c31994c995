"""The one function that says allow, ask or deny. It touches nothing but its arguments."""

from enum import StrEnum

from msgspec import Struct

from stockade.policy import paths
from stockade.policy.model import Policy
from stockade.policy.profiles import TRAITS, Effect
from stockade.policy.survey import HIDING, Survey


class Capability(StrEnum):
    READ = "read"
    RUN = "run"


class Need(Struct, frozen=True):
    capability: Capability
    resource: str


class Decision(Struct, frozen=True):
    effect: Effect
    reason: str


def decide(policy: Policy, survey: Survey, need: Need) -> Decision:
    if need.capability is Capability.RUN:
        return Decision(TRAITS[policy.profile].commands, "profile")
    for step in paths.lineage(need.resource):
        if not HIDING.isdisjoint(survey.protected.get(step, ())):
            return Decision(Effect.DENY, "hidden")
    if paths.nearest(need.resource, (*policy.read, *policy.system, *survey.read)):
        return Decision(Effect.ALLOW, "in_scope")
    return Decision(policy.outside, "outside_roots")
