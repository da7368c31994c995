"""The session for programs that are not written on Trio."""
