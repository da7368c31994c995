"""The stable reason codes, and the sentences that explain decisions."""

from typing import TYPE_CHECKING, Literal, TypeAlias

from stockade.policy.escaping import printable
from stockade.policy.needs import Capability, ExternalNeed, Need

# fmt: off
ReasonCode = Literal[
    # Of decisions. Each has its sentence in REASONS.
    "in_scope", "granted", "outside_roots", "root_itself", "hidden_path", "protected_path",
    "denied_path", "read_only_path", "policy_file", "stockade_files", "ceiling",
    "profile_read_only", "profile_commands", "profile_network", "command_rule", "unknown_command",
    "delete_folder", "host_rule", "unlisted_host", "denied_host", "local_address",
    "credential_route", "external_rule", "unknown_effect", "approval_never", "no_reviewer",
    "declined", "approval_timeout", "reviewer_failed", "grant_lapsed", "inspected_host",
    "http_rule", "unlisted_request", "git_rule", "unlisted_remote", "unlisted_ref",
    # Of commands, and of any action
    "allowed", "exited", "signalled", "not_found", "not_executable", "sandbox_lost", "timeout",
    "blocked_read", "blocked_write", "blocked_network", "limit_cpu", "limit_memory",
    "limit_processes", "limit_file_size", "limit_temp", "limit_jobs", "no_shell", "cancelled",
    "stopped", "shell_closed", "session_closed", "policy_narrowed", "invalid_argument",
    "invalid_policy", "bad_cwd", "cwd_outside_roots", "command_too_long", "unavailable",
    "audit_failed",
    # Of file actions
    "done", "exists", "is_folder", "not_folder", "not_empty", "into_itself", "not_regular",
    "bad_link", "binary_file", "too_large", "no_match", "several_matches", "changed",
    "protected_content", "busy", "disk_full", "permission_denied", "io_error",
    # Of undo and diff
    "conflict", "no_history",
]
# fmt: on

# A JSON schema says only "text", so that a client is not broken by a new code.
if TYPE_CHECKING:
    Reason: TypeAlias = ReasonCode
else:
    Reason = str

_DOING = {
    Capability.READ: "Reading",
    Capability.WRITE: "Writing",
    Capability.DELETE_FOLDER: "Deleting all of",
    Capability.RUN: "Running",
    Capability.CONNECT: "Connecting to",
    Capability.DIAL: "Connecting to",
    Capability.HTTP: "The request",
    Capability.GIT: "Git's request to",
}

REASONS: dict[Reason, str] = {
    "in_scope": "it is in scope",
    "granted": "it was approved",
    "outside_roots": "it is outside the roots",
    "root_itself": "a root cannot be deleted or moved",
    "hidden_path": "it is hidden",
    "protected_path": "programs on the host would act on it",
    "denied_path": "the policy denies that path",
    "read_only_path": "the policy makes that path read-only",
    "policy_file": "it is the policy file in use",
    "stockade_files": "it is one of Stockade's own files",
    "ceiling": "the administrator's policy does not allow it",
    "profile_read_only": "the profile writes nothing",
    "profile_commands": "the profile does not run commands freely",
    "profile_network": "the profile has no network",
    "command_rule": "a command rule matches",
    "unknown_command": "it is too long, or not all known before it runs, and a rule could match",
    "delete_folder": "the folder is not empty",
    "host_rule": "the host is listed",
    "unlisted_host": "the host is not listed",
    "denied_host": "the policy denies that host",
    "local_address": "it is a local address that the policy does not name",
    "inspected_host": "each request to the host is judged by itself",
    "http_rule": "an HTTP rule matches",
    "unlisted_request": "no HTTP rule allows it",
    "git_rule": "a git rule allows it",
    "unlisted_remote": "no git rule names the remote",
    "unlisted_ref": "the remote's rule does not allow that",
    "credential_route": "it would use a secret",
    "external_rule": "a rule matches",
    "unknown_effect": "no rule covers it",
    "approval_never": "it needs approval, and the policy never asks",
    "no_reviewer": "it needs approval, and there is no reviewer to ask",
    "declined": "the reviewer declined it",
    "approval_timeout": "the reviewer did not answer in time",
    "reviewer_failed": "the reviewer failed",
    "grant_lapsed": "its approval lapsed before it could be used",
}


NOT_APPROVED = ("approval_never", "no_reviewer", "declined", "approval_timeout", "reviewer_failed")
"""The reasons of a denial that an approval would have prevented."""


def doing(need: Need) -> str:
    resource = need.resource if len(need.resource) <= 200 else need.resource[:200] + "…"
    if need.capability is Capability.RUN:
        resource = f"`{resource}`"
    verb = f"`{need.effect}` on" if isinstance(need, ExternalNeed) else _DOING[need.capability]
    return printable(f"{verb} {resource}")


def sentence(need: Need, verdict: str, reason: Reason, rule: str) -> str:
    return f"{doing(need)} {verdict}: {REASONS[reason]} ({printable(rule)})."


def of_address(name: str, need: Need, verdict: str, reason: Reason, rule: str) -> str:
    """Return the sentences for an allowed name that resolves to an address which is not."""
    remedy = " It takes a host rule of its own." if reason == "local_address" else ""
    said = sentence(need, verdict, reason, rule)
    return f"{printable(name)} is allowed, but its address is not. {said}{remedy}"
