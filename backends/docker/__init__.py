"""The fallback: a locked-down container with the host's paths."""
