"""Says whether a policy shows one of the user's files to commands, or keeps all of it back."""

from stockade.policy import paths
from stockade.policy.model import Policy
from stockade.policy.scan import filesystem
from stockade.policy.scan.tools.host import Host


def is_withheld(policy: Policy, real: str) -> bool:
    """Return whether the policy's `hide` or `deny` covers a canonical path."""
    is_approved = real in policy.approved_read + policy.approved_write
    patterns = policy.deny + (() if is_approved else policy.hide)
    return any(pattern.covers(real) for pattern in patterns)


def is_readable(host: Host, policy: Policy, real: str) -> bool:
    """Return whether commands may read a canonical path, which may be one for credentials."""
    if not paths.nearest(real, policy.readable) or is_withheld(policy, real):
        return False
    secret = paths.nearest(real, {filesystem.canonical(p) for p in host.credentials()})
    lifted = paths.nearest(real, policy.lifted)
    return not secret or bool(lifted and paths.within(lifted, secret))
