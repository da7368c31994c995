"""Keeps the protections true while the workspace changes under a session."""
