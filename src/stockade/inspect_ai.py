"""Stockade as a sandbox provider for Inspect AI."""

from stockade.broker.adapters.inspect_provider import sandbox

__all__ = ["sandbox"]
