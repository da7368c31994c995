"""The error for a policy that cannot be used."""


class PolicyError(ValueError):
    """A workspace, setting or policy file is wrong. The message names the cause."""
