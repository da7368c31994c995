"""Describes a session to a model. All of it comes from the effective policy."""

from collections.abc import Iterable

from stockade.policy.model import Policy
from stockade.policy.profiles import TRAITS, Effect
from stockade.policy.rules import commands

_LISTED = 12


def describe(policy: Policy, can_ask: bool) -> str:
    """Return a paragraph for a system prompt, which offers approvals only if `can_ask`."""

    def listed(values: Iterable[object]) -> str:
        texts = [repr(str(value)) for value in values]
        more = f" and {len(texts) - _LISTED} more" if len(texts) > _LISTED else ""
        return ", ".join(texts[:_LISTED]) + more

    traits = TRAITS[policy.profile]
    asking = "needs approval" if can_ask else "is denied"
    said = [f"You work in {policy.workspace!r}, in a sandbox with the {policy.profile} profile."]
    said.append(f"You can read {listed(policy.read)} and the system's tools.")
    said.append(f"You can write {listed(policy.write)}." if policy.write else "You cannot write.")
    if policy.image:
        said.append(f"The system is a container image{', and you are root' * policy.root}.")
    if policy.keep_processes:
        said.append("Background processes keep running after their command.")
    if policy.has_defaults:
        protected = (
            "Credentials and .env files are hidden, and git's config and hooks are read-only"
        )
        said.append(
            "HOME and /tmp are private to this session. "
            f"{'Credentials are hidden' if policy.is_temporary else protected}. Any other path "
            f"{asking if policy.outside is Effect.ASK else 'is denied'}."
        )
    for label, values in (
        ("Unix sockets that commands can connect to", policy.sockets),
        ("Devices that commands can use", policy.devices),
        ("Read-only", policy.read_only),
        ("Hidden", policy.hide),
        ("Never accessible", policy.deny + policy.deny_hosts),
        ("Rules", [commands.describe(rule) for rule in policy.commands]),
    ):
        said += [f"{label}: {listed(values)}."] if values else []
    said.append(
        {
            Effect.ALLOW: "Commands run without asking.",
            Effect.ASK: f"A command that no rule allows {asking}.",
            Effect.DENY: "Commands are denied.",
        }[traits.commands]
    )
    reachable = f"Commands can reach {listed(policy.hosts)}; any other" if policy.hosts else "Any"
    said.append(
        {
            Effect.ALLOW: "The network is open.",
            Effect.ASK: f"{reachable} host {asking}.",
            Effect.DENY: "There is no network.",
        }[traits.network]
    )
    if policy.http and traits.network is not Effect.DENY:
        said.append(
            f"HTTP rules: {listed(policy.http)}; any other request to their hosts {asking}."
        )
    if policy.git and traits.network is not Effect.DENY:
        said.append(
            f"Git remotes that you can fetch, with the branches that you can push: "
            f"{listed(policy.git)}; any other push {asking}."
        )
    if can_ask and traits.commands is not Effect.DENY:
        said.append(
            "A `blocked` result names what was stopped: to ask for it, run the command again with "
            "it in `read`, `write` or `hosts`."
        )
        if policy.http or policy.git:
            said.append("An HTTP request or a push is asked about when the command makes it.")
    return " ".join(said)
