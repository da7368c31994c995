"""Doing it: sessions, the commands in them, and the ways to reach a session."""
