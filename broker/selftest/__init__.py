"""Proves what each backend enforces on this machine, by trying."""
