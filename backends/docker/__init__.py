"""The `docker` backend runs the launcher in a locked-down container with the host's paths.

The engine takes the place of the session process and the supervisors. For `root` and overlays it
starts a `linux` session process instead: see `nested`. `init` and `lent_namespaces` run in the
containers, and the rest in the broker.
"""
