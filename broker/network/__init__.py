"""The sandbox's one way out: a proxy in the broker, on the session's own loopback."""
