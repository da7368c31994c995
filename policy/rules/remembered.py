"""The `http` and `git` rules that an "always" answer or `stockade allow` stands for.

A rule in a policy file also makes a host ask about whatever no rule matches. These only ever add
to what is allowed, and `decide` tells them by their types.
"""

from stockade.policy.rules.git import GitRule
from stockade.policy.rules.http import HttpRule


class RememberedHttpRule(HttpRule, frozen=True):
    """An `http` rule that leaves the host's other requests as they were."""


class RememberedGitRule(GitRule, frozen=True):
    """A `git` rule that leaves the host's other remotes and refs as they were."""
