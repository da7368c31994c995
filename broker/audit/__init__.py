"""The audit log: JSON lines in the state folder, each holding the hash of the one before."""
