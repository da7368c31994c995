"""The `seatbelt` backend, for macOS."""
